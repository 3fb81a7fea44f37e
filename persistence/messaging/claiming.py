"""Chooses the lanes that have waited longest, and leases the messages at their fronts."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Executable, Select, false, func, select, update

from persistence.core.clock import new_id
from persistence.core.scope import decode_lane
from persistence.core.statements import Int, Statement, Str
from persistence.errors import KeyUnavailable, Unreadable
from persistence.messaging import leases
from persistence.messaging.lanes import PAYLOAD, PROGRESS, Lane, Lanes, select_lanes
from persistence.messaging.records import Claim, Place, Reason
from persistence.messaging.tables import LaneRow, MessageRow

# A message whose lease has run out this often may be what kills its worker.
SUSPECT_LAPSES = 2
_KEY_WAIT = 10_000_000
# One claim does a bounded amount of tidying; the next claim or `maintain` goes on with it.
_MOST_TIDIED = 1000


class _Front(NamedTuple):
    lane_id: int
    seq: int
    id: str
    key: str | None
    sender: str
    size: int
    expires_at: int | None
    attempts: int
    lapses: int
    uncertain: bool
    progress: bytes | None
    payload: bytes


@dataclass(slots=True)
class Claiming:
    """One call of `claim`. A worker says in `idle` whether it runs nothing else, and gets suspects only then."""

    lanes: Lanes
    consumer: str
    lease: int
    per_lane: int
    holder: str | None
    now: int
    idle: bool | None = None

    def take(self, limit: int) -> list[list[Claim]]:
        """A run of messages from each of up to `limit` lanes."""
        lanes, runs, token = self.lanes, [], new_id()
        promote_scheduled(lanes, self.now, _MOST_TIDIED)
        passed: set[int] = set()
        tidied = 0
        while len(runs) < limit and tidied < _MOST_TIDIED:
            wanted = limit - len(runs)
            ready = lanes.load(_ready, lanes.queue, self.consumer, self.now, wanted + len(passed))
            ready = [lane for lane in ready if lane.id not in passed][:wanted]
            for lane in ready:
                if lane.token is not None:
                    leases.lapse(lanes, lane, self.now)
            fronts, leased, halt = self._fronts(ready), [], False
            for lane in ready:
                front = fronts[lane.id]
                if self.idle is not None and front and front[0].lapses >= SUSPECT_LAPSES:
                    if self.idle and not runs:
                        halt = True
                    elif lane.ready_at is not None and self.now - lane.ready_at > self.lease:
                        halt = True  # It has waited long for a quiet moment, so let the worker run dry.
                        break
                    else:
                        passed.add(lane.id)
                        continue
                if run := self._open(lane, front, token):
                    runs.append(run)
                    leased.append((lane.id, run[0].place.seq, run[-1].place.seq))
                if halt:
                    break
            lanes.tx.send_each(_lease, leased, token, self.now + self.lease, self.holder)
            if (halt and (runs or not self.idle)) or len(leased) == len(ready):
                break
            tidied += len(ready) - len(leased)
        return runs

    def _fronts(self, ready: list[Lane]) -> dict[int, list[_Front]]:
        tx, count = self.lanes.tx, self.per_lane
        fronts: dict[int, list[_Front]] = defaultdict(list)
        for row in sorted(tx.rows_each(_numbered, [(lane.id, lane.head) for lane in ready], count)):
            fronts[row[0]].append(_Front(*row))
        for lane in ready:
            if len(fronts[lane.id]) < min(count, lane.depth):  # Some numbers are gone from the line.
                fronts[lane.id] = [_Front(*row) for row in tx.rows(_first, lane.id, lane.head, count)]
        return fronts

    def _open(self, lane: Lane, front: list[_Front], token: str) -> list[Claim]:
        """The claims on a lane's front. What can never be delivered becomes a dead letter on the way."""
        lanes, opened = self.lanes, []
        tx, last_chance = lanes.tx, max(1, lanes.policy.max_attempts - 1)
        for message in front:
            # In a run, a message might die for its neighbour's fault.
            alone = message.lapses >= SUSPECT_LAPSES or message.attempts >= last_chance
            if opened and alone:
                break
            fault: Reason = "expired"
            if message.expires_at is None or message.expires_at > self.now:
                row = lanes.queue, lane.consumer, lane.name, message.id
                try:
                    payload = tx.open_value(message.payload, PAYLOAD.at(*row))
                    progress = None if message.progress is None else tx.open_value(message.progress, PROGRESS.at(*row))
                except Unreadable:
                    fault = "unreadable"
                except KeyUnavailable:
                    if not opened:
                        lane.ready(self.now + _KEY_WAIT)
                        lanes.save([lane])
                    break
                else:
                    opened.append((message, payload, progress))
                    if alone:
                        break
                    continue
            if opened:
                break
            lanes.bury(lane, lanes.lock_message(lane, message.id), fault, self.now)
            lanes.save([lane])
        name = decode_lane(lane.name)
        following = [message.seq for message, _, _ in opened[1:]]
        return [
            Claim(
                id=m.id,
                lane=name,
                queue=lanes.queue,
                consumer=lane.consumer,
                key=m.key,
                sender=m.sender or None,
                payload=payload,
                progress=progress,
                attempts=m.attempts + 1,
                lapses=m.lapses,
                uncertain=m.uncertain,
                token=token,
                place=Place(lane.id, m.seq, next_seq or m.seq + 1, m.size, self.lease),
            )
            for (m, payload, progress), next_seq in zip(opened, [*following, 0], strict=False)
        ]


