"""Removes all that is stored about one scope."""

import json
from collections import Counter
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from sqlalchemy import ColumnElement, and_, delete, exists, false, func, or_, select, update

from persistence.audit import audit, transcript
from persistence.audit.tables import AuditRow, GapRow, TranscriptRow
from persistence.core.inputs import flag
from persistence.core.logs import log
from persistence.core.rows import Rows
from persistence.core.scope import Scope, decode_key, encode_scope, join_parts
from persistence.core.statements import locking
from persistence.core.tables import CounterRow
from persistence.errors import InvalidInput, NotFound
from persistence.groups.tables import HoldRow
from persistence.history.tables import ConversationRow, HistoryRow
from persistence.messaging import state
from persistence.messaging.lanes import DEAD_EVENT
from persistence.messaging.tables import EventRow, HiddenGroupRow, LaneRow, MessageRow, StateRow, UnacknowledgedRow
from persistence.routing.schedules.tables import PlanRow, RunRow
from persistence.routing.tables import (
    AccountRow,
    BindingRow,
    DefaultRow,
    ProjectRow,
    RouteRow,
    SceneRow,
    ScopeRow,
    SideTopicRow,
)
from persistence.store import Store
from persistence.turns.checkpoints import PARKED_EVENT
from persistence.turns.tables import ATTEMPTS, AttemptRow, CheckpointRow, DispatchRow, ProviderRow
from persistence.unit_of_work import UnitOfWork
from persistence.vault.caps import SIZES
from persistence.vault.tables import VaultRow, prefix

_EVENTS = Rows(EventRow, "event")
Condition = ColumnElement[bool]


class _DryRun(Exception):
    pass


def erase(store: Store, scope: Scope, *, topics: bool = False, dry_run: bool = False) -> dict[str, int]:
    """In one transaction. Returns the number of rows by table. With `topics`, all topics of the chat go too."""
    encode_scope(scope), flag(dry_run, "dry_run")
    if flag(topics, "topics") and scope.topic is not None:
        raise InvalidInput("A topic has no topics. Name the chat, or leave topics out.")

    def work(uow: UnitOfWork) -> Counter[str]:
        eraser = _Eraser(uow, scope, topics)
        with suppress(_DryRun), uow.savepoint():
            eraser.erase()
            if dry_run:
                raise _DryRun
        return eraser.removed

    removed = store.run(work)
    database = store._transactor.database
    deadline = monotonic() + database.timeout
    while not dry_run and not database.checkpoint():  # The files still hold the pages as they were.
        if monotonic() > deadline:
            log.warning("A long read keeps the erased rows in SQLite's files. Run `persistence maintain` after it.")
            break
        sleep(0.1)
    return dict(sorted((+removed).items()))


