"""What the routing repositories return."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from persistence.core.records import RowRecord
from persistence.core.scope import Scope
from persistence.core.values import IdField, Record, Value
from persistence.routing.values import Anchor, BindingDefaults, ContextMode, Feedback, SceneSettings, TurnSettings

SceneState = Literal["pending", "allowed", "denied"]
SideTopicState = Literal["creating", "open", "closed", "expired", "failed"]


class Scene(RowRecord):
    """`unreadable` says that a name is damaged, and therefore None."""

    scope: Scope
    state: SceneState
    platform: str | None
    user_name: str | None = Field(repr=False)
    group_name: str | None = Field(repr=False)
    settings: SceneSettings
    revision: int
    last_seen_at: datetime | None
    unreadable: bool


class Route(RowRecord):
    session: str
    account: str
    scope: Scope
    updated_at: datetime


class Account(RowRecord):
    id: str
    last_session: str | None
    last_session_at: datetime | None
    last_activity_at: datetime
    last_inbound_at: datetime | None
    last_outbound_at: datetime | None


class DeleteProof(Value):
    """The project as someone saw it when they decided to delete it."""

    revision: int = Field(strict=True)
    fingerprint: IdField


class Project(RowRecord):
    alias: str
    cwd: str = Field(repr=False)
    enabled: bool
    deleting: bool
    revision: int


class ProjectSummary(RowRecord):
    """`cwd` is None if it is damaged."""

    alias: str
    cwd: str | None = Field(repr=False)
    enabled: bool
    deleting: bool
    revision: int
    bindings: int
    with_thread: int
    without_thread: int
    last_activated_at: datetime | None


class Binding(Record):
    """`run` is the scheduled run that made it, if one did."""

    id: str
    scope: Scope
    project: str
    creator: str
    thread: str | None
    run: str | None
    active: bool
    settings: TurnSettings | None
    settings_revision: int
    feedback: Feedback
    feedback_revision: int
    context: ContextMode
    anchor: Anchor | None
    context_revision: int
    created_at: datetime
    activated_at: datetime | None
    archived_at: datetime | None


class SideTopic(RowRecord):
    """`project` is None once the parent binding is deleted."""

    id: str
    app: str
    chat: str
    source: str
    parent: str
    project: str | None
    creator: str
    needs_mention: bool
    state: SideTopicState
    root: str | None
    topic: str | None
    created_at: datetime
    touched_at: datetime
    ended_at: datetime | None


class DefaultRule(RowRecord):
    """It has a `chat` or else `name_contains`, which is None if it is damaged."""

    id: str
    app: str
    chat: str | None
    name_contains: str | None = Field(repr=False)
    default: BindingDefaults
    revision: int


class NameRules(Record):
    """An app's rules on group names, first to last, and the revision of that order."""

    items: list[DefaultRule]
    revision: int
