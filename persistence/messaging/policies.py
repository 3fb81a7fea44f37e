"""The limits and lifetimes of queues, events and dedup."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field

from persistence.core.inputs import LARGEST_NUMBER, IdField, Value

Count = Annotated[int, Field(gt=0, le=LARGEST_NUMBER, strict=True)]
Span = Annotated[timedelta, Field(gt=timedelta(0), strict=True)]
Delay = Annotated[timedelta, Field(ge=timedelta(0), strict=True)]


class QueuePolicy(Value):
    max_attempts: Count = 8
    backoff: Delay = timedelta(seconds=5)
    max_backoff: Delay = timedelta(minutes=5)
    ttl: Span | None = None
    hold_ttl: Span | None = timedelta(days=7)
    key_ttl: Span = timedelta(days=7)

    max_lane_messages: Count | None = None
    max_lane_bytes: Count | None = None
    max_messages: Count | None = None
    max_bytes: Count | None = None
    when_full: Literal["refuse", "evict"] = "refuse"

    max_dead: Count | None = None
    dead_ttl: Span | None = None
    keep_dead_content: bool = True


class InboxPolicy(QueuePolicy):
    """What a user sent never expires."""


class OutboxPolicy(QueuePolicy):
    """A reply expires after a week."""

    ttl: Span | None = timedelta(days=7)


class ShardPolicy(QueuePolicy):
    """`key_ttl` is also how long the ids of consumed messages are remembered."""

    key_ttl: Span = timedelta(days=30)


class EventPolicy(Value):
    max_age: Span | None = timedelta(days=30)
    max_events: Count | None = None


class DedupPolicy(Value):
    max_keys: dict[IdField, Count] = Field(default_factory=dict)
