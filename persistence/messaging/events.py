"""An append-only log with two views: the human's, which has everything, and the agent's."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

from sqlalchemy import Executable, delete, select, update

from persistence.core.clock import to_datetime
from persistence.core.inputs import Id, choice, flag, identifier, many, number
from persistence.core.scope import LaneName, decode_lane, encode_lane
from persistence.core.statements import Blob, Bool, Int, Query, Statement, Str
from persistence.core.tables import Seal
from persistence.core.transaction import Transaction
from persistence.dialects.base import Database
from persistence.dialects.link import Row
from persistence.errors import InvalidInput, NotFound, Unreadable
from persistence.messaging.numbering import MARKS, NUMBERING, is_hidden, number_pending, owe, show_agent
from persistence.messaging.policies import EventPolicy
from persistence.messaging.records import Event, EventPage
from persistence.messaging.tables import EventConsumerRow, EventRow, HiddenGroupRow, OwedEventRow

View = Literal["human", "agent"]
_DATA = Seal(EventRow.data)
_STEP = "events"


class Events:
    def __init__(self, tx: Transaction, policy: EventPolicy) -> None:
        self._tx = tx
        self._policy = policy

    def append(
        self,
        type: str,
        data: object = None,
        *,
        group: LaneName | None = None,
        event_id: Id | None = None,
        human_only: bool = False,
    ) -> None:
        """Add an event, unless the log has one with this `event_id`. It gets its number at the commit."""
        tx, kind = self._tx, identifier(type, "type")
        id_ = tx.context.new_id() if event_id is None else identifier(event_id, "event_id")
        name = None if group is None else encode_lane(group, "group")
        sealed = tx.seal_value(data, _DATA.at(id_, kind, name or ""))
        tx.change(_append, id_, kind, name, flag(human_only, "human_only"), tx.now(), sealed)
        tx.commit.last_steps[_STEP] = partial(number_pending, self._policy)

    def read(self, after: int = 0, limit: int = 200, *, view: View = "human") -> EventPage:
        """The events after a number, in order."""
        choice(view, "view", View)
        position, count = number(after, "after", least=0), number(limit, "limit")
        self._number_own()
        last = MARKS.get(self._tx, view) or 0  # First, so that every event up to it is seen or gone.
        items = []
        for row in self._tx.rows(_read_all if view == "human" else _read_for_agent, position, count):
            items.append(self._event(row, missed=row[0] - position - 1))
            position = row[0]
        next_after = position if len(items) == count else max(position, last)
        return EventPage(items=items, next_after=next_after, missed=next_after - after - len(items))

    def hide(self, group: LaneName) -> None:
        """Keep the group's further events from the agent until it is revealed."""
        name = encode_lane(group, "group")
        self._lock()
        self._tx.change(_hide, name)

    def is_hidden(self, group: LaneName) -> bool:
        return bool(self._tx.rows(is_hidden, encode_lane(group, "group")))

    def reveal(self, group: LaneName, *, withheld: bool = True) -> None:
        """Show the agent the group's further events. Those withheld come first, or else become human-only."""
        name, show = encode_lane(group, "group"), flag(withheld, "withheld")
        self._lock()
        self._tx.change(_unhide, name)
        arrivals = [arrival for _, arrival in sorted(self._tx.rows(_withheld, name))]
        if show:
            show_agent(self._tx, arrivals)
        else:
            self._tx.send_each(_keep_from_agent, [(arrival,) for arrival in arrivals])

    def add_consumer(self, consumer: Id) -> None:
        """From now on the consumer lacks each event of the agent's view, old or new, until it acks it."""
        name = identifier(consumer, "consumer")
        self._tx.lock("event consumers")
        self._lock()
        if self._tx.change(_add_consumer, name):
            self._tx.change(owe, 0, name)

    def remove_consumer(self, consumer: Id) -> None:
        name = identifier(consumer, "consumer")
        self._lock()
        self._tx.change(_remove_consumer, name)

    def lacking(self, consumer: Id, after: int = 0, limit: int = 200, *, group: LaneName | None = None) -> EventPage:
        """The events that a consumer has not acked, with the numbers of the agent's view."""
        page = self._known(consumer), number(after, "after", least=0), number(limit, "limit")
        self._number_own()
        if group is None:
            rows = self._tx.rows(_lacking, *page)
        else:
            rows = self._tx.rows(_lacking_in_group, *page, encode_lane(group, "group"))
        return EventPage(items=[self._event(row) for row in rows], next_after=rows[-1][0] if rows else after)

    def ack(self, consumer: Id, events: Iterable[Event]) -> None:
        """The consumer has these events. They may come from either view."""
        events = many(events, "events")
        if not all(isinstance(event, Event) for event in events):
            raise InvalidInput("events must be Event records, as read() and lacking() return them.")
        self._tx.change_each(_ack, sorted((event.id,) for event in events), self._known(consumer))

    def mark_read(self, seq: int) -> int:
        """Move the human's read mark forward, at most to the last event, and return it."""
        wanted = number(seq, "seq", least=0)
        return MARKS.raise_to(self._tx, "read", min(wanted, MARKS.get(self._tx, "human") or 0))

    def read_mark(self) -> int:
        return MARKS.get(self._tx, "read") or 0

    def _number_own(self) -> None:
        """A unit that reads after it has appended takes its numbers early, so that it sees its own events."""
        if _STEP in self._tx.commit.last_steps:
            number_pending(self._policy, self._tx)

    def _lock(self) -> None:
        self._number_own()
        NUMBERING.lock(self._tx)

    def _known(self, consumer: Id) -> str:
        name = identifier(consumer, "consumer")
        if not self._tx.rows(_consumer, name):
            raise NotFound("There is no event consumer of that name. Call events.add_consumer() first.")
        return name

    def _event(self, row: Row, missed: int = 0) -> Event:
        seq, id_, kind, group, human_only, created_at, sealed = row
        try:
            data, unreadable = self._tx.open_value(sealed, _DATA.at(id_, kind, group or "")), False
        except Unreadable:  # One damaged event must not stop every reader for good.
            data, unreadable = None, True
        return Event(
            id=id_,
            seq=seq,
            type=kind,
            group=group and decode_lane(group),
            human_only=human_only,
            created_at=to_datetime(created_at),
            data=data,
            unreadable=unreadable,
            missed=missed,
        )


