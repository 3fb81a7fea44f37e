"""The results as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.survey.cases import Case

INTERFACES = "sync", "async"
GROWTH = 2


class Times(NamedTuple):
    """Seconds at the usual size, and at ten times that."""

    usual: float
    large: float

    @property
    def growth(self) -> float:
        return self.large / self.usual

    def milliseconds(self) -> str:
        return f"{_ms(self.usual)} / {_ms(self.large)}"


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{3 if seconds < 1e-4 else 2 if seconds < 0.01 else 1}f}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    if lines := [f"| {' | '.join(row)} |" for row in rows]:
        print(f"## {title}\n", f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines, "", sep="\n")


def methods(results: dict[Case, dict[str, Times]], size: int) -> None:
    """The inner keys name a database and an interface."""
    columns, both = list(next(iter(results.values()), ())), f"ms at sizes {size:,} / {size * 10:,}"
    rows = ([case.name, *(one.milliseconds() for one in times.values())] for case, times in results.items())
    table(f"Every method, {both}", ["case", *columns], rows)

    def summary(column: str) -> list[str]:
        own = {case.name: times[column] for case, times in results.items()}
        usual, large = (max(own, key=lambda name, at=at: own[name][at]) for at in range(2))
        middle = Times(*map(median, zip(*own.values(), strict=True)))
        return [column, middle.milliseconds(), f"{usual} {_ms(own[usual].usual)} / {large} {_ms(own[large].large)}"]

    count = f"{len({case.method for case in results})} methods in {len(results)} cases"
    table(f"Summary of {count}, {both}", ["", "median", "slowest"], map(summary, columns))
    worst = {case: max(one.growth for one in times.values()) for case, times in results.items()}
    rows = (
        [case.name, "yes" if case.grows else "no", *(f"{one.growth:.1f}x" for one in results[case].values())]
        for case in sorted(worst, key=lambda case: (case.grows, -worst[case]))
        if worst[case] > GROWTH
    )
    table(f"More than {GROWTH}x at ten times the size", ["case", "its job grows", *columns], rows)


def payloads(results: dict[str, dict[str, tuple[float, int]]]) -> None:
    """The inner keys name a payload, and the values are its seconds and bytes."""
    rows = (
        [name, *(f"{_ms(seconds)} ({seconds / length * 1e9:,.1f})" for seconds, length in times.values())]
        for name, times in results.items()
    )
    table("Payloads, sync: ms (ns a byte)", ["case", *next(iter(results.values()), ())], rows)


def commands(results: dict[str, dict[str, Times]], size: int) -> None:
    rows = (
        [name, *(f"{one.usual:.2f} / {one.large:.2f}" for one in times.values())] for name, times in results.items()
    )
    title = f"Commands, run once: seconds at sizes {size:,} / {size * 10:,}"
    table(title, ["command", *next(iter(results.values()), ())], rows)
