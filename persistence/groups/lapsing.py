"""What waits past its `expires_at` counts as lapsed at once. Retention writes that down later."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Executable, or_, update

from persistence.core.retention import Rule, some_rows, timed_rule
from persistence.core.statements import Int, Statement
from persistence.core.tables import sealed_columns

_PENDING = ("pending",)


def shown_state(row: Any, now: int, lapsed: str = "lapsed", waiting: Sequence[str] = _PENDING) -> str:
    return lapsed if row.state in waiting and row.expires_at <= now else str(row.state)


def in_any(model: Any, states: Sequence[str]) -> ColumnElement[bool]:
    # Not IN, for which SQLite would not take a partial index.
    return or_(*(model.state == state for state in states))


def state_is(
    model: Any, state: str, now: int, lapsed: str = "lapsed", waiting: Sequence[str] = _PENDING
) -> ColumnElement[bool]:
    """The condition for a shown state."""
    stored: ColumnElement[bool] = model.state == state
    due: ColumnElement[bool] = model.expires_at <= now
    if state == lapsed:
        return stored | (in_any(model, waiting) & due)
    return stored & ~due if state in waiting else stored


def erasing(model: Any) -> dict[str, None]:
    """What has ended keeps nothing that is sealed."""
    return dict.fromkeys(column.name for column in sealed_columns(model.__table__))


def lapsing_rule(name: str, model: Any, waiting: Sequence[str] = _PENDING) -> Rule:
    def lapse(now: Int, limit: Int) -> Executable:
        due = some_rows(model, limit, in_any(model, waiting), model.expires_at <= now, order_by=model.expires_at)
        return update(model).where(due).values(state="lapsed", **erasing(model))

    return timed_rule(name, Statement(lapse))
