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
from persistence.sealing.keyring import Keyring
from persistence.sealing.redaction import redact
from persistence.store import Store
from persistence.unit_of_work import UnitOfWork
from persistence.worker import Worker

metadata = Base.metadata

__all__ = [
    "Claim",
    "DedupPolicy",
    "Defer",
    "Entry",
    "Event",
    "EventPage",
    "EventPolicy",
    "InboxPolicy",
    "Keyring",
    "LaneStatus",
    "MaintenanceReport",
    "Message",
    "OutboxPolicy",
    "Page",
    "Permanent",
    "Receipt",
    "RetryAfter",
    "Scope",
    "Store",
    "UnitOfWork",
    "Worker",
    "errors",
    "include_name",
    "metadata",
    "prepare_engine",
    "redact",
    "upgrade",
]
