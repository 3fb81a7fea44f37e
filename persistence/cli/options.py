"""The options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

from persistence.sealing.keyring import Keyring
from persistence.store import Store

Db = Annotated[str | None, typer.Option("--db", envvar="PERSISTENCE_URL", help="A SQLite path or a database URL.")]
KeyFile = Annotated[
    Path | None, typer.Option("--key-file", help="By default PERSISTENCE_KEYS or PERSISTENCE_KEY_FILE is used.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def open_existing(db: str | None, key_file: Path | None) -> Store:
    """A mistyped path must not become a new, empty store."""
    return Store.open(db, keyring=Keyring.from_file(key_file) if key_file else None, create=False)
