"""Statements that are built from the models and compiled once for each driver.

A function becomes a statement, and its annotations give the types of the parameters:

    @Statement
    def lane_named(queue: Str, name: Str) -> Executable:
        return select(LaneRow.id).where(LaneRow.queue == queue, LaneRow.name == name)

The same statement serves a batch: on PostgreSQL its leading parameters become the columns of an array.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Annotated, Any

from sqlalchemy import BigInteger, BindParameter, Boolean, ColumnElement, Executable, LargeBinary, Text
from sqlalchemy.engine import Dialect

from persistence.dialects.base import Database
from persistence.dialects.link import Link, Plan, Row

Str = Annotated[ColumnElement[str], Text()]
Int = Annotated[ColumnElement[int], BigInteger()]
Bool = Annotated[ColumnElement[bool], Boolean()]
Blob = Annotated[ColumnElement[bytes], LargeBinary()]

# SQLAlchemy reserves the names of columns for parameters of its own.
_PREFIX = "arg_"


class Statement:
    """A builder whose first parameter is `db: Database` gets the database, for the SQL that differs."""

    def __init__(self, build: Callable[..., Executable]) -> None:
        self._build = build
        hints = {name: hint for name, hint in build.__annotations__.items() if name != "return"}
        self._takes_database = hints.pop("db", None) is not None
        self._types = {_PREFIX + name: hint.__metadata__[0] for name, hint in hints.items()}
        self._plans: dict[tuple[str, int], Plan] = {}
        self.writes = False

    def plan(self, database: Database, link: Link, arrays: int = 0) -> Plan:
        """The compiled form in which the first `arrays` parameters are arrays."""
        key = link.style_name, arrays
        if key not in self._plans:
            self._plans[key] = self._compile(database, link.style, arrays)
        return self._plans[key]

    def _compile(self, database: Database, style: Dialect, arrays: int) -> Plan:
        names = list(self._types)
        parameters = database.parameters(self._types, names[:arrays]).values()
        construct: Any = self._build(database, *parameters) if self._takes_database else self._build(*parameters)
        self.writes = construct.is_dml or construct._for_update_arg is not None

        class Compiler(style.statement_compiler):  # type: ignore[misc,name-defined]
            def visit_bindparam(self, bind: BindParameter[Any], **options: Any) -> Any:
                # The builder's constants become literals, which a partial index needs to be chosen.
                return super().visit_bindparam(bind, **{**options, "literal_binds": bind.key not in names})

        compiled = Compiler(style, construct)
        if not style.positional:
            return Plan(str(compiled), lambda call: dict(zip(names, call, strict=True)))
        order = compiled.positiontup
        types = [compiled.binds[name].type for name in order]
        return Plan(str(compiled), _picker([names.index(name) for name in order]), types)


def _picker(positions: Sequence[int]) -> Callable[[Row], Row]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
