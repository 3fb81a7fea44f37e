"""Runs functions as units of work, for threads and for asyncio. Where it pays, they share a commit."""

import asyncio
import contextvars
import copy
import random
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from time import monotonic, sleep
from types import CoroutineType
from typing import Any, TypeVar
from weakref import WeakSet

from persistence.core.transaction import Transaction, run_callbacks
from persistence.core.transactor import Transactor
from persistence.dialects.pool import Pool, busy
from persistence.errors import Deadlock, InvalidInput, StoreUnavailable
from persistence.forks import ForkAware

T = TypeVar("T")

_DEADLOCK_TRIES = 6
# A shared commit takes no more functions after this long, so that other writers get their turn.
_SHARE_SECONDS = 0.02
_SAVEPOINT = "gw_job"


class _Job:
    __slots__ = ("callbacks", "context", "done", "error", "function", "future", "result", "since")

    def __init__(self, function: Callable[[Transaction], Any]) -> None:
        self.function = function
        self.context = contextvars.copy_context()
        self.since = monotonic()
        self.result: Any = None
        self.error: BaseException | None = None
        self.callbacks: list[Callable[[], object]] = []
        # The caller waits for one of these, unless it runs the job itself.
        self.future: asyncio.Future[None] | None = None
        self.done: Lock | None = None

    def fail(self, error: BaseException) -> "_Job":
        self.result, self.error, self.callbacks = None, error, []
        return self

    def outcome(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


class Runner(ForkAware):
    def __init__(self, transactor: Transactor, pool: Pool, readonly: bool = False) -> None:
        self._transactor = transactor
        self._pool = pool
        self._readonly = readonly
        self._timeout = transactor.database.timeout
        self._shares = transactor.database.one_writer and not readonly
        self._last_commit = 0.0
        self.after_fork_in_child()
        self.watch_forks()

    def after_fork_in_child(self) -> None:
        self._waiting: deque[_Job] = deque()
        self._watched: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
        self._called = False
        self._threads = ThreadPoolExecutor(self._pool.size, thread_name_prefix="persistence")

    def close(self) -> None:
        """Finish the functions that were handed in."""
        self._threads.shutdown()

    def run(self, function: Callable[[Transaction], T]) -> T:
        self._transactor.refuse_nesting()
        job = _Job(function)
        if self._shares and (self._waiting or not self._pool.free):
            self._wait_for(job)
        else:
            self._transact_alone(job)
        run_callbacks(job.callbacks)
        result: T = job.outcome()
        return result

    async def arun(self, function: Callable[[Transaction], T]) -> T:
        if not self._readonly:
            self._transactor.refuse_nesting(other_tasks_may_wait=True)
        loop = asyncio.get_running_loop()
        job = _Job(function)
        future = job.future = loop.create_future()
        self._submit(job)
        if loop not in self._watched:
            self._watched.add(loop)
            loop.call_later(self._timeout, self._expire, loop)
        await future
        result: T = job.outcome()
        return result

    def _submit(self, job: _Job) -> None:
        self._waiting.append(job)
        if self._shares and self._called:
            return
        self._called = True
        try:
            self._threads.submit(self._serve)
        except RuntimeError:
            self._called = False
            if _withdraw(self._waiting, job):
                raise StoreUnavailable("The store is closed. Open a new one.") from None

    def _deadline(self, job: _Job) -> float:
        # A long queue that moves is not a lock that is stuck.
        return max(job.since, self._last_commit) + self._timeout

    def _wait_for(self, job: _Job) -> None:
        done = job.done = Lock()
        done.acquire()
        self._submit(job)
        try:
            while not done.acquire(timeout=max(0.05, self._deadline(job) - monotonic())):
                if monotonic() >= self._deadline(job) and _withdraw(self._waiting, job):
                    raise busy()
        except BaseException:
            _withdraw(self._waiting, job)
            raise

    def _expire(self, loop: asyncio.AbstractEventLoop) -> None:
        """Fail the loop's jobs that have waited too long. One timer serves them all."""
        for job in self._waiting.copy():
            if job.future is not None and job.future.get_loop() is loop:
                if (left := self._deadline(job) - monotonic()) > 0:
                    loop.call_later(left, self._expire, loop)
                    return
                if _withdraw(self._waiting, job):
                    _resolve([job.fail(busy())])
        self._watched.discard(loop)

    def _serve(self) -> None:
        self._called = False
        while self._waiting:
            if self._shares:
                _deliver(self._transact(self._waiting))
            elif job := _next(self._waiting):
                _deliver(self._transact_alone(job))

    def _transact_alone(self, job: _Job) -> list[_Job]:
        """Only here can there be a deadlock, since functions that share commits have one writer."""
        for attempt in range(1, _DEADLOCK_TRIES + 1):
            ended = self._transact(deque([job]))
            if not isinstance(job.error, Deadlock) or attempt == _DEADLOCK_TRIES:
                break
            sleep(random.uniform(0, 0.005 * 2**attempt))
        return ended

    def _transact(self, jobs: deque[_Job]) -> list[_Job]:
        """Take jobs into one transaction. Returns those that ended; the others are back in the queue."""
        transactor = self._transactor
        thread = None if self._readonly else transactor.enter()
        try:
            try:
                oldest = jobs[0]
            except IndexError:  # It was withdrawn.
                return []
            try:
                root = transactor.begin(self._pool, self._deadline(oldest), self._readonly)
            except BaseException as error:
                return [oldest.fail(error)] if _withdraw(jobs, oldest) else []
            try:
                return self._fill_and_commit(root, jobs)
            finally:
                transactor.end(root, self._pool)
        finally:
            transactor.leave(thread)

    def _fill_and_commit(self, root: Transaction, jobs: deque[_Job]) -> list[_Job]:
        taken: list[_Job] = []
        until = monotonic() + _SHARE_SECONDS
        while (not taken or monotonic() < until) and (job := _next(jobs)):
            if not self._attempt(job, root, alone=not taken):
                jobs.extendleft(reversed(taken))  # Their work went with the transaction, so they run again.
                return [job]
            taken.append(job)
        try:
            self._transactor.commit(root)
            self._last_commit = monotonic()
        except BaseException as error:
            for job in taken:
                job.fail(job.error or (copy.copy(error) if len(taken) > 1 else error))
        return taken

    def _attempt(self, job: _Job, root: Transaction, alone: bool) -> bool:
        """Run a job's function. Returns whether the transaction can go on."""
        link = root.link
        tx = Transaction(root.context, link, root.commit, root.readonly)
        try:
            if not alone:
                link.guard(link.savepoint, _SAVEPOINT)
            result = job.context.run(job.function, tx)
            if isinstance(result, CoroutineType):
                result.close()
                raise InvalidInput("A unit of work cannot await. Pass a plain function, not a coroutine function.")
            tx.complete()
            if not alone:
                link.guard(link.release, _SAVEPOINT)
            job.result, job.error, job.callbacks = result, None, tx.callbacks
            return True
        except BaseException as error:
            job.fail(error)
            return not alone and tx.undo(_SAVEPOINT)
        finally:
            tx.finish()


def _withdraw(jobs: deque[_Job], job: _Job) -> bool:
    """Returns False if the job has been taken."""
    while True:
        try:
            jobs.remove(job)
            return True
        except ValueError:
            return False
        except (RuntimeError, IndexError):  # Another thread changed the queue meanwhile.
            continue


def _next(jobs: deque[_Job]) -> _Job | None:
    try:
        while True:
            job = jobs.popleft()
            if job.future is None or not job.future.cancelled():
                return job
    except IndexError:
        return None


def _deliver(jobs: list[_Job]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[_Job]] = defaultdict(list)
    for job in jobs:
        if job.future is not None:
            by_loop[job.future.get_loop()].append(job)
        elif job.done is not None:
            job.done.release()
    for loop, own in by_loop.items():
        try:
            loop.call_soon_threadsafe(_resolve, own)
        except RuntimeError:  # The loop has closed, but the commit stands.
            run_callbacks([callback for job in own for callback in job.callbacks])


def _resolve(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.future is not None and not job.future.done():
            job.future.set_result(None)
    for job in jobs:
        if job.callbacks:
            job.context.run(run_callbacks, job.callbacks)
