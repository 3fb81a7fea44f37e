"""Turns a row into a `Binding`. Every message looks up the active one, so that reads no column it can do without."""

from datetime import datetime
from inspect import signature
from operator import attrgetter

from sqlalchemy import Executable, select

from persistence.core.clock import optional_datetime, to_datetime
from persistence.core.scope import Scope, decode_scope, encode_scope
from persistence.core.statements import Statement, Str
from persistence.core.transaction import Transaction
from persistence.routing.records import Binding
from persistence.routing.tables import BindingRow
from persistence.routing.values import Anchor, feedback_of, settings_of


def active_binding(tx: Transaction, scope: Scope) -> Binding | None:
    rows = tx.rows(_active, encode_scope(scope))
    return _binding(scope, True, None, *rows[0]) if rows else None


def binding_of(row: BindingRow) -> Binding:
    archived_at = optional_datetime(row.archived_at)
    return _binding(decode_scope(row.scope), row.active_in is not None, archived_at, *_read_columns(row))


def _binding(
    scope: Scope,
    active: bool,
    archived_at: datetime | None,
    id: str,
    project: str,
    creator: str,
    thread: str | None,
    run: str | None,
    model: str | None,
    effort: str | None,
    tier: str | None,
    settings_revision: int,
    reaction_pulse: bool,
    progress_card: bool,
    completion_mention: bool,
    feedback_revision: int,
    anchor_message: str | None,
    anchor_at: int | None,
    context_revision: int,
    created_at: int,
    activated_at: int | None,
) -> Binding:
    created = to_datetime(created_at)
    anchor = None if anchor_at is None else Anchor._trusted({"message": anchor_message, "at": to_datetime(anchor_at)})
    return Binding._trusted(
        {
            "id": id,
            "scope": scope,
            "project": project,
            "creator": creator,
            "thread": thread,
            "run": run,
            "active": active,
            "settings": settings_of(model, effort, tier),
            "settings_revision": settings_revision,
            "feedback": feedback_of(reaction_pulse, progress_card, completion_mention),
            "feedback_revision": feedback_revision,
            "context": "current_only" if anchor is None else "catch_up",
            "anchor": anchor,
            "context_revision": context_revision,
            "created_at": created,
            "activated_at": created if activated_at == created_at else optional_datetime(activated_at),
            "archived_at": archived_at,
        }
    )


# The parameters that are columns.
_COLUMNS = list(signature(_binding).parameters)[3:]
_read_columns = attrgetter(*_COLUMNS)


@Statement
def _active(scope: Str) -> Executable:
    return select(*(getattr(BindingRow, name) for name in _COLUMNS)).where(BindingRow.active_in == scope)
