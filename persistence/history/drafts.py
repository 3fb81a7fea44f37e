"""Checks the entries that callers give."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from persistence.core import payloads
from persistence.core.clock import optional_instant
from persistence.core.inputs import Id, choice, identifier, many, optional_identifier, words
from persistence.core.scope import encode_lane
from persistence.errors import Unreadable
from persistence.history.records import Delivery, HistoryEntry, NewEntry


class Draft(NamedTuple):
    """An entry that has passed every check. It has a `seq` and an `id` if it was read from the same conversation."""

    item: bytes
    about: bytes | None
    role: str | None
    at: int | None
    message: str | None
    delivery: Delivery | None
    seq: int | None = None
    id: int | None = None


Exchange = list[Draft]


def draft(
    item: object,
    sender: Id | None = None,
    role: Id | None = None,
    at: datetime | None = None,
    message: Id | None = None,
    media: object = None,
    delivery: Delivery | None = None,
) -> Draft:
    if sender is not None:
        sender = words(sender, "sender") if isinstance(sender, str) else identifier(sender, "sender")
    return Draft(
        payloads.encode(item),
        None if sender is None and media is None else payloads.encode([sender, media]),
        optional_identifier(role, "role"),
        optional_instant(at, "at"),
        optional_identifier(message, "message"),
        None if delivery is None else choice(delivery, "delivery", Delivery),
    )


def exchanges(name: str, entries: Iterable[object]) -> list[Exchange]:
    """From bare items, `NewEntry` values and entries that were read."""
    found: list[Exchange] = []
    before = None
    for given in many(entries, "entries"):
        one, label = _labelled(name, given)
        if label is None or label != before:
            found.append([])
        found[-1].append(one)
        before = label
    return found


def _labelled(name: str, given: object) -> tuple[Draft, object]:
    if not isinstance(given, NewEntry | HistoryEntry):
        return draft(given), None
    one = draft(given.item, given.sender, given.role, given.at, given.message, given.media, given.delivery)
    if isinstance(given, NewEntry):
        return one, optional_identifier(given.exchange, "exchange")
    if given.unreadable:
        raise Unreadable(f"History entry {given.id} is damaged, so it cannot be written again. Leave it out.")
    home = encode_lane(given.conversation)
    return one._replace(seq=given.seq, id=given.id) if home == name else one, (home, given.seq)
