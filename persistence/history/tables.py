"""The tables of conversations and their entries."""

from sqlalchemy import CheckConstraint, ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from persistence.core.rows import Rows
from persistence.core.tables import Base, clear, sealed
from persistence.dialects.ddl import only

# The shard of an entry that is in the window.
FREE = ""


class ConversationRow(Base):
    """Whoever changes the window holds this row's lock. It outlasts its entries, so no id comes twice."""

    __tablename__ = "gw_conversations"

    name: Mapped[str] = clear(primary_key=True)
    revision: Mapped[int]
    last_id: Mapped[int]


class HistoryRow(Base):
    """A consumed entry keeps its row, without content, until `forget_at`."""

    __tablename__ = "gw_history"
    __table_args__ = (
        CheckConstraint("(item IS NULL) = (forget_at IS NOT NULL) AND (item IS NOT NULL OR shard <> '')", name="item"),
        CheckConstraint("(message IS NULL) = (message_space IS NULL)", name="message"),
        CheckConstraint("delivery IS NULL OR delivery = 'pushed' OR delivery = 'acked'", name="delivery"),
        Index("ix_gw_history_message", "message", "message_space", unique=True, **only("message IS NOT NULL")),
        Index("ix_gw_history_forget_at", "forget_at", **only("forget_at IS NOT NULL")),
    )

    conversation: Mapped[str] = clear(ForeignKey(ConversationRow.name), primary_key=True)
    # The key of the shard that owns it. As part of the primary key, it keeps those entries out of a window's way.
    shard: Mapped[str] = clear(primary_key=True)
    # The place of its exchange. A compaction gives the places that it frees to new entries, but never the ids.
    seq: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[int] = mapped_column(primary_key=True)
    message: Mapped[str | None] = clear()
    # With a message id: a digest of the conversation, and of whether the message was received or sent.
    message_space: Mapped[str | None] = clear()
    delivery: Mapped[str | None] = clear()
    role: Mapped[str | None] = clear()
    created_at: Mapped[int]
    forget_at: Mapped[int | None]
    # The sender, who may be a name, and the media.
    about: Mapped[bytes | None] = sealed("conversation", "id")
    item: Mapped[bytes | None] = sealed("conversation", "id")


CONVERSATIONS = Rows(ConversationRow, "conversation")
HISTORY = Rows(HistoryRow, "history entry")