class _Eraser:
    """Each step locks the parents before it deletes their children, in the order that the repositories keep."""

    def __init__(self, uow: UnitOfWork, scope: Scope, topics: bool) -> None:
        self.removed: Counter[str] = Counter()
        self._uow, self._tx, self._session = uow, uow._tx, uow.session
        self._scope, self._topics = scope, topics
        self._chat = "@" + join_parts([scope.app, scope.chat])
        # Some rows name a chat without its kind, and on some platforms a user and a group can share an id.
        twin = None if scope.topic else scope.replace(kind="group" if scope.kind == "direct" else "direct")
        self._owns_chat = twin is not None and not self._is_stored(twin)
        if twin and not self._owns_chat and not self._is_stored(scope):
            raise NotFound(
                f"That chat is stored only with the kind {twin.kind!r}. Name that, if it is the one you mean."
            )

    def erase(self) -> None:
        self._messages()
        self._turns()
        self._bindings()
        self._routes()
        self._keyed()
        self._events()
        self._logs()

    def _messages(self) -> None:
        conversations = self._lock(ConversationRow.name, self._named(ConversationRow.name))
        self._lock(LaneRow.id, self._named(LaneRow.name))
        self._delete(HoldRow, HoldRow.id.in_(select(MessageRow.id).where(self._named(MessageRow.lane))))
        self._delete(HistoryRow, self._among(HistoryRow.conversation, conversations))
        for column in MessageRow.lane, UnacknowledgedRow.lane, LaneRow.name, ConversationRow.name:
            self._delete(column.class_, self._named(column))

    def _turns(self) -> None:
        own = self._named(DispatchRow.lane) | (DispatchRow.lane.is_(None) & self._whole_chat(DispatchRow))
        self._lock(DispatchRow.seq, own)
        attempts = AttemptRow.source.in_(select(DispatchRow.id).where(own))
        self._delete(CheckpointRow, CheckpointRow.attempt.in_(select(AttemptRow.id).where(attempts)))
        self._delete(AttemptRow, attempts)
        self._delete(DispatchRow, own)

    def _bindings(self) -> None:
        self._lock(ScopeRow.name, self._named(ScopeRow.name))
        bindings = self._lock(BindingRow.id, self._named(BindingRow.scope))
        for binding in bindings:
            self._uow.bindings.delete(binding)
        self.removed[BindingRow.__tablename__] = len(bindings)
        plans = self._lock(PlanRow.id, self._among(PlanRow.binding, bindings) | self._whole_chat(PlanRow))
        self._delete(RunRow, self._among(RunRow.plan, plans) | self._this_topic(RunRow))
        self._delete(PlanRow, self._among(PlanRow.id, plans))
        orphaned = ~exists().where(BindingRow.id == SideTopicRow.parent)
        side = self._among(SideTopicRow.parent, bindings), self._this_topic(SideTopicRow)
        gone = set(self._lock(SideTopicRow.id, or_(*side, self._whole_chat(SideTopicRow) & orphaned)))
        self._delete(SideTopicRow, self._among(SideTopicRow.id, list(gone)))
        # A project's deletion would wait for them for ever.
        deleting = select(ProjectRow.alias, ProjectRow.awaited).where(ProjectRow.awaited.is_not(None))
        for alias, awaited in self._tx.query(locking(deleting)) if gone else ():
            left = json.dumps([topic for topic in json.loads(awaited) if topic not in gone])
            self._change(update(ProjectRow).where(ProjectRow.alias == alias).values(awaited=left))
        self._delete(DefaultRow, self._whole_chat(DefaultRow))

    def _routes(self) -> None:
        sessions = self._lock(RouteRow.session, self._named(RouteRow.scope))
        last = update(AccountRow).where(self._among(AccountRow.last_session, sessions))
        self._change(last.values(last_session=None, last_session_at=None))
        self._delete(ProviderRow, self._among(ProviderRow.session, sessions))
        for column in RouteRow.scope, SceneRow.scope, ScopeRow.name:
            self._delete(column.class_, self._named(column))

    def _keyed(self) -> None:
        """State, counters and vault records whose key is the scope, or a tuple with it."""
        contains = self._tx.context.database.contains
        of_state = CounterRow.kind.in_(state.KINDS)
        for column, *where in (StateRow.key,), (CounterRow.name, of_state):
            keys = self._session.scalars(select(column).where(contains(column, self._chat), *where))
            self._delete(column.class_, self._among(column, list(filter(self._is_in_key, keys))), *where)
        records = self._tx.query(select(VaultRow.category, VaultRow.path).where(contains(VaultRow.path, self._chat)))
        own = {path: name for name, path in records if self._is_in_key(path.removeprefix(prefix(name)))}
        sizes = CounterRow.kind == SIZES.kind, self._among(CounterRow.name, list(own.values()))
        self._change(delete(CounterRow).where(*sizes))  # The next writer counts anew.
        self._delete(VaultRow, self._among(VaultRow.path, list(own)))

    def _events(self) -> None:
        """Those of the scope as a group, and the library's own that speak of it."""
        notices = select(EventRow.__table__).where(EventRow.type.in_((DEAD_EVENT, PARKED_EVENT)))
        own = [row.id for row in self._session.execute(notices).all() if self._is_about(row)]
        self._delete(EventRow, self._named(EventRow.group_id) | self._among(EventRow.id, own))
        self._delete(HiddenGroupRow, self._named(HiddenGroupRow.group_id))

    def _logs(self) -> None:
        for fair_log, model in (audit.LOG, AuditRow), (transcript.LOG, TranscriptRow):
            for (group,) in self._tx.query(select(model.group_id).where(self._named(model.group_id)).distinct()):
                self.removed[model.__tablename__] += fair_log.erase(self._tx, group)
        self._delete(GapRow, self._named(GapRow.group_id))

    def _is_stored(self, scope: Scope) -> bool:
        columns = ScopeRow.name, ConversationRow.name, RouteRow.scope, MessageRow.lane
        return any(self._tx.query(select(column).where(column == encode_scope(scope)).limit(1)) for column in columns)

    def _named(self, column: Any) -> Condition:
        """Matches an encoded lane that is being erased."""
        start = f"{self._chat} {join_parts(['topic'])} "
        in_topic = func.substr(column, 1, len(start)) == start if self._topics else false()
        return or_(column == encode_scope(self._scope), in_topic)

    def _whole_chat(self, model: Any) -> Condition:
        """Matches rows that name just the chat, unless they may be another scope's."""
        return and_(model.app == self._scope.app, model.chat == self._scope.chat) if self._owns_chat else false()

    def _this_topic(self, model: Any) -> Condition:
        app, chat, topic = self._scope.app, self._scope.chat, self._scope.topic
        return false() if topic is None else and_(model.app == app, model.chat == chat, model.topic == topic)

    def _covers(self, other: object) -> bool:
        if self._topics and isinstance(other, Scope) and other.topic is not None:
            return (other.app, other.chat) == (self._scope.app, self._scope.chat)
        return other == self._scope

    def _is_in_key(self, name: str) -> bool:
        key = decode_key(name)
        return any(map(self._covers, key if isinstance(key, tuple) else [key]))

    def _is_about(self, event: Any) -> bool:
        match _EVENTS.try_open(self._tx, event, "data"):
            case {"lane": {"app": app, "chat": chat, "kind": kind, "topic": topic}}:
                return self._covers(Scope._trusted({"app": app, "chat": chat, "kind": kind, "topic": topic}))
            case {"source": {"app": self._scope.app, "chat": self._scope.chat}, "attempt": attempt}:
                # It names no topic. Its attempt is gone by now, unless that is of a topic which stays.
                return ATTEMPTS.find(self._tx, id=attempt) is None
        return False

    def _among(self, column: Any, values: list[str]) -> Condition:
        return self._tx.context.database.among(column, values)

    def _lock(self, column: Any, where: Condition) -> list[Any]:
        return [value for (value,) in self._tx.query(select(column).where(where).order_by(column).with_for_update())]

    def _delete(self, model: Any, *where: Any) -> None:
        self.removed[model.__tablename__] += self._change(delete(model).where(*where))

    def _change(self, statement: Any) -> int:
        return self._session.connection().execute(statement).rowcount
