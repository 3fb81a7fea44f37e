"""How plans move on and runs begin and end, whether a scheduler, a binding or a project causes it.

Each plan or run that is passed in is locked.
"""

from contextlib import suppress
from typing import Any

from sqlalchemy import Executable, select

from persistence.core.clock import instant, to_datetime
from persistence.core.retention import beyond_cap, deleting
from persistence.core.revisions import revise
from persistence.core.statements import Statement, Str, locking, next_number
from persistence.core.states import Move, StateMachine
from persistence.core.transaction import Transaction
from persistence.errors import OwnershipConflict, Unreadable
from persistence.routing.schedules.records import Outcome, Reason
from persistence.routing.schedules.recurrence import Schedule, recurrence_of
from persistence.routing.schedules.tables import PLANS, RUNS, UNSETTLED, PlanRow, RunRow
from persistence.routing.tables import BINDINGS, PROJECTS, BindingRow

_KEPT_RUNS = 100
_GRACE = 60_000_000

PLAN_MOVES = StateMachine("plan", {"update": Move("active", "paused"), "run": Move("active", "paused")})
RUN_MOVES = StateMachine(
    "run",
    {
        # These two come just before an effect outside, so only one caller may ever pass each.
        "publish": Move("claimed", to="publishing_topic"),
        "start": Move("claimed", "binding_ready", to="starting_turn"),
        "record the topic of": Move("publishing_topic", "unknown"),
        "bind": Move("publishing_topic", to="binding_ready"),
        "hand off": Move("starting_turn", "unknown", "handed_off", to="handed_off"),
        "doubt": Move("publishing_topic", "starting_turn", to="unknown"),
        "release": Move(
            *("claimed", "publishing_topic", "binding_ready", "starting_turn", "handed_off", "unknown", "released"),
            to="released",
        ),
    },
)


def next_after(schedule: Schedule, time: int) -> int | None:
    occurrence = next(schedule.after(to_datetime(time)), None)
    return None if occurrence is None else instant(occurrence, "The occurrence")


def move_on(tx: Transaction, plan: PlanRow, now: int, may_run: bool) -> tuple[PlanRow, int | None]:
    """Deal with all occurrences up to now. Returns the plan, and the one occurrence that may still run."""
    if plan.next_at is None or plan.next_at > now or plan.recurrence is None:
        return plan, None
    schedule = recurrence_of(plan.recurrence)
    number, last = schedule.overdue(to_datetime(plan.next_at), to_datetime(now))
    latest = instant(last, "The occurrence")
    in_time = may_run and now - latest <= _GRACE
    if missed := number - in_time:
        _add_settled(tx, plan, plan.next_at, outcome="missed", occurrences=missed)
    return PLANS.update(tx, plan, next_at=next_after(schedule, latest), through_at=latest), latest if in_time else None


def miss_overdue(tx: Transaction, plan: PlanRow) -> None:
    with suppress(Unreadable):  # Nothing can be counted, but the plan must stay open to repair.
        move_on(tx, plan, tx.now(), may_run=False)


def add_run(tx: Transaction, plan: PlanRow, brief: object, due_at: int, manual: bool = False) -> RunRow:
    """A claimed run, or the record of why there can be none."""
    if reason := "unreadable" if brief is None else _refusal(tx, plan):
        return _add_settled(tx, plan, due_at, outcome="refused", reason=reason, manual=manual)
    return _add(tx, plan, due_at, state="claimed", brief=brief, manual=manual)


def _refusal(tx: Transaction, plan: PlanRow) -> Reason | None:
    # Whoever takes a project or a binding away goes on to lock its plans, and then sees this run.
    if PROJECTS.get(tx, alias=plan.project).state != "enabled":
        return "project_disabled"
    if plan.binding is not None:
        if (binding := BINDINGS.find(tx, id=plan.binding)) is None:
            return "target_missing"
        if binding.active_in is None:
            return "target_inactive"
    return "run_unsettled" if tx.rows(_unsettled, plan.id) else None


