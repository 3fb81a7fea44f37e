"""Messages whose time has come: to join their lane, or to expire."""

from typing import Any

from sqlalchemy import Executable, func, select

from persistence.core.statements import Int, Query, Statement, Str, locking
from persistence.messaging.lanes import Lanes
from persistence.messaging.tables import LaneRow, MessageRow


def promote_scheduled(lanes: Lanes, now: int, limit: int = 1000) -> int:
    """Let the messages whose time has come join their lanes."""
    due = [(lane, message) for lane, message in lanes.lock_due(_due, now, limit) if message.state == "scheduled"]
    for lane, message in due:
        lanes.line_up(lane, message, now)
    lanes.save(lane for lane, _ in due)
    return len(due)


def select_due(queue: Any, state: str, now: Any, limit: Any) -> Query:
    """The messages in a state whose `due_at` has passed. It locks their lanes, and skips locked ones."""
    # Joined so that the index on lanes does not apply, which after an idle spell looks free to read whole.
    due = select(MessageRow.id, MessageRow.consumer, MessageRow.lane_id)
    due = due.join(LaneRow, LaneRow.id == func.coalesce(MessageRow.lane_id, 0))
    due = due.where(MessageRow.queue == queue, MessageRow.state == state, MessageRow.due_at <= now)
    return locking(due.order_by(MessageRow.due_at).limit(limit), wait=False, of=LaneRow)


@Statement
def _due(queue: Str, now: Int, limit: Int) -> Executable:
    return select_due(queue, "scheduled", now, limit).order_by(MessageRow.id)
