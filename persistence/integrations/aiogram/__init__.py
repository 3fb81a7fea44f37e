"""For aiogram 3: FSM storage, and a gateway that feeds the dispatcher from the inbox and replies through the outbox."""

from persistence.integrations.aiogram.gateway import Gateway
from persistence.integrations.aiogram.scopes import scope_of
from persistence.integrations.aiogram.storage import Storage

__all__ = ["Gateway", "Storage", "scope_of"]
