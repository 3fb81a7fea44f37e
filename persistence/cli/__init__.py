"""The `persistence` command: a thin shell around public functions."""

import typer

from persistence.cli import bindings, dead, demo, erasing, health, keys, legacy, moving, schema, turns
from persistence.cli.output import complain
from persistence.errors import PersistenceError

# Typer's own tracebacks would print local variables, which hold keys and content.
app = typer.Typer(
    help="The durable state of a gateway between chat platforms and AI agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(demo.demo, schema.upgrade, health.status, health.check, health.maintain),
    *(moving.backup, moving.restore, moving.copy, erasing.erase),
):
    app.command()(command)
for name, group in {"keys": keys, "dead": dead, "turns": turns, "bindings": bindings, "legacy": legacy}.items():
    app.add_typer(group.app, name=name)


def main() -> None:
    try:
        app(prog_name="persistence")
    except PersistenceError as error:
        complain(f"Error: {error}")
        raise SystemExit(1) from None
