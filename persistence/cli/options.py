"""The options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

Db = Annotated[str | None, typer.Option("--db", envvar="PERSISTENCE_URL", help="A SQLite path or a database URL.")]
KeyFile = Annotated[
    Path | None, typer.Option("--key-file", help="By default PERSISTENCE_KEYS or PERSISTENCE_KEY_FILE is used.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
