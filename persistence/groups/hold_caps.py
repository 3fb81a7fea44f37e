"""The caps on what waits for approval."""

from sqlalchemy import BigInteger, Executable, case, cast, func, select, true

from persistence.core.statements import Int, Statement, Str
from persistence.core.transaction import Transaction
from persistence.errors import LimitExceeded
from persistence.groups.policies import GroupPolicy
from persistence.groups.tables import HoldRow


def check_caps(tx: Transaction, policy: GroupPolicy, new: HoldRow, now: int) -> None:
    """Raise if the hold just inserted is one too many. Each direction counts alone, so a flood stops no reply."""
    [totals] = tx.rows(_totals, new.group_id, new.direction, new.identity, new.instance, now)
    caps = [
        ("group", "messages", policy.max_group_holds),
        ("group", "bytes", policy.max_group_hold_bytes),
        ("identity", "messages", policy.max_identity_holds),
        ("identity", "bytes", policy.max_identity_hold_bytes),
        ("instance", "messages", policy.max_instance_holds),
        ("instance", "bytes", policy.max_instance_hold_bytes),
    ]
    for total, (whose, unit, cap) in zip(totals, caps, strict=True):
        if total and total > cap:
            raise LimitExceeded(f"The {whose} is at its cap of {cap:,} held {unit}. Decide some, or raise the cap.")


@Statement
def _totals(group: Str, direction: Str, identity: Str, instance: Str, now: Int) -> Executable:
    """Summed over the group's pending holds, of which the caps allow few."""
    own = HoldRow.identity == identity
    sums = [
        cast(func.sum(case((whose, amount))), BigInteger)
        for whose in (true(), own, own & (HoldRow.instance == instance))
        for amount in (1, HoldRow.size)
    ]
    waiting = HoldRow.group_id == group, HoldRow.state == "pending", HoldRow.direction == direction
    return select(*sums).where(*waiting, HoldRow.expires_at > now)
