"""Casts doubt on a whole queue, whose database has been taken back in time."""

from sqlalchemy import Executable, select, true, update

from persistence.core.statements import Bool, Statement, Str, locking
from persistence.messaging.lanes import PENDING, Lanes, select_lanes
from persistence.messaging.tables import LaneRow, MessageRow


def doubt_all(lanes: Lanes, park: bool, now: int) -> None:
    """It ends the leases and costs no attempt, so the outcome does not depend on this process's policy."""
    locked = {lane.id: lane for lane in lanes.load(_all_pending, lanes.queue)}
    lanes.tx.change(_mark, lanes.queue)
    for lane in locked.values():
        lane.end_lease()
        lane.ready(now)
        lanes.wake(lane.consumer)
    for lane_id, message_id in lanes.tx.rows(_unrepeatable, lanes.queue, park):
        if home := locked.get(lane_id):
            lanes.bury(home, lanes.lock_message(home, message_id), "uncertain", now)
    lanes.save(locked.values())


@Statement
def _all_pending(queue: Str) -> Executable:
    pending = select_lanes().where(LaneRow.queue == queue, LaneRow.depth + LaneRow.outside > 0)
    return locking(pending.order_by(LaneRow.name, LaneRow.consumer))


@Statement
def _mark(queue: Str) -> Executable:
    unsettled = MessageRow.queue == queue, MessageRow.state.in_((*PENDING, "dead"))
    return update(MessageRow).where(*unsettled).values(uncertain=true())


@Statement
def _unrepeatable(queue: Str, park: Bool) -> Executable:
    m = MessageRow
    pending = select(m.lane_id, m.id).where(m.queue == queue, m.lane_id.is_not(None), m.at_most_once | park)
    return pending.order_by(m.lane_id, m.seq)
