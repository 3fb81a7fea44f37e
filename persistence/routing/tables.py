"""The tables of scopes, scenes, routes, projects, bindings, side topics and defaults."""

from typing import get_args

from sqlalchemy import CheckConstraint, ForeignKey, ForeignKeyConstraint, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from persistence.core.rows import Rows
from persistence.core.scope import Kind
from persistence.core.tables import Base, clear, one_of, sealed
from persistence.dialects.ddl import Serial, only
from persistence.routing.records import SceneState, SideTopicState
from persistence.routing.values import ReplyMode

_WHOLE_SETTINGS = "(model IS NULL) = (effort IS NULL) AND (model IS NULL) = (tier IS NULL)"


class ScopeRow(Base):
    """Whoever adds or activates a binding holds this row's lock. `name` is the scope as a lane."""

    __tablename__ = "gw_scopes"
    __table_args__ = (one_of("kind", *get_args(Kind)), UniqueConstraint("name", "kind"))

    name: Mapped[str] = clear(primary_key=True)
    kind: Mapped[str] = clear()


class SceneRow(Base):
    __tablename__ = "gw_scenes"
    __table_args__ = (
        one_of("state", *get_args(SceneState)),
        one_of("reply_mode", *get_args(ReplyMode)),
        CheckConstraint("history_limit >= 2", name="history_limit"),
    )

    scope: Mapped[str] = clear(ForeignKey(ScopeRow.name), primary_key=True)
    app: Mapped[str] = clear()
    state: Mapped[str] = clear()
    platform: Mapped[str | None] = clear()
    user_name: Mapped[bytes | None] = sealed("scope")
    group_name: Mapped[bytes | None] = sealed("scope")
    agent: Mapped[str | None] = clear()
    reply_mode: Mapped[str] = clear()
    history_limit: Mapped[int]
    force_history: Mapped[bool]
    download_media: Mapped[bool]
    revision: Mapped[int]
    last_seen_at: Mapped[int | None]


class RouteRow(Base):
    __tablename__ = "gw_routes"
    __table_args__ = (Index("ix_gw_routes_scope", "scope"),)

    session: Mapped[str] = clear(primary_key=True)
    account: Mapped[str] = clear()
    scope: Mapped[str] = clear()
    updated_at: Mapped[int]


class AccountRow(Base):
    __tablename__ = "gw_accounts"

    id: Mapped[str] = clear(primary_key=True)
    last_session: Mapped[str | None] = clear()
    last_session_at: Mapped[int | None]
    last_activity_at: Mapped[int]
    last_inbound_at: Mapped[int | None]
    last_outbound_at: Mapped[int | None]


class ProjectRow(Base):
    """A deleted project stays as a tombstone. Whoever adds something to a project shares this row's lock."""

    __tablename__ = "gw_projects"
    __table_args__ = (
        one_of("state", "enabled", "disabled", "deleting", "deleted"),
        CheckConstraint("(state = 'deleted') = (cwd IS NULL)", name="tombstone"),
        CheckConstraint("(state = 'deleting') = (fingerprint IS NOT NULL AND awaited IS NOT NULL)", name="intent"),
    )

    alias: Mapped[str] = clear(primary_key=True)
    cwd: Mapped[bytes | None] = sealed("alias")
    state: Mapped[str] = clear()
    revision: Mapped[int]
    # The intent to delete. `awaited` is a JSON list of side topics, which lose their project on the way.
    fingerprint: Mapped[str | None] = clear()
    awaited: Mapped[str | None] = clear()


class WithSettings:
    """Turn settings and feedback."""

    model: Mapped[str | None] = clear()
    effort: Mapped[str | None] = clear()
    tier: Mapped[str | None] = clear()
    reaction_pulse: Mapped[bool]
    progress_card: Mapped[bool]
    completion_mention: Mapped[bool]


class Searchable:
    """What administrators filter by. `seq` gives the order of creation."""

    seq: Mapped[int] = mapped_column(Serial, primary_key=True)
    app: Mapped[str] = clear()
    chat: Mapped[str] = clear()
    topic: Mapped[str | None] = clear()
    # The row's ids, case-folded here because the databases fold only ASCII.
    folded_ids: Mapped[str] = clear()
    created_at: Mapped[int]


