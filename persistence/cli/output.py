"""Prints for people and for scripts. Text is only ever text: no markup or escape in it takes effect."""

import json
from collections.abc import Mapping

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def complain(text: str) -> None:
    typer.echo(printable(text), err=True)


def report(
    facts: Mapping[str, object], as_json: bool, sentence: str, table: Mapping[str, object] | None = None
) -> None:
    if as_json:
        typer.echo(json.dumps(facts))
        return
    if table:
        rows = Table(show_header=False, box=None, pad_edge=False)
        rows.add_column()
        rows.add_column(justify="right")
        for name, value in table.items():
            rows.add_row(Text(name.replace("_", " ")), Text(printable(str(value))))
        Console().print(rows)
    typer.echo(printable(sentence))
