"""The conditions of lists. Each is left out if its value is None."""

from collections.abc import Iterable
from typing import Any, Self

from sqlalchemy import ColumnElement, or_

from persistence.core.inputs import Id, choice, flag, identifier, many
from persistence.core.transaction import Transaction


class Filters(list[ColumnElement[bool]]):
    def __init__(self, tx: Transaction) -> None:
        self._database = tx.context.database

    def equal(self, value: Id | None, what: str, *columns: Any) -> Self:
        """Any of the columns has the id."""
        if value is not None:
            self.append(or_(*(column == identifier(value, what) for column in columns)))
        return self

    def matching(self, model: Any, **ids: Id | None) -> Self:
        for name, value in ids.items():
            self.equal(value, name, getattr(model, name))
        return self

    def among(self, values: Iterable[Id] | None, what: str, column: Any, literal: object = None) -> Self:
        if values is not None:
            items = [choice(one, what, literal) if literal else identifier(one, what) for one in many(values, what)]
            # With one value, the database can read its rows in order and stop at the end of the page.
            self.append(column == items[0] if len(items) == 1 else self._database.among(column, items))
        return self

    def whether(self, wanted: bool | None, what: str, condition: ColumnElement[bool]) -> Self:
        if wanted is not None:
            self.append(condition if flag(wanted, what) else ~condition)
        return self
