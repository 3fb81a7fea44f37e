"""Checks on ids and numbers, and the bases of the values that go in and out."""

from functools import cache
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from persistence.errors import InvalidInput

Id = str | int
_set = object.__setattr__
LONGEST_ID = 512
LARGEST_NUMBER = (1 << 62) - 1


def identifier(value: object, what: str) -> str:
    """An id as it is stored: 42 and "42" are the same one."""
    if type(value) is str and value.isascii() and 0 < len(value) <= LONGEST_ID and "\0" not in value:
        return value
    if type(value) is int and -LARGEST_NUMBER < value < LARGEST_NUMBER:
        return str(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InvalidInput(f"{what} must be a string or an integer, not {type(value).__name__}.")
    if isinstance(value, int):
        text = int.__repr__(value) if value.bit_length() < 4 * LONGEST_ID else ""
    else:
        text = str.__getitem__(value, slice(LONGEST_ID + 1))
    encoded = text.encode(errors="ignore")
    if "\0" in text or encoded.decode() != text:
        raise InvalidInput(f"{what} contains a NUL or a surrogate. Remove it, or encode the id.")
    if not 0 < len(encoded) <= LONGEST_ID:
        raise InvalidInput(f"{what} must be 1 to {LONGEST_ID} bytes long. Hash a longer one.")
    return text


def optional_identifier(value: object, what: str) -> str | None:
    return None if value is None else identifier(value, what)


def number(value: object, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= LARGEST_NUMBER:
        raise InvalidInput(f"{what} must be an integer from {least} to 2**62 - 1.")
    return value


def many(values: Any, what: str) -> list[Any]:
    """The items of a list argument. A string is refused, since its letters are never what was meant."""
    if isinstance(values, str | bytes | dict | BaseModel) or not hasattr(values, "__iter__"):
        raise InvalidInput(f"{what} must be a list, not {type(values).__name__}.")
    return list(values)


IdField = Annotated[str, BeforeValidator(lambda value, info: identifier(value, info.field_name or "id"))]


class Record(BaseModel):
    """A value that a repository returns. Fields that hold content are declared with `repr=False`."""

    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    @classmethod
    def trusted(cls, fields: dict[str, Any]) -> Self:
        """A record from all of its fields, unchecked. For the paths that every message takes."""
        record = object.__new__(cls)
        _set(record, "__dict__", fields)
        _set(record, "__pydantic_fields_set__", _field_names(cls))
        _set(record, "__pydantic_extra__", None)
        _set(record, "__pydantic_private__", None)
        return record


@cache
def _field_names(kind: type[Record]) -> set[str]:
    return set(kind.model_fields)


class Value(Record):
    """A value that callers build. A mistake in it is `InvalidInput`."""

    model_config = ConfigDict(extra="forbid")

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
            return
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()]
        raise InvalidInput(f"{type(self).__name__} is not valid. {'; '.join(problems)}.")