@Statement
def _append(db: Database, event_id: Str, kind: Str, group: Str, human_only: Bool, now: Int, data: Blob) -> Executable:
    event = {"id": event_id, "type": kind, "group_id": group, "human_only": human_only, "created_at": now, "data": data}
    return db.insert(EventRow).values(event).on_conflict_do_nothing(index_elements=["id"])


def _page(seq: Any, after: Any, limit: Any) -> Query:
    e = EventRow
    columns = select(seq, e.id, e.type, e.group_id, e.human_only, e.created_at, e.data)
    return columns.where(seq > after).order_by(seq).limit(limit)


@Statement
def _read_all(after: Int, limit: Int) -> Executable:
    return _page(EventRow.seq, after, limit)


@Statement
def _read_for_agent(after: Int, limit: Int) -> Executable:
    return _page(EventRow.agent_seq, after, limit)


def _owed(consumer: Any, after: Any, limit: Any) -> Query:
    page = _page(OwedEventRow.agent_seq, after, limit).join_from(OwedEventRow, EventRow)
    return page.where(OwedEventRow.consumer == consumer)


@Statement
def _lacking(consumer: Str, after: Int, limit: Int) -> Executable:
    return _owed(consumer, after, limit)


@Statement
def _lacking_in_group(consumer: Str, after: Int, limit: Int, group: Str) -> Executable:
    return _owed(consumer, after, limit).where(OwedEventRow.group_id == group)


@Statement
def _ack(event_id: Str, consumer: Str) -> Executable:
    numbers = select(EventRow.agent_seq).where(EventRow.id == event_id)
    return delete(OwedEventRow).where(OwedEventRow.consumer == consumer, OwedEventRow.agent_seq.in_(numbers))


@Statement
def _hide(db: Database, group: Str) -> Executable:
    return db.insert(HiddenGroupRow).values(group_id=group).on_conflict_do_nothing()


@Statement
def _unhide(group: Str) -> Executable:
    return delete(HiddenGroupRow).where(HiddenGroupRow.group_id == group)


@Statement
def _withheld(group: Str) -> Executable:
    unseen = EventRow.group_id == group, EventRow.agent_seq.is_(None), ~EventRow.human_only
    return select(EventRow.seq, EventRow.arrival).where(*unseen)


@Statement
def _keep_from_agent(arrival: Int) -> Executable:
    return update(EventRow).where(EventRow.arrival == arrival).values(human_only=True)


@Statement
def _add_consumer(db: Database, name: Str) -> Executable:
    return db.insert(EventConsumerRow).values(name=name).on_conflict_do_nothing()


@Statement
def _remove_consumer(name: Str) -> Executable:
    return delete(EventConsumerRow).where(EventConsumerRow.name == name)


@Statement
def _consumer(name: Str) -> Executable:
    return select(EventConsumerRow.name).where(EventConsumerRow.name == name)
