"""The durable state of a gateway between chat platforms and AI agents."""

from persistence import errors
from persistence.core.opening import upgrade
from persistence.core.paging import Page
from persistence.core.retention import MaintenanceReport
from persistence.core.scope import Scope
from persistence.core.tables import Base, include_name
from persistence.delivery import Defer, Permanent, RetryAfter
from persistence.dialects import prepare_engine
from persistence.messaging.policies import DedupPolicy, EventPolicy, InboxPolicy, OutboxPolicy
from persistence.messaging.records import Claim, Entry, Event, EventPage, LaneStatus, Message, Receipt
from persistence.routing.deletion import DeletePreview
from persistence.routing.records import (
    Account,
    Binding,
    DefaultRule,
    DeleteProof,
    NameRules,
    Project,
    ProjectSummary,
    Route,
    Scene,
    SideTopic,
)
from persistence.routing.schedules.records import Plan, PlanDetails, Run
from persistence.routing.schedules.recurrence import Daily, Every, Once, Weekly
from persistence.routing.values import Anchor, Default, Feedback, SceneSettings, TurnSettings
from persistence.sealing.keyring import Keyring
from persistence.sealing.redaction import redact
from persistence.store import Store
from persistence.unit_of_work import UnitOfWork
from persistence.worker import Worker

metadata = Base.metadata

__all__ = [
    "Account",
    "Anchor",
    "Binding",
    "Claim",
    "Daily",
    "DedupPolicy",
    "Default",
    "DefaultRule",
    "Defer",
    "DeletePreview",
    "DeleteProof",
    "Entry",
    "Event",
    "EventPage",
    "EventPolicy",
    "Every",
    "Feedback",
    "InboxPolicy",
    "Keyring",
    "LaneStatus",
    "MaintenanceReport",
    "Message",
    "NameRules",
    "Once",
    "OutboxPolicy",
    "Page",
    "Permanent",
    "Plan",
    "PlanDetails",
    "Project",
    "ProjectSummary",
    "Receipt",
    "RetryAfter",
    "Route",
    "Run",
    "Scene",
    "SceneSettings",
    "Scope",
    "SideTopic",
    "Store",
    "TurnSettings",
    "UnitOfWork",
    "Weekly",
    "Worker",
    "errors",
    "include_name",
    "metadata",
    "prepare_engine",
    "redact",
    "upgrade",
]
