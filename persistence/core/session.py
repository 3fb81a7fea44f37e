"""The ORM session of a unit of work."""

from contextlib import suppress
from typing import NoReturn

from sqlalchemy import event
from sqlalchemy.orm import ORMExecuteState, Session, SessionTransaction, make_transient
from sqlalchemy.orm.attributes import instance_state

from persistence.dialects.link import Link
from persistence.errors import InvalidInput, PersistenceError


class UnitSession(Session):
    """Works inside a savepoint of the unit's transaction, so its `commit` makes nothing durable."""

    def __init__(self, link: Link) -> None:
        if not link.connection.in_transaction():
            link.connection.begin()  # Only SQLAlchemy's notion of one: it sends nothing.
        super().__init__(link.connection, join_transaction_mode="create_savepoint", expire_on_commit=False)
        self.link: Link | None = link
        self.inserted: list[object] = []
        self._held: list[object] = []

    def begin(self, nested: bool = False) -> SessionTransaction:
        return self.begin_nested() if nested else super().begin()

    def begin_nested(self) -> NoReturn:
        raise InvalidInput("Use uow.savepoint(), which also covers the repositories and after_commit.")

    def close(self) -> None:
        # Closing would roll back the savepoint, and with it the repositories' writes.
        if self.link is not None:
            self.commit()
        self._held += self
        super().close()

    reset = close

    def end(self) -> None:
        self.link = None
        with suppress(Exception):  # The transaction may be lost already.
            self.close()

    def forget(self, since: int = 0) -> None:
        """Tell the objects that their writes were undone, so that adding one again inserts it again."""
        for instance in self.inserted[since:]:
            make_transient(instance)
        del self.inserted[since:]
        self.expire_all()
        with Session() as scratch:
            scratch.add_all(filter(_is_detached, self._held))
            scratch.expire_all()
        self._held = []


def _is_detached(instance: object) -> bool:
    state = instance_state(instance)
    return state.detached and not state.was_deleted


@event.listens_for(UnitSession, "pending_to_persistent")
def _note_insert(session: UnitSession, instance: object) -> None:
    session.inserted.append(instance)


@event.listens_for(UnitSession, "after_transaction_create")
def _refuse_when_ended(session: UnitSession, transaction: object) -> None:
    if session.link is None:
        session.bind = None
        raise InvalidInput("This unit of work has ended, and its session with it. Open a new one.")


@event.listens_for(UnitSession, "do_orm_execute")
def _refuse_after_failure(execution: ORMExecuteState) -> None:
    if isinstance(execution.session, UnitSession) and execution.session.link:
        execution.session.link.check()


@event.listens_for(UnitSession, "after_rollback")
def _doom(session: UnitSession) -> None:
    """A rollback takes the repositories' writes along, so the unit must not commit what is left."""
    if session.link is not None and session.link.failure is None:
        session.link.failure = PersistenceError("Its session was rolled back. To undo a part, use uow.savepoint().")
