"""Gives events their numbers in both views, and takes old ones away."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy import Executable, exists, insert, select, true, update

from persistence.core.clock import duration
from persistence.core.counters import Counters
from persistence.core.inputs import LARGEST_NUMBER
from persistence.core.numbering import Numbering
from persistence.core.retention import Rule, beyond_cap, deleting, trim_is_due
from persistence.core.signals import topic
from persistence.core.statements import Int, Statement, Str, if_given
from persistence.core.transaction import Transaction
from persistence.messaging.policies import EventPolicy
from persistence.messaging.tables import EventConsumerRow, EventRow, HiddenGroupRow, OwedEventRow

TOPIC = topic("events")
# "human" and "agent" hold the last number of each view, and "read" the human's read mark.
MARKS = Counters("events")
NUMBERING = Numbering(EventRow, MARKS, "human", EventRow.group_id, EventRow.human_only)


def number_pending(policy: EventPolicy, tx: Transaction) -> None:
    pending, last = NUMBERING.give(tx)
    if not pending:
        return
    hidden = set(tx.rows_each(is_hidden, list({(group,) for _, group, _ in pending if group})))
    show_agent(tx, [arrival for arrival, group, human_only in pending if not human_only and (group,) not in hidden])
    if policy.max_events and trim_is_due(policy.max_events, last, len(pending)):
        _trim(policy.max_events, tx, LARGEST_NUMBER)
    tx.commit.topics.add(TOPIC)


def show_agent(tx: Transaction, arrivals: Sequence[int]) -> None:
    """Number events in the agent's view, and owe them to every consumer. The log must be locked."""
    if arrivals:
        before = MARKS.add(tx, "agent", len(arrivals)) - len(arrivals)
        tx.send_each(_number_for_agent, [(arrival, seq) for seq, arrival in enumerate(arrivals, before + 1)])
        tx.send_each(owe, [(before, None)])
        tx.commit.topics.add(TOPIC)


def event_rules(policy: EventPolicy) -> list[Rule]:
    rules = []
    if policy.max_age:
        rules.append(Rule("events.aged", partial(_age, duration(policy.max_age, "max_age"))))
    if policy.max_events:
        rules.append(Rule("events.capped", partial(_trim, policy.max_events)))
    return rules


def _age(max_age: int, tx: Transaction, limit: int) -> int:
    tx.lock("event consumers")  # A consumer that is registering counts on the events that it finds.
    return tx.change(_delete_old, tx.now() - max_age, MARKS.get(tx, "read") or 0, limit)


def _trim(cap: int, tx: Transaction, limit: int) -> int:
    return tx.change(_delete_excess, cap, limit)


@Statement
def _number_for_agent(arrival: Int, seq: Int) -> Executable:
    return update(EventRow).where(EventRow.arrival == arrival).values(agent_seq=seq)


@Statement
def is_hidden(group: Str) -> Executable:
    return select(HiddenGroupRow.group_id).where(HiddenGroupRow.group_id == group)


@Statement
def owe(after: Int, only_to: Str) -> Executable:
    debts = select(EventConsumerRow.name, EventRow.agent_seq, EventRow.group_id).join_from(
        EventConsumerRow, EventRow, true()
    )
    debts = debts.where(EventRow.agent_seq > after, if_given(EventConsumerRow.name, only_to))
    # The lock skips an event that is being removed, where the foreign key would fail on it.
    return insert(OwedEventRow).from_select(
        ["consumer", "agent_seq", "group_id"], debts.with_for_update(read=True, key_share=True, of=EventRow)
    )


@Statement
def _delete_old(before: Int, read_mark: Int, limit: Int) -> Executable:
    owed = exists().where(OwedEventRow.agent_seq == EventRow.agent_seq).correlate(EventRow)
    delivered = (EventRow.human_only & (EventRow.seq <= read_mark)) | (EventRow.agent_seq.is_not(None) & ~owed)
    return deleting(EventRow, limit, EventRow.created_at <= before, delivered, order_by=EventRow.created_at)


@Statement
def _delete_excess(cap: Int, limit: Int) -> Executable:
    excess = beyond_cap([EventRow.seq], cap, EventRow.seq.is_not(None))
    return deleting(EventRow, limit, *excess, order_by=EventRow.seq)
