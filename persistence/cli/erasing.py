from enum import StrEnum
from typing import Annotated

import typer

from persistence import ops
from persistence.cli.options import Db, Json, KeyFile, Yes, open_existing, require
from persistence.cli.output import report
from persistence.core.scope import Scope


class Kind(StrEnum):
    direct = "direct"
    group = "group"
    topic = "topic"


def erase(
    app: Annotated[str, typer.Option()],
    chat: Annotated[str, typer.Option()],
    kind: Annotated[Kind, typer.Option(case_sensitive=False)],
    topic: Annotated[str | None, typer.Option(help="With --kind topic.")] = None,
    topics: Annotated[bool, typer.Option("--topics", help="All topics of the chat too.")] = False,
    yes: Yes = False,
    db: Db = None,
    key_file: KeyFile = None,
    as_json: Json = False,
) -> None:
    """Remove all that is stored about one chat or topic. Without --yes it shows what would go."""
    scope = Scope(app=app, chat=chat, kind=kind.value, topic=topic)
    with open_existing(db, key_file) as store:
        rows = ops.erase(store, scope, topics=topics, dry_run=not yes)
    sentence = f"Rows {'removed' if yes else 'to remove'}: {sum(rows.values()):,}."
    report({"erased": yes, "rows": rows}, as_json, sentence if rows else "Nothing is stored about that scope.", rows)
    require(yes or not rows, "These rows will be gone for good.")
