"""How long the journal remembers."""

from datetime import timedelta

from sqlalchemy import exists

from persistence.core.clock import duration
from persistence.core.retention import forgetting_rule
from persistence.core.transaction import Transaction
from persistence.turns.tables import AttemptRow, DispatchRow, GenerationRow


def forget_at(tx: Transaction, reconciled: bool = False) -> int:
    """For what ends now. An operator's decision is kept longer."""
    return tx.now() + duration(timedelta(days=90 if reconciled else 30), "The time to keep")


_UNUSED = ~exists().where(AttemptRow.generation == GenerationRow.id).correlate(GenerationRow)
RETENTION = [
    forgetting_rule("turns.messages", DispatchRow),
    forgetting_rule("turns.attempts", AttemptRow),
    forgetting_rule("turns.generations", GenerationRow, _UNUSED),
]
