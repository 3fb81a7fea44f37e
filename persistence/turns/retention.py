"""How long the journal remembers."""

from datetime import timedelta

from sqlalchemy import Executable, exists

from persistence.core.clock import duration
from persistence.core.retention import deleting, timed_rule
from persistence.core.statements import Int, Statement
from persistence.core.transaction import Transaction
from persistence.turns.tables import AttemptRow, DispatchRow, GenerationRow


def forget_at(tx: Transaction, reconciled: bool = False) -> int:
    """For what ends now. An operator's decision is kept longer."""
    return tx.now() + duration(timedelta(days=90 if reconciled else 30), "The time to keep")


@Statement
def _messages(now: Int, limit: Int) -> Executable:
    return deleting(DispatchRow, limit, DispatchRow.forget_at <= now, order_by=DispatchRow.forget_at)


@Statement
def _attempts(now: Int, limit: Int) -> Executable:
    return deleting(AttemptRow, limit, AttemptRow.forget_at <= now, order_by=AttemptRow.forget_at)


@Statement
def _generations(now: Int, limit: Int) -> Executable:
    g = GenerationRow
    unused = ~exists().where(AttemptRow.generation == g.id).correlate(g)
    return deleting(g, limit, g.forget_at <= now, unused, order_by=g.forget_at)


RETENTION = [
    timed_rule("turns.messages", _messages),
    timed_rule("turns.attempts", _attempts),
    timed_rule("turns.generations", _generations),
]
