"""Starts anew the lifetimes that ran out while nobody could send."""

from sqlalchemy import ColumnElement, Executable, case, update

from persistence.core.inputs import LARGEST_NUMBER
from persistence.core.statements import Int, Statement, Str
from persistence.messaging.due import promote_scheduled, select_due
from persistence.messaging.lanes import Lanes
from persistence.messaging.tables import MessageRow

_LIFETIMES = 4


def renew_lapsed(lanes: Lanes, now: int) -> int:
    promote_scheduled(lanes, now, LARGEST_NUMBER)
    due = [
        (lane, one) for lane, one in lanes.lock_due(_renewable, now, LARGEST_NUMBER) if lane.state_of(one) == "queued"
    ]
    return lanes.tx.change_each(_renew, [(one.id, one.consumer) for _, one in due if not one.uncertain], now)


def _last_moment() -> ColumnElement[int]:
    m = MessageRow
    return case((m.not_before > m.created_at, m.not_before), else_=m.created_at) + m.ttl * _LIFETIMES


@Statement
def _renewable(queue: Str, now: Int, limit: Int) -> Executable:
    return select_due(queue, "queued", now, limit).where(_last_moment() > now)


@Statement
def _renew(message_id: Str, consumer: Str, now: Int) -> Executable:
    m, last = MessageRow, _last_moment()
    due_at = case((now + m.ttl < last, now + m.ttl), else_=last)
    return update(m).where(m.id == message_id, m.consumer == consumer).values(due_at=due_at)
