"""Finds the conversation of each history bucket, and merges its entries into it."""

from collections import Counter
from heapq import merge
from itertools import takewhile

from persistence.core.scope import LaneName, Scope
from persistence.history.records import NewEntry
from persistence.ops.legacy.exporting import said
from persistence.ops.legacy.format import (
    ORIGIN,
    QUEUES,
    RECEIVED,
    SENT,
    Json,
    key_of,
    milliseconds,
    scene_scope,
    scope_of,
    time_of,
)
from persistence.ops.legacy.reading import StateFile
from persistence.unit_of_work import UnitOfWork


def import_histories(uow: UnitOfWork, file: StateFile) -> Counter[str]:
    """Returns how many entries were new, by section."""
    scopes, added = _scopes_by_key(file), Counter[str]()
    conversations: dict[LaneName, list[list[Json]]] = {}
    for section in (*RECEIVED, *SENT):
        for bucket in file.sections[section]:
            key = str(bucket["key"])
            if section in SENT and key not in scopes:
                key = _without_account(key)
            if key not in scopes:
                scopes[key] = _guess(uow, key, bucket["entries"])
            conversations.setdefault(scopes[key], []).append(bucket["entries"])
    for conversation, buckets in conversations.items():
        # Each bucket keeps its order. Times only say where the replies go between the messages.
        added.update(item[ORIGIN][0] for item in _merge(uow, conversation, list(merge(*buckets, key=_time))))
    return added


def _scopes_by_key(file: StateFile) -> dict[str, LaneName]:
    """A key does not say whether its chat is a group, but the file's routes and scenes do."""
    replies = [entry for section in SENT for bucket in file.sections[section] for entry in bucket["entries"]]
    routed = [*replies, *(entry for section in (*QUEUES, "sessionRoutes") for entry in file.sections[section])]
    scopes = [scope_of(entry["route"]) for entry in routed if entry.get("route")]
    scopes += map(scene_scope, file.sections["sceneRegistry"])
    return {key_of(scope): scope for scope in scopes}


def _without_account(key: str) -> str:
    """The bridge puts an account before the conversation key of sent replies."""
    rest = key.partition(":")[2]
    return rest if ":" in rest else key


def _guess(uow: UnitOfWork, key: str, entries: list[Json]) -> LaneName:
    """A direct chat if the store knows it as one, or if its id is that of a sender."""
    platform, _, chat = key.partition(":")
    if not (platform and chat):
        return key
    direct = Scope(app=platform, chat=chat, kind="direct")
    if (
        uow.scenes.find(direct)
        or uow.history.revision(direct)
        or any(str(one.get("senderId")) == chat for one in entries)
    ):
        return direct
    return direct.replace(kind="group")


def _merge(uow: UnitOfWork, conversation: LaneName, items: list[Json]) -> list[Json]:
    """What is older than the store's first entry goes before it, and the rest after. Returns the new items."""
    revision = uow.history.revision(conversation)
    old = uow.history.window(conversation, None)
    ids = {(entry.message, entry.delivery is not None) for entry in old if entry.message}
    # The bridge gives ids to entries that lack one, so those are known again by what they say.
    nameless = Counter(_likeness(said(entry), entry.delivery is not None) for entry in old if not entry.message)
    new = []
    for item in items:
        sent, likeness = _is_sent(item), _likeness(item, _is_sent(item))
        if (str(item.get("messageId")), sent) in ids:
            continue
        if nameless[likeness]:
            nameless[likeness] -= 1
        else:
            new.append(item)
    earlier = list(takewhile(lambda item: old and _time(item) < milliseconds(old[0].at), new))
    if not earlier:
        return [entry.item for entry in uow.history.extend(conversation, map(_entry, new))]
    entries = [*map(_entry, earlier), *old, *map(_entry, new[len(earlier) :])]
    uow.history.replace(conversation, entries, expected_revision=revision)
    return new


def _entry(item: Json) -> NewEntry:
    sent, time = _is_sent(item), _time(item)
    return NewEntry(
        item=item,
        sender=item["sender"] or None,
        role=item.get("role") or ("assistant" if sent else None),
        at=time_of(time) if time else None,
        message=None if item.get("messageId") == "" else item.get("messageId"),
        media=item.get("media"),
        delivery=(item.get("status") or "pushed") if sent else None,
    )


def _is_sent(item: Json) -> bool:
    return item[ORIGIN][0] in SENT


def _time(item: Json) -> float:
    return item.get("timestamp") or item.get("createdAt") or 0


def _likeness(item: Json, sent: bool) -> tuple[object, ...]:
    return sent, str(item.get("sender")), str(item.get("body")), _time(item)
