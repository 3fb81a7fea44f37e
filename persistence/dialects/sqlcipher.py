"""SQLCipher: SQLite with every page encrypted, in the file and in its WAL."""

from importlib import import_module
from types import ModuleType
from typing import Any

from persistence.errors import InvalidInput, StoreUnavailable


def driver() -> ModuleType:
    try:
        return import_module("sqlcipher3")
    except ImportError:
        raise StoreUnavailable("The keyring has a file key, for SQLCipher. Install the 'sqlcipher' extra.") from None


def unlock(connection: Any, key: bytes) -> None:
    """Give a driver's connection its key, before anything reads the file."""
    if not isinstance(connection, driver().Connection):  # Plain SQLite would ignore the key in silence.
        raise InvalidInput("The keyring has a file key, so the engine needs create_engine(url, module=sqlcipher3).")
    connection.execute("PRAGMA cipher_log_level=NONE")  # It would write to stderr what our errors say already.
    connection.execute(f"PRAGMA key=\"x'{key.hex()}'\"")