def promote_scheduled(lanes: Lanes, now: int, limit: int) -> int:
    """Let the messages whose time has come join their lanes."""
    due = [(lane, message) for lane, message in lanes.lock_due(_due, now, limit) if message.state == "scheduled"]
    for lane, message in due:
        lanes.line_up(lane, message, now)
    lanes.save(lane for lane, _ in due)
    return len(due)


def next_due(lanes: Lanes, consumer: str) -> int | None:
    """When a claim may next find something."""
    [times] = lanes.tx.rows(_next_due, lanes.queue, consumer)
    return min((time for time in times if time is not None), default=None)


def select_due(queue: Any, state: str, now: Any, limit: Any) -> Select[Any]:
    """The messages in a state whose `due_at` has passed. It locks their lanes, and skips locked ones."""
    due = select(MessageRow.id, MessageRow.lane_id).join(LaneRow)
    due = due.where(MessageRow.queue == queue, MessageRow.state == state, MessageRow.due_at <= now)
    return due.order_by(MessageRow.due_at).limit(limit).with_for_update(of=LaneRow, key_share=True, skip_locked=True)


@Statement
def _due(queue: Str, now: Int, limit: Int) -> Executable:
    return select_due(queue, "scheduled", now, limit).order_by(MessageRow.id)


def _running(queue: Any, consumer: Any) -> list[Any]:
    return [LaneRow.queue == queue, LaneRow.consumer == consumer, LaneRow.paused == false()]


@Statement
def _ready(queue: Str, consumer: Str, now: Int, limit: Int) -> Executable:
    ready = select_lanes().where(*_running(queue, consumer), LaneRow.ready_at <= now)
    longest_first = ready.order_by(LaneRow.ready_at, LaneRow.turn).limit(limit)
    return longest_first.with_for_update(key_share=True, skip_locked=True)


@Statement
def _next_due(queue: Str, consumer: Str) -> Executable:
    lane = select(func.min(LaneRow.ready_at)).where(*_running(queue, consumer), LaneRow.ready_at.is_not(None))
    scheduled = select(func.min(MessageRow.due_at)).where(
        MessageRow.queue == queue, MessageRow.state == "scheduled", MessageRow.due_at.is_not(None)
    )
    return select(lane.scalar_subquery(), scheduled.scalar_subquery())


def _select_front(lane_id: Any, head: Any) -> Select[Any]:
    m = MessageRow
    return select(
        *(m.lane_id, m.seq, m.id, m.key, m.sender, m.size, m.due_at),
        *(m.attempts, m.lapses, m.uncertain, m.progress, m.payload),
    ).where(m.lane_id == lane_id, m.seq >= head, m.state == "queued")


@Statement
def _numbered(lane_id: Int, head: Int, count: Int) -> Executable:
    return _select_front(lane_id, head).where(MessageRow.seq < head + count)


@Statement
def _first(lane_id: Int, head: Int, count: Int) -> Executable:
    return _select_front(lane_id, head).order_by(MessageRow.seq).limit(count)


@Statement
def _lease(lane_id: Int, head: Int, leased_to: Int, token: Str, until: Int, holder: Str) -> Executable:
    lease = {"head": head, "leased_to": leased_to, "token": token, "ready_at": until, "holder": holder}
    return update(LaneRow).where(LaneRow.id == lane_id).values(lease)
