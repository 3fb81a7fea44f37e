"""Holds all the statements of one transaction to one deadline."""

from collections.abc import Callable
from math import inf
from time import monotonic

from persistence.errors import QueryTimeout

# How far past the deadline a statement may run.
_SLACK_SECONDS = 0.01


def late() -> QueryTimeout:
    return QueryTimeout("The query ran past its deadline, or was cancelled. Ask for less, or allow more time.")


class Deadline:
    """`limit(seconds)` has the database interrupt any statement from then on that runs for longer."""

    __slots__ = ("_allowed", "_at", "_limit")

    def __init__(self, at: float, limit: Callable[[float], None]) -> None:
        self._at = at
        self._limit = limit
        self._allowed = inf

    def keep(self) -> bool:
        """Call it before each statement. Returns whether it has set a new limit."""
        left = self._at - monotonic()
        if left <= 0:
            raise late()
        if self._allowed <= left + _SLACK_SECONDS:
            return False
        self._allowed = left
        self._limit(left)
        return True

    def forget_limit(self) -> None:
        """A rollback to a savepoint may have brought back an earlier one."""
        self._allowed = inf
