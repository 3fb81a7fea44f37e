"""Scopes, scenes, routes, projects, bindings, side topics, defaults and schedules."""

import sqlalchemy as sa
from alembic import op

from persistence.dialects.ddl import Identifier, Serial, only

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "gw_accounts",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("last_session", Identifier),
        sa.Column("last_session_at", sa.BigInteger()),
        sa.Column("last_activity_at", sa.BigInteger(), nullable=False),
        sa.Column("last_inbound_at", sa.BigInteger()),
        sa.Column("last_outbound_at", sa.BigInteger()),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_gw_accounts")),
    )
    op.create_table(
        "gw_projects",
        sa.Column("alias", Identifier, nullable=False),
        sa.Column("cwd", sa.LargeBinary()),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("fingerprint", Identifier),
        sa.Column("awaited", Identifier),
        sa.CheckConstraint("(state = 'deleted') = (cwd IS NULL)", name=op.f("ck_gw_projects_tombstone")),
        sa.CheckConstraint(
            "(state = 'deleting') = (fingerprint IS NOT NULL AND awaited IS NOT NULL)",
            name=op.f("ck_gw_projects_intent"),
        ),
        sa.CheckConstraint(
            "state = 'enabled' OR state = 'disabled' OR state = 'deleting' OR state = 'deleted'",
            name=op.f("ck_gw_projects_state"),
        ),
        sa.PrimaryKeyConstraint("alias", name=op.f("pk_gw_projects")),
    )
    op.create_table(
        "gw_routes",
        sa.Column("session", Identifier, nullable=False),
        sa.Column("account", Identifier, nullable=False),
        sa.Column("scope", Identifier, nullable=False),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("session", name=op.f("pk_gw_routes")),
    )
    op.create_index("ix_gw_routes_scope", "gw_routes", ["scope"])
    op.create_table(
        "gw_scopes",
        sa.Column("name", Identifier, nullable=False),
        sa.Column("kind", Identifier, nullable=False),
        sa.CheckConstraint("kind = 'direct' OR kind = 'group' OR kind = 'topic'", name=op.f("ck_gw_scopes_kind")),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_gw_scopes")),
        sa.UniqueConstraint("name", "kind", name=op.f("uq_gw_scopes_name_kind")),
    )
    op.create_table(
        "gw_bindings",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("scope", Identifier, nullable=False),
        sa.Column("kind", Identifier, nullable=False),
        sa.Column("project", Identifier, nullable=False),
        sa.Column("creator", Identifier, nullable=False),
        sa.Column("thread", Identifier),
        sa.Column("run", Identifier),
        sa.Column("active_in", Identifier),
        sa.Column("activation", sa.BigInteger(), nullable=False),
        sa.Column("activated_at", sa.BigInteger()),
        sa.Column("archived_at", sa.BigInteger()),
        sa.Column("context", Identifier, nullable=False),
        sa.Column("anchor_message", Identifier),
        sa.Column("anchor_at", sa.BigInteger()),
        sa.Column("settings_revision", sa.BigInteger(), nullable=False),
        sa.Column("feedback_revision", sa.BigInteger(), nullable=False),
        sa.Column("context_revision", sa.BigInteger(), nullable=False),
        sa.Column("model", Identifier),
        sa.Column("effort", Identifier),
        sa.Column("tier", Identifier),
        sa.Column("reaction_pulse", sa.Boolean(), nullable=False),
        sa.Column("progress_card", sa.Boolean(), nullable=False),
        sa.Column("completion_mention", sa.Boolean(), nullable=False),
        sa.Column("seq", Serial, nullable=False),
        sa.Column("app", Identifier, nullable=False),
        sa.Column("chat", Identifier, nullable=False),
        sa.Column("topic", Identifier),
        sa.Column("folded_ids", Identifier, nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.CheckConstraint(
            "CASE context WHEN 'current_only' THEN anchor_message IS NULL AND anchor_at IS NULL WHEN 'catch_up' "
            "THEN anchor_message IS NOT NULL AND coalesce(anchor_at, 0) > 0 AND kind <> 'direct' ELSE false END",
            name=op.f("ck_gw_bindings_context"),
        ),
        sa.CheckConstraint("(activated_at IS NULL) = (activation = 0)", name=op.f("ck_gw_bindings_activation")),
        sa.CheckConstraint(
            "(model IS NULL) = (effort IS NULL) AND (model IS NULL) = (tier IS NULL)",
            name=op.f("ck_gw_bindings_settings"),
        ),
        sa.CheckConstraint(
            "active_in IS NULL OR (active_in = scope AND activated_at IS NOT NULL AND archived_at IS NULL)",
            name=op.f("ck_gw_bindings_active"),
        ),
        sa.ForeignKeyConstraint(["project"], ["gw_projects.alias"], name=op.f("fk_gw_bindings_project")),
        sa.ForeignKeyConstraint(
            ["scope", "kind"], ["gw_scopes.name", "gw_scopes.kind"], name=op.f("fk_gw_bindings_scope")
        ),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gw_bindings")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_bindings_id")),
    )
    op.create_index("ix_gw_bindings_active", "gw_bindings", ["active_in"], unique=True, **only("active_in IS NOT NULL"))
    op.create_index("ix_gw_bindings_chat", "gw_bindings", ["chat", "seq"])
    op.create_index("ix_gw_bindings_project", "gw_bindings", ["project", "seq"])
    op.create_index("ix_gw_bindings_scope", "gw_bindings", ["scope", "activation", "seq"])
    op.create_index("ix_gw_bindings_thread", "gw_bindings", ["thread"], unique=True, **only("thread IS NOT NULL"))
    op.create_table(
        "gw_defaults",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("app", Identifier, nullable=False),
        sa.Column("chat", Identifier),
        sa.Column("name_contains", sa.LargeBinary()),
        sa.Column("position", sa.BigInteger()),
        sa.Column("project", Identifier, nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("model", Identifier),
        sa.Column("effort", Identifier),
        sa.Column("tier", Identifier),
        sa.Column("reaction_pulse", sa.Boolean(), nullable=False),
        sa.Column("progress_card", sa.Boolean(), nullable=False),
        sa.Column("completion_mention", sa.Boolean(), nullable=False),
        sa.CheckConstraint(
            "(chat IS NULL) = (name_contains IS NOT NULL) AND (chat IS NULL) = (position IS NOT NULL)",
            name=op.f("ck_gw_defaults_subject"),
        ),
        sa.CheckConstraint(
            "(model IS NULL) = (effort IS NULL) AND (model IS NULL) = (tier IS NULL)",
            name=op.f("ck_gw_defaults_settings"),
        ),
        sa.ForeignKeyConstraint(["project"], ["gw_projects.alias"], name=op.f("fk_gw_defaults_project")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_gw_defaults")),
    )
    op.create_index("ix_gw_defaults_chat", "gw_defaults", ["app", "chat"], unique=True, **only("chat IS NOT NULL"))
    op.create_index("ix_gw_defaults_position", "gw_defaults", ["app", "position"], **only("position IS NOT NULL"))
    op.create_table(
        "gw_plans",
        sa.Column("seq", Serial, nullable=False),
        sa.Column("id", Identifier, nullable=False),
        sa.Column("app", Identifier, nullable=False),
        sa.Column("chat", Identifier),
        sa.Column("binding", Identifier),
        sa.Column("project", Identifier, nullable=False),
        sa.Column("creator", Identifier, nullable=False),
        sa.Column("brief", sa.LargeBinary()),
        sa.Column("recurrence", Identifier),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("next_at", sa.BigInteger()),
        sa.Column("through_at", sa.BigInteger()),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.CheckConstraint(
            "(state = 'deleted') = (brief IS NULL) AND (brief IS NULL) = (recurrence IS NULL)",
            name=op.f("ck_gw_plans_tombstone"),
        ),
        sa.CheckConstraint(
            "next_at IS NULL OR (state = 'active' AND next_at > through_at)", name=op.f("ck_gw_plans_next")
        ),
        sa.CheckConstraint(
            "state = 'active' OR state = 'paused' OR state = 'ended' OR state = 'deleted'",
            name=op.f("ck_gw_plans_state"),
        ),
        sa.CheckConstraint("(chat IS NULL) <> (binding IS NULL)", name=op.f("ck_gw_plans_target")),
        sa.ForeignKeyConstraint(["project"], ["gw_projects.alias"], name=op.f("fk_gw_plans_project")),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gw_plans")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_plans_id")),
    )
    op.create_index("ix_gw_plans_binding", "gw_plans", ["binding", "seq"], **only("binding IS NOT NULL"))
    op.create_index("ix_gw_plans_due", "gw_plans", ["next_at", "seq"], **only("next_at IS NOT NULL"))
    op.create_index("ix_gw_plans_project", "gw_plans", ["project", "seq"])
    op.create_table(
        "gw_scenes",
        sa.Column("scope", Identifier, nullable=False),
        sa.Column("app", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("platform", Identifier),
        sa.Column("user_name", sa.LargeBinary()),
        sa.Column("group_name", sa.LargeBinary()),
        sa.Column("agent", Identifier),
        sa.Column("reply_mode", Identifier, nullable=False),
        sa.Column("history_limit", sa.BigInteger(), nullable=False),
        sa.Column("force_history", sa.Boolean(), nullable=False),
        sa.Column("download_media", sa.Boolean(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("last_seen_at", sa.BigInteger()),
        sa.CheckConstraint(
            "reply_mode = 'admin' OR reply_mode = 'mention' OR reply_mode = 'hybrid' OR reply_mode = 'all'",
            name=op.f("ck_gw_scenes_reply_mode"),
        ),
        sa.CheckConstraint(
            "state = 'pending' OR state = 'allowed' OR state = 'denied'", name=op.f("ck_gw_scenes_state")
        ),
        sa.CheckConstraint("history_limit >= 2", name=op.f("ck_gw_scenes_history_limit")),
        sa.ForeignKeyConstraint(["scope"], ["gw_scopes.name"], name=op.f("fk_gw_scenes_scope")),
        sa.PrimaryKeyConstraint("scope", name=op.f("pk_gw_scenes")),
    )
    op.create_table(
        "gw_side_topics",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("source", Identifier, nullable=False),
        sa.Column("parent", Identifier, nullable=False),
        sa.Column("project", Identifier),
        sa.Column("creator", Identifier, nullable=False),
        sa.Column("needs_mention", sa.Boolean(), nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("root", Identifier),
        sa.Column("touched_at", sa.BigInteger(), nullable=False),
        sa.Column("ended_at", sa.BigInteger()),
        sa.Column("seq", Serial, nullable=False),
        sa.Column("app", Identifier, nullable=False),
        sa.Column("chat", Identifier, nullable=False),
        sa.Column("topic", Identifier),
        sa.Column("folded_ids", Identifier, nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.CheckConstraint(
            "(ended_at IS NULL) = (state = 'creating' OR state = 'open')", name=op.f("ck_gw_side_topics_ended")
        ),
        sa.CheckConstraint(
            "root IS NOT NULL OR (topic IS NULL AND state <> 'open')", name=op.f("ck_gw_side_topics_root")
        ),
        sa.CheckConstraint(
            "state = 'creating' OR state = 'open' OR state = 'closed' OR state = 'expired' OR state = 'failed'",
            name=op.f("ck_gw_side_topics_state"),
        ),
        sa.ForeignKeyConstraint(["project"], ["gw_projects.alias"], name=op.f("fk_gw_side_topics_project")),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gw_side_topics")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_side_topics_id")),
        sa.UniqueConstraint("source", "app", name=op.f("uq_gw_side_topics_source_app")),
    )
    op.create_index("ix_gw_side_topics_live", "gw_side_topics", ["seq"], **only("ended_at IS NULL"))
    op.create_index("ix_gw_side_topics_parent", "gw_side_topics", ["parent", "seq"])
    op.create_index("ix_gw_side_topics_project", "gw_side_topics", ["project", "seq"])
    op.create_index(
        "ix_gw_side_topics_root", "gw_side_topics", ["root", "chat", "app"], unique=True, **only("root IS NOT NULL")
    )
    op.create_index(
        "ix_gw_side_topics_topic", "gw_side_topics", ["topic", "chat", "app"], unique=True, **only("topic IS NOT NULL")
    )
    op.create_table(
        "gw_runs",
        sa.Column("seq", Serial, nullable=False),
        sa.Column("id", Identifier, nullable=False),
        sa.Column("plan", Identifier, nullable=False),
        sa.Column("plan_revision", sa.BigInteger(), nullable=False),
        sa.Column("app", Identifier, nullable=False),
        sa.Column("chat", Identifier),
        sa.Column("project", Identifier, nullable=False),
        sa.Column("creator", Identifier, nullable=False),
        sa.Column("brief", sa.LargeBinary()),
        sa.Column("manual", sa.Boolean(), nullable=False),
        sa.Column("due_at", sa.BigInteger(), nullable=False),
        sa.Column("occurrences", sa.BigInteger(), nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("outcome", Identifier),
        sa.Column("settlement", sa.BigInteger()),
        sa.Column("reason", Identifier),
        sa.Column("error", sa.LargeBinary()),
        sa.Column("message", Identifier),
        sa.Column("topic", Identifier),
        sa.Column("binding", Identifier),
        sa.Column("turn", Identifier),
        sa.Column("ended_turns", Identifier),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.CheckConstraint("(state = 'released') = (outcome IS NOT NULL)", name=op.f("ck_gw_runs_outcome")),
        sa.CheckConstraint(
            "state = 'claimed' OR state = 'publishing_topic' OR state = 'binding_ready' OR state = "
            "'starting_turn' OR state = 'handed_off' OR state = 'unknown' OR state = 'released'",
            name=op.f("ck_gw_runs_state"),
        ),
        sa.CheckConstraint(
            "(outcome IS NULL) = (brief IS NOT NULL) AND (outcome IS NULL) = (settlement IS NULL)",
            name=op.f("ck_gw_runs_settled"),
        ),
        sa.ForeignKeyConstraint(["plan"], ["gw_plans.id"], name=op.f("fk_gw_runs_plan")),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gw_runs")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_runs_id")),
    )
    op.create_index("ix_gw_runs_binding", "gw_runs", ["binding", "seq"], **only("outcome IS NULL"))
    op.create_index("ix_gw_runs_plan", "gw_runs", ["plan", "settlement"])
    op.create_index("ix_gw_runs_project", "gw_runs", ["project", "seq"], **only("outcome IS NULL"))
    op.create_index("ix_gw_runs_unsettled", "gw_runs", ["plan"], unique=True, **only("outcome IS NULL"))


def downgrade() -> None:
    for table in (
        "gw_runs",
        "gw_side_topics",
        "gw_scenes",
        "gw_plans",
        "gw_defaults",
        "gw_bindings",
        "gw_scopes",
        "gw_routes",
        "gw_projects",
        "gw_accounts",
    ):
        op.drop_table(table)
