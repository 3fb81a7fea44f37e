from pathlib import Path
from typing import Annotated

import typer

from persistence import ops
from persistence.cli.options import Db, Json, KeyFile, keyring_in, open_existing
from persistence.cli.output import complain, progress_bar, report


def backup(
    dest: Annotated[str, typer.Argument(help="A file that does not exist yet.")],
    db: Db = None,
    key_file: KeyFile = None,
    as_json: Json = False,
) -> None:
    """Write one verified snapshot to a file, while the gateway runs."""
    with open_existing(db, key_file) as store, progress_bar("Backing up") as progress:
        done = ops.backup(store, dest, progress=progress)
    _report(done, as_json, "The backup is verified. It opens only with the keys, so keep those too.")


def restore(
    file: Annotated[str, typer.Argument(help="What `backup` wrote.")],
    db: Db = None,
    key_file: KeyFile = None,
    as_json: Json = False,
) -> None:
    """Make a new store at --db from a backup. It never overwrites one."""
    with progress_bar("Restoring") as progress:
        done = ops.restore(file, db, keyring=keyring_in(key_file), progress=progress)
    _report(done, as_json, "Messages that were unsettled in the backup are marked uncertain. See `persistence status`.")


def copy(
    dest: Annotated[str, typer.Argument(help="The path or URL of an empty database.")],
    dest_key_file: Annotated[Path | None, typer.Option(help="To go into or out of SQLCipher.")] = None,
    db: Db = None,
    key_file: KeyFile = None,
    as_json: Json = False,
) -> None:
    """Copy the store between SQLite and PostgreSQL, either way. Stop the gateway first if it is to move."""
    with open_existing(db, key_file) as store, progress_bar("Copying") as progress:
        done = ops.copy(store, dest, keyring=keyring_in(dest_key_file), progress=progress)
    _report(done, as_json, "The counts agree.")


def _report(done: ops.CopyReport, as_json: bool, sentence: str) -> None:
    if done.left_out:
        complain(f"These tables are not the library's, and were not copied: {', '.join(done.left_out)}.")
    report(done, as_json, f"Rows: {sum(done.rows.values()):,}. {sentence}")
