"""Starts producers and workers, and does them harm. `python -m torture` runs it with `disk.c` preloaded."""

import asyncio
import json
import logging
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from persistence import Keyring, ops
from persistence.messaging import leases
from tests import cluster
from torture import gateway
from torture.checker import violations
from torture.gateway import LEASE, World
from torture.ledger import Ledger

_LANES = [[f"{producer}{number}" for number in range(8)] for producer in "ab"]
_WORKERS = 3


class Storm:
    def __init__(self, world: World, server: cluster.Throwaway | None, seed: int) -> None:
        self._world, self._server, self._random = world, server, random.Random(seed)
        self._roles: list[Callable[[], Callable[[], None]]] = [partial(self._producer, lanes) for lanes in _LANES]
        self._roles += [lambda: lambda: asyncio.run(gateway.work(world, world.open()))] * _WORKERS
        self._processes: dict[int, object] = {}
        self.problems: list[str] = []

    def run(self, kills: int) -> Counter[str]:
        counts = {self.kill: kills, self.stall: max(4, kills // 20), self.freeze: 1 + kills // 20}
        counts |= {self.step_clock: 2 + kills // 10, self.fill_disk: 1 + kills // 50}
        if self._server:
            counts[self.crash_server] = 1 + kills // 50
        faults = list(Counter(counts).elements())
        self._random.shuffle(faults)
        try:
            for slot in range(len(self._roles)):
                self._start(slot)
            for fault in faults:
                time.sleep(self._random.uniform(0, 0.2))
                fault()
        finally:
            for slot in self._processes:
                self._end(slot)
        return Counter(fault.__name__ for fault in faults)

    def kill(self) -> None:
        self._end(slot := self._random.randrange(len(self._roles)))
        self._start(slot)

    def stall(self) -> None:
        """A worker stops inside a handler, and wakes once another has claimed its message."""
        ledger, before = self._world.ledger, len(self._world.ledger.of("stalled"))
        self._world.stall.value = True
        if _within(2, lambda: len(ledger.of("stalled")) > before):
            message = ledger.of("stalled")[-1]
            if _within(1, lambda: any(run[:2] == message and run[2] > 1 for run in ledger.of("asked")[-200:])):
                ledger.note("overtaken")
        self._world.stall.value = False
        for process in self._processes.values():
            os.kill(process.pid, signal.SIGCONT)

    def freeze(self) -> None:
        """At any moment, and so perhaps with locks held."""
        process = self._random.choice(list(self._processes.values()))
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(2 * LEASE.total_seconds())
        os.kill(process.pid, signal.SIGCONT)

    def step_clock(self) -> None:
        self._world.skew.value += self._random.choice([-1, -0.2, 0.2, 60])

    def fill_disk(self) -> None:
        (flag := Path(os.environ["DISK_FULL"])).touch()
        time.sleep(0.3)
        flag.unlink()
        if self._server:  # It ends itself if it cannot write its log.
            self.crash_server()

    def crash_server(self) -> None:
        with suppress(RuntimeError):
            self._server.stop("immediate")
        if not _within(30, self._try_to_start_server):
            self._server.start()

    def _try_to_start_server(self) -> bool:
        """It refuses for as long as a process of the old one is left."""
        with suppress(RuntimeError):
            self._server.start()
            return True
        return False

    def _producer(self, lanes: list[str]) -> Callable[[], None]:
        last = dict(self._world.ledger.of("confirmed"))
        return partial(gateway.produce, self._world, {lane: last.get(lane, 0) for lane in lanes})

    def _start(self, slot: int) -> None:
        self._processes[slot] = get_context("fork").Process(target=self._roles[slot]())
        self._processes[slot].start()

    def _end(self, slot: int) -> None:
        (process := self._processes[slot]).kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            self.problems.append(f"crash: a process ended by itself, with status {process.exitcode}")


def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _drain(world: World) -> None:
    world.skew.value += 60
    with world.open() as store:
        for _ in range(2):  # The inbox's last answers may come after the outbox has gone idle.
            asyncio.run(gateway.work(world, store, until_idle=True))


def main(kind: str, kills: int, seed: int, token_check: bool) -> dict[str, object]:
    logging.disable(logging.WARNING)
    if not token_check:
        leases.holds.__code__ = (lambda lane, claim: lane is not None and claim.place.seq >= lane.head).__code__
    tempfile.tempdir = disk = os.environ["DISK"]
    with ExitStack() as stack:
        server = stack.enter_context(cluster.throwaway()) if kind == "postgres" else None
        db = stack.enter_context(server.database()) if server else f"{disk}/gateway.db"
        world = World(db, Keyring.generate(), ledger := Ledger(Path(disk).with_name("ledger")))
        # Once through here, so that the forked processes start with their statements compiled.
        with world.open() as store:
            gateway.offer(world, store, _LANES[0][0], 1)
            gateway.edit(world, store)
        _drain(world)

        faults = (storm := Storm(world, server, seed)).run(kills)
        _drain(world)
        with world.open() as store, store.read() as uow:
            lanes = [lane for lanes in _LANES for lane in lanes]
            histories = {lane: [entry.item for entry in uow.history.window(lane, None)] for lane in lanes}
            problems = [*storm.problems, *violations(ledger, histories, uow.state.get("edits"))]
            problems += [f"check: {finding.problem}" for finding in ops.check(store, deep=True).findings]
    runs = ledger.of("asked") + ledger.of("sent")
    return {
        "faults": faults,
        "confirmed": len(ledger.of("confirmed")),
        "repeats with notice": sum(uncertain for *_, uncertain in runs),
        "stalled workers overtaken": len(ledger.of("overtaken")),
        "refused": Counter(name for (name,) in ledger.of("refused")),
        "violations": problems,
    }


if __name__ == "__main__":
    print(json.dumps(main(*json.loads(sys.argv[1]))))
