"""What time does to holds, tasks, admissions and doors."""

from collections.abc import Callable

from sqlalchemy import exists

from persistence.core.retention import Rule, forgetting_rule
from persistence.core.transaction import Transaction
from persistence.groups.admission.tables import OPEN, InviteRow, JoinRequestRow, KnockRow
from persistence.groups.discovery.tables import WAITING, DoorRow, SentKnockRow
from persistence.groups.holds import Holds
from persistence.groups.lapsing import in_any, lapsing_rule
from persistence.groups.tables import AgentTaskRow, GrantRow, HoldRow

_UNUSED = ~exists().where(JoinRequestRow.gate == InviteRow.id).correlate(InviteRow)
_RULES = [
    forgetting_rule("holds.forgotten", HoldRow),
    forgetting_rule("task_grants.forgotten", GrantRow),
    forgetting_rule("agent_tasks.forgotten", AgentTaskRow),
    lapsing_rule("join_requests.lapsed", JoinRequestRow),
    forgetting_rule("join_requests.forgotten", JoinRequestRow, ~in_any(JoinRequestRow, OPEN)),
    forgetting_rule("invites.forgotten", InviteRow, _UNUSED),
    lapsing_rule("knocks.lapsed", KnockRow),
    forgetting_rule("knocks.forgotten", KnockRow, ~in_any(KnockRow, OPEN)),
    forgetting_rule("doors.forgotten", DoorRow),
    lapsing_rule("sent_knocks.lapsed", SentKnockRow, WAITING),
    forgetting_rule("sent_knocks.forgotten", SentKnockRow),
]


def group_rules(holds_in: Callable[[Transaction], Holds]) -> list[Rule]:
    return [Rule("holds.expired", lambda tx, limit: holds_in(tx).expire_due(limit)), *_RULES]
