"""Locks lanes, moves messages between states, and keeps each lane's totals true.

A change locks the lane, reads the messages afterwards (so that PostgreSQL shows their newest version),
changes both in memory and saves them. Several lanes are locked in the order of consumer and name.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from sqlalchemy import Executable, Select, case, delete, exists, null, select, update

from persistence.core.clock import duration, ticks
from persistence.core.retention import beyond_cap, some_rows
from persistence.core.scope import decode_lane
from persistence.core.signals import topic
from persistence.core.statements import Blob, Bool, Int, Statement, Str
from persistence.core.tables import Seal
from persistence.core.transaction import Transaction
from persistence.dialects.base import Database
from persistence.messaging.events import Events
from persistence.messaging.policies import EventPolicy, QueuePolicy
from persistence.messaging.records import Reason
from persistence.messaging.tables import LaneRow, MessageRow

PAYLOAD, PROGRESS, ERROR = Seal(MessageRow.payload), Seal(MessageRow.progress), Seal(MessageRow.error)

PENDING = ("queued", "held", "scheduled")
FINAL = ("acked", "cancelled", "dropped", "discarded")


@dataclass(slots=True)
class Lane:
    """A locked lane."""

    id: int
    consumer: str
    name: str
    head: int
    tail: int
    depth: int
    outside: int
    size: int
    ready_at: int | None
    turn: int
    token: str | None
    leased_to: int | None
    holder: str | None

    def ready(self, at: int) -> None:
        """Stand behind every lane that is ready by then."""
        self.ready_at, self.turn = at, ticks()

    def end_lease(self) -> None:
        self.token = self.leased_to = self.holder = None

    def state_of(self, message: "Stored") -> str:
        return shown_state(message.state, message.seq, self.leased_to)


@dataclass(slots=True)
class Stored:
    """A message of a locked lane, without its content."""

    id: str
    lane_id: int
    seq: int | None
    state: str
    key: str | None
    size: int
    not_before: int | None
    ttl: int | None
    due_at: int | None
    at_most_once: bool
    attempts: int
    lapses: int
    uncertain: bool
    reason: str | None
    error: bytes | None


def shown_state(state: str, seq: int | None, leased_to: int | None) -> str:
    leased = state == "queued" and seq is not None and leased_to is not None and seq <= leased_to
    return "leased" if leased else state


def select_lanes() -> Select[Any]:
    return select(*(getattr(LaneRow, field.name) for field in fields(Lane)))


def select_stored() -> Select[Any]:
    return select(*(getattr(MessageRow, field.name) for field in fields(Stored)))


class Lanes:
    """The lanes of one queue, within one unit of work."""

    def __init__(self, tx: Transaction, queue: str, policy: QueuePolicy, events: EventPolicy) -> None:
        self.tx = tx
        self.queue = queue
        self.policy = policy
        self._events = events

    def load(self, statement: Statement, *arguments: Any) -> list[Lane]:
        return [Lane(*row) for row in self.tx.rows(statement, *arguments)]

    def messages(self, statement: Statement, *arguments: Any) -> list[Stored]:
        return [Stored(*row) for row in self.tx.rows(statement, *arguments)]

    def lock(self, names: Iterable[tuple[str, str]]) -> dict[int, Lane]:
        """The lanes with these consumers and names, by id."""
        return {row[0]: Lane(*row) for row in self.tx.rows_each(_lock, sorted(set(names)), self.queue)}

    def lock_free(self, ids: Iterable[int]) -> dict[int, Lane]:
        """Those of these lanes that no other transaction has locked."""
        return {row[0]: Lane(*row) for row in self.tx.rows_each(_lock_free, [(id_,) for id_ in set(ids)])}

    def lock_copies(self, message_id: str, consumer: str | None) -> list[tuple[Lane, Stored]]:
        """A message's copy for one consumer, or for each."""
        lanes = self.lock(name for name in self.tx.rows(_homes, message_id, self.queue) if consumer in (None, name[0]))
        copies = self.tx.rows_each(_lock_message, [(message_id, lane_id) for lane_id in lanes])
        return [(lanes[row[1]], Stored(*row)) for row in copies]

    def lock_due(self, statement: Statement, now: int, limit: int) -> list[tuple[Lane, Stored]]:
        """The messages that a statement finds due, as far as their lanes are free."""
        found = self.tx.rows(statement, self.queue, now, limit)
        if not found:
            return []
        lanes = self.lock_free(lane_id for _, lane_id in found)
        fresh = {row[:2]: Stored(*row) for row in self.tx.rows_each(_lock_message, found)}
        due = (fresh[key] for key in found if key in fresh)
        return [(lanes[m.lane_id], m) for m in due if m.due_at is not None and m.due_at <= now]

    def lock_message(self, lane: Lane, message_id: str) -> Stored:
        return self.messages(_lock_message, message_id, lane.id)[0]

    def pending(self, lane: Lane) -> list[Stored]:
        return self.messages(_line, lane.id, lane.head, lane.tail) + self.messages(_outside, lane.id)

    def leased(self, lane: Lane) -> list[Stored]:
        return self.messages(_line, lane.id, lane.head, lane.leased_to)

    def save(self, lanes: Iterable[Lane]) -> None:
        rows = [
            (
                *(lane.id, lane.head, lane.tail, lane.depth, lane.outside, lane.size),
                *(lane.ready_at if lane.depth else None, lane.turn, lane.token, lane.leased_to, lane.holder),
            )
            for lane in {lane.id: lane for lane in lanes}.values()
        ]
        self.tx.send_each(_save, rows)

    def write(self, message: Stored, erase: bool = False) -> None:
        m = message
        row = m.id, m.lane_id, m.seq, m.state, m.due_at, m.attempts, m.lapses, m.uncertain, m.reason, m.error
        self.tx.send_each(_write, [(*row, erase)])

    def line_up(self, lane: Lane, message: Stored, now: int) -> None:
        """Put a message at its lane's tail, or outside it until its time has come."""
        if message.not_before is not None and message.not_before > now:
            self._move(lane, message, "scheduled", now)
            message.seq, message.due_at = None, message.not_before
        else:
            # A message's lifetime runs from when it was due, even if no process was there to see it.
            since = message.due_at if message.state == "scheduled" and message.due_at is not None else now
            if not lane.depth:
                lane.ready(now)
            self._move(lane, message, "queued", now)
            message.seq = lane.tail = lane.tail + 1
            message.due_at = None if message.ttl is None else since + message.ttl
        self.write(message)
        self.wake(lane.consumer)

    def close(self, lane: Lane, message: Stored, state: str, now: int) -> None:
        """End a message for good. Its content goes and its key stays."""
        self._move(lane, message, state, now)
        message.due_at, message.error = now + self.key_ttl, None
        self.write(message, erase=True)

    def bury(self, lane: Lane, message: Stored, reason: Reason, now: int) -> None:
        """Make a dead letter, and announce it."""
        self._move(lane, message, "dead", now)
        message.due_at, message.reason = now, reason
        self.write(message, erase=not self.policy.keep_dead_content and reason != "unreadable")
        about = {
            "queue": self.queue,
            "consumer": lane.consumer,
            "lane": decode_lane(lane.name),
            "id": message.id,
        }
        data = {**about, "key": message.key, "reason": reason, "attempts": message.attempts}
        Events(self.tx, self._events).append("message.dead", data)
        if self.policy.max_dead:
            step = partial(discard_excess, self.queue, self.policy, limit=1000)
            self.tx.commit.last_steps[f"{self.queue} dead letters"] = step

    def _move(self, lane: Lane, message: Stored, state: str, now: int) -> None:
        if message.state == "queued" and message.seq == lane.head:
            # The backoff was this message's, so the next one need not sit it out.
            lane.head += 1
            lane.ready(now)
            self.wake(lane.consumer)
        for counted, sign in ((message.state, -1), (state, 1)):
            if counted in PENDING:
                lane.size += sign * message.size
                if counted == "queued":
                    lane.depth += sign
                else:
                    lane.outside += sign
        message.state = state

    def set_paused(self, consumer: str, name: str, paused: bool) -> None:
        self.tx.change(_set_paused, self.queue, consumer, name, paused)
        if not paused:
            self.wake(consumer)
            self.remove_if_unused(self.lock([(consumer, name)]))

    def remove_if_unused(self, locked: Iterable[int]) -> None:
        self.tx.change_each(_remove_if_unused, [(lane_id,) for lane_id in locked])

    def wake(self, consumer: str) -> None:
        self.tx.commit.topics.add(topic(self.queue, consumer))

    @property
    def key_ttl(self) -> int:
        return duration(self.policy.key_ttl, "key_ttl")


