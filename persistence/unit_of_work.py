"""The repositories of one transaction, and each subject's retention."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager

from sqlalchemy.orm import Session

from persistence.core import counters
from persistence.core.retention import Rule
from persistence.core.transaction import Transaction
from persistence.errors import InvalidInput
from persistence.messaging.dedup import Dedup, dedup_rules
from persistence.messaging.events import Events
from persistence.messaging.inbox import Inbox
from persistence.messaging.lanes import Lanes
from persistence.messaging.numbering import event_rules
from persistence.messaging.outbox import Outbox
from persistence.messaging.policies import Policies
from persistence.messaging.retention import queue_rules
from persistence.messaging.state import State
from persistence.routing.bindings import Bindings
from persistence.routing.defaults import Defaults
from persistence.routing.projects import Projects
from persistence.routing.routes import Accounts, Routes
from persistence.routing.scenes import Scenes
from persistence.routing.schedules import scheduler
from persistence.routing.schedules.plans import Plans
from persistence.routing.schedules.runs import Runs
from persistence.routing.side_topics import SideTopics


class UnitOfWork:
    """Everything written through one of these commits together or not at all."""

    __slots__ = ("_policies", "_tx")

    def __init__(self, tx: Transaction, policies: Policies) -> None:
        self._tx = tx
        self._policies = policies

    @property
    def outbox(self) -> Outbox:
        return Outbox(Lanes(self._tx, "outbox", self._policies.outbox, self._policies.events))

    @property
    def inbox(self) -> Inbox:
        return Inbox(Lanes(self._tx, "inbox", self._policies.inbox, self._policies.events))

    @property
    def state(self) -> State:
        return State(self._tx)

    @property
    def dedup(self) -> Dedup:
        return Dedup(self._tx, self._policies.dedup)

    @property
    def events(self) -> Events:
        return Events(self._tx, self._policies.events)

    @property
    def scenes(self) -> Scenes:
        return Scenes(self._tx)

    @property
    def routes(self) -> Routes:
        return Routes(self._tx)

    @property
    def accounts(self) -> Accounts:
        return Accounts(self._tx)

    @property
    def projects(self) -> Projects:
        return Projects(self._tx)

    @property
    def bindings(self) -> Bindings:
        return Bindings(self._tx)

    @property
    def side_topics(self) -> SideTopics:
        return SideTopics(self._tx)

    @property
    def defaults(self) -> Defaults:
        return Defaults(self._tx)

    @property
    def plans(self) -> Plans:
        return Plans(self._tx)

    @property
    def runs(self) -> Runs:
        return Runs(self._tx)

    @property
    def session(self) -> Session:
        """An ORM session for the application's own models, in this unit's transaction."""
        return self._tx.session

    def savepoint(self) -> AbstractContextManager[None]:
        """A part of the unit that an exception undoes by itself."""
        return self._tx.savepoint()

    def after_commit(self, callback: Callable[[], object]) -> None:
        """Call a plain function once this unit is durable, and never if it is undone."""
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise InvalidInput("after_commit takes a plain function. To start a coroutine, create a task in one.")
        self._tx.after_commit(callback)


def retention_rules(policies: Policies) -> list[Rule]:
    return [
        *queue_rules("outbox", policies.outbox, policies.events),
        *queue_rules("inbox", policies.inbox, policies.events),
        *dedup_rules(policies.dedup),
        *event_rules(policies.events),
        counters.RETENTION,
        scheduler.RETENTION,
    ]
