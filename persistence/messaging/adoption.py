"""Takes over messages from another program's queue, with what has happened to them so far."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Executable, update

from persistence.core.scope import LaneName
from persistence.core.statements import Blob, Bool, Int, Statement, Str
from persistence.messaging.intake import draft, put, terms
from persistence.messaging.lanes import ERROR, PROGRESS, Lanes
from persistence.messaging.records import DEFAULT_CONSUMER, Receipt
from persistence.messaging.tables import MessageRow
from persistence.sealing.redaction import error_text


@dataclass(frozen=True, repr=False)
class Foreign:
    lane: LaneName
    key: str
    payload: object
    progress: object
    error: str | None
    attempts: int
    uncertain: bool
    created_at: int
    retry_at: int
    dead: bool


def adopt(lanes: Lanes, messages: Sequence[Foreign]) -> list[Receipt]:
    """Each has a new lifetime and at least one attempt. A lane that was empty sits out its first message's backoff."""
    tx, now = lanes.tx, lanes.tx.now()
    drafts = [draft(lanes, one.lane, one.payload, one.key) for one in messages]
    homes = {(one.lane, DEFAULT_CONSUMER) for one in drafts}
    empty = {name for (name, _), lane in lanes.lock(homes).items() if not lane.depth}
    receipts = put(lanes, DEFAULT_CONSUMER, drafts, terms(lanes, False))
    new = [(one, own) for one, own, receipt in zip(messages, drafts, receipts, strict=True) if receipt.created]
    rows = []
    for one, own in new:
        row = lanes.queue, DEFAULT_CONSUMER, own.lane, own.id
        error = tx.seal_value(error_text(one.error), ERROR.at(*row)) if one.error else None
        progress = tx.seal_value(one.progress, PROGRESS.at(*row))
        attempts = one.attempts if one.dead else min(one.attempts, lanes.policy.max_attempts - 1)
        rows.append((own.id, one.created_at, attempts, one.uncertain, error, progress))
    tx.change_each(_backdate, rows, DEFAULT_CONSUMER)
    locked = lanes.lock(homes)
    for one, own in new:
        lane = locked[own.lane, DEFAULT_CONSUMER]
        if one.dead and (message := lanes.lock_message(lane, own.id)).state == "queued":
            lanes.bury(lane, message, "exhausted", now)
        elif own.lane in empty:
            empty.remove(own.lane)
            lane.ready(max(now, one.retry_at))
    lanes.save(locked.values())
    return receipts


@Statement
def _backdate(
    message_id: Str, created_at: Int, attempts: Int, uncertain: Bool, error: Blob, progress: Blob, consumer: Str
) -> Executable:
    message = update(MessageRow).where(MessageRow.id == message_id, MessageRow.consumer == consumer)
    return message.values(created_at=created_at, attempts=attempts, uncertain=uncertain, error=error, progress=progress)
