"""The limits and lifetimes that a store applies. They belong to the process, not to the database."""

from dataclasses import dataclass

from persistence.audit.policies import AuditPolicy, TranscriptPolicy
from persistence.groups.policies import GroupPolicy
from persistence.messaging.policies import DedupPolicy, EventPolicy, InboxPolicy, OutboxPolicy, ShardPolicy
from persistence.vault.policies import VaultPolicy


@dataclass(frozen=True, slots=True)
class Policies:
    outbox: OutboxPolicy
    inbox: InboxPolicy
    shards: ShardPolicy
    events: EventPolicy
    dedup: DedupPolicy
    audit: AuditPolicy
    transcript: TranscriptPolicy
    vault: VaultPolicy
    groups: GroupPolicy
