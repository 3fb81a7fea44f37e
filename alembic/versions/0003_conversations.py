"""The turn journal and history."""

import sqlalchemy as sa
from alembic import op

from persistence.dialects.ddl import Identifier, Serial, only

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "gw_conversations",
        sa.Column("name", Identifier, nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("last_id", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_gw_conversations")),
    )
    op.create_table(
        "gw_provider_sessions",
        sa.Column("session", Identifier, nullable=False),
        sa.Column("namespace", Identifier, nullable=False),
        sa.Column("runtime", Identifier, nullable=False),
        sa.Column("lineage", Identifier, nullable=False),
        sa.Column("provider", Identifier, nullable=False),
        sa.Column("provider_session", Identifier, nullable=False),
        sa.Column("agent", Identifier),
        sa.Column("model", Identifier),
        sa.Column("effort", Identifier),
        sa.Column("profile", Identifier),
        sa.Column("folder", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("session", "namespace", name=op.f("pk_gw_provider_sessions")),
    )
    op.create_table(
        "gw_runtimes",
        sa.Column("name", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("generation", Identifier),
        sa.CheckConstraint("(state = 'clear') = (generation IS NULL)", name=op.f("ck_gw_runtimes_holder")),
        sa.CheckConstraint(
            "state = 'clear' OR state = 'active' OR state = 'quarantined'", name=op.f("ck_gw_runtimes_state")
        ),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_gw_runtimes")),
    )
    op.create_table(
        "gw_dispatches",
        sa.Column("seq", Serial, nullable=False),
        sa.Column("id", Identifier, nullable=False),
        sa.Column("app", Identifier),
        sa.Column("chat", Identifier, nullable=False),
        sa.Column("runtime", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("session", Identifier),
        sa.Column("generation", Identifier),
        sa.Column("linked", Identifier),
        sa.Column("lane", Identifier),
        sa.Column("inbox_id", Identifier),
        sa.Column("consumer", Identifier),
        sa.Column("token", Identifier),
        sa.Column("unsettled_seq", sa.BigInteger()),
        sa.Column("reconciled", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("forget_at", sa.BigInteger()),
        sa.CheckConstraint("(state = 'chosen') = (generation IS NULL)", name=op.f("ck_gw_dispatches_reservation")),
        sa.CheckConstraint(
            "state = 'chosen' OR state = 'reserved' OR state = 'steered' OR state = 'queued' OR state = 'settled'"
            " OR state = 'failed' OR state = 'interrupted' OR state = 'ambiguous' OR state = 'cancelled'",
            name=op.f("ck_gw_dispatches_state"),
        ),
        sa.ForeignKeyConstraint(["runtime"], ["gw_runtimes.name"], name=op.f("fk_gw_dispatches_runtime")),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gw_dispatches")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_dispatches_id")),
    )
    op.create_index("ix_gw_dispatches_forget_at", "gw_dispatches", ["forget_at"], **only("forget_at IS NOT NULL"))
    op.create_index(
        "ix_gw_dispatches_unsettled", "gw_dispatches", ["unsettled_seq"], **only("unsettled_seq IS NOT NULL")
    )
    op.create_table(
        "gw_generations",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("runtime", Identifier, nullable=False),
        sa.Column("session", Identifier, nullable=False),
        sa.Column("thread", Identifier),
        sa.Column("host", Identifier, nullable=False),
        sa.Column("boot", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("forget_at", sa.BigInteger()),
        sa.CheckConstraint(
            "state = 'created' OR state = 'active' OR state = 'stopped' OR state = 'retired' OR state = 'contained'",
            name=op.f("ck_gw_generations_state"),
        ),
        sa.ForeignKeyConstraint(["runtime"], ["gw_runtimes.name"], name=op.f("fk_gw_generations_runtime")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_gw_generations")),
    )
    op.create_index("ix_gw_generations_forget_at", "gw_generations", ["forget_at"], **only("forget_at IS NOT NULL"))
    op.create_table(
        "gw_history",
        sa.Column("conversation", Identifier, nullable=False),
        sa.Column("shard", Identifier, nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("id", sa.BigInteger(), nullable=False),
        sa.Column("message", Identifier),
        sa.Column("message_space", Identifier),
        sa.Column("delivery", Identifier),
        sa.Column("role", Identifier),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("forget_at", sa.BigInteger()),
        sa.Column("about", sa.LargeBinary()),
        sa.Column("item", sa.LargeBinary()),
        sa.CheckConstraint(
            "(item IS NULL) = (forget_at IS NOT NULL) AND (item IS NOT NULL OR shard <> '')",
            name=op.f("ck_gw_history_item"),
        ),
        sa.CheckConstraint(
            "delivery IS NULL OR delivery = 'pushed' OR delivery = 'acked'", name=op.f("ck_gw_history_delivery")
        ),
        sa.CheckConstraint("(message IS NULL) = (message_space IS NULL)", name=op.f("ck_gw_history_message")),
        sa.ForeignKeyConstraint(["conversation"], ["gw_conversations.name"], name=op.f("fk_gw_history_conversation")),
        sa.PrimaryKeyConstraint("conversation", "shard", "seq", "id", name=op.f("pk_gw_history")),
    )
    op.create_index("ix_gw_history_forget_at", "gw_history", ["forget_at"], **only("forget_at IS NOT NULL"))
    op.create_index(
        "ix_gw_history_message", "gw_history", ["message", "message_space"], unique=True, **only("message IS NOT NULL")
    )
    op.create_table(
        "gw_attempts",
        sa.Column("seq", Serial, nullable=False),
        sa.Column("id", Identifier, nullable=False),
        sa.Column("runtime", Identifier, nullable=False),
        sa.Column("generation", Identifier, nullable=False),
        sa.Column("source", Identifier),
        sa.Column("method", Identifier, nullable=False),
        sa.Column("steers", Identifier),
        sa.Column("client_message", Identifier),
        sa.Column("thread", Identifier),
        sa.Column("turn", Identifier),
        sa.Column("lineage", Identifier),
        sa.Column("delivery", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("outcome", Identifier),
        sa.Column("retry", Identifier),
        sa.Column("checkpoints", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("parked_at", sa.BigInteger()),
        sa.Column("forget_at", sa.BigInteger()),
        sa.CheckConstraint(
            "(delivery = 'prepared') = (state = 'prepared' OR state = 'cancelled')", name=op.f("ck_gw_attempts_written")
        ),
        sa.CheckConstraint("(method = 'steer') = (steers IS NOT NULL)", name=op.f("ck_gw_attempts_steer")),
        sa.CheckConstraint(
            "delivery = 'prepared' OR delivery = 'write_attempted' OR delivery = 'response_seen'",
            name=op.f("ck_gw_attempts_delivery"),
        ),
        sa.CheckConstraint(
            "method = 'start' OR method = 'steer' OR method = 'queue'", name=op.f("ck_gw_attempts_method")
        ),
        sa.CheckConstraint("state <> 'settled' OR outcome IS NOT NULL", name=op.f("ck_gw_attempts_outcome")),
        sa.CheckConstraint(
            "state = 'prepared' OR state = 'ambiguous' OR state = 'active' OR state = 'awaiting_delivery' OR "
            "state = 'settled' OR state = 'cancelled'",
            name=op.f("ck_gw_attempts_state"),
        ),
        sa.ForeignKeyConstraint(["generation"], ["gw_generations.id"], name=op.f("fk_gw_attempts_generation")),
        sa.ForeignKeyConstraint(
            ["source"], ["gw_dispatches.id"], name=op.f("fk_gw_attempts_source"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gw_attempts")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_attempts_id")),
    )
    op.create_index("ix_gw_attempts_forget_at", "gw_attempts", ["forget_at"], **only("forget_at IS NOT NULL"))
    op.create_index("ix_gw_attempts_generation", "gw_attempts", ["generation", "state"])
    op.create_index("ix_gw_attempts_parked", "gw_attempts", ["parked_at"], **only("parked_at IS NOT NULL"))
    op.create_index("ix_gw_attempts_source", "gw_attempts", ["source"], **only("source IS NOT NULL"))
    op.create_index("ix_gw_attempts_steers", "gw_attempts", ["steers"], **only("steers IS NOT NULL"))
    op.create_table(
        "gw_checkpoints",
        sa.Column("attempt", Identifier, nullable=False),
        sa.Column("item", Identifier, nullable=False),
        sa.Column("kind", Identifier, nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("method", Identifier),
        sa.Column("source", Identifier),
        sa.Column("client_message", Identifier),
        sa.Column("thread", Identifier),
        sa.Column("turn", Identifier),
        sa.Column("outcome", Identifier),
        sa.Column("reason", Identifier),
        sa.Column("actor", Identifier),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("details", sa.LargeBinary()),
        sa.ForeignKeyConstraint(
            ["attempt"], ["gw_attempts.id"], name=op.f("fk_gw_checkpoints_attempt"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("attempt", "item", "kind", name=op.f("pk_gw_checkpoints")),
    )


def downgrade() -> None:
    for table in (
        "gw_checkpoints",
        "gw_attempts",
        "gw_history",
        "gw_generations",
        "gw_dispatches",
        "gw_runtimes",
        "gw_provider_sessions",
        "gw_conversations",
    ):
        op.drop_table(table)
