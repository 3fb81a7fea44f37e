"""What was said in each conversation."""

from collections.abc import Iterable
from datetime import datetime
from operator import attrgetter

from sqlalchemy import Executable, delete, update

from persistence.core.inputs import LARGEST_NUMBER, Id, identifier, many, number
from persistence.core.paging import Page
from persistence.core.revisions import check_revision, required
from persistence.core.scope import LaneName, decode_lane, encode_lane
from persistence.core.statements import Statement, Str
from persistence.errors import InvalidInput
from persistence.history import reading, writing
from persistence.history.records import Delivery, HistoryEntry, NewEntry
from persistence.history.tables import CONVERSATIONS, FREE, HISTORY, HistoryRow
from persistence.history.writing import Draft
from persistence.messaging.lanes import Lanes
from persistence.messaging.records import DEFAULT_CONSUMER

_as_read = attrgetter(*reading.COLUMNS)


class History:
    """A method that takes several entries takes bare items, `NewEntry` values, and entries that were read."""

    def __init__(self, shards: Lanes) -> None:
        self._tx = shards.tx
        self._shards = shards

    def append(
        self,
        conversation: LaneName,
        item: object,
        *,
        sender: Id | None = None,
        role: Id | None = None,
        at: datetime | None = None,
        message: Id | None = None,
        media: object = None,
        delivery: Delivery | None = None,
    ) -> HistoryEntry | None:
        """Returns None if the conversation has had this message id. A reply that was sent has a `delivery`."""
        if isinstance(item, NewEntry | HistoryEntry):
            raise InvalidInput("append takes a bare item and keywords. Pass whole entries to extend.")
        added = self._add(conversation, [writing.draft(item, sender, role, at, message, media, delivery)])
        return added[0] if added else None

    def extend(self, conversation: LaneName, entries: Iterable[object]) -> list[HistoryEntry]:
        """Append several, and return those that were new."""
        return self._add(conversation, _drafts(entries))

    def append_exchange(self, conversation: LaneName, entries: Iterable[object]) -> list[HistoryEntry]:
        """Append entries that no window may split, such as a tool call and its result."""
        return self._add(conversation, [one._replace(exchange=True) for one in _drafts(entries)])

    def window(self, conversation: LaneName, limit: int | None = 50) -> list[HistoryEntry]:
        """The newest entries, oldest first. An exchange that does not fit is left out, unless it is the newest."""
        tx, name = self._tx, _name(conversation)
        rows = reading.newest(tx, name, FREE, LARGEST_NUMBER if limit is None else number(limit, "limit", least=0))
        if rows and (cut := rows[0][1]) < rows[0][0]:
            rows = [row for row in rows if row[1] != cut] or reading.newest(tx, name, FREE, LARGEST_NUMBER, cut)
        return reading.entries(tx, name, rows)

    def page(self, conversation: LaneName, *, limit: int = 50, cursor: str | None = None) -> Page[HistoryEntry]:
        """Newest first."""
        tx, name = self._tx, _name(conversation)
        where = HistoryRow.conversation == name, HistoryRow.shard == FREE
        return HISTORY.page(
            tx, where, ["seq"], limit, cursor, lambda row: reading.entries(tx, name, [_as_read(row)])[0]
        )

    def conversations(self, *, limit: int = 50, cursor: str | None = None) -> Page[LaneName]:
        """All that were ever written to, also the empty ones."""
        return CONVERSATIONS.page(self._tx, [], ["name"], limit, cursor, lambda row: decode_lane(row.name))

    def revision(self, conversation: LaneName) -> int:
        """Every change to what a window can show raises it. Read it before the entries, or in the same read unit."""
        row = CONVERSATIONS.find(self._tx, name=_name(conversation))
        return row.revision if row else 0

    def mark_acked(self, conversation: LaneName, message: Id) -> bool:
        """The platform has confirmed a pushed reply. Returns False if there is no such reply to mark."""
        tx, name, key = self._tx, _name(conversation), identifier(message, "message")
        writing.lock(tx, name)
        if changed := tx.change(_mark_acked, key, writing.message_space(name, True)) > 0:
            writing.raise_revision(tx, name)
        return changed

    def replace(self, conversation: LaneName, entries: Iterable[object], *, expected_revision: int) -> int:
        """Put these in the place of all entries that no shard owns. Returns the new revision."""
        tx, name, drafts = self._tx, _name(conversation), _drafts(entries)
        with tx.savepoint():
            revision = writing.lock(tx, name)
            check_revision("The conversation", required(expected_revision), revision)
            drafts = writing.unheard(tx, name, drafts, replacing=True)
            if self._holds(name, drafts):
                return revision
            HISTORY.delete(tx, conversation=name, shard=FREE)
            writing.add(tx, name, drafts)
        return revision + 1

    def pop(self, conversation: LaneName) -> HistoryEntry | None:
        """Remove the last entry and return it."""
        tx, name = self._tx, _name(conversation)
        writing.lock(tx, name)
        for last in reading.entries(tx, name, reading.newest(tx, name, FREE, 1)):
            HISTORY.delete(tx, conversation=name, shard=FREE, seq=last.seq)
            writing.raise_revision(tx, name)
            return last
        return None

    def clear(self, conversation: LaneName) -> None:
        """Remove every entry, those of shards too, and cancel the shards that nobody has leased."""
        tx, name, shards = self._tx, _name(conversation), self._shards
        writing.lock(tx, name)
        [lane] = shards.lock([(name, DEFAULT_CONSUMER)]).values()
        if tx.change(_delete_unconsumed, name):
            writing.raise_revision(tx, name)
        for shard in shards.pending(lane):
            if lane.state_of(shard) != "leased":
                shards.close(lane, shard, "cancelled", tx.now())
        shards.save([lane])

    def _add(self, conversation: LaneName, drafts: list[Draft]) -> list[HistoryEntry]:
        tx, name = self._tx, _name(conversation)
        tx.check(writing=True)
        if any(one.message or one.origin for one in drafts):
            writing.lock(tx, name)
            drafts = writing.unheard(tx, name, drafts)
        return reading.entries(tx, name, writing.add(tx, name, drafts)) if drafts else []

    def _holds(self, name: str, drafts: list[Draft]) -> bool:
        """Whether the window has just these. One that is given without a time may have any."""
        old = reading.entries(self._tx, name, reading.newest(self._tx, name, FREE, len(drafts) + 1))
        if len(old) != len(drafts) or any(entry.unreadable for entry in old):
            return False
        before = None
        for entry, new in zip(old, drafts, strict=True):
            stored, joined = writing.draft_of(entry), new.exchange is not None and new.exchange == before
            same = stored._replace(at=None if new.at is None else stored.at, exchange=new.exchange, origin=new.origin)
            if same != new or joined != (entry.exchange < entry.seq):
                return False
            before = new.exchange
        return True


def _name(conversation: LaneName) -> str:
    return encode_lane(conversation, "conversation")


def _drafts(entries: Iterable[object]) -> list[Draft]:
    return [writing.draft_of(one) for one in many(entries, "entries")]


@Statement
def _mark_acked(message: Str, space: Str) -> Executable:
    h = HistoryRow
    return (
        update(h).where(h.message == message, h.message_space == space, h.delivery == "pushed").values(delivery="acked")
    )


@Statement
def _delete_unconsumed(name: Str) -> Executable:
    return delete(HistoryRow).where(HistoryRow.conversation == name, HistoryRow.forget_at.is_(None))