def _add(tx: Transaction, plan: PlanRow, due_at: int, **values: Any) -> RunRow:
    inherited = {name: getattr(plan, name) for name in ("app", "chat", "binding", "project", "creator")}
    return RUNS.insert(
        tx,
        id=tx.context.new_id(),
        plan=plan.id,
        plan_revision=plan.revision,
        **inherited,
        due_at=due_at,
        updated_at=tx.now(),
        **{"manual": False, "occurrences": 1, **values},
    )


def _add_settled(tx: Transaction, plan: PlanRow, due_at: int, **values: Any) -> RunRow:
    run = _add(tx, plan, due_at, state="released", settlement=tx.value(_next_settlement, plan.id), **values)
    tx.change(_trim, plan.id)
    return run


def move(tx: Transaction, run: RunRow, verb: str, **values: Any) -> RunRow:
    return RUN_MOVES.move(tx, RUNS, run, verb, updated_at=tx.now(), **values)


def release(
    tx: Transaction, run: RunRow, outcome: Outcome, reason: Reason | None = None, error: str | None = None
) -> RunRow:
    ending = {"outcome": outcome, "reason": reason, "error": error, "settlement": tx.value(_next_settlement, run.plan)}
    run = move(tx, run, "release", **ending, brief=None, ended_turns=None)
    tx.change(_trim, run.plan)
    return run


def end_plan(tx: Transaction, plan: PlanRow) -> None:
    """It never runs again, but what it said can still be read."""
    if PLAN_MOVES.allows("run", plan.state):
        revise(tx, PLANS, plan, {"state": "ended", "next_at": None})


def delete_plan(tx: Transaction, plan: PlanRow) -> PlanRow:
    return revise(tx, PLANS, plan, {"state": "deleted", "next_at": None, "brief": None, "recurrence": None})


def resume_plans(tx: Transaction, binding: BindingRow) -> None:
    """What came due while the binding was inactive must not run now."""
    for plan in PLANS.all(tx, "exclusive", binding=binding.id):
        miss_overdue(tx, plan)


def binding_archived(tx: Transaction, binding: BindingRow) -> None:
    PLANS.all(tx, "exclusive", binding=binding.id)  # Waits for any scheduler that is adding a run.
    for run in unsettled_runs(tx, binding.id):
        release(tx, run, "cancelled", "binding_archived")


def binding_deleted(tx: Transaction, binding: BindingRow) -> None:
    for plan in PLANS.all(tx, "exclusive", binding=binding.id):
        end_plan(tx, plan)
    for run in unsettled_runs(tx, binding.id):
        release(tx, run, "cancelled", "binding_deleted")


def unsettled_runs(tx: Transaction, binding_id: str) -> list[RunRow]:
    return RUNS.fetch(tx, _lock_unsettled, binding_id)


def check_reservation(tx: Transaction, binding: BindingRow, run_id: str | None) -> None:
    """A binding that a run made is that run's alone, until its first turn is handed off."""
    if binding.run not in (None, run_id):
        run = RUNS.find(tx, id=binding.run)
        if run is not None and run.state not in ("handed_off", "released"):
            raise OwnershipConflict(
                f"The binding is reserved for the first turn of the run {run.id!r}. "
                "Wait for that, or pass run= if this is that turn."
            )


@Statement
def _unsettled(plan: Str) -> Executable:
    return RUNS.select().where(RunRow.plan == plan, UNSETTLED)


@Statement
def _lock_unsettled(binding: Str) -> Executable:
    runs = RUNS.select().where(RunRow.binding == binding, UNSETTLED)
    return locking(runs.order_by(RunRow.seq))


@Statement
def _next_settlement(plan: Str) -> Executable:
    return select(next_number(RunRow.settlement, RunRow.plan == plan))


@Statement
def _trim(plan: Str) -> Executable:
    excess = beyond_cap([RunRow.settlement], _KEPT_RUNS, RunRow.plan == plan, RunRow.settlement.is_not(None))
    return deleting(RunRow, _KEPT_RUNS, *excess, order_by=RunRow.settlement).where(RunRow.plan == plan)
