"""Helpers for testing a program that uses the store."""

from datetime import UTC, datetime, timedelta


class Clock:
    """A clock that stands still until it is moved. Pass it as `Store.open(..., clock=clock)`."""

    def __init__(self, now: datetime = datetime(2030, 1, 1, tzinfo=UTC)) -> None:
        self.now = now

    def __call__(self) -> datetime:
        return self.now

    def advance(self, by: timedelta) -> None:
        """A negative duration steps it back."""
        self.now += by
