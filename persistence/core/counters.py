"""Named numbers that change atomically. Each change locks the number until the transaction ends."""

from sqlalchemy import Executable, case, delete, select

from persistence.core.retention import deleting, forgetting_rule
from persistence.core.statements import Int, Statement, Str
from persistence.core.tables import CounterRow
from persistence.core.transaction import Transaction
from persistence.dialects.base import Database

_KEY = [CounterRow.kind, CounterRow.name]


class Counters:
    """The numbers of one kind, so that one subject's names cannot reach another's."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def get(self, tx: Transaction, name: str) -> int | None:
        value: int | None = tx.value(_get, self.kind, name, tx.now())
        return value

    def add(self, tx: Transaction, name: str, step: int, ttl: int | None = None) -> int:
        """A number that is missing or has expired counts from zero."""
        now = tx.now()
        return int(tx.value(_add, self.kind, name, step, now, None if ttl is None else now + ttl))

    def raise_to(self, tx: Transaction, name: str, least: int, step: int = 0) -> int:
        """Set the number to the greater of itself and `least`, plus `step`."""
        return int(tx.value(_raise_to, self.kind, name, least, step))

    def clear(self, tx: Transaction, name: str) -> None:
        tx.change(_clear, self.kind, name)

    def clear_unlocked(self, tx: Transaction) -> set[str]:
        """Clear the numbers that no other transaction has locked, and return the names of the rest."""
        tx.change(_clear_unlocked, self.kind)
        return {name for (name,) in tx.rows(_names, self.kind)}


@Statement
def _get(kind: Str, name: Str, now: Int) -> Executable:
    alive = CounterRow.expires_at.is_(None) | (CounterRow.expires_at > now)
    return select(CounterRow.value).where(CounterRow.kind == kind, CounterRow.name == name, alive)


@Statement
def _add(db: Database, kind: Str, name: Str, step: Int, now: Int, expires_at: Int) -> Executable:
    value = case((CounterRow.expires_at <= now, 0), else_=CounterRow.value) + step
    return (
        db.insert(CounterRow)
        .values(kind=kind, name=name, value=step, expires_at=expires_at)
        .on_conflict_do_update(index_elements=_KEY, set_={"value": value, "expires_at": expires_at})
        .returning(CounterRow.value)
    )


@Statement
def _raise_to(db: Database, kind: Str, name: Str, least: Int, step: Int) -> Executable:
    value = case((CounterRow.value > least, CounterRow.value), else_=least) + step
    return (
        db.insert(CounterRow)
        .values(kind=kind, name=name, value=least + step)
        .on_conflict_do_update(index_elements=_KEY, set_={"value": value})
        .returning(CounterRow.value)
    )


@Statement
def _clear(kind: Str, name: Str) -> Executable:
    return delete(CounterRow).where(CounterRow.kind == kind, CounterRow.name == name)


@Statement
def _clear_unlocked(kind: Str) -> Executable:
    return deleting(CounterRow, None, CounterRow.kind == kind, order_by=CounterRow.name)


@Statement
def _names(kind: Str) -> Executable:
    return select(CounterRow.name).where(CounterRow.kind == kind)


RETENTION = forgetting_rule("counters", CounterRow, at="expires_at")
