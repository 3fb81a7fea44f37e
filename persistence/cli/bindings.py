from functools import partial
from typing import Annotated

import typer

from persistence.cli.options import Db, Json, KeyFile, Limit, listed, open_existing
from persistence.cli.output import report_list

app = typer.Typer(help="Look at what ties chats to projects.", no_args_is_help=True)


@app.command("list")
def list_(
    app_: Annotated[str | None, typer.Option("--app")] = None,
    chat: str | None = None,
    project: str | None = None,
    active: Annotated[bool | None, typer.Option("--active/--inactive", show_default=False)] = None,
    limit: Limit = 100,
    db: Db = None,
    key_file: KeyFile = None,
    as_json: Json = False,
) -> None:
    """List bindings, newest first."""
    projects = None if project is None else [project]
    with open_existing(db, key_file) as store, store.read() as uow:
        found = listed(
            partial(uow.bindings.page, app=app_, chat=chat, projects=projects, active=active), limit, "bindings"
        )
    columns = "id", "scope", "project", "active", "thread", "created_at"
    report_list(list(map(dict, found)), columns, as_json, "There are no such bindings.")
