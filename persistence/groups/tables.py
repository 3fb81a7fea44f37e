"""The tables of groups and of what hangs on them. Whoever changes any of these holds the group's row lock."""

from typing import get_args

from sqlalchemy import CheckConstraint, ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from persistence.core.inputs import Id, identifier
from persistence.core.rows import Rows
from persistence.core.tables import Base, clear, one_of, sealed
from persistence.core.transaction import Transaction
from persistence.dialects.ddl import Serial, only
from persistence.groups.records import GrantState, HoldState, Way


class GroupRow(Base):
    """Whether it is hidden is the event log's to know."""

    __tablename__ = "gw_groups"
    __table_args__ = (CheckConstraint("epoch >= 0 AND messages_since_commit >= 0 AND revision > 0", name="numbers"),)

    id: Mapped[str] = clear(primary_key=True)
    revision: Mapped[int]
    status: Mapped[str] = clear()
    origin: Mapped[str | None] = clear()
    epoch: Mapped[int]
    committed_at: Mapped[int | None]
    messages_since_commit: Mapped[int]
    floor_holder: Mapped[str | None] = clear()
    created_at: Mapped[int]
    # Set for as long as it is out of sync.
    out_of_sync_reason: Mapped[bytes | None] = sealed("id")
    settings: Mapped[bytes] = sealed("id")


class MemberRow(Base):
    __tablename__ = "gw_members"

    group_id: Mapped[str] = clear(ForeignKey(GroupRow.id), primary_key=True)
    identity: Mapped[str] = clear(primary_key=True)
    role: Mapped[str] = clear()
    # Sorted, and joined as the parts of a key are.
    instances: Mapped[str] = clear()
    verified_epoch: Mapped[int | None]
    display_name: Mapped[bytes | None] = sealed("group_id", "identity")
    card: Mapped[bytes | None] = sealed("group_id", "identity")


class AnswerRow(Base):
    """A peer's commitment that was answered."""

    __tablename__ = "gw_answered_commitments"

    group_id: Mapped[str] = clear(ForeignKey(GroupRow.id), primary_key=True)
    epoch: Mapped[int] = mapped_column(primary_key=True)
    peer: Mapped[str] = clear(primary_key=True)
    commitment_id: Mapped[str] = clear(primary_key=True)
    answer: Mapped[bytes | None] = sealed("group_id", "epoch", "peer", "commitment_id")


class CommitmentRow(Base):
    """An own commitment, until it is revealed."""

    __tablename__ = "gw_own_commitments"

    group_id: Mapped[str] = clear(ForeignKey(GroupRow.id), primary_key=True)
    epoch: Mapped[int] = mapped_column(primary_key=True)
    peer: Mapped[str] = clear(primary_key=True)
    # In the outbox.
    message_id: Mapped[str | None] = clear()
    secret: Mapped[bytes] = sealed("group_id", "epoch", "peer")


class FloorWriteRow(Base):
    __tablename__ = "gw_floor_writes"

    group_id: Mapped[str] = clear(ForeignKey(GroupRow.id), primary_key=True)
    epoch: Mapped[int] = mapped_column(primary_key=True)
    counter: Mapped[int] = mapped_column(primary_key=True)
    sender: Mapped[str] = clear(primary_key=True)
    instance: Mapped[str] = clear(primary_key=True)
    value: Mapped[bytes | None] = sealed("group_id", "epoch", "counter", "sender", "instance")


class HoldRow(Base):
    __tablename__ = "gw_holds"
    __table_args__ = (
        UniqueConstraint("id"),
        one_of("direction", *get_args(Way)),
        one_of("state", *get_args(HoldState)),
        CheckConstraint("(state = 'pending') = (preview IS NOT NULL)", name="preview"),
        CheckConstraint("(state = 'pending') = (forget_at IS NULL)", name="decided"),
        Index("ix_gw_holds_group", "group_id", "state", "seq"),
        # Not by the state, or PostgreSQL might read it whole for one group's pending holds.
        Index("ix_gw_holds_expires_at", "expires_at", **only("forget_at IS NULL")),
        Index("ix_gw_holds_pending", "seq", **only("forget_at IS NULL")),
        Index("ix_gw_holds_forget_at", "forget_at", **only("forget_at IS NOT NULL")),
    )

    seq: Mapped[int] = mapped_column(Serial, primary_key=True)
    # The message's, in the inbox or the outbox.
    id: Mapped[str] = clear()
    group_id: Mapped[str] = clear(ForeignKey(GroupRow.id))
    direction: Mapped[str] = clear()
    identity: Mapped[str] = clear()
    instance: Mapped[str | None] = clear()
    task: Mapped[str | None] = clear()
    key: Mapped[str | None] = clear()
    kind: Mapped[str | None] = clear()
    size: Mapped[int]
    state: Mapped[str] = clear()
    created_at: Mapped[int]
    expires_at: Mapped[int]
    forget_at: Mapped[int | None]
    preview: Mapped[bytes | None] = sealed("group_id", "id")


class GrantRow(Base):
    __tablename__ = "gw_task_grants"
    __table_args__ = (
        one_of("state", *get_args(GrantState)),
        CheckConstraint("(state = 'pending') = (forget_at IS NULL)", name="decided"),
        Index("ix_gw_task_grants_forget_at", "forget_at", **only("forget_at IS NOT NULL")),
    )

    group_id: Mapped[str] = clear(ForeignKey(GroupRow.id), primary_key=True)
    sender: Mapped[str] = clear(primary_key=True)
    task: Mapped[str] = clear(primary_key=True)
    state: Mapped[str] = clear()
    forget_at: Mapped[int | None]


class AgentTaskRow(Base):
    __tablename__ = "gw_agent_tasks"
    __table_args__ = (
        Index("ix_gw_agent_tasks_requester", "group_id", "identity", "position"),
        Index("ix_gw_agent_tasks_forget_at", "forget_at"),
    )

    task: Mapped[str] = clear(primary_key=True)
    agent: Mapped[str] = clear(primary_key=True)
    group_id: Mapped[str] = clear(ForeignKey(GroupRow.id))
    identity: Mapped[str] = clear()
    request_id: Mapped[str | None] = clear()
    # Among those of its requester.
    position: Mapped[int]
    forget_at: Mapped[int]


GROUPS = Rows(GroupRow, "group")
MEMBERS = Rows(MemberRow, "member")
ANSWERS = Rows(AnswerRow, "answered commitment")
COMMITMENTS = Rows(CommitmentRow, "unrevealed commitment")
FLOOR_WRITES = Rows(FloorWriteRow, "floor write")
HOLDS = Rows(HoldRow, "hold")
GRANTS = Rows(GrantRow, "task grant")
AGENT_TASKS = Rows(AgentTaskRow, "agent task")


def lock_group(tx: Transaction, group: Id) -> GroupRow:
    return GROUPS.get(tx, "exclusive", id=identifier(group, "group"))


def known_group(tx: Transaction, group: Id) -> GroupRow:
    return GROUPS.get(tx, id=identifier(group, "group"))
