"""Where each agent session's replies go, and when each account was last heard of."""

from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Executable

from persistence.core.clock import instant
from persistence.core.filters import Filters
from persistence.core.inputs import Id, choice, identifier, optional_identifier
from persistence.core.paging import Page
from persistence.core.scope import Scope, encode_scope
from persistence.core.statements import Int, Statement, Str
from persistence.core.transaction import Transaction
from persistence.dialects.base import Database
from persistence.routing.records import Account, Route
from persistence.routing.tables import ACCOUNTS, ROUTES, RouteRow

Direction = Literal["in", "out"]


class Routes:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx

    def set(self, session: Id, *, account: Id, scope: Scope, at: datetime | None = None) -> Route:
        """Point a session at an account and a scope, wherever it pointed before."""
        values = identifier(session, "session"), identifier(account, "account"), encode_scope(scope)
        time = self._tx.now() if at is None else instant(at, "at")
        return Route._from_row(ROUTES.fetch(self._tx, _upsert, *values, time)[0])

    def find(self, session: Id) -> Route | None:
        row = ROUTES.find(self._tx, session=identifier(session, "session"))
        return Route._from_row(row) if row else None

    def of_scope(
        self, scope: Scope, *, account: Id | None = None, limit: int = 50, cursor: str | None = None
    ) -> Page[Route]:
        """The routes that lead to a scope, by session."""
        where = [RouteRow.scope == encode_scope(scope), *Filters(self._tx).matching(RouteRow, account=account)]
        return ROUTES.page(self._tx, where, ["session"], limit, cursor, Route._from_row)

    def page(self, *, limit: int = 50, cursor: str | None = None) -> Page[Route]:
        return ROUTES.page(self._tx, [], ["session"], limit, cursor, Route._from_row)

    def delete(self, session: Id) -> bool:
        return ROUTES.delete(self._tx, session=identifier(session, "session")) > 0


class Accounts:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx

    def touch(
        self, account: Id, *, direction: Direction | None = None, session: Id | None = None, at: datetime | None = None
    ) -> Account:
        """Note activity, by default now. No time moves back, and an `at` that is too old names no last session."""
        tx, key, session = self._tx, identifier(account, "account"), optional_identifier(session, "session")
        columns = ["last_activity_at"]
        if direction is not None:
            columns.append(f"last_{choice(direction, 'direction', Direction)}bound_at")
        if session is not None:
            columns.append("last_session_at")
        time = tx.now() if at is None else instant(at, "at")
        row = ACCOUNTS.ensure(tx, {"id": key}, last_activity_at=time)
        values: dict[str, Any] = {
            name: time if (old := getattr(row, name)) is None else max(time, old) for name in columns
        }
        # Without `at` this call is the latest, even if the clock has stepped back.
        if session is not None and (at is None or values["last_session_at"] == time):
            values["last_session"] = session
        return Account._from_row(ACCOUNTS.update(tx, row, **values))

    def find(self, account: Id) -> Account | None:
        row = ACCOUNTS.find(self._tx, id=identifier(account, "account"))
        return Account._from_row(row) if row else None

    def page(self, *, limit: int = 50, cursor: str | None = None) -> Page[Account]:
        return ACCOUNTS.page(self._tx, [], ["id"], limit, cursor, Account._from_row)


@Statement
def _upsert(db: Database, session: Str, account: Str, scope: Str, now: Int) -> Executable:
    values = {"account": account, "scope": scope, "updated_at": now}
    insert = db.insert(RouteRow).values(session=session, **values)
    return insert.on_conflict_do_update(index_elements=["session"], set_=values).returning(RouteRow.__table__)
