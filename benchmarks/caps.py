"""Appends to the capped logs, each in a unit of its own: with the log at its caps, and with it empty."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any

from benchmarks.harness import BATCH, LANES, PAYLOAD, Stopwatch
from benchmarks.ours import open_store
from persistence import DedupPolicy, EventPolicy, TranscriptPolicy, UnitOfWork

_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Log:
    """`append(uow, n)` adds the nth row, and `full` rows reach the caps."""

    title: str
    append: Callable[[UnitOfWork, int], object]
    full: int
    policies: dict[str, Any] = field(default_factory=dict)


def _drop(uow: UnitOfWork, n: int, group: int, sender: int) -> None:
    about = {"sender": sender, "message_id": n, "kind": "text", "size": len(PAYLOAD)}
    uow.audit.add(group, direction="in", **about, decision="drop", reason="not a member")


LOGS = {
    "dedup": Log(
        "dedup",
        lambda uow, n: uow.dedup.first_seen(n, _DAY),
        50_000,
        {"dedup": DedupPolicy(max_keys={"default": 50_000})},
    ),
    "events": Log(
        "events", lambda uow, n: uow.events.append("t", PAYLOAD), 50_000, {"events": EventPolicy(max_events=50_000)}
    ),
    "audit-flood": Log("audit, one sender", lambda uow, n: _drop(uow, n, 0, 0), 5000),
    "audit": Log("audit, 7 groups of 20 senders", lambda uow, n: _drop(uow, n, n % 7, n // 7 % 20), 56_000),
    "audit-strangers": Log("audit, each row from a new sender", lambda uow, n: _drop(uow, n, n % LANES, n), 51_000),
    "transcript": Log(
        "transcript",
        lambda uow, n: uow.transcript.add(n % 7, PAYLOAD, direction="in", sender=n // 7 % 20),
        51_000,
        {"transcript": TranscriptPolicy(max_bytes=50_000 * len(PAYLOAD))},
    ),
}


def append(log: Log, at_caps: bool, appends: int, place: str) -> float:
    numbers = count()
    with open_store(place, **log.policies) as store:
        for _ in range(log.full // BATCH if at_caps else 1):
            store.run(lambda uow: [log.append(uow, next(numbers)) for _ in range(BATCH)])
        with Stopwatch() as watch:
            for _ in range(appends):
                with store.unit_of_work() as uow:
                    log.append(uow, next(numbers))
    return appends / watch.seconds
