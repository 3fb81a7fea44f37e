"""Keeps a category within its cap and its lifetime.

A capped category has a counter, which is also the lock that its writers take before any row. Zero stands for
unknown, so whoever changes a category without knowing its cap just removes the counter. Maintenance
removes them all, which also mends one that has gone wrong.
"""

from typing import Any

from sqlalchemy import Executable, Integer, cast, exists, func, select
from sqlalchemy.orm import aliased

from persistence.core.counters import Counters
from persistence.core.inputs import LARGEST_NUMBER
from persistence.core.retention import Rule, deleting
from persistence.core.statements import Int, Statement, Str
from persistence.core.transaction import Transaction
from persistence.errors import LimitExceeded
from persistence.vault.policies import Category
from persistence.vault.tables import VaultRow, prefix

SIZES = Counters("vault")


def lock(tx: Transaction, category: Category[Any]) -> int:
    """Returns the number of rows, expired ones included, or 0 for a category without a cap."""
    name = category.name
    if category.max_records is None:
        return 0
    return SIZES.add(tx, name, 0) or SIZES.add(tx, name, tx.value(_count, name))


def resize(tx: Transaction, category: Category[Any], by: int) -> int:
    if category.max_records is None:
        SIZES.clear(tx, category.name)
        return 0
    return SIZES.add(tx, category.name, by)


def admit(tx: Transaction, category: Category[Any], size: int, may_evict: bool) -> None:
    """Before an insert into a locked category of this size."""
    if category.max_records is None or size < category.max_records:
        return
    if expired := tx.change(_delete_expired, category.name, tx.now(), LARGEST_NUMBER):
        size = resize(tx, category, -expired)
    if size >= category.max_records and not (may_evict and category.when_full == "evict"):
        raise LimitExceeded(
            f"The category {category.name!r} is at its cap of {category.max_records:,}. "
            "Delete a record, or raise max_records."
        )


def count_in(tx: Transaction, category: Category[Any]) -> None:
    """After the insert, so that the new record gives way itself if all others are spared."""
    name, size = category.name, resize(tx, category, 1)
    if category.max_records is None or category.when_full == "refuse" or (excess := size - category.max_records) <= 0:
        return
    evicted = 0
    if category.spared_by:
        evicted = tx.change(_evict_unspared, name, excess, len(prefix(name)) + 1, prefix(category.spared_by))
    if evicted < excess:
        evicted += tx.change(_evict, name, excess - evicted)
    resize(tx, category, -evicted)


def _expire(tx: Transaction, limit: int) -> int:
    """Goes by the rows, since this process need not know every category, and leaves out those that are locked."""
    name, now, count, busy = "", tx.now(), 0, SIZES.clear_unlocked(tx)
    while count < limit and (found := tx.rows(_next_to_expire, name)):
        [(name, first)] = found
        if first <= now and name not in busy:
            count += tx.change(_delete_expired, name, now, limit - count)
    return count


RETENTION = Rule("vault.expired", _expire)


@Statement
def _count(category: Str) -> Executable:
    return select(func.count()).where(VaultRow.category == category)


@Statement
def _next_to_expire(after: Str) -> Executable:
    later = select(VaultRow.category, VaultRow.expires_at).where(VaultRow.category > after)
    return later.where(VaultRow.expires_at.is_not(None)).order_by(VaultRow.category, VaultRow.expires_at).limit(1)


@Statement
def _delete_expired(category: Str, now: Int, limit: Int) -> Executable:
    due = VaultRow.category == category, VaultRow.expires_at <= now
    return deleting(VaultRow, limit, *due, order_by=VaultRow.expires_at)


@Statement
def _evict(category: Str, limit: Int) -> Executable:
    return deleting(VaultRow, limit, VaultRow.category == category, order_by=VaultRow.seq)


@Statement
def _evict_unspared(category: Str, limit: Int, id_start: Int, sparing: Str) -> Executable:
    other = aliased(VaultRow)
    path = sparing + func.substr(VaultRow.path, cast(id_start, Integer))
    spared = exists().where(other.path == path).correlate(VaultRow)
    return deleting(VaultRow, limit, VaultRow.category == category, ~spared, order_by=VaultRow.seq)