def discard_excess(queue: str, policy: QueuePolicy, tx: Transaction, limit: int) -> int:
    forget_at = tx.now() + duration(policy.key_ttl, "key_ttl")
    return tx.change(_discard_excess, queue, policy.max_dead, forget_at, limit)


def discarding(forget_at: Any, limit: Any, *where: Any, order_by: Any) -> Executable:
    """Dead letters count in no lane's totals, so their lanes need no lock."""
    chosen = some_rows(MessageRow, limit, *where, order_by=order_by)
    erased = {"payload": null(), "progress": null(), "error": null()}
    return update(MessageRow).where(chosen).values(state="discarded", due_at=forget_at, **erased)


@Statement
def _discard_excess(queue: Str, cap: Int, forget_at: Int, limit: Int) -> Executable:
    excess = beyond_cap(MessageRow.id, cap, MessageRow.queue == queue, MessageRow.state == "dead")
    return discarding(forget_at, limit, *excess, order_by=MessageRow.id)


@Statement
def _lock(consumer: Str, name: Str, queue: Str) -> Executable:
    named = select_lanes().where(LaneRow.queue == queue, LaneRow.consumer == consumer, LaneRow.name == name)
    return named.order_by(LaneRow.consumer, LaneRow.name).with_for_update(of=LaneRow, key_share=True)


