"""What administrators' lists of bindings and of side topics share."""

from collections.abc import Iterable
from datetime import datetime

from persistence.core.clock import instant
from persistence.core.filters import Filters
from persistence.core.inputs import Id, identifier
from persistence.core.transaction import Transaction
from persistence.routing.tables import BindingRow, SideTopicRow


def fold(*ids: str | None) -> str:
    """Ids as one text to search. No folded text holds a capital, so no match can span two."""
    return "".join(f"{part.casefold()}I" for part in ids if part is not None)


def searching(
    tx: Transaction,
    model: type[BindingRow | SideTopicRow],
    app: Id | None,
    projects: Iterable[Id] | None,
    chat: Id | None,
    topic: Id | None,
    since: datetime | None,
    before: datetime | None,
    text: str | None,
) -> Filters:
    where = Filters(tx)
    if since is not None:
        where.append(model.created_at >= instant(since, "since"))
    if before is not None:
        where.append(model.created_at < instant(before, "before"))
    if text not in (None, ""):
        where.append(tx.context.database.contains(model.folded_ids, identifier(text, "text").casefold()))
    return where.matching(model, app=app, chat=chat, topic=topic).among(projects, "projects", model.project)
