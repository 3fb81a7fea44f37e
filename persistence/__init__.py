"""The durable state of a gateway between chat platforms and AI agents."""

from typing import TYPE_CHECKING

from persistence import errors
from persistence.core.opening import upgrade
from persistence.core.paging import Page
from persistence.core.retention import MaintenanceReport
from persistence.core.scope import Scope
from persistence.core.tables import include_name
from persistence.delivery import Defer, Permanent, RetryAfter
from persistence.dialects import prepare_engine
from persistence.messaging.policies import DedupPolicy, EventPolicy, InboxPolicy, OutboxPolicy, ShardPolicy
from persistence.messaging.records import Claim, Entry, Event, EventPage, LaneStatus, Message, Receipt
from persistence.sealing.keyring import Keyring
from persistence.sealing.redaction import redact
from persistence.store import Store
from persistence.unit_of_work import UnitOfWork
from persistence.worker import Worker

if TYPE_CHECKING:
    from persistence.subjects import (
        Account,
        Anchor,
        Attempt,
        Binding,
        Checkpoint,
        Daily,
        Default,
        DefaultRule,
        DeletePreview,
        DeleteProof,
        Dispatch,
        Every,
        Evidence,
        Feedback,
        Generation,
        HistoryEntry,
        Lineage,
        NameRules,
        NewEntry,
        Once,
        Plan,
        PlanDetails,
        Project,
        ProjectSummary,
        ProviderSession,
        Reconciled,
        Route,
        Run,
        RuntimeLease,
        Scene,
        SceneSettings,
        SideTopic,
        Source,
        Turn,
        TurnSettings,
        Weekly,
        decide,
        metadata,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from persistence import subjects

        return getattr(subjects, name)


__all__ = [
    "Account",
    "Anchor",
    "Attempt",
    "Binding",
    "Checkpoint",
    "Claim",
    "Daily",
    "DedupPolicy",
    "Default",
    "DefaultRule",
    "Defer",
    "DeletePreview",
    "DeleteProof",
    "Dispatch",
    "Entry",
    "Event",
    "EventPage",
    "EventPolicy",
    "Every",
    "Evidence",
    "Feedback",
    "Generation",
    "HistoryEntry",
    "InboxPolicy",
    "Keyring",
    "LaneStatus",
    "Lineage",
    "MaintenanceReport",
    "Message",
    "NameRules",
    "NewEntry",
    "Once",
    "OutboxPolicy",
    "Page",
    "Permanent",
    "Plan",
    "PlanDetails",
    "Project",
    "ProjectSummary",
    "ProviderSession",
    "Receipt",
    "Reconciled",
    "RetryAfter",
    "Route",
    "Run",
    "RuntimeLease",
    "Scene",
    "SceneSettings",
    "Scope",
    "ShardPolicy",
    "SideTopic",
    "Source",
    "Store",
    "Turn",
    "TurnSettings",
    "UnitOfWork",
    "Weekly",
    "Worker",
    "decide",
    "errors",
    "include_name",
    "metadata",
    "prepare_engine",
    "redact",
    "upgrade",
]
