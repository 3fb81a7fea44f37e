"""Begins, commits and rolls back the store's own transactions."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from time import monotonic

from persistence.core.transaction import Commit, Context, Transaction, run_callbacks
from persistence.dialects.pool import Pool
from persistence.errors import InvalidInput, StoreUnavailable
from persistence.forks import ForkAware


class Transactor(ForkAware):
    def __init__(self, context: Context) -> None:
        self.context = context
        self.database = context.database
        # The threads that have a write unit open, each with the asyncio task that opened it.
        self._writing: dict[int, object] = {}
        self.watch_forks()

    def after_fork_in_child(self) -> None:
        self._writing = {}

    @contextmanager
    def unit(self, readonly: bool = False) -> Iterator[Transaction]:
        """A transaction that commits on a clean exit."""
        pool = self.database.readers if readonly else self.database.writers
        thread = None if readonly else self.enter()
        try:
            tx = self.begin(pool, monotonic() + self.database.timeout, readonly)
            try:
                yield tx
                self.commit(tx)
            finally:
                self.end(tx, pool)
        finally:
            self.leave(thread)
        run_callbacks(tx.callbacks)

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


def _current_task() -> object:
    loop = asyncio._get_running_loop()
    return loop and asyncio.current_task(loop)
