"""What the messaging repositories return."""

from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

from pydantic import Field, SkipValidation

from persistence.core.scope import Scope
from persistence.core.values import Record

DEFAULT_CONSUMER = "default"

MessageState = Literal["held", "scheduled", "queued", "leased", "acked", "dead", "cancelled", "dropped", "discarded"]
Reason = Literal["exhausted", "permanent", "expired", "evicted", "unreadable", "uncertain"]
Content = Literal["present", "erased", "unreadable", "unavailable"]


class Receipt(Record):
    """For a repeated key, `created` is False and the id and state are the original's."""

    id: str
    created: bool
    state: MessageState


class InLane(Record):
    lane: Scope | str

    @property
    def scope(self) -> Scope | None:
        """The lane, if it is a `Scope`."""
        return self.lane if isinstance(self.lane, Scope) else None


class Place(NamedTuple):
    """Where a claimed message stands, so that an ack need not read it again."""

    lane_id: int
    seq: int
    next_seq: int
    size: int
    lease: int
    name: str


class Claim(InLane):
    """A leased message. If `uncertain`, an earlier attempt may already have taken effect."""

    id: str
    queue: str
    consumer: str
    key: str | None
    sender: str | None
    payload: Any = Field(repr=False)
    progress: Any = Field(repr=False)
    attempts: int
    lapses: int
    uncertain: bool
    token: str = Field(repr=False)
    place: SkipValidation[Place] = Field(repr=False)
    # Set by a `Worker` to tell a sync handler, which cannot be interrupted, that it should stop.
    cancelled: bool = False


class Message(InLane):
    """A message in any state. `content` says why `payload` may be missing."""

    id: str
    consumer: str
    key: str | None
    sender: str | None
    state: MessageState
    attempts: int
    uncertain: bool
    created_at: datetime
    reason: Reason | None
    error: str | None = Field(repr=False)
    payload: Any = Field(repr=False)
    content: Content


class Addressed(Record):
    """A message meant for the agent, and the queued ones before it, oldest first."""

    message: Message
    context: list[Message]


class Unacknowledged(InLane):
    id: str
    key: str | None
    sender: str | None


class ConsumerRemoval(Record):
    """What became of a removed consumer's pending copies."""

    dropped: int
    kept: int


class LaneStatus(InLane):
    """`depth` counts the line, `outside` the held and scheduled messages, and `bytes` the payloads of both."""

    consumer: str
    depth: int = 0
    outside: int = 0
    bytes: int = 0
    oldest_age: timedelta | None = None
    paused: bool = False
    leased: bool = False


class QueueStatus(Record):
    """`depth` counts the messages in line, and `leased` those of them that are claimed. `bytes` is of all pending."""

    depth: int
    leased: int
    scheduled: int
    held: int
    dead: int
    paused_lanes: int
    bytes: int
    oldest_age: timedelta | None


class StateEntry(Record):
    key: Any
    value: Any = Field(repr=False)
    revision: int


class Event(Record):
    """`seq` is the number in the view that was read. `missed` counts removed events just before this one."""

    id: str
    seq: int
    type: str
    group: Scope | str | None
    human_only: bool
    created_at: datetime
    data: Any = Field(repr=False)
    unreadable: bool = False
    missed: int = 0


class EventPage(Record):
    """Read on with `after=next_after`. `missed` counts the events in this stretch that were removed."""

    items: list[Event]
    next_after: int
    missed: int = 0
