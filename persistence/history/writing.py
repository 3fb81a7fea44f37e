"""Locks a conversation, and stores entries in it."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from sqlalchemy import Executable, case, literal, null, select

from persistence.core.statements import Blob, Int, Statement, Str, locking
from persistence.core.transaction import Transaction
from persistence.dialects.base import Database
from persistence.dialects.link import Row
from persistence.history.drafts import Draft, Exchange
from persistence.history.reading import ABOUT, ITEM
from persistence.history.tables import FREE, ConversationRow, HistoryRow
from persistence.messaging.tables import key_space


def message_space(name: str, sent: bool) -> str:
    return key_space("history", "sent" if sent else "received", name, None)


def lock(tx: Transaction, name: str) -> int:
    """Make the conversation if it is missing. Returns the revision, which is 0 until the first write."""
    return int(tx.rows(_advance, name, 0, 0)[0][0])


def lock_existing(tx: Transaction, names: Sequence[str], wait: bool = True) -> set[str]:
    """Those that exist; without `wait`, if no other transaction has locked them."""
    return {name for (name,) in tx.rows_each(_lock if wait else _lock_free, [(name,) for name in sorted(names)])}


def raise_revision(tx: Transaction, name: str) -> None:
    tx.rows(_advance, name, 1, 0)


def places(tx: Transaction, name: str) -> dict[int, list[int]]:
    """The ids in the window, by place."""
    found: dict[int, list[int]] = {}
    for seq, id_ in tx.rows(_places, name):
        found.setdefault(seq, []).append(id_)
    return found


def unheard(
    tx: Transaction, name: str, exchanges: Sequence[Exchange], replaced: Mapping[int, list[int]] = {}
) -> list[Exchange]:
    """Without the entries that a locked conversation has or has consumed. Those to be `replaced` do not count."""

    def identity(one: Draft) -> object:
        return (one.message, message_space(name, one.delivery is not None)) if one.message else one.id

    wanted = {identity(one) for exchange in exchanges for one in exchange}
    leaving = {id_ for ids in replaced.values() for id_ in ids}
    found = tx.rows_each(find_messages, [key for key in wanted if isinstance(key, tuple)])
    known: set[object] = {(message, space) for message, space, _, id_ in found if id_ not in leaving}
    if stale := {key for key in wanted if isinstance(key, int)} - leaving:
        known |= {id_ for (id_,) in tx.rows(_ids_from, name, min(stale))} - leaving
    new: list[Exchange] = []
    for exchange in exchanges:
        named = {identity(one) for one in exchange} - {None}
        if not named or named - known:  # Otherwise it is a repeat, also in its entries that have no id.
            new.append([])
            for one in exchange:
                if (key := identity(one)) not in known:
                    new[-1].append(one)
                    known.update({key} - {None})
    return new


def add(tx: Transaction, name: str, exchanges: Sequence[Exchange], replaced: Mapping[int, list[int]] = {}) -> list[Row]:
    """Raise the revision and store them all. Returns their rows, as they are read.

    They take the places of the `replaced` first, each its own if it can. So what a shard gives back fits in again.
    """
    now, seal, rows = tx.now(), tx.sealer.seal, []
    count = sum(map(len, exchanges))
    [(_, last)] = tx.rows(_advance, name, 1, count)
    free, seq, fresh = sorted(replaced), 0, last - count + 1
    for exchange in exchanges:
        ids: Sequence[int] = range(fresh, fresh := fresh + len(exchange))
        home = exchange[0].seq if exchange[0].seq in replaced else 0
        index = bisect_left(free, max(seq + 1, home or 0))
        seq = free[index] if index < len(free) else ids[0]
        if home and replaced[home] == [one.id for one in exchange]:
            ids = replaced[home]
        for id_, one in zip(ids, exchange, strict=True):
            about = one.about and seal(one.about, ABOUT.at(name, str(id_)))
            item = seal(one.item, ITEM.at(name, str(id_)))
            rows.append((seq, id_, one.message, one.delivery, one.role, now if one.at is None else one.at, about, item))
    tx.send_each(_insert, rows, name, message_space(name, False), message_space(name, True))
    return rows


@Statement
def _lock(name: Str) -> Executable:
    return locking(select(ConversationRow.name).where(ConversationRow.name == name))


@Statement
def _lock_free(name: Str) -> Executable:
    row = select(ConversationRow.name).where(ConversationRow.name == name)
    return locking(row, wait=False)


@Statement
def _advance(db: Database, name: Str, step: Int, count: Int) -> Executable:
    c = ConversationRow
    insert = db.insert(c).values(name=name, revision=step, last_id=count)
    sums = {"revision": c.revision + step, "last_id": c.last_id + count}
    return insert.on_conflict_do_update(index_elements=["name"], set_=sums).returning(c.revision, c.last_id)


@Statement
def _insert(
    db: Database, seq: Int, id_: Int, message: Str, delivery: Str, role: Str, at: Int, about: Blob, item: Blob,
    name: Str, received: Str, sent: Str,
) -> Executable:  # fmt: skip
    space = case((message.is_(None), null()), (delivery.is_(None), received), else_=sent)
    values = {"seq": seq, "conversation": name, "shard": literal(FREE), "id": id_, "message": message}
    values |= {"message_space": space, "delivery": delivery, "role": role, "created_at": at}
    return db.insert_each(HistoryRow, {**values, "about": about, "item": item})


@Statement
def find_messages(message: Str, space: Str) -> Executable:
    h = HistoryRow
    return select(h.message, h.message_space, h.seq, h.id).where(h.message == message, h.message_space == space)


@Statement
def _places(name: Str) -> Executable:
    h = HistoryRow
    return select(h.seq, h.id).where(h.conversation == name, h.shard == FREE).order_by(h.seq, h.id)


@Statement
def _ids_from(name: Str, least: Int) -> Executable:
    return select(HistoryRow.id).where(HistoryRow.conversation == name, HistoryRow.id >= least)
