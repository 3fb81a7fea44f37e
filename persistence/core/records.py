"""Records that mirror a table's row."""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

from persistence.core.clock import optional_datetime
from persistence.core.scope import Scope, decode_scope
from persistence.core.values import Record

Convert = Callable[[Any], Any] | None


class RowRecord(Record):
    @classmethod
    def _from_row(cls, row: object, **given: Any) -> Self:
        """Each field that is not given comes from the column of its name."""
        fields = {}
        for name, convert in _conversions(cls):
            if name in given:
                fields[name] = given[name]
            else:
                value = getattr(row, name)
                fields[name] = convert(value) if convert else value
        return cls._trusted(fields)


@cache
def _conversions(kind: type[RowRecord]) -> list[tuple[str, Convert]]:
    by_type: dict[object, Convert] = {bool: bool, Scope: decode_scope}
    return [
        (name, optional_datetime if name.endswith("_at") else by_type.get(field.annotation))
        for name, field in kind.model_fields.items()
    ]
