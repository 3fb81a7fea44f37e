"""Runs ours and the peers in turn, and reports the median of the ratios."""

import gc
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

PAYLOAD = "x" * 256
LANES = 100
BATCH = 100

# Takes a fresh place for its database (a folder or a URL), and returns operations a second.
Contender = Callable[[str], float]


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    goal: float | None
    ours: Contender
    peers: dict[str, Contender]
    postgres: bool = False
    # Fills one database that all rounds share, for contenders that hardly change it.
    prepare: Callable[[str], None] | None = None


class Stopwatch:
    def __enter__(self) -> "Stopwatch":
        gc.collect()
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start


def expect(count: int, wanted: int) -> None:
    if count != wanted:
        raise RuntimeError(f"{count} messages went through instead of {wanted}")


def measure(row: Row, place: Callable[[], AbstractContextManager[str]], rounds: int) -> str:
    """Each round's ratio is against the peer that was fastest in that round."""
    if row.prepare:
        with place() as shared:
            row.prepare(shared)
            return measure(replace(row, prepare=None), lambda: nullcontext(shared), rounds)
    contenders = {"ours": row.ours, **row.peers}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(contenders) if number % 2 else contenders:
            with place() as where:
                rates[name].append(contenders[name](where))
    ratios = [ours / max(peers) for ours, *peers in zip(*rates.values(), strict=True)]
    ratio = statistics.median(ratios)
    goal = "" if row.goal is None else f"{row.goal:.2g}x, {'met' if ratio >= row.goal else 'missed'}"
    ours, *peers = (f"{statistics.median(rates[name]):,.0f}" for name in contenders)
    others = ", ".join(f"{name} {rate}" for name, rate in zip(row.peers, peers, strict=True))
    return f"| {row.title} | {ours} | {others} | {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) | {goal} |"
