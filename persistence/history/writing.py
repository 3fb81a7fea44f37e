"""Checks new entries, and puts them at the end of a conversation."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Executable, case, literal, null, select

from persistence.core import payloads
from persistence.core.clock import instant
from persistence.core.inputs import Id, choice, identifier, optional_identifier, words
from persistence.core.scope import encode_lane
from persistence.core.statements import Blob, Int, Statement, Str
from persistence.core.transaction import Transaction
from persistence.dialects.base import Database
from persistence.dialects.link import Row
from persistence.errors import Unreadable
from persistence.history.reading import ABOUT, ITEM
from persistence.history.records import Delivery, HistoryEntry, NewEntry
from persistence.history.tables import FREE, ConversationRow, HistoryRow
from persistence.messaging.tables import key_space


class Draft(NamedTuple):
    """An entry that has passed every check. `origin` is its conversation and number, if it was stored before."""

    item: bytes
    about: bytes | None
    role: str | None
    at: int | None
    message: str | None
    delivery: Delivery | None
    exchange: object = None
    origin: tuple[str, int] | None = None


def draft(
    item: object,
    sender: Id | None = None,
    role: Id | None = None,
    at: datetime | None = None,
    message: Id | None = None,
    media: object = None,
    delivery: Delivery | None = None,
) -> Draft:
    if sender is not None:
        sender = words(sender, "sender") if isinstance(sender, str) else identifier(sender, "sender")
    return Draft(
        payloads.encode(item),
        None if sender is None and media is None else payloads.encode([sender, media]),
        optional_identifier(role, "role"),
        None if at is None else instant(at, "at"),
        optional_identifier(message, "message"),
        None if delivery is None else choice(delivery, "delivery", Delivery),
    )


def draft_of(given: object) -> Draft:
    """From a bare item, a `NewEntry` or an entry that was read."""
    if not isinstance(given, NewEntry | HistoryEntry):
        return draft(given)
    one = draft(given.item, given.sender, given.role, given.at, given.message, given.media, given.delivery)
    if isinstance(given, NewEntry):
        return one._replace(exchange=optional_identifier(given.exchange, "exchange"))
    if given.unreadable:
        raise Unreadable(f"History entry {given.seq} is damaged, so it cannot be written again. Leave it out.")
    name = encode_lane(given.conversation)
    return one._replace(exchange=(name, given.exchange), origin=(name, given.seq))


def message_space(name: str, sent: bool) -> str:
    return key_space("history", "sent" if sent else "received", name, None)


def lock(tx: Transaction, name: str) -> int:
    """Returns the revision, which is 0 until the first write."""
    return int(tx.rows(_advance, name, 0, 0)[0][0])


def raise_revision(tx: Transaction, name: str) -> None:
    tx.rows(_advance, name, 1, 0)


def unheard(tx: Transaction, name: str, drafts: Sequence[Draft], replacing: bool = False) -> list[Draft]:
    """Without those that a locked conversation has, or had and consumed. The window does not count if `replacing`."""
    keys = [one.message and (one.message, message_space(name, one.delivery is not None)) for one in drafts]
    found = tx.rows_each(find_messages, list({key for key in keys if key}))
    known = {(message, space) for message, space, shard, _ in found if not replacing or shard != FREE}
    again = [one.origin[1] for one in drafts if one.origin and one.origin[0] == name and not one.message]
    taken = {(name, seq) for (seq,) in tx.rows(_taken, name, min(again))} if again else set()
    new = []
    for one, key in zip(drafts, keys, strict=True):
        if key not in known and one.origin not in taken:
            new.append(one)
            if key:
                known.add(key)
    return new


def add(tx: Transaction, name: str, drafts: Sequence[Draft]) -> list[Row]:
    """Raise the revision and store them all. Returns their rows, as they are read."""
    now, seal, rows = tx.now(), tx.sealer.seal, []
    [(_, last)] = tx.rows(_advance, name, 1, len(drafts))
    exchange, label = 0, None
    for seq, one in enumerate(drafts, last - len(drafts) + 1):
        if one.exchange is None or one.exchange != label:
            exchange, label = seq, one.exchange
        about = one.about and seal(one.about, ABOUT.at(name, str(seq)))
        item = seal(one.item, ITEM.at(name, str(seq)))
        rows.append(
            (seq, exchange, one.message, one.delivery, one.role, now if one.at is None else one.at, about, item)
        )
    tx.send_each(_insert, rows, name, message_space(name, False), message_space(name, True))
    return rows


@Statement
def _advance(db: Database, name: Str, step: Int, count: Int) -> Executable:
    c = ConversationRow
    insert = db.insert(c).values(name=name, revision=step, last_seq=count)
    sums = {"revision": c.revision + step, "last_seq": c.last_seq + count}
    return insert.on_conflict_do_update(index_elements=["name"], set_=sums).returning(c.revision, c.last_seq)


@Statement
def _insert(
    db: Database, seq: Int, exchange: Int, message: Str, delivery: Str, role: Str, at: Int, about: Blob, item: Blob,
    name: Str, received: Str, sent: Str,
) -> Executable:  # fmt: skip
    space = case((message.is_(None), null()), (delivery.is_(None), received), else_=sent)
    values = {"seq": seq, "conversation": name, "shard": literal(FREE), "exchange": exchange, "message": message}
    values |= {"message_space": space, "delivery": delivery, "role": role, "created_at": at}
    return db.insert_each(HistoryRow, {**values, "about": about, "item": item})


@Statement
def find_messages(message: Str, space: Str) -> Executable:
    h = HistoryRow
    return select(h.message, h.message_space, h.shard, h.seq).where(h.message == message, h.message_space == space)


@Statement
def _taken(name: Str, least: Int) -> Executable:
    h = HistoryRow
    return select(h.seq).where(h.conversation == name, h.shard > FREE, h.seq >= least)
