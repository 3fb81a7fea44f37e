"""A bounded set of links, lent in the order that callers asked."""

from collections.abc import Callable
from threading import Lock, RLock
from time import monotonic

from persistence.dialects.link import Link
from persistence.errors import StoreBusy, StoreUnavailable


def busy() -> StoreBusy:
    return StoreBusy(
        "The database stayed busy for longer than busy_timeout, and nothing was written. "
        "Try again, and keep units of work short. Inside a transaction of your own, use store.join."
    )


def closed() -> StoreUnavailable:
    return StoreUnavailable("The store is closed. Open a new one.")


class Pool:
    """Unlike SQLAlchemy's pool it costs a microsecond, and a busy thread cannot starve a waiting one.

    A borrower brings a ticket, any new object, and must `give` it back whatever became of `take`.
    Giving it back again does nothing, so that cleaning up after a KeyboardInterrupt can start over.
    """

    def __init__(self, connect: Callable[[], Link], size: int) -> None:
        self._connect = connect
        self.size = size
        self._idle: list[Link] = []
        self.lent: dict[object, Link | None] = {}
        self._waiting: dict[object, Lock] = {}
        self._mutex = RLock()
        self._closed = False

    def take(self, ticket: object, deadline: float) -> Link:
        if not self._reserve(ticket, deadline):
            raise busy()
        if self._closed:
            raise closed()
        try:
            link = self._idle.pop()
        except IndexError:
            link = None
        link = self.lent[ticket] = link or self._connect()
        return link

    def give(self, ticket: object) -> None:
        with self._mutex:
            self._waiting.pop(ticket, None)
            link = self.lent.pop(ticket, None)
            if link is not None and not link.closed:
                link.reused = True
                self._idle.append(link)
            while self._waiting and len(self.lent) < self.size:
                first = next(iter(self._waiting))
                self.lent[first] = None
                self._waiting.pop(first).release()
        if self._closed:
            self._close_idle()

    def _reserve(self, ticket: object, deadline: float) -> bool:
        with self._mutex:
            if ticket in self.lent or len(self.lent) < self.size:
                self.lent[ticket] = None
                return True
            turn = Lock()
            turn.acquire()
            self._waiting[ticket] = turn
        return turn.acquire(timeout=max(0, deadline - monotonic()))

    def empty(self, deadline: float) -> list[object]:
        """Wait for the lent links, and close all. None is lent until the returned tickets are given back."""
        tickets = [object() for _ in range(self.size)]
        for ticket in tickets:
            self._reserve(ticket, deadline)
        self._close_idle()
        return tickets

    def abandon(self) -> bool:
        """Start afresh in a forked child. Returns whether any of the parent's links was inherited."""
        inherited = [*self._idle, *filter(None, self.lent.values())]
        for link in inherited:
            link.abandon()
        self._idle, self.lent, self._waiting, self._mutex = [], {}, {}, RLock()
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
