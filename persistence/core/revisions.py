"""The one revision check."""

from persistence.core.inputs import number
from persistence.errors import RevisionConflict


def check_revision(subject: str, expected: int | None, actual: int) -> None:
    """Compare and raise. `actual` comes from a row that this transaction has locked; 0 means absent."""
    if expected is not None and number(expected, "expected_revision", least=0) != actual:
        raise RevisionConflict(subject, expected, actual)
