"""Runs read units for asyncio, each within a deadline."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import get_ident
from time import monotonic
from typing import Any, TypeVar

from persistence.core.transaction import Transaction
from persistence.core.transactor import Transactor, plain_result
from persistence.dialects.link import late
from persistence.dialects.pool import closed
from persistence.errors import StoreBusy
from persistence.forks import ForkAware

T = TypeVar("T")
Outcome = tuple[Any, BaseException | None]


class Reader(ForkAware):
    def __init__(self, transactor: Transactor, capacity: int) -> None:
        self._transactor = transactor
        self._capacity = capacity
        self.after_fork_in_child()
        self.watch_forks()

    def after_fork_in_child(self) -> None:
        # A read stays here until a thread is done with it, even if its caller has left.
        self._unfinished: set[asyncio.Future[Outcome]] = set()
        self._serving: set[int] = set()
        self._threads = ThreadPoolExecutor(self._transactor.database.readers.size, "persistence-read")

    def close(self) -> None:
        """Finish the functions that were handed in."""
        self._threads.shutdown(wait=get_ident() not in self._serving)

    async def read(self, function: Callable[[Transaction], T], seconds: float) -> T:
        if len(self._unfinished) >= self._capacity:
            raise StoreBusy(f"{self._capacity} reads are unfinished. Try again later, or raise max_reads.")
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Outcome] = loop.create_future()
        self._unfinished.add(future)
        try:
            self._threads.submit(contextvars.copy_context().run, self._serve, function, monotonic() + seconds, future)
        except RuntimeError:
            self._unfinished.discard(future)
            raise closed() from None
        # The database stops a statement by itself. This frees the caller from a wait or from slow Python.
        timer = loop.call_later(seconds, lambda: _settle(future, (None, late())))
        try:
            result: T
            result, error = await future
        finally:
            timer.cancel()
        if error is not None:
            raise error
        return result

    def _serve(self, function: Callable[[Transaction], Any], deadline: float, future: asyncio.Future[Outcome]) -> None:
        self._serving.add(get_ident())
        outcome: Outcome = None, None
        try:
            if not future.done():
                outcome = self._transact(function, deadline), None
        except BaseException as error:
            outcome = None, late() if isinstance(error, StoreBusy) and monotonic() >= deadline else error
        self._unfinished.discard(future)
        with suppress(RuntimeError):  # The loop is closed.
            future.get_loop().call_soon_threadsafe(_settle, future, outcome)

    def _transact(self, function: Callable[[Transaction], T], deadline: float) -> T:
        unit = self._transactor.unit(readonly=True)
        try:
            tx = unit.begin(deadline)
            with tx.link.within(deadline, tx.context.database.limit):
                result = plain_result(function(tx))
            unit.commit()
            return result
        finally:
            unit.close()


def _settle(future: asyncio.Future[Outcome], outcome: Outcome) -> None:
    if not future.done():
        future.set_result(outcome)
