"""A bounded set of links, lent in the order that callers asked."""

from collections import deque
from collections.abc import Callable
from threading import Lock
from time import monotonic

from persistence.dialects.link import Link
from persistence.errors import StoreBusy, StoreUnavailable


def busy() -> StoreBusy:
    return StoreBusy(
        "The database stayed busy for longer than busy_timeout, and nothing was written. "
        "Try again, and keep units of work short."
    )


class Pool:
    """Unlike SQLAlchemy's pool it costs a microsecond, and a busy thread cannot starve a waiting one."""

    def __init__(self, connect: Callable[[], Link], size: int) -> None:
        self._connect = connect
        self.size = self.free = size
        self._idle: list[Link] = []
        self._lent: set[Link] = set()
        self._waiting: deque[Lock] = deque()
        self._mutex = Lock()
        self._closed = False

    def take(self, deadline: float) -> Link:
        if not self._reserve(deadline):
            raise busy()
        try:
            if self._closed:
                raise StoreUnavailable("The store is closed. Open a new one.")
            try:
                link = self._idle.pop()
            except IndexError:
                link = self._connect()
        except BaseException:
            self.vacate()
            raise
        self._lent.add(link)
        return link

    def give(self, link: Link) -> None:
        if link not in self._lent:  # It was lent before a fork.
            return
        self._lent.remove(link)
        if not link.closed:
            link.reused = True
            self._idle.append(link)
        if self._closed:
            self._close_idle()
        self.vacate()

    def _reserve(self, deadline: float) -> bool:
        with self._mutex:
            if self.free:
                self.free -= 1
                return True
            turn = Lock()
            turn.acquire()
            self._waiting.append(turn)
        granted = False
        try:
            granted = turn.acquire(timeout=max(0, deadline - monotonic()))
        finally:
            if not granted:
                self._withdraw(turn)
        return granted

    def _withdraw(self, turn: Lock) -> None:
        with self._mutex:
            if turn in self._waiting:
                self._waiting.remove(turn)
                return
        self.vacate()  # The turn came just too late: pass it on.

    def vacate(self) -> None:
        with self._mutex:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self.free += 1

    def empty(self, deadline: float) -> int:
        """Wait for lent links and close all. Returns how many places the caller must `vacate`."""
        reserved = sum(self._reserve(deadline) for _ in range(self.size))
        self._close_idle()
        return reserved

    def abandon(self) -> bool:
        """Start afresh in a forked child. Returns whether any of the parent's links was inherited."""
        inherited = [*self._idle, *self._lent]
        for link in inherited:
            link.abandon()
        self._idle, self._lent, self._waiting = [], set(), deque()
        self._mutex, self.free = Lock(), self.size
        return bool(inherited)

    def close(self) -> None:
        """Close the idle links now, and each lent one when it comes back."""
        self._closed = True
        self._close_idle()

    def _close_idle(self) -> None:
        with self._mutex:
            idle, self._idle = self._idle, []
        for link in idle:
            link.close()