class BindingRow(WithSettings, Searchable, Base):
    __tablename__ = "gw_bindings"
    __table_args__ = (
        ForeignKeyConstraint(["scope", "kind"], [ScopeRow.name, ScopeRow.kind]),
        UniqueConstraint("id"),
        CheckConstraint(_WHOLE_SETTINGS, name="settings"),
        CheckConstraint(
            "CASE context WHEN 'current_only' THEN anchor_message IS NULL AND anchor_at IS NULL"
            " WHEN 'catch_up' THEN anchor_message IS NOT NULL AND coalesce(anchor_at, 0) > 0 AND kind <> 'direct'"
            " ELSE false END",
            name="context",
        ),
        CheckConstraint(
            "active_in IS NULL OR (active_in = scope AND activated_at IS NOT NULL AND archived_at IS NULL)",
            name="active",
        ),
        CheckConstraint("(activated_at IS NULL) = (activation = 0)", name="activation"),
        Index("ix_gw_bindings_active", "active_in", unique=True, **only("active_in IS NOT NULL")),
        Index("ix_gw_bindings_thread", "thread", unique=True, **only("thread IS NOT NULL")),
        Index("ix_gw_bindings_scope", "scope", "activation", "seq"),
        Index("ix_gw_bindings_project", "project", "seq"),
        Index("ix_gw_bindings_chat", "chat", "seq"),
    )

    id: Mapped[str] = clear()
    scope: Mapped[str] = clear()
    kind: Mapped[str] = clear()
    project: Mapped[str] = clear(ForeignKey(ProjectRow.alias))
    creator: Mapped[str] = clear()
    thread: Mapped[str | None] = clear()
    # The scheduled run that made it.
    run: Mapped[str | None] = clear()
    # The scope whose active binding this is, and the number of its last activation there.
    active_in: Mapped[str | None] = clear()
    activation: Mapped[int]
    activated_at: Mapped[int | None]
    archived_at: Mapped[int | None]
    context: Mapped[str] = clear()
    anchor_message: Mapped[str | None] = clear()
    anchor_at: Mapped[int | None]
    settings_revision: Mapped[int]
    feedback_revision: Mapped[int]
    context_revision: Mapped[int]


class SideTopicRow(Searchable, Base):
    __tablename__ = "gw_side_topics"
    __table_args__ = (
        UniqueConstraint("id"),
        UniqueConstraint("source", "app"),
        one_of("state", *get_args(SideTopicState)),
        CheckConstraint("root IS NOT NULL OR (topic IS NULL AND state <> 'open')", name="root"),
        CheckConstraint("(ended_at IS NULL) = (state = 'creating' OR state = 'open')", name="ended"),
        Index("ix_gw_side_topics_root", "root", "chat", "app", unique=True, **only("root IS NOT NULL")),
        Index("ix_gw_side_topics_topic", "topic", "chat", "app", unique=True, **only("topic IS NOT NULL")),
        Index("ix_gw_side_topics_parent", "parent", "seq"),
        Index("ix_gw_side_topics_project", "project", "seq"),
        Index("ix_gw_side_topics_live", "seq", **only("ended_at IS NULL")),
    )

    id: Mapped[str] = clear()
    source: Mapped[str] = clear()
    # It outlives its parent binding, and then has no project.
    parent: Mapped[str] = clear()
    project: Mapped[str | None] = clear(ForeignKey(ProjectRow.alias))
    creator: Mapped[str] = clear()
    needs_mention: Mapped[bool]
    state: Mapped[str] = clear()
    root: Mapped[str | None] = clear()
    touched_at: Mapped[int]
    ended_at: Mapped[int | None]


class DefaultRow(WithSettings, Base):
    """A rule for one chat, or one on group names, which has a position among its app's."""

    __tablename__ = "gw_defaults"
    __table_args__ = (
        CheckConstraint(_WHOLE_SETTINGS, name="settings"),
        CheckConstraint(
            "(chat IS NULL) = (name_contains IS NOT NULL) AND (chat IS NULL) = (position IS NOT NULL)", name="subject"
        ),
        Index("ix_gw_defaults_chat", "app", "chat", unique=True, **only("chat IS NOT NULL")),
        Index("ix_gw_defaults_position", "app", "position", **only("position IS NOT NULL")),
    )

    id: Mapped[str] = clear(primary_key=True)
    app: Mapped[str] = clear()
    chat: Mapped[str | None] = clear()
    name_contains: Mapped[bytes | None] = sealed("app", "id")
    position: Mapped[int | None]
    project: Mapped[str] = clear(ForeignKey(ProjectRow.alias))
    revision: Mapped[int]


SCOPES = Rows(ScopeRow, "scope")
SCENES = Rows(SceneRow, "scene")
ROUTES = Rows(RouteRow, "route")
ACCOUNTS = Rows(AccountRow, "account")
PROJECTS = Rows(ProjectRow, "project")
BINDINGS = Rows(BindingRow, "binding")
SIDE_TOPICS = Rows(SideTopicRow, "side topic")
DEFAULTS = Rows(DefaultRow, "default rule")
