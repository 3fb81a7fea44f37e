"""One run of a worker's handler, and the exceptions through which a handler speaks."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from persistence.core.clock import duration
from persistence.core.logs import describe, log
from persistence.errors import InvalidInput, LeaseLost, QueryTimeout, StorageFull, StoreBusy, StoreUnavailable
from persistence.messaging.queue import Queue, failure
from persistence.messaging.records import Claim
from persistence.messaging.rounds import Release, Verdict
from persistence.store import Store
from persistence.unit_of_work import UnitOfWork

PASSING = (StoreBusy, StoreUnavailable, StorageFull, QueryTimeout)
RETRY_SECONDS = 0.5


class Defer(Exception):
    """Nothing was sent, and it is not the message's fault: the channel is offline. It costs no attempt."""

    delay = timedelta(seconds=5)

    def __init__(self, delay: timedelta = delay) -> None:
        duration(delay, "delay", zero=True)
        super().__init__(delay)
        self.delay = delay


class RetryAfter(Exception):
    """The platform refused the message for now. It costs an attempt, and is not marked uncertain."""

    delay: timedelta | None = None
    reason = ""

    def __init__(self, delay: timedelta, reason: str = "") -> None:
        duration(delay, "delay", zero=True)
        super().__init__(delay, reason)
        self.delay = delay
        self.reason = reason

    def __str__(self) -> str:
        return str(self.reason)


class Permanent(Exception):
    """No further attempt can succeed: the message becomes a dead letter."""


@dataclass(frozen=True, slots=True)
class Handling:
    """What all deliveries of a worker have in common. `threads` is None for an async handler."""

    store: Store
    handler: Callable[[Any], Any]
    takes_list: bool
    timeout: float | None
    threads: Executor | None


class Delivery:
    """The claims of one lane, from the start of their handler until they are settled."""

    __slots__ = ("claims", "committed", "renew_at", "started", "task", "verdict")

    def __init__(self, handling: Handling, claims: list[Claim], renew_at: float) -> None:
        self.claims = claims
        self.renew_at = renew_at
        self.verdict: Verdict = None
        self.started = False
        self.committed = False  # Whether the ack went with the handler's own writes.
        around = handling.store._around_delivery
        self.task = asyncio.create_task(self._deliver_in(around, handling) if around else self._deliver(handling))

    def cancel(self) -> None:
        self._raise_flag()
        self.task.cancel()

    def judge(self) -> None:
        """Turn the way in which the task ended into a verdict."""
        if not self.started:
            self.verdict = Release(0)
        elif self.task.cancelled():
            # A handler that was cut off is not to blame. One that awaited something cancelled backs off.
            self.verdict = failure("The handler was cancelled.", timedelta(0) if self.task.cancelling() else None)
        elif (error := self.task.exception()) is not None:
            try:
                self.verdict = self._verdict_on(error)
            except InvalidInput as bad_delay:
                self.verdict = self._verdict_on(bad_delay)

    def _verdict_on(self, error: BaseException) -> Verdict:
        if isinstance(error, Defer):
            return Release(duration(error.delay, "delay", zero=True))
        if isinstance(error, RetryAfter):
            return failure(error, error.delay, sent=False)
        if not isinstance(error, Permanent):
            log.warning("The handler of message %r raised %s", self.claims[0].id, describe(error))
        return failure(error, permanent=isinstance(error, Permanent))

    async def _deliver_in(self, around: Callable[[list[Claim]], Any], handling: Handling) -> None:
        with around(self.claims):
            await self._deliver(handling)

    async def _deliver(self, handling: Handling) -> None:
        self.started = True
        if handling.timeout is None:
            result = await self._call(handling)
        else:
            async with asyncio.timeout(handling.timeout):
                result = await self._call(handling)
        if callable(result):
            await self._commit_with_ack(handling.store, result)

    async def _call(self, handling: Handling) -> Any:
        argument = list(self.claims) if handling.takes_list else self.claims[0]
        if handling.threads is None:
            result = handling.handler(argument)
        else:
            call = contextvars.copy_context().run
            thread = asyncio.wrap_future(handling.threads.submit(call, _in_thread, handling.handler, argument))
            try:
                await asyncio.wait([thread])
            except asyncio.CancelledError:
                # A thread cannot be interrupted. It keeps its lease, or the next message could overtake it.
                self._raise_flag()
                while not thread.done():
                    with suppress(asyncio.CancelledError):
                        await asyncio.wait([thread])
                raise
            result, error = thread.result()
            if error is not None:
                raise error
        while result is not None and inspect.isawaitable(result):
            result = await result
        return result

    async def _commit_with_ack(self, store: Store, writes: Callable[[UnitOfWork], object]) -> None:
        def commit(uow: UnitOfWork) -> object:
            queue: Queue = getattr(uow, self.claims[0].queue)
            if any(claim is self.claims[-1] for claim in queue.ack_many(self.claims)):
                raise LeaseLost("The lease was lost, so the handler's writes were not made.")
            return writes(uow)

        # The handler's work is done, so a database that is away for a moment must not undo it.
        while not self.committed:
            try:
                await store._replier.arun(store._on_unit(commit))
                self.committed = True
            except PASSING:
                await asyncio.sleep(RETRY_SECONDS)

    def _raise_flag(self) -> None:
        for claim in self.claims:
            vars(claim)["cancelled"] = True


def _in_thread(handler: Callable[[Any], Any], argument: Any) -> tuple[Any, BaseException | None]:
    # As a value: asyncio would log the error of a handler that nobody awaits any more, content and all.
    try:
        return handler(argument), None
    except BaseException as error:
        return None, error
