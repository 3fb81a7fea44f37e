import os
from pathlib import Path
from typing import Annotated

import typer

from persistence.cli.options import Json
from persistence.cli.output import report
from persistence.sealing.keyring import Keyring

app = typer.Typer(help="Manage the keys that seal content.", no_args_is_help=True)


@app.command()
def new(
    file: Annotated[Path | None, typer.Argument(help="By default PERSISTENCE_KEY_FILE, or else gateway.keys.")] = None,
    key_file: Annotated[Path | None, typer.Option("--key-file", help="The same as FILE.")] = None,
    as_json: Json = False,
) -> None:
    """Make a key file. An existing one is never replaced."""
    keyring = Keyring.new_file(file or key_file or os.environ.get("PERSISTENCE_KEY_FILE") or "gateway.keys")
    sentence = f"Wrote key {keyring.primary.id} to {keyring.path}. Back it up: nothing opens without it."
    report({"id": keyring.primary.id, "path": str(keyring.path)}, as_json, sentence)
