"""Puts new messages into lanes."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypedDict

from sqlalchemy import Executable, case, func, select

from persistence.core import payloads
from persistence.core.clock import duration, instant, ticks
from persistence.core.inputs import Id, identifier, optional_identifier
from persistence.core.scope import LaneName, encode_lane
from persistence.core.statements import Blob, Bool, Int, Statement, Str
from persistence.dialects.base import Database
from persistence.messaging.caps import enforce_caps
from persistence.messaging.lanes import PAYLOAD, Lanes, shown_state
from persistence.messaging.records import Receipt
from persistence.messaging.tables import UNIQUE_KEY, UNIQUE_LANE, LaneRow, MessageRow, key_space, lane_named


class Options(TypedDict, total=False):
    """How a message is treated.

    sender: part of the key, for platforms where senders choose their own ids.
    not_before: wait outside the lane until then.
    ttl: how long the message may wait once it is due, instead of the queue's default.
    held: wait outside the lane until approved.
    at_most_once: become a dead letter rather than come back uncertain.
    """

    sender: Id | None
    not_before: datetime | None
    ttl: timedelta | None
    held: bool
    at_most_once: bool


class Draft(NamedTuple):
    """A message that has passed every check."""

    id: str
    lane: str
    key: str | None
    data: bytes


class Terms(NamedTuple):
    """What the messages of one call have in common, in the order that the insert takes it."""

    sender: str | None
    state: str
    now: int
    not_before: int | None
    ttl: int | None
    due_at: int | None
    at_most_once: bool
    addressed: bool


def draft(lanes: Lanes, lane: LaneName, payload: object, key: Id | None = None) -> Draft:
    key = None if key is None else identifier(key, "key")
    return Draft(lanes.tx.context.new_id(), encode_lane(lane), key, payloads.encode(payload))


def terms(
    lanes: Lanes,
    addressed: bool,
    /,
    *,
    sender: Id | None = None,
    not_before: datetime | None = None,
    ttl: timedelta | None = None,
    held: bool = False,
    at_most_once: bool = False,
) -> Terms:
    policy, now = lanes.policy, lanes.tx.now()
    start = None if not_before is None else instant(not_before, "not_before")
    lifetime = _span(policy.ttl if ttl is None else ttl)
    if held:
        state, wait = "held", _span(ttl or policy.hold_ttl)
    elif start is not None and start > now:
        state, wait = "scheduled", start - now
    else:
        state, wait = "queued", lifetime
    due_at = None if wait is None else now + wait
    return Terms(
        optional_identifier(sender, "sender"), state, now, start, lifetime, due_at, bool(at_most_once), bool(addressed)
    )


def _span(ttl: timedelta | None) -> int | None:
    return None if ttl is None else duration(ttl, "ttl")


def put(lanes: Lanes, consumer: str, drafts: Sequence[Draft], common: Terms) -> list[Receipt]:
    policy = lanes.policy
    if not (policy.max_lane_messages or policy.max_lane_bytes or policy.max_messages or policy.max_bytes):
        return _store(lanes, consumer, drafts, common)
    # Counted afterwards, so that a repeated key gets its receipt even from a full queue.
    with lanes.tx.savepoint():
        receipts = _store(lanes, consumer, drafts, common)
        new = [(one.lane, one.id) for one, receipt in zip(drafts, receipts, strict=True) if receipt.created]
        if new:
            enforce_caps(lanes, consumer, new, common.now)
    return receipts


def _store(lanes: Lanes, consumer: str, drafts: Sequence[Draft], common: Terms) -> list[Receipt]:
    """Make room in the lanes, which locks them, and insert. Repeated keys are rare, and undone afterwards."""
    tx, queue, state, turn = lanes.tx, lanes.queue, common.state, ticks()
    totals: dict[str, list[Any]] = {}
    for _, lane, _, data in drafts:
        if total := totals.get(lane):
            total[1] += 1
            total[2] += len(data)
        else:
            totals[lane] = [lane, 1, len(data), turn + len(totals)]
    growth = sorted(map(tuple, totals.values()))
    tx.send_each(_grow, growth, queue, consumer, state, common.now)

    seal, rows, keys = tx.sealer.seal, [], set()
    for message_id, lane, key, data in drafts:
        total = totals[lane]
        total[1] -= 1
        space = key and key_space(queue, consumer, lane, common.sender)
        if key is not None:
            if (key, space) in keys:
                continue
            keys.add((key, space))
        sealed = seal(data, PAYLOAD.at(queue, consumer, lane, message_id))
        rows.append((message_id, lane, total[1], key or "", space or "", sealed, len(data)))
    inserted = tx.change_each(_insert_unless_repeated if keys else _insert, rows, queue, consumer, *common)
    if inserted and state != "held":
        lanes.wake(consumer)
    if inserted == len(drafts):
        return [Receipt.trusted({"id": one[0], "created": True, "state": state}) for one in drafts]
    return _undo_repeats(lanes, consumer, drafts, common, some_are_new=inserted > 0)


def _undo_repeats(
    lanes: Lanes, consumer: str, drafts: Sequence[Draft], common: Terms, some_are_new: bool
) -> list[Receipt]:
    keys = list({(one.lane, one.key) for one in drafts if one.key is not None})
    spaces = [(key, key_space(lanes.queue, consumer, lane, common.sender)) for lane, key in keys]
    found = lanes.tx.rows_each(find_keys, spaces)
    originals = {(lane, key): (id_, shown_state(*rest)) for lane, key, id_, *rest in found}
    locked = lanes.lock((lane, consumer) for lane, _ in keys)
    receipts: list[Receipt | None] = []
    for one in drafts:
        original = (one.id, common.state) if one.key is None else originals.get((one.lane, one.key))
        created = some_are_new and original is not None and original[0] == one.id
        if not created:
            lane = locked[one.lane, consumer]
            lane.size -= len(one.data)
            lane.depth -= common.state == "queued"
            lane.outside -= common.state != "queued"
        receipts.append(original and Receipt.trusted({"id": original[0], "created": created, "state": original[1]}))
    lanes.save(locked.values())
    # With no original, retention forgot the key between the two statements: the message is new after all.
    return [receipt or _store(lanes, consumer, [one], common)[0] for one, receipt in zip(drafts, receipts, strict=True)]


@Statement
def _grow(
    db: Database, name: Str, count: Int, size: Int, turn: Int, queue: Str, consumer: Str, state: Str, now: Int
) -> Executable:
    depth = case((state == "queued", count), else_=0)
    values = {"name": name, "consumer": consumer, "queue": queue, "tail": depth, "depth": depth}
    values |= {"outside": count - depth, "size": size, "ready_at": case((state == "queued", now)), "turn": turn}
    insert = db.insert_each(LaneRow, values)
    new = insert.excluded
    return insert.on_conflict_do_update(
        index_elements=UNIQUE_LANE,
        set_={
            "tail": LaneRow.tail + new.depth,
            "depth": LaneRow.depth + new.depth,
            "outside": LaneRow.outside + new.outside,
            "size": LaneRow.size + new.size,
            "ready_at": func.coalesce(LaneRow.ready_at, new.ready_at),
            "turn": case((LaneRow.ready_at.is_(None), new.turn), else_=LaneRow.turn),
        },
    )


def _inserting(unless_repeated: bool) -> Statement:
    """Looking out for a conflict costs PostgreSQL a third more, so messages without keys do not."""

    @Statement
    def insert(
        db: Database, message_id: Str, lane: Str, behind: Int, key: Str, space: Str, payload: Blob, size: Int,
        queue: Str, consumer: Str, sender: Str, state: Str, now: Int, not_before: Int, ttl: Int, due_at: Int,
        at_most_once: Bool, addressed: Bool,
    ) -> Executable:  # fmt: skip
        values: dict[str, Any] = {"id": message_id}
        values |= {"consumer": LaneRow.consumer, "queue": LaneRow.queue, "lane": LaneRow.name}
        values |= {"lane_id": LaneRow.id, "seq": case((state == "queued", LaneRow.tail - behind)), "state": state}
        values |= {"sender": sender, "key": func.nullif(key, ""), "key_space": func.nullif(space, "")}
        values |= {"payload": payload, "size": size}
        values |= {"created_at": now, "not_before": not_before, "ttl": ttl, "due_at": due_at}
        values |= {"at_most_once": at_most_once, "addressed": addressed, "unapproved": state == "held"}
        rows = db.insert_each(MessageRow, values, *lane_named(lane, consumer, queue))
        if unless_repeated:
            return rows.on_conflict_do_nothing(index_elements=UNIQUE_KEY, index_where=MessageRow.key.is_not(None))
        return rows

    return insert


_insert, _insert_unless_repeated = _inserting(False), _inserting(True)


@Statement
def find_keys(key: Str, space: Str) -> Executable:
    m = MessageRow
    leased_to = select(LaneRow.leased_to).where(LaneRow.id == m.lane_id).scalar_subquery()
    return select(m.lane, m.key, m.id, m.state, m.seq, leased_to).where(m.key == key, m.key_space == space)
