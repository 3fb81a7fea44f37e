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
    ]
