"""aiogram's FSM storage, over state."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

from aiogram.exceptions import DataNotDictLikeError
from aiogram.fsm.state import State
from aiogram.fsm.storage.base import BaseStorage, StateType, StorageKey

from persistence.core.scope import KeyName
from persistence.errors import RevisionConflict, Unreadable
from persistence.integrations.aiogram import rewinding
from persistence.integrations.aiogram.scopes import scope_of
from persistence.store import Store
from persistence.unit_of_work import UnitOfWork


class Storage(BaseStorage):
    """Data holds JSON values, as in aiogram's Redis storage."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def set_state(self, key: StorageKey, state: StateType = None) -> None:
        await self._put(_name(key, "state"), state.state if isinstance(state, State) else state)

    async def get_state(self, key: StorageKey) -> str | None:
        return cast(str | None, await self._get(_name(key, "state")))

    async def set_data(self, key: StorageKey, data: Mapping[str, Any]) -> None:
        await self._put(_name(key, "data"), _as_dict(data) or None)

    async def get_data(self, key: StorageKey) -> dict[str, Any]:
        return await self._get(_name(key, "data")) or {}

    async def update_data(self, key: StorageKey, data: Mapping[str, Any]) -> dict[str, Any]:
        """Atomic, also between processes."""
        name, changes = _name(key, "data"), _as_dict(data)

        def update(uow: UnitOfWork) -> tuple[Any, Any]:
            while True:  # A conflict leaves the row locked, so the second try holds.
                old = uow.state.entry(name)
                new = (old.value if old else {}) | changes
                with suppress(RevisionConflict):
                    uow.state.set(name, new, expected_revision=old.revision if old else 0)
                    return old and old.value, new

        return cast(dict[str, Any], await rewinding.commit(self._store, name, update))

    async def close(self) -> None:
        """The store is the application's to close."""

    async def _get(self, name: KeyName) -> Any:
        return await self._store.aread(lambda uow: uow.state.get(name))

    async def _put(self, name: KeyName, value: object) -> None:
        def replace(uow: UnitOfWork) -> tuple[Any, Any]:
            old = None
            with suppress(Unreadable):  # Replacing it is the way to mend it.
                old = uow.state.get(name)
            rewinding.put(uow, name, value)
            return old, value

        await rewinding.commit(self._store, name, replace)


def _name(key: StorageKey, part: str) -> KeyName:
    rest = json.dumps([key.user_id, key.business_connection_id, key.destiny])
    return scope_of(key.bot_id, key.chat_id, key.thread_id), f"aiogram {part}", rest


def _as_dict(data: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        raise DataNotDictLikeError(f"Data must be a dict, not {type(data).__name__}.")
    return dict(data)
