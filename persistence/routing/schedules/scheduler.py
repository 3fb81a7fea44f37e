"""Finds the plans that are due, and the runs whose scheduler has stopped. Any number of processes may."""

from sqlalchemy import Executable, or_, tuple_

from persistence.core.inputs import LARGEST_NUMBER
from persistence.core.logs import log
from persistence.core.retention import Rule
from persistence.core.statements import Int, Statement, Str, if_given, locking
from persistence.core.transaction import Transaction
from persistence.errors import KeyUnavailable, Unreadable
from persistence.routing.schedules import lifecycle
from persistence.routing.schedules.lifecycle import RUN_MOVES
from persistence.routing.schedules.records import Run, run_of
from persistence.routing.schedules.tables import PLANS, RUNS, UNSETTLED, PlanRow, RunRow

# Plans that one claim moves on, so that no writer waits long after an outage.
_MOST_PLANS = 1000
_ABANDONED_AFTER = 15 * 60_000_000


def claim_due(tx: Transaction, limit: int, app: str | None) -> list[Run]:
    now, position, room = tx.now(), (-LARGEST_NUMBER, 0), _MOST_PLANS
    runs: list[Run] = []
    while plans := PLANS.fetch(tx, _lock_due, now, app, *position, min(limit - len(runs), room)):
        position = plans[-1].next_at or 0, plans[-1].seq
        for plan in plans:
            try:
                brief = PLANS.try_open(tx, plan, "brief")
                plan, due_at = lifecycle.move_on(tx, plan, now, may_run=True)
            except (KeyUnavailable, Unreadable) as error:
                log.warning("The plan %r is due, but left for another process. %s", plan.id, error)
                continue
            room -= 1
            if due_at is not None and (run := lifecycle.add_run(tx, plan, brief, due_at)).outcome is None:
                runs.append(run_of(tx, run))
    return runs


def abandon(tx: Transaction, app: str | None, idle_since: int, limit: int) -> int:
    """A run that may have had an effect becomes unknown. Any other is released, and its scheduler refused."""
    rows = RUNS.fetch(tx, _lock_idle, app, idle_since, limit)
    for row in rows:
        if RUN_MOVES.allows("doubt", row.state):
            lifecycle.move(tx, row, "doubt")
        else:
            lifecycle.release(tx, row, "interrupted")
    return len(rows)


RETENTION = Rule("runs.abandoned", lambda tx, limit: abandon(tx, None, tx.now() - _ABANDONED_AFTER, limit))


@Statement
def _lock_due(now: Int, app: Str, after_time: Int, after_seq: Int, limit: Int) -> Executable:
    order = PlanRow.next_at, PlanRow.seq
    due = PLANS.select().where(
        PlanRow.next_at <= now, tuple_(*order) > tuple_(after_time, after_seq), if_given(PlanRow.app, app)
    )
    return locking(due.order_by(*order).limit(limit), wait=False)


@Statement
def _lock_idle(app: Str, since: Int, limit: Int) -> Executable:
    waiting = or_(RunRow.state == "handed_off", RunRow.state == "unknown")
    idle = RUNS.select().where(UNSETTLED, ~waiting, RunRow.updated_at <= since, if_given(RunRow.app, app))
    return locking(idle.order_by(RunRow.plan).limit(limit), wait=False)
