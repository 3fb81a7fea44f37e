"""Telegram's chats as scopes."""

from persistence.core.inputs import Id
from persistence.core.scope import Scope


def scope_of(bot_id: int, chat_id: Id, thread_id: int | None = None) -> Scope:
    """The kind goes by the id, since most calls name nothing else: a user's is positive."""
    if thread_id is not None:
        return Scope(app=bot_id, chat=chat_id, kind="topic", topic=thread_id)
    return Scope(app=bot_id, chat=chat_id, kind="direct" if str(chat_id).isdigit() else "group")


def consumer_of(bot_id: int) -> str:
    """Bots that share a store never claim each other's messages."""
    return f"aiogram:{bot_id}"
