"""Which class an audit row is capped in."""

from typing import Literal, NamedTuple

AuditClass = Literal["security", "decision", "routine", "drop"]
Direction = Literal["in", "out", "local"]

_DELIVERIES = "deliver", "send"
_WITHOUT_CONTENT = "receipt", "presence", "typing", "control"
_SECURITY = "hold", "approve", "reject", "cancel", "expire", "deny"
REFUSALS = "drop", "deny"


class AuditFacts(NamedTuple):
    """What a classifier goes by."""

    direction: Direction
    decision: str
    kind: str | None
    size: int
    reason: str | None
    by_human: bool


def classify(facts: AuditFacts) -> AuditClass:
    """A kind that is not known to be empty counts as content."""
    if facts.by_human or facts.decision in _SECURITY:
        return "security"
    if facts.decision in _DELIVERIES:
        return "routine" if facts.kind in _WITHOUT_CONTENT else "security"
    return "drop" if facts.decision in REFUSALS else "decision"
