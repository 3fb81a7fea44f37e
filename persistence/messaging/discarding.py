"""Gives up dead letters in bulk."""

from typing import Any

from sqlalchemy import Executable, null, update

from persistence.core.clock import duration
from persistence.core.retention import beyond_cap, some_rows
from persistence.core.statements import Int, Statement, Str
from persistence.core.transaction import Transaction
from persistence.messaging.policies import QueuePolicy
from persistence.messaging.tables import MessageRow


def discard_excess(queue: str, policy: QueuePolicy, tx: Transaction, limit: int) -> int:
    forget_at = tx.now() + duration(policy.key_ttl, "key_ttl")
    return tx.change(_discard_excess, queue, policy.max_dead, forget_at, limit)


def discarding(forget_at: Any, limit: Any, *where: Any, order_by: Any) -> Executable:
    """Dead letters count in no lane's totals, so their lanes need no lock."""
    chosen = some_rows(MessageRow, limit, *where, order_by=order_by)
    erased = {"payload": null(), "progress": null(), "error": null()}
    return update(MessageRow).where(chosen).values(state="discarded", due_at=forget_at, **erased)


@Statement
def _discard_excess(queue: Str, cap: Int, forget_at: Int, limit: Int) -> Executable:
    dead = MessageRow.queue == queue, MessageRow.state == "dead", MessageRow.due_at.is_not(None)
    excess = beyond_cap([MessageRow.due_at, MessageRow.id, MessageRow.consumer], cap, *dead)
    return discarding(forget_at, limit, *excess, order_by=MessageRow.due_at)
