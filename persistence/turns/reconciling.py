"""An operator's decision on an attempt that may have reached the agent."""

from contextlib import suppress

from persistence.errors import Conflict, NotFound, StateConflict
from persistence.messaging.inbox import Inbox
from persistence.turns import fence
from persistence.turns.checkpoints import Log, Step
from persistence.turns.moves import ATTEMPT_MOVES
from persistence.turns.records import Reconciled, attempt_of
from persistence.turns.tables import ATTEMPTS, DISPATCHES, AttemptRow, DispatchRow


def reconcile(log: Log, inbox: Inbox, attempt_id: str, decision: Step, retry: str | None) -> Reconciled:
    """`retry` is the id for the next attempt, if one is granted."""
    tx = log.tx
    row = ATTEMPTS.get(tx, id=attempt_id)
    with tx.savepoint():
        redelivered = _release_message(log, inbox, row, again=retry is not None)
        lease = fence.lock_runtime(tx, row.runtime)
        row = ATTEMPTS.get(tx, id=attempt_id)
        ATTEMPT_MOVES.check("reconciled", row.state)
        if retry is not None:
            if lease.generation == row.generation:
                raise StateConflict(
                    "A retry needs a new generation, since the old agent process may still be at work on the turn. "
                    "End that process, and start the runtime with previous_is_gone=True."
                )
            if ATTEMPTS.find(tx, id=retry):
                raise Conflict(f"There is an attempt {retry!r} already. A retry needs a new id.")
        return Reconciled(attempt=attempt_of(log.record(row, decision, retry=retry)), redelivered=redelivered)


def _release_message(log: Log, inbox: Inbox, attempt: AttemptRow, again: bool) -> bool:
    """Queue or discard the dead letter, which locks its lane. Returns whether the message is then on its way."""
    dispatch = attempt.source and DISPATCHES.find(log.tx, id=attempt.source)
    if not dispatch or dispatch.inbox_id is None:
        return False
    with suppress(NotFound, StateConflict):  # It is not dead: it was acked, or has yet to come back.
        (inbox.retry if again else inbox.discard)(dispatch.inbox_id, consumer=dispatch.consumer)
    return inbox_state(inbox, dispatch) in ("queued", "leased", "scheduled")


def inbox_state(inbox: Inbox, dispatch: DispatchRow) -> str | None:
    """That of the copy under which the message was last begun."""
    with suppress(NotFound):
        return dispatch.inbox_id and inbox.get(dispatch.inbox_id, consumer=dispatch.consumer).state
    return None
