"""Groups, admission, holds, the two logs and the vault."""

import sqlalchemy as sa
from alembic import op

from persistence.dialects.ddl import Identifier, Serial, only

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "gw_audit",
        sa.Column("decision", Identifier, nullable=False),
        sa.Column("by_human", sa.Boolean(), nullable=False),
        sa.Column("reason", sa.LargeBinary()),
        sa.Column("arrival", Serial, nullable=False),
        sa.Column("seq", sa.BigInteger()),
        sa.Column("token", Identifier, nullable=False),
        sa.Column("pool", Identifier, nullable=False),
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("sender", Identifier, nullable=False),
        sa.Column("direction", Identifier, nullable=False),
        sa.Column("message_id", Identifier),
        sa.Column("kind", Identifier),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.CheckConstraint(
            "direction = 'in' OR direction = 'out' OR direction = 'local'", name=op.f("ck_gw_audit_direction")
        ),
        sa.CheckConstraint("size >= 0", name=op.f("ck_gw_audit_size")),
        sa.PrimaryKeyConstraint("arrival", name=op.f("pk_gw_audit")),
        sa.UniqueConstraint("seq", name=op.f("uq_gw_audit_seq")),
    )
    op.create_index("ix_gw_audit_created_at", "gw_audit", ["created_at"], **only("seq IS NOT NULL"))
    op.create_index("ix_gw_audit_group", "gw_audit", ["group_id", "seq"], **only("seq IS NOT NULL"))
    op.create_index("ix_gw_audit_sender", "gw_audit", ["sender", "group_id", "pool", "seq"], **only("seq IS NOT NULL"))
    op.create_table(
        "gw_audit_gaps",
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("sender", Identifier, nullable=False),
        sa.Column("decision", Identifier, nullable=False),
        sa.Column("rows", sa.BigInteger(), nullable=False),
        sa.Column("first_at", sa.BigInteger(), nullable=False),
        sa.Column("last_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("group_id", "sender", "decision", name=op.f("pk_gw_audit_gaps")),
    )
    op.create_index("ix_gw_audit_gaps_last_at", "gw_audit_gaps", ["last_at"])
    op.create_table(
        "gw_groups",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("status", Identifier, nullable=False),
        sa.Column("origin", Identifier),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("committed_at", sa.BigInteger()),
        sa.Column("messages_since_commit", sa.BigInteger(), nullable=False),
        sa.Column("floor_holder", Identifier),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("out_of_sync_reason", sa.LargeBinary()),
        sa.Column("settings", sa.LargeBinary(), nullable=False),
        sa.CheckConstraint(
            "epoch >= 0 AND messages_since_commit >= 0 AND revision > 0", name=op.f("ck_gw_groups_numbers")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_gw_groups")),
    )
    op.create_table(
        "gw_invites",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("max_uses", sa.BigInteger(), nullable=False),
        sa.Column("uses", sa.BigInteger(), nullable=False),
        sa.Column("revoked", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("forget_at", sa.BigInteger(), nullable=False),
        sa.Column("secret", sa.LargeBinary()),
        sa.CheckConstraint("NOT revoked OR secret IS NULL", name=op.f("ck_gw_invites_secret")),
        sa.CheckConstraint("uses >= 0 AND uses <= max_uses", name=op.f("ck_gw_invites_uses")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_gw_invites")),
    )
    op.create_index("ix_gw_invites_forget_at", "gw_invites", ["forget_at"])
    op.create_index("ix_gw_invites_group", "gw_invites", ["group_id"])
    op.create_table(
        "gw_join_requests",
        sa.Column("seq", Serial, nullable=False),
        sa.Column("id", Identifier, nullable=False),
        sa.Column("gate", Identifier, nullable=False),
        sa.Column("identity", Identifier, nullable=False),
        sa.Column("key_package", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("forget_at", sa.BigInteger(), nullable=False),
        sa.Column("body", sa.LargeBinary()),
        sa.CheckConstraint(
            "state = 'pending' OR state = 'approving' OR body IS NULL", name=op.f("ck_gw_join_requests_body")
        ),
        sa.CheckConstraint(
            "state = 'pending' OR state = 'approving' OR state = 'approved' OR state = 'rejected' OR state = 'lapsed'",
            name=op.f("ck_gw_join_requests_state"),
        ),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gw_join_requests")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_join_requests_id")),
    )
    op.create_index("ix_gw_join_requests_expires_at", "gw_join_requests", ["expires_at"], **only("state = 'pending'"))
    op.create_index("ix_gw_join_requests_forget_at", "gw_join_requests", ["forget_at"])
    op.create_index("ix_gw_join_requests_gate", "gw_join_requests", ["gate", "state"])
    op.create_index("ix_gw_join_requests_identity", "gw_join_requests", ["identity", "state"])
    op.create_index("ix_gw_join_requests_key_package", "gw_join_requests", ["key_package", "seq"])
    op.create_index(
        "ix_gw_join_requests_open_key_package",
        "gw_join_requests",
        ["key_package"],
        unique=True,
        **only("state = 'pending' OR state = 'approving'"),
    )
    op.create_index("ix_gw_join_requests_state", "gw_join_requests", ["state", "seq"])
    op.create_table(
        "gw_knocks",
        sa.Column("group_id", Identifier),
        sa.Column("note", sa.LargeBinary()),
        sa.Column("name", sa.LargeBinary()),
        sa.Column("secret", sa.LargeBinary()),
        sa.Column("seq", Serial, nullable=False),
        sa.Column("id", Identifier, nullable=False),
        sa.Column("gate", Identifier, nullable=False),
        sa.Column("identity", Identifier, nullable=False),
        sa.Column("key_package", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("forget_at", sa.BigInteger(), nullable=False),
        sa.Column("body", sa.LargeBinary()),
        sa.CheckConstraint("(state = 'approved') = (group_id IS NOT NULL)", name=op.f("ck_gw_knocks_group")),
        sa.CheckConstraint("state = 'pending' OR note IS NULL", name=op.f("ck_gw_knocks_note")),
        sa.CheckConstraint(
            "state = 'pending' OR state = 'approving' OR (name IS NULL AND secret IS NULL)",
            name=op.f("ck_gw_knocks_secret"),
        ),
        sa.CheckConstraint("state = 'pending' OR state = 'approving' OR body IS NULL", name=op.f("ck_gw_knocks_body")),
        sa.CheckConstraint(
            "state = 'pending' OR state = 'approving' OR state = 'approved' OR state = 'rejected' OR state = 'lapsed'",
            name=op.f("ck_gw_knocks_state"),
        ),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gw_knocks")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_knocks_id")),
    )
    op.create_index("ix_gw_knocks_expires_at", "gw_knocks", ["expires_at"], **only("state = 'pending'"))
    op.create_index("ix_gw_knocks_forget_at", "gw_knocks", ["forget_at"])
    op.create_index("ix_gw_knocks_gate", "gw_knocks", ["gate", "state"])
    op.create_index("ix_gw_knocks_identity", "gw_knocks", ["identity", "state"])
    op.create_index("ix_gw_knocks_key_package", "gw_knocks", ["key_package", "seq"])
    op.create_index(
        "ix_gw_knocks_open_key_package",
        "gw_knocks",
        ["key_package"],
        unique=True,
        **only("state = 'pending' OR state = 'approving'"),
    )
    op.create_index("ix_gw_knocks_state", "gw_knocks", ["state", "seq"])
    op.create_table(
        "gw_listings",
        sa.Column("directory", Identifier, nullable=False),
        sa.Column("name", Identifier, nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("renew_at", sa.BigInteger()),
        sa.Column("retry_at", sa.BigInteger()),
        sa.Column("published", sa.LargeBinary()),
        sa.Column("pending", sa.LargeBinary()),
        sa.Column("token", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("directory", "name", name=op.f("pk_gw_listings")),
    )
    op.create_table(
        "gw_log_shares",
        sa.Column("path", Identifier, nullable=False),
        sa.Column("parent", Identifier, nullable=False),
        sa.Column("rows", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("idle", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("path", name=op.f("pk_gw_log_shares")),
    )
    op.create_index("ix_gw_log_shares_empty", "gw_log_shares", ["rows"], **only("rows = 0"))
    op.create_index("ix_gw_log_shares_rows", "gw_log_shares", ["parent", "rows", "idle"])
    op.create_index("ix_gw_log_shares_size", "gw_log_shares", ["parent", "size", "idle"], **only("size > 0"))
    op.create_table(
        "gw_seen_listings",
        sa.Column("directory", Identifier, nullable=False),
        sa.Column("name", Identifier, nullable=False),
        sa.Column("identity", Identifier),
        sa.Column("issued_at", sa.BigInteger()),
        sa.Column("knocked", sa.Boolean(), nullable=False),
        sa.Column("position", sa.BigInteger()),
        sa.CheckConstraint("(identity IS NULL) = (issued_at IS NULL)", name=op.f("ck_gw_seen_listings_mark")),
        sa.PrimaryKeyConstraint("directory", "name", name=op.f("pk_gw_seen_listings")),
    )
    op.create_index("ix_gw_seen_listings_position", "gw_seen_listings", ["position"], **only("position IS NOT NULL"))
    op.create_table(
        "gw_sent_knocks",
        sa.Column("seq", Serial, nullable=False),
        sa.Column("id", Identifier, nullable=False),
        sa.Column("directory", Identifier, nullable=False),
        sa.Column("name", Identifier, nullable=False),
        sa.Column("door", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("group_id", Identifier),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("forget_at", sa.BigInteger(), nullable=False),
        sa.Column("secret", sa.LargeBinary()),
        sa.CheckConstraint("(state = 'joined') = (group_id IS NOT NULL)", name=op.f("ck_gw_sent_knocks_group")),
        sa.CheckConstraint(
            "state = 'queued' OR state = 'sent' OR secret IS NULL", name=op.f("ck_gw_sent_knocks_secret")
        ),
        sa.CheckConstraint(
            "state = 'queued' OR state = 'sent' OR state = 'joined' OR state = 'lapsed' OR state = 'failed'",
            name=op.f("ck_gw_sent_knocks_state"),
        ),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gw_sent_knocks")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_sent_knocks_id")),
    )
    op.create_index("ix_gw_sent_knocks_created_at", "gw_sent_knocks", ["created_at"])
    op.create_index(
        "ix_gw_sent_knocks_expires_at", "gw_sent_knocks", ["expires_at"], **only("state = 'queued' OR state = 'sent'")
    )
    op.create_index("ix_gw_sent_knocks_forget_at", "gw_sent_knocks", ["forget_at"])
    op.create_table(
        "gw_transcript",
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.Column("arrival", Serial, nullable=False),
        sa.Column("seq", sa.BigInteger()),
        sa.Column("token", Identifier, nullable=False),
        sa.Column("pool", Identifier, nullable=False),
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("sender", Identifier, nullable=False),
        sa.Column("direction", Identifier, nullable=False),
        sa.Column("message_id", Identifier),
        sa.Column("kind", Identifier),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.CheckConstraint(
            "direction = 'in' OR direction = 'out' OR direction = 'local'", name=op.f("ck_gw_transcript_direction")
        ),
        sa.CheckConstraint("size >= 0", name=op.f("ck_gw_transcript_size")),
        sa.PrimaryKeyConstraint("arrival", name=op.f("pk_gw_transcript")),
        sa.UniqueConstraint("seq", name=op.f("uq_gw_transcript_seq")),
    )
    op.create_index("ix_gw_transcript_created_at", "gw_transcript", ["created_at"], **only("seq IS NOT NULL"))
    op.create_index("ix_gw_transcript_group", "gw_transcript", ["group_id", "seq"], **only("seq IS NOT NULL"))
    op.create_index(
        "ix_gw_transcript_sender", "gw_transcript", ["sender", "group_id", "pool", "seq"], **only("seq IS NOT NULL")
    )
    op.create_table(
        "gw_vault",
        sa.Column("path", Identifier, nullable=False),
        sa.Column("category", Identifier, nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger()),
        sa.Column("value", sa.LargeBinary(), nullable=False),
        sa.CheckConstraint("version > 0", name=op.f("ck_gw_vault_version")),
        sa.PrimaryKeyConstraint("path", name=op.f("pk_gw_vault")),
    )
    op.create_index("ix_gw_vault_expires_at", "gw_vault", ["category", "expires_at"], **only("expires_at IS NOT NULL"))
    op.create_index("ix_gw_vault_order", "gw_vault", ["category", "seq"])
    op.create_table(
        "gw_agent_tasks",
        sa.Column("task", Identifier, nullable=False),
        sa.Column("agent", Identifier, nullable=False),
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("identity", Identifier, nullable=False),
        sa.Column("request_id", Identifier),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("forget_at", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["group_id"], ["gw_groups.id"], name=op.f("fk_gw_agent_tasks_group_id")),
        sa.PrimaryKeyConstraint("task", "agent", name=op.f("pk_gw_agent_tasks")),
    )
    op.create_index("ix_gw_agent_tasks_forget_at", "gw_agent_tasks", ["forget_at"])
    op.create_index("ix_gw_agent_tasks_requester", "gw_agent_tasks", ["group_id", "identity", "position"])
    op.create_table(
        "gw_answered_commitments",
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("peer", Identifier, nullable=False),
        sa.Column("commitment_id", Identifier, nullable=False),
        sa.Column("answer", sa.LargeBinary()),
        sa.ForeignKeyConstraint(["group_id"], ["gw_groups.id"], name=op.f("fk_gw_answered_commitments_group_id")),
        sa.PrimaryKeyConstraint("group_id", "epoch", "peer", "commitment_id", name=op.f("pk_gw_answered_commitments")),
    )
    op.create_table(
        "gw_doors",
        sa.Column("id", Identifier, nullable=False),
        sa.Column("directory", Identifier, nullable=False),
        sa.Column("name", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("forget_at", sa.BigInteger(), nullable=False),
        sa.Column("secret", sa.LargeBinary()),
        sa.CheckConstraint("state <> 'closed' OR secret IS NULL", name=op.f("ck_gw_doors_secret")),
        sa.CheckConstraint(
            "state = 'registering' OR state = 'open' OR state = 'closed'", name=op.f("ck_gw_doors_state")
        ),
        sa.ForeignKeyConstraint(
            ["directory", "name"], ["gw_listings.directory", "gw_listings.name"], name=op.f("fk_gw_doors_directory")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_gw_doors")),
    )
    op.create_index("ix_gw_doors_forget_at", "gw_doors", ["forget_at"])
    op.create_index("ix_gw_doors_listing", "gw_doors", ["directory", "name"])
    op.create_table(
        "gw_floor_writes",
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("counter", sa.BigInteger(), nullable=False),
        sa.Column("sender", Identifier, nullable=False),
        sa.Column("instance", Identifier, nullable=False),
        sa.Column("value", sa.LargeBinary()),
        sa.ForeignKeyConstraint(["group_id"], ["gw_groups.id"], name=op.f("fk_gw_floor_writes_group_id")),
        sa.PrimaryKeyConstraint("group_id", "epoch", "counter", "sender", "instance", name=op.f("pk_gw_floor_writes")),
    )
    op.create_table(
        "gw_holds",
        sa.Column("seq", Serial, nullable=False),
        sa.Column("id", Identifier, nullable=False),
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("direction", Identifier, nullable=False),
        sa.Column("identity", Identifier, nullable=False),
        sa.Column("instance", Identifier),
        sa.Column("task", Identifier),
        sa.Column("key", Identifier),
        sa.Column("kind", Identifier),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("forget_at", sa.BigInteger()),
        sa.Column("preview", sa.LargeBinary()),
        sa.CheckConstraint("(state = 'pending') = (forget_at IS NULL)", name=op.f("ck_gw_holds_decided")),
        sa.CheckConstraint("(state = 'pending') = (preview IS NOT NULL)", name=op.f("ck_gw_holds_preview")),
        sa.CheckConstraint("direction = 'in' OR direction = 'out'", name=op.f("ck_gw_holds_direction")),
        sa.CheckConstraint(
            "state = 'pending' OR state = 'approved' OR state = 'rejected' OR state = 'cancelled' OR state = 'expired'",
            name=op.f("ck_gw_holds_state"),
        ),
        sa.ForeignKeyConstraint(["group_id"], ["gw_groups.id"], name=op.f("fk_gw_holds_group_id")),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gw_holds")),
        sa.UniqueConstraint("id", name=op.f("uq_gw_holds_id")),
    )
    op.create_index("ix_gw_holds_expires_at", "gw_holds", ["expires_at"], **only("forget_at IS NULL"))
    op.create_index("ix_gw_holds_forget_at", "gw_holds", ["forget_at"], **only("forget_at IS NOT NULL"))
    op.create_index("ix_gw_holds_group", "gw_holds", ["group_id", "state", "seq"])
    op.create_index("ix_gw_holds_pending", "gw_holds", ["seq"], **only("forget_at IS NULL"))
    op.create_table(
        "gw_listed_peers",
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("identity", Identifier, nullable=False),
        sa.Column("directory", Identifier, nullable=False),
        sa.Column("name", Identifier, nullable=False),
        sa.Column("owner_state", Identifier),
        sa.Column("hash", Identifier),
        sa.ForeignKeyConstraint(["group_id"], ["gw_groups.id"], name=op.f("fk_gw_listed_peers_group_id")),
        sa.PrimaryKeyConstraint("group_id", name=op.f("pk_gw_listed_peers")),
    )
    op.create_index("ix_gw_listed_peers_listing", "gw_listed_peers", ["directory", "name"])
    op.create_table(
        "gw_members",
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("identity", Identifier, nullable=False),
        sa.Column("role", Identifier, nullable=False),
        sa.Column("instances", Identifier, nullable=False),
        sa.Column("verified_epoch", sa.BigInteger()),
        sa.Column("display_name", sa.LargeBinary()),
        sa.Column("card", sa.LargeBinary()),
        sa.ForeignKeyConstraint(["group_id"], ["gw_groups.id"], name=op.f("fk_gw_members_group_id")),
        sa.PrimaryKeyConstraint("group_id", "identity", name=op.f("pk_gw_members")),
    )
    op.create_table(
        "gw_own_commitments",
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("peer", Identifier, nullable=False),
        sa.Column("message_id", Identifier),
        sa.Column("secret", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["group_id"], ["gw_groups.id"], name=op.f("fk_gw_own_commitments_group_id")),
        sa.PrimaryKeyConstraint("group_id", "epoch", "peer", name=op.f("pk_gw_own_commitments")),
    )
    op.create_table(
        "gw_task_grants",
        sa.Column("group_id", Identifier, nullable=False),
        sa.Column("sender", Identifier, nullable=False),
        sa.Column("task", Identifier, nullable=False),
        sa.Column("state", Identifier, nullable=False),
        sa.Column("forget_at", sa.BigInteger()),
        sa.CheckConstraint("(state = 'pending') = (forget_at IS NULL)", name=op.f("ck_gw_task_grants_decided")),
        sa.CheckConstraint(
            "state = 'pending' OR state = 'approved' OR state = 'rejected'", name=op.f("ck_gw_task_grants_state")
        ),
        sa.ForeignKeyConstraint(["group_id"], ["gw_groups.id"], name=op.f("fk_gw_task_grants_group_id")),
        sa.PrimaryKeyConstraint("group_id", "sender", "task", name=op.f("pk_gw_task_grants")),
    )
    op.create_index("ix_gw_task_grants_forget_at", "gw_task_grants", ["forget_at"], **only("forget_at IS NOT NULL"))


def downgrade() -> None:
    for table in (
        "gw_task_grants",
        "gw_own_commitments",
        "gw_members",
        "gw_listed_peers",
        "gw_holds",
        "gw_floor_writes",
        "gw_doors",
        "gw_answered_commitments",
        "gw_agent_tasks",
        "gw_vault",
        "gw_transcript",
        "gw_sent_knocks",
        "gw_seen_listings",
        "gw_log_shares",
        "gw_listings",
        "gw_knocks",
        "gw_join_requests",
        "gw_invites",
        "gw_groups",
        "gw_audit_gaps",
        "gw_audit",
    ):
        op.drop_table(table)
