"""What must hold between rows: every parent is there, and every running total equals what it counts."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from sqlalchemy import exists, func, literal, select

from persistence.audit import fair_log
from persistence.audit.tables import AuditRow, ShareRow, TranscriptRow
from persistence.core.scope import join_parts
from persistence.core.statements import Query
from persistence.core.tables import CounterRow
from persistence.core.transaction import Transaction
from persistence.dialects.admin import admin_of
from persistence.groups.admission.requests import TAKEN
from persistence.groups.admission.tables import InviteRow, JoinRequestRow
from persistence.history.tables import ConversationRow, HistoryRow
from persistence.messaging import numbering
from persistence.messaging.tables import EventRow, LaneRow, MessageRow
from persistence.subjects import metadata
from persistence.turns.tables import AttemptRow, CheckpointRow
from persistence.vault.caps import SIZES
from persistence.vault.tables import VaultRow

MOST_NAMED = 10


def orphans(tx: Transaction) -> Iterator[str]:
    for table in metadata.sorted_tables:
        for constraint in table.foreign_key_constraints:
            links = constraint.elements
            has_parent = exists().where(*(link.column == link.parent for link in links)).correlate(table)
            lost = *(link.parent.is_not(None) for link in links), ~has_parent
            [(count,)] = tx.query(select(func.count()).select_from(table).where(*lost))
            if count:
                yield f"{table.name} has rows whose parent in {constraint.referred_table.name} is missing: {count:,}."


def _lanes(tx: Transaction) -> Iterator[str]:
    m, lane = MessageRow, LaneRow
    queued = m.state == "queued"
    sums = func.count().filter(queued), func.count().filter(~queued), func.coalesce(func.sum(m.size), 0)
    astray = func.count().filter(queued, ~m.seq.between(lane.head, lane.tail))
    wrong = (lane.depth != sums[0]) | (lane.outside != sums[1]) | (lane.size != sums[2]) | (astray > 0)
    found = select(lane.name, lane.queue).outerjoin_from(lane, m).group_by(lane.id).having(wrong)
    return _each(tx, found, "The totals of the lane {!r} of the {} differ from its messages.")


def _conversations(tx: Transaction) -> Iterator[str]:
    c, h = ConversationRow, HistoryRow
    ahead = exists().where(h.conversation == c.name, h.id > c.last_id)
    return _each(tx, select(c.name).where(ahead), "The conversation {!r} has entries beyond its last id.")


def _attempts(tx: Transaction) -> Iterator[str]:
    stored = select(func.count()).where(CheckpointRow.attempt == AttemptRow.id).scalar_subquery()
    found = select(AttemptRow.id).where(AttemptRow.checkpoints != stored)
    return _each(tx, found, "The count of the attempt {!r} differs from its checkpoints.")


def _invites(tx: Transaction) -> Iterator[str]:
    # It may be higher, since a request can be forgotten before its invite.
    taking = JoinRequestRow.gate == InviteRow.id, JoinRequestRow.state.in_(TAKEN)
    found = select(InviteRow.id).where(InviteRow.uses < select(func.count()).where(*taking).scalar_subquery())
    return _each(tx, found, "The invite {!r} has more approved requests than it counts uses.")


def _vault(tx: Transaction) -> Iterator[str]:
    stored = select(func.count()).where(VaultRow.category == CounterRow.name).scalar_subquery()
    counted = CounterRow.kind == SIZES.kind, CounterRow.value != 0  # Zero stands for unknown.
    found = select(CounterRow.name).where(*counted, CounterRow.value != stored)
    return _each(tx, found, "The count of the vault category {!r} differs from its records.")


def _shares(tx: Transaction) -> Iterator[str]:
    excess: Counter[tuple[str, str]] = Counter()
    for log, size in (AuditRow, literal(0)), (TranscriptRow, TranscriptRow.size):
        owner = log.pool, log.group_id, log.sender
        for *parts, count, total in tx.query(select(*owner, func.count(), func.sum(size)).group_by(*owner)):
            for path in (join_parts(parts[:level]) for level in (1, 2, 3)):
                excess.update({(path, "rows"): count, (path, "bytes"): total})
    for path, count, total in tx.query(select(ShareRow.path, ShareRow.rows, ShareRow.size)):
        excess.subtract({(path, "rows"): count, (path, "bytes"): total})
    for path, measure in [key for key, amount in excess.items() if amount][:MOST_NAMED]:
        yield f"The total of {measure} for {path!r} differs from the log."


def _marks(tx: Transaction) -> Iterator[str]:
    events, logs = numbering.MARKS.kind, fair_log.MARKS.kind
    numbered = {
        (events, "human"): EventRow.seq,
        (events, "agent"): EventRow.agent_seq,
        (logs, "audit"): AuditRow.seq,
        (logs, "transcript"): TranscriptRow.seq,
    }
    marks = select(CounterRow.kind, CounterRow.name, CounterRow.value).where(CounterRow.kind.in_((events, logs)))
    last = {(kind, name): value for kind, name, value in tx.query(marks)}
    for mark, column in numbered.items():
        if _highest(tx, column) > last.get(mark, 0):
            yield f"{column.expression} has numbers beyond the last one that was given."


def _serials(tx: Transaction) -> Iterator[str]:
    admin = admin_of(tx.context.database)
    for table in metadata.sorted_tables:
        if (column := table.autoincrement_column) is not None:
            highest, last = _highest(tx, column), admin.last_serial(table.name, column.name)
            if last is not None and last < highest:
                yield f"The sequence of {column} is behind its rows. Set it to {highest}."


def _highest(tx: Transaction, column: Any) -> int:
    return tx.query(select(func.max(column)))[0][0] or 0


def _each(tx: Transaction, query: Query, problem: str) -> Iterator[str]:
    return (problem.format(*row) for row in tx.query(query.limit(MOST_NAMED)))


TOTALS = _lanes, _conversations, _attempts, _invites, _vault, _shares, _marks, _serials
