"""What callers give the routing repositories, and the columns that hold it."""

from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, ValidationInfo

from persistence.core.clock import instant, to_datetime
from persistence.core.inputs import LARGEST_NUMBER, choice
from persistence.core.records import RowRecord
from persistence.core.values import IdField, Value, checked
from persistence.errors import InvalidInput

ReplyMode = Literal["admin", "mention", "hybrid", "all"]
ContextMode = Literal["current_only", "catch_up"]


def _instant(value: Any, info: ValidationInfo) -> datetime:
    # Pydantic's own parsing would take any number for a Unix time.
    return to_datetime(
        instant(datetime.fromisoformat(value) if isinstance(value, str) else value, str(info.field_name))
    )


Instant = Annotated[datetime, BeforeValidator(_instant)]


class TurnSettings(Value):
    model: IdField
    effort: IdField
    tier: IdField


class Feedback(Value):
    """How a chat is shown that a turn is running, and that it has ended."""

    reaction_pulse: StrictBool = False
    progress_card: StrictBool = False
    completion_mention: StrictBool = True


class Anchor(Value):
    """The last message that the agent has caught up with."""

    message: IdField
    at: Annotated[Instant, Field(gt=to_datetime(0))]


class SceneSettings(Value, RowRecord):
    agent: IdField | None = None
    reply_mode: ReplyMode = "admin"
    history_limit: Annotated[int, Field(ge=2, le=LARGEST_NUMBER, strict=True)] = 50
    force_history: StrictBool = False
    download_media: StrictBool = False


class BindingDefaults(Value):
    """What a new binding starts with."""

    project: IdField
    settings: TurnSettings | None = None
    feedback: Feedback = Field(default_factory=Feedback)


def settings_columns(settings: TurnSettings | None) -> dict[str, Any]:
    if settings is None:
        return dict.fromkeys(("model", "effort", "tier"))
    return vars(checked(settings, TurnSettings, "settings"))


def feedback_columns(feedback: Feedback) -> dict[str, Any]:
    return vars(checked(feedback, Feedback, "feedback"))


def context_columns(context: ContextMode, anchor: Anchor | None, kind: str) -> dict[str, Any]:
    if choice(context, "context", ContextMode) == "current_only":
        if anchor is not None:
            raise InvalidInput("Only the context 'catch_up' has an anchor. Leave the anchor out.")
        return {"context": context, "anchor_message": None, "anchor_at": None}
    if kind == "direct":
        raise InvalidInput("A direct chat has nothing to catch up with. Use the context 'current_only'.")
    anchor = checked(anchor, Anchor, "With the context 'catch_up', anchor")
    return {"context": context, "anchor_message": anchor.message, "anchor_at": instant(anchor.at, "at")}


@lru_cache(maxsize=1024)
def settings_of(model: str | None, effort: str | None, tier: str | None) -> TurnSettings | None:
    return None if model is None else TurnSettings._trusted({"model": model, "effort": effort, "tier": tier})


@lru_cache
def feedback_of(pulse: bool, card: bool, mention: bool) -> Feedback:
    return Feedback(reaction_pulse=bool(pulse), progress_card=bool(card), completion_mention=bool(mention))