@Statement
def _lock_free(lane_id: Int) -> Executable:
    return select_lanes().where(LaneRow.id == lane_id).with_for_update(of=LaneRow, key_share=True, skip_locked=True)


@Statement
def _homes(message_id: Str, queue: Str) -> Executable:
    homes = select(LaneRow.consumer, LaneRow.name).join_from(MessageRow, LaneRow)
    return homes.where(MessageRow.id == message_id, MessageRow.queue == queue)


@Statement
def _lock_message(message_id: Str, lane_id: Int) -> Executable:
    one = select_stored().where(MessageRow.id == message_id, MessageRow.lane_id == lane_id)
    return one.with_for_update(of=MessageRow)


@Statement
def _line(lane_id: Int, first: Int, last: Int) -> Executable:
    stretch = select_stored().where(MessageRow.lane_id == lane_id, MessageRow.seq.between(first, last))
    return stretch.where(MessageRow.state == "queued").order_by(MessageRow.seq)


@Statement
def _outside(lane_id: Int) -> Executable:
    unnumbered = select_stored().where(MessageRow.lane_id == lane_id, MessageRow.seq.is_(None))
    return unnumbered.where(MessageRow.state.in_(PENDING))


@Statement
def _save(
    lane_id: Int, head: Int, tail: Int, depth: Int, outside: Int, size: Int,
    ready_at: Int, turn: Int, token: Str, leased_to: Int, holder: Str,
) -> Executable:  # fmt: skip
    return (
        update(LaneRow)
        .where(LaneRow.id == lane_id)
        .values(head=head, tail=tail, depth=depth, outside=outside, size=size)
        .values(ready_at=ready_at, turn=turn, token=token, leased_to=leased_to, holder=holder)
    )


@Statement
def _write(
    message_id: Str, lane_id: Int, seq: Int, state: Str, due_at: Int, attempts: Int,
    lapses: Int, uncertain: Bool, reason: Str, error: Blob, erase: Bool,
) -> Executable:  # fmt: skip
    return (
        update(MessageRow)
        .where(MessageRow.id == message_id, MessageRow.lane_id == lane_id)
        .values(seq=seq, state=state, due_at=due_at, attempts=attempts, lapses=lapses)
        .values(uncertain=uncertain, reason=reason, error=error)
        .values(payload=case((erase, null()), else_=MessageRow.payload))
        .values(progress=case((erase, null()), else_=MessageRow.progress))
    )


@Statement
def _set_paused(db: Database, queue: Str, consumer: Str, name: Str, paused: Bool) -> Executable:
    return (
        db.insert(LaneRow)
        .values(
            queue=queue,
            consumer=consumer,
            name=name,
            paused=paused,
            tail=0,
            depth=0,
            outside=0,
            size=0,
            turn=0,
        )
        .on_conflict_do_update(index_elements=["queue", "consumer", "name"], set_={"paused": paused})
    )


@Statement
def _remove_if_unused(lane_id: Int) -> Executable:
    used = exists().where(MessageRow.lane_id == LaneRow.id)
    return delete(LaneRow).where(LaneRow.id == lane_id, ~LaneRow.paused, ~used)
