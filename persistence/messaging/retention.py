"""What time does to queues."""

from collections.abc import Callable
from functools import partial

from sqlalchemy import Executable

from persistence.core.clock import duration
from persistence.core.retention import Rule, deleting
from persistence.core.statements import Int, Statement, Str, locking
from persistence.core.transaction import Transaction
from persistence.messaging.discarding import discard_excess, discarding
from persistence.messaging.due import promote_scheduled, select_due
from persistence.messaging.lanes import FINAL, Lanes, select_lanes
from persistence.messaging.leases import lapse
from persistence.messaging.policies import QueuePolicy
from persistence.messaging.tables import LaneRow, MessageRow


def queue_rules(queue: str, policy: QueuePolicy, lanes_in: Callable[[Transaction], Lanes]) -> list[Rule]:
    def rule(name: str, sweep: Callable[[Lanes, int, int], int]) -> Rule:
        return Rule(f"{queue}.{name}", lambda tx, limit: sweep(lanes_in(tx), tx.now(), limit))

    rules = [rule("scheduled", promote_scheduled), rule("expired", _expire), rule("forgotten", _forget)]
    rules += [rule("paused_leases", _lapse_paused), rule("empty_lanes", _remove_empty_lanes)]
    if policy.dead_ttl:
        rules.append(rule("dead_aged", partial(_age_dead, duration(policy.dead_ttl, "dead_ttl"))))
    if policy.max_dead:
        rules.append(Rule(f"{queue}.dead_capped", partial(discard_excess, queue, policy)))
    return rules


def _expire(lanes: Lanes, now: int, limit: int) -> int:
    count = 0
    for statement in (_expired_held, _expired_queued):
        due = lanes.lock_due(statement, now, limit - count)
        for lane, message in due:
            if lane.state_of(message) in ("held", "queued"):
                lanes.bury(lane, message, "expired", now)
                count += 1
        lanes.save(lane for lane, _ in due)
    return count


def _forget(lanes: Lanes, now: int, limit: int) -> int:
    count = 0
    for state in FINAL:
        count += lanes.tx.change(_delete_final, lanes.queue, state, now, limit - count)
    return count


def _lapse_paused(lanes: Lanes, now: int, limit: int) -> int:
    """No claim comes to a paused lane, so its message would count as leased for ever."""
    silent = lanes.workable(lanes.load(_paused_and_lapsed, lanes.queue, now, limit))
    for lane in silent:
        lapse(lanes, lane, now)
    return len(silent)


def _remove_empty_lanes(lanes: Lanes, now: int, limit: int) -> int:
    return lanes.tx.change(_delete_empty, lanes.queue, limit)


def _age_dead(ttl: int, lanes: Lanes, now: int, limit: int) -> int:
    return lanes.tx.change(_discard_older, lanes.queue, now - ttl, now + lanes.key_ttl, limit)


@Statement
def _expired_held(queue: Str, now: Int, limit: Int) -> Executable:
    return select_due(queue, "held", now, limit)


@Statement
def _expired_queued(queue: Str, now: Int, limit: Int) -> Executable:
    unleased = LaneRow.leased_to.is_(None) | (MessageRow.seq > LaneRow.leased_to)
    return select_due(queue, "queued", now, limit).where(unleased)


@Statement
def _delete_final(queue: Str, state: Str, now: Int, limit: Int) -> Executable:
    due = MessageRow.queue == queue, MessageRow.state == state, MessageRow.due_at <= now
    return deleting(MessageRow, limit, *due, order_by=MessageRow.due_at)


@Statement
def _paused_and_lapsed(queue: Str, now: Int, limit: Int) -> Executable:
    lapsed = select_lanes().where(LaneRow.queue == queue, LaneRow.paused, LaneRow.token.is_not(None))
    return locking(lapsed.where(LaneRow.ready_at <= now).limit(limit), wait=False)


@Statement
def _delete_empty(queue: Str, limit: Int) -> Executable:
    empty = LaneRow.queue == queue, LaneRow.depth == 0, LaneRow.outside == 0, ~LaneRow.paused
    return deleting(LaneRow, limit, *empty, order_by=LaneRow.id)


@Statement
def _discard_older(queue: Str, before: Int, forget_at: Int, limit: Int) -> Executable:
    old = MessageRow.queue == queue, MessageRow.state == "dead", MessageRow.due_at <= before
    return discarding(forget_at, limit, *old, order_by=MessageRow.due_at)
