"""Begins, commits and rolls back the store's own transactions."""

import asyncio
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Generic, TypeVar

from persistence.core.transaction import Commit, Context, Transaction, run_callbacks
from persistence.dialects.pool import Pool
from persistence.errors import InvalidInput, StoreUnavailable
from persistence.forks import ForkAware

T = TypeVar("T")


class Transactor(ForkAware):
    def __init__(self, context: Context) -> None:
        self.context = context
        self.database = context.database
        # The threads that have a write unit open, each with the asyncio task that opened it.
        self._writing: dict[int, object] = {}
        self.watch_forks()

    def after_fork_in_child(self) -> None:
        self._writing = {}

    def unit(self, readonly: bool = False) -> "Unit[Transaction]":
        return Unit(self, readonly, lambda tx: tx)

    def enter(self) -> int:
        """Note that this thread writes. A second unit would wait for the first, or mix with it."""
        self.refuse_nesting()
        self._writing[get_ident()] = _current_task()
        return get_ident()

    def leave(self, thread: int | None) -> None:
        if thread is not None:
            self._writing.pop(thread, None)

    def refuse_nesting(self, other_tasks_may_wait: bool = False) -> None:
        thread = get_ident()
        if thread in self._writing and (not other_tasks_may_wait or self._writing[thread] is _current_task()):
            raise InvalidInput(
                "This thread already has a write unit open. Use that unit, or uow.savepoint(); "
                "in async code use store.arun()."
            )

    def begin(self, pool: Pool, deadline: float, readonly: bool) -> Transaction:
        while True:
            link = pool.take(deadline)
            tx = Transaction(self.context, link, Commit(), readonly)
            try:
                if readonly:
                    link.guard(self.database.begin_read, link)
                else:
                    link.guard(self.database.begin_write, link, deadline)
                    tx.prepare_to_write()
                return tx
            except BaseException as error:
                link.rollback()
                stale = isinstance(error, StoreUnavailable) and link.reused and link.closed
                pool.give(link)
                if not stale:  # A connection that died while idle had no work to lose.
                    raise

    def commit(self, tx: Transaction) -> None:
        tx.complete()
        if not tx.readonly:
            tx.take_last_steps()
            tx.link.guard(self.database.commit, tx.link, tx.commit.topics)
            self.context.signals.publish(tx.commit.topics | tx.commit.local_topics)

    def end(self, tx: Transaction, pool: Pool) -> None:
        """Roll back whatever did not commit, and give the connection back."""
        link = tx.link
        try:
            if not link.closed:
                tx.finish()
                link.rollback()
        except BaseException:
            link.close()
            raise
        finally:
            tx.finished = True
            pool.give(link)


class Unit(Generic[T]):
    """A transaction that commits on a clean exit. The block gets what `present` makes of it."""

    __slots__ = ("_pool", "_present", "_readonly", "_thread", "_transactor", "_tx")

    def __init__(self, transactor: Transactor, readonly: bool, present: Callable[[Transaction], T]) -> None:
        self._transactor = transactor
        self._readonly = readonly
        self._present = present
        self._pool = transactor.database.readers if readonly else transactor.database.writers

    def __enter__(self) -> T:
        transactor = self._transactor
        self._thread = None if self._readonly else transactor.enter()
        try:
            self._tx = transactor.begin(self._pool, monotonic() + transactor.database.timeout, self._readonly)
        except BaseException:
            transactor.leave(self._thread)
            raise
        return self._present(self._tx)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        transactor, tx = self._transactor, self._tx
        try:
            if kind is None:
                transactor.commit(tx)
        finally:
            transactor.leave(self._thread)
            transactor.end(tx, self._pool)
        if kind is None:
            run_callbacks(tx.callbacks)


def _current_task() -> object:
    loop = asyncio._get_running_loop()
    return loop and asyncio.current_task(loop)
