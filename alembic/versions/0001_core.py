"""Keys, queues, dedup, state and events."""

import sqlalchemy as sa
from alembic import op

from persistence.dialects.ddl import Identifier, Serial, only

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "gw_counters",
        sa.Column("kind", Identifier, nullable=False),
        sa.Column("name", Identifier, nullable=False),
        sa.Column("value", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger()),
        sa.PrimaryKeyConstraint("kind", "name", name=op.f("pk_gw_counters")),
    )
    op.create_index("ix_gw_counters_expires_at", "gw_counters", ["expires_at"], **only("expires_at IS NOT NULL"))
    op.create_table(
        "gw_dedup",
        sa.Column("digest", Identifier, nullable=False),
        sa.Column("namespace", Identifier, nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("value", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_gw_dedup")),
    )
    op.create_index("ix_gw_dedup_expires_at", "gw_dedup", ["expires_at"])
    op.create_index("ix_gw_dedup_order", "gw_dedup", ["namespace", "seq"])
    op.create_table(
        "gw_event_consumers",
        sa.Column("name", Identifier, nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_gw_event_consumers")),
    )
    op.create_table(
        "gw_event_hidden_groups",
        sa.Column("group_id", Identifier, nullable=False),
        sa.PrimaryKeyConstraint("group_id", name=op.f("pk_gw_event_hidden_groups")),
    )
    op.create_table(
        "gw_events",
        sa.Column("arrival", Serial, nullable=False),
        sa.Column("id", Identifier, nullable=False),
        sa.Column("seq", sa.BigInteger()),
        sa.Column("agent_seq", sa.BigInteger()),
        sa.Column("type", Identifier, nullable=False),
        sa.Column("group_id", Identifier),
        sa.Column("human_only", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.CheckConstraint("NOT human_only OR agent_seq IS NULL", name=op.f("ck_gw_events_view")),
        sa.PrimaryKeyConstraint("arrival", name=op.f("pk_gw_events")),
        sa.UniqueConstraint("agent_seq", name=op.f("uq_gw_events_agent_seq")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_events_id")),
        sa.UniqueConstraint("seq", name=op.f("uq_gw_events_seq")),
    )
    op.create_index("ix_gw_events_created_at", "gw_events", ["created_at"])
    op.create_index(
        "ix_gw_events_withheld", "gw_events", ["group_id"], **only("agent_seq IS NULL AND group_id IS NOT NULL")
    )
    op.create_table(
        "gw_keys",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("check_value", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.CheckConstraint("state = 'active' OR state = 'closed' OR state = 'retired'", name=op.f("ck_gw_keys_state")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_gw_keys")),
    )
    op.create_table(
        "gw_lanes",
        sa.Column("id", Serial, nullable=False),
        sa.Column("queue", Identifier, nullable=False),
        sa.Column("consumer", Identifier, nullable=False),
        sa.Column("name", Identifier, nullable=False),
        sa.Column("head", sa.BigInteger(), server_default=sa.text("1"), nullable=False),
        sa.Column("tail", sa.BigInteger(), nullable=False),
        sa.Column("depth", sa.BigInteger(), nullable=False),
        sa.Column("outside", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("ready_at", sa.BigInteger()),
        sa.Column("turn", sa.BigInteger(), nullable=False),
        sa.Column("paused", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("token", Identifier),
        sa.Column("leased_to", sa.BigInteger()),
        sa.Column("holder", Identifier),
        sa.CheckConstraint("(ready_at IS NULL) = (depth = 0)", name=op.f("ck_gw_lanes_ready")),
        sa.CheckConstraint("(token IS NULL) = (leased_to IS NULL)", name=op.f("ck_gw_lanes_lease")),
        sa.CheckConstraint("depth >= 0 AND outside >= 0 AND size >= 0", name=op.f("ck_gw_lanes_totals")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_gw_lanes")),
        sa.UniqueConstraint("name", "consumer", "queue", name=op.f("uq_gw_lanes_name_consumer_queue")),
    )
    op.create_index(
        "ix_gw_lanes_ready",
        "gw_lanes",
        ["queue", "consumer", "paused", "ready_at", "turn"],
        **only("ready_at IS NOT NULL"),
    )
    op.create_table(
        "gw_revisions",
        sa.Column("revision", Identifier, nullable=False),
        sa.Column("checksum", Identifier, nullable=False),
        sa.PrimaryKeyConstraint("revision", name=op.f("pk_gw_revisions")),
    )
    op.create_table(
        "gw_secrets",
        sa.Column("name", Identifier, nullable=False),
        sa.Column("value", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_gw_secrets")),
    )
    op.create_table(
        "gw_state",
        sa.Column("key", Identifier, nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("value", sa.LargeBinary()),
        sa.CheckConstraint("revision > 0", name=op.f("ck_gw_state_revision")),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_gw_state")),
    )
    op.create_table(
        "gw_unacknowledged",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("lane", Identifier, nullable=False),
        sa.Column("sender", Identifier),
        sa.Column("key", Identifier),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_gw_unacknowledged")),
    )
    op.create_table(
        "gw_events_owed",
        sa.Column("consumer", Identifier, nullable=False),
        sa.Column("agent_seq", sa.BigInteger(), nullable=False),
        sa.Column("group_id", Identifier),
        sa.ForeignKeyConstraint(
            ["agent_seq"], ["gw_events.agent_seq"], name=op.f("fk_gw_events_owed_agent_seq"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["consumer"], ["gw_event_consumers.name"], name=op.f("fk_gw_events_owed_consumer"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("consumer", "agent_seq", name=op.f("pk_gw_events_owed")),
    )
    op.create_index("ix_gw_events_owed_event", "gw_events_owed", ["agent_seq"])
    op.create_index("ix_gw_events_owed_group", "gw_events_owed", ["consumer", "group_id", "agent_seq"])
    op.create_table(
        "gw_messages",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("consumer", Identifier, nullable=False),
        sa.Column("queue", Identifier, nullable=False),
        sa.Column("lane", Identifier, nullable=False),
        sa.Column("lane_id", Serial),
        sa.Column("seq", sa.BigInteger()),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("sender", Identifier),
        sa.Column("key", Identifier),
        sa.Column("key_space", Identifier),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("not_before", sa.BigInteger()),
        sa.Column("ttl", sa.BigInteger()),
        sa.Column("due_at", sa.BigInteger()),
        sa.Column("at_most_once", sa.Boolean(), nullable=False),
        sa.Column("addressed", sa.Boolean(), nullable=False),
        sa.Column("unapproved", sa.Boolean(), nullable=False),
        sa.Column("attempts", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("lapses", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("uncertain", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("reason", Identifier),
        sa.Column("error", sa.LargeBinary()),
        sa.Column("progress", sa.LargeBinary()),
        sa.Column("payload", sa.LargeBinary()),
        sa.CheckConstraint(
            "CASE WHEN state = 'queued' THEN (lane_id + seq) IS NOT NULL AND payload IS NOT NULL"
            " WHEN state = 'held' OR state = 'scheduled' THEN lane_id IS NOT NULL AND payload IS NOT NULL"
            " WHEN state = 'dead' THEN lane_id IS NULL AND reason IS NOT NULL"
            " WHEN state = 'acked' OR state = 'cancelled' OR state = 'dropped' OR state = 'discarded'"
            " THEN lane_id IS NULL AND payload IS NULL ELSE false END",
            name=op.f("ck_gw_messages_state"),
        ),
        sa.ForeignKeyConstraint(["lane_id"], ["gw_lanes.id"], name=op.f("fk_gw_messages_lane_id")),
        sa.PrimaryKeyConstraint("id", "consumer", name=op.f("pk_gw_messages")),
    )
    op.create_index(
        "ix_gw_messages_addressed",
        "gw_messages",
        ["queue", "id"],
        **only((sa.column("addressed") == sa.true()) & (sa.column("state") == "queued")),
    )
    op.create_index(
        "ix_gw_messages_aside",
        "gw_messages",
        ["queue", "state", "id"],
        **only("state = 'dead' OR state = 'held' OR state = 'scheduled'"),
    )
    op.create_index("ix_gw_messages_due", "gw_messages", ["queue", "state", "due_at"], **only("due_at IS NOT NULL"))
    op.create_index("ix_gw_messages_key", "gw_messages", ["key", "key_space"], unique=True, **only("key IS NOT NULL"))
    op.create_index(
        "ix_gw_messages_line", "gw_messages", ["lane_id", "seq"], unique=True, **only("lane_id IS NOT NULL")
    )


def downgrade() -> None:
    for table in (
        "gw_messages",
        "gw_events_owed",
        "gw_unacknowledged",
        "gw_state",
        "gw_secrets",
        "gw_revisions",
        "gw_lanes",
        "gw_keys",
        "gw_events",
        "gw_event_hidden_groups",
        "gw_event_consumers",
        "gw_dedup",
        "gw_counters",
    ):
        op.drop_table(table)
