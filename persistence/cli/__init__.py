"""The `persistence` command: a thin shell around public functions."""

import typer

from persistence.cli import demo, keys, legacy, schema
from persistence.cli.output import complain
from persistence.errors import PersistenceError

# Typer's own tracebacks would print local variables, which hold keys and content.
app = typer.Typer(
    help="The durable state of a gateway between chat platforms and AI agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(schema.upgrade)
app.add_typer(keys.app, name="keys")
app.add_typer(legacy.app, name="legacy")


def main() -> None:
    try:
        app(prog_name="persistence")
    except PersistenceError as error:
        complain(f"Error: {error}")
        raise SystemExit(1) from None
