"""Adding a binding to a scope and making it the active one, for users, administrators and scheduled runs."""

from typing import Any

from sqlalchemy import Executable, select, update

from persistence.core.inputs import Id, identifier
from persistence.core.revisions import check_revision
from persistence.core.scope import decode_scope
from persistence.core.statements import Statement, Str, next_number
from persistence.core.transaction import Transaction
from persistence.errors import NotFound, StateConflict
from persistence.routing.guards import enabled_project
from persistence.routing.search import fold
from persistence.routing.tables import BINDINGS, SCOPES, BindingRow
from persistence.routing.values import Feedback, TurnSettings, feedback_columns, settings_columns


def first_columns(creator: Id, settings: TurnSettings | None, feedback: Feedback | None) -> dict[str, Any]:
    return {
        "creator": identifier(creator, "creator"),
        **settings_columns(settings),
        **feedback_columns(Feedback() if feedback is None else feedback),
        "context": "current_only",
        **dict.fromkeys(("settings_revision", "feedback_revision", "context_revision"), 1),
    }


def lock_place(tx: Transaction, project: Id, expected_revision: int | None, scope: str, new_scope: bool) -> str:
    """Take the locks that `add` needs, and return the project's alias."""
    row = enabled_project(tx, project)
    check_revision("The project", expected_revision, row.revision)
    if new_scope:
        SCOPES.ensure(tx, {"name": scope}, kind=decode_scope(scope).kind)
    else:
        lock_scope(tx, scope)
    return row.alias


def lock_scope(tx: Transaction, scope: str) -> None:
    if SCOPES.find(tx, "exclusive", name=scope) is None:
        raise NotFound(f"{decode_scope(scope)!r} has never had a binding or a scene. Check its parts.")


def add(tx: Transaction, project: str, scope: str, columns: dict[str, Any], active: bool) -> BindingRow:
    place, binding_id, now = decode_scope(scope), tx.context.random_id(), tx.now()
    row = BINDINGS.insert(
        tx,
        id=binding_id,
        scope=scope,
        **vars(place),
        project=project,
        activation=0,
        folded_ids=fold(binding_id, place.chat, place.topic, columns["creator"]),
        created_at=now,
        **columns,
    )
    return activate(tx, row, now) if active else row


def activate(tx: Transaction, row: BindingRow, now: int) -> BindingRow:
    """The caller holds the scope's lock and the binding's."""
    tx.change(_deactivate, row.scope)
    number = tx.value(_next_activation, row.scope)
    return BINDINGS.update(tx, row, active_in=row.scope, activation=number, activated_at=now, archived_at=None)


def require_active(row: BindingRow) -> None:
    if row.active_in is None:
        raise StateConflict(f"The binding {row.id!r} is not active any more. Look up the scope's active one.")


@Statement
def _deactivate(scope: Str) -> Executable:
    return update(BindingRow).where(BindingRow.active_in == scope).values(active_in=None)


@Statement
def _next_activation(scope: Str) -> Executable:
    return select(next_number(BindingRow.activation, BindingRow.scope == scope))
