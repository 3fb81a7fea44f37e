from persistence.cli.options import Db, Json
from persistence.cli.output import report
from persistence.core import opening


def upgrade(db: Db = None, as_json: Json = False) -> None:
    """Create the schema, or bring it up to date. No keys are needed."""
    before, after = opening.upgrade(db)
    if before == after:
        sentence = f"The schema is up to date, at {after}."
    else:
        sentence = f"Created schema {after}." if before is None else f"Upgraded the schema from {before} to {after}."
    report({"before": before, "after": after}, as_json, sentence)
