"""The ways in which a lease goes on or ends. Each takes lanes that are locked already."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sqlalchemy import Executable, select, update

from persistence.core.clock import duration
from persistence.core.signals import topic
from persistence.core.statements import Blob, Int, Statement, Str, locking
from persistence.errors import StateConflict
from persistence.messaging.lanes import ERROR, PROGRESS, Lane, Lanes, Stored
from persistence.messaging.records import Claim
from persistence.messaging.tables import LaneRow, MessageRow


@dataclass(frozen=True, slots=True)
class Failure:
    """An attempt that failed. With no `delay`, the queue's backoff applies."""

    error: bytes  # As a payload, masked and cut.
    delay: int | None = None
    permanent: bool = False
    sent: bool = True

    def __repr__(self) -> str:
        return "Failure(...)"


def holds(lane: Lane | None, claim: Claim) -> bool:
    """Whether nobody has claimed or settled the message since. Time plays no part."""
    return lane is not None and lane.token == claim.token and claim.place.seq >= lane.head


def ack(lanes: Lanes, locked: Mapping[int, Lane], claims: Iterable[Claim], now: int) -> tuple[list[Claim], list[Lane]]:
    """Returns the claims that were lost, and the lanes whose lease has ended, for the caller to save.

    Nothing is written until all claims are known to be in order.
    """
    ended: list[Lane] = []
    lost, acked, begun = [], [], {}
    for claim in sorted(claims, key=lambda claim: claim.place.seq):
        lane_id, seq, next_seq, size, _, _ = claim.place
        lane = locked.get(lane_id)
        if lane is None or not holds(lane, claim):
            lost.append(claim)
            continue
        if seq != lane.head:
            raise StateConflict("A run is acked from its front. Ack the earlier claims of this lane first.")
        lane.head, lane.depth, lane.size = next_seq, lane.depth - 1, lane.size - size
        acked.append(claim)
        if seq == lane.leased_to:
            lane.end_lease()
            ended.append(lane)
        else:
            begun[lane_id] = lane
    lanes.write_acked(acked, now)
    if begun:
        lanes.save(lane for lane in begun.values() if lane.token)
    # Whoever acks is alive and claims again, so other processes need not all be woken.
    for consumer in {lane.consumer for lane in ended if lane.depth}:
        lanes.tx.commit.local_topics.add(topic(lanes.queue, consumer))
    return lost, ended


def renew(lanes: Lanes, locked: Iterable[Lane], until: int) -> None:
    lanes.tx.send_each(_renew, [(lane.id,) for lane in locked], until)


def release(lanes: Lanes, lane: Lane, claim: Claim, delay: int, now: int) -> None:
    if claim.place.seq > lane.head:  # The caller vouches for this member of the run, not for those before it.
        for message in lanes.leased(lane):
            if message.seq is not None and message.seq < claim.place.seq:
                _come_back(lanes, lane, message, True, now)
    _give_back(lanes, lane, now + delay)


def _give_back(lanes: Lanes, lane: Lane, ready_at: int) -> None:
    lane.end_lease()
    lane.ready(ready_at)
    lanes.save([lane])
    lanes.wake(lane.consumer)


def fail(lanes: Lanes, lane: Lane, claim: Claim, failure: Failure, now: int) -> None:
    """Only the failed member of a run is charged an attempt, but all of them may have taken effect."""
    error = lanes.tx.seal(failure.error, ERROR.at(lanes.queue, lane.consumer, lane.name, claim.id))
    ready_at = now
    for message in lanes.leased(lane):
        failed = message.seq == claim.place.seq
        sent = failure.sent or (message.seq or 0) < claim.place.seq
        if failed:
            message.attempts, message.error = message.attempts + 1, error
        if failed and failure.permanent:
            message.uncertain |= failure.sent
            lanes.bury(lane, message, "permanent", now)
        elif _come_back(lanes, lane, message, sent, now) and failed:
            ready_at += _backoff(lanes, message.attempts) if failure.delay is None else failure.delay
    _give_back(lanes, lane, ready_at)


def lapse(lanes: Lanes, lane: Lane, now: int) -> None:
    """End a lease whose holder has gone silent."""
    for message in lanes.leased(lane):
        message.attempts += 1
        message.lapses += 1
        _come_back(lanes, lane, message, True, now)
    lane.end_lease()
    lanes.save([lane])


def expire_held_by(lanes: Lanes, consumer: str, holder: str, now: int) -> int:
    count = lanes.tx.change(_expire, lanes.queue, consumer, holder, now)
    if count:
        lanes.wake(consumer)
    return count


def save_progress(lanes: Lanes, lane: Lane, claim: Claim, progress: bytes) -> None:
    sealed = lanes.tx.seal(progress, PROGRESS.at(lanes.queue, lane.consumer, lane.name, claim.id))
    lanes.tx.change(_save_progress, lane.id, claim.place.seq, sealed)


def _come_back(lanes: Lanes, lane: Lane, message: Stored, sent: bool, now: int) -> bool:
    """Keep a message in its lane for another attempt, if it may have one."""
    message.uncertain |= sent
    if sent and message.at_most_once:
        lanes.bury(lane, message, "uncertain", now)
    elif message.attempts >= lanes.policy.max_attempts:
        lanes.bury(lane, message, "exhausted", now)
    else:
        lanes.write(message)
    return message.state == "queued"


def _backoff(lanes: Lanes, attempts: int) -> int:
    first = duration(lanes.policy.backoff, "backoff", zero=True)
    return min(first << min(attempts - 1, 64), duration(lanes.policy.max_backoff, "max_backoff", zero=True))


@Statement
def _renew(lane_id: Int, until: Int) -> Executable:
    return update(LaneRow).where(LaneRow.id == lane_id).values(ready_at=until)


@Statement
def _expire(queue: Str, consumer: Str, holder: Str, now: Int) -> Executable:
    held = select(LaneRow.id).where(
        LaneRow.queue == queue, LaneRow.consumer == consumer, LaneRow.ready_at > now, LaneRow.holder == holder
    )
    free = locking(held, wait=False).correlate(None)
    return update(LaneRow).where(LaneRow.id.in_(free)).values(ready_at=now)


@Statement
def _save_progress(lane_id: Int, seq: Int, progress: Blob) -> Executable:
    return update(MessageRow).where(MessageRow.lane_id == lane_id, MessageRow.seq == seq).values(progress=progress)
