"""The ORM session of a unit of work."""

from contextlib import suppress

from sqlalchemy import event
from sqlalchemy.orm import Session

from persistence.dialects.link import Link
from persistence.errors import InvalidInput, PersistenceError


class UnitSession(Session):
    """Works inside a savepoint of the unit's transaction, so its `commit` makes nothing durable."""

    def __init__(self, link: Link) -> None:
        if not link.connection.in_transaction():
            link.connection.begin()  # Only SQLAlchemy's notion of one: it sends nothing.
        super().__init__(link.connection, join_transaction_mode="create_savepoint", expire_on_commit=False)
        self.link: Link | None = link

    def end(self) -> None:
        self.link = None
        with suppress(Exception):  # The transaction may be lost already.
            self.close()

    def close(self) -> None:
        # Closing would roll back the savepoint, and with it the repositories' writes.
        if self.link is not None:
            self.commit()
        super().close()


@event.listens_for(UnitSession, "after_transaction_create")
def _refuse_when_ended(session: UnitSession, transaction: object) -> None:
    if session.link is None:
        session.bind = None
        raise InvalidInput("This unit of work has ended, and its session with it. Open a new one.")


@event.listens_for(UnitSession, "after_rollback")
def _doom(session: UnitSession) -> None:
    """A rollback takes the repositories' writes along, so the unit must not commit what is left."""
    link = session.link
    if link is None:
        return
    if session.in_nested_transaction():
        link.failure = None
    elif link.failure is None:
        link.failure = PersistenceError("Its session was rolled back. To undo a part, use uow.savepoint().")
