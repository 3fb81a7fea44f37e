"""What a case is. Its function prepares the store and returns the arguments, so only the named method is timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Any, Literal, NamedTuple
from uuid import uuid4

from pydantic import BaseModel

from benchmarks.harness import PAYLOAD
from persistence import Category, Scope, UnitOfWork

SECOND, DAY = timedelta(seconds=1), timedelta(days=1)
LAG = 30 * SECOND
FAR = datetime(2100, 1, 1, tzinfo=UTC)
# The job of a method that takes a batch, which stays the same at every size.
FEW = 20
BUSY = Scope(app="bot", chat="busy", kind="group")


class Note(BaseModel):
    data: Any


NOTES = Category("notes", Note)


class Arguments(NamedTuple):
    positional: tuple[object, ...]
    named: dict[str, object]


@dataclass
class Trial:
    """One repeat of a case. `id` is new to the store, and `undo` gets the call's result."""

    size: int
    payload: object = PAYLOAD
    id: str = field(default_factory=lambda: uuid4().hex)
    undo: Callable[[UnitOfWork, Any], object] | None = None


Prepare = Callable[[UnitOfWork, Trial], Arguments]


@dataclass(frozen=True)
class Case:
    """`name` is the method's, and may go on after a space to tell variants apart.

    grows: the job itself is larger in a larger store.
    earlier: it is prepared `LAG` ago, so that something can be due.
    outcome: a call that finds or changes nothing is an error, unless that is declared here.
    """

    name: str
    prepare: Prepare
    reads: bool
    grows: bool = False
    earlier: bool = False
    outcome: Literal["result", "empty", "refusal"] = "result"

    @property
    def method(self) -> str:
        return self.name.partition(" ")[0]


def read(name: str, prepare: Prepare = lambda u, t: args(), **options: Any) -> Case:
    return Case(name, prepare, True, **options)


def write(name: str, prepare: Prepare = lambda u, t: args(), **options: Any) -> Case:
    return Case(name, prepare, False, **options)


def args(*positional: object, **named: object) -> Arguments:
    return Arguments(positional, named)


def after(_: object, /, *positional: object, **named: object) -> Arguments:
    """The arguments, once the first expression has prepared the store."""
    return Arguments(positional, named)


def chat(name: object) -> Scope:
    return Scope(app="bot", chat=str(name), kind="group")


def now() -> datetime:
    return datetime.now(UTC)


def repository(uow: UnitOfWork, path: str) -> Any:
    """The vault has no methods but those of its shelves."""
    return uow.vault[NOTES] if path == "vault" else attrgetter(path)(uow)


def public_methods(uow: UnitOfWork) -> Iterator[str]:
    def within(path: str) -> Iterator[str]:
        owner = repository(uow, path)
        for name in (name for name in dir(owner) if not name.startswith("_")):
            if callable(member := getattr(owner, name)):
                yield f"{path}.{name}"
            elif not isinstance(member, Category):
                yield from within(f"{path}.{name}")

    for name, member in vars(UnitOfWork).items():
        if isinstance(member, property) and name != "session":
            yield from within(name)
