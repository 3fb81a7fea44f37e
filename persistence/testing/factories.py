"""factory-boy factories. Those of stored records go through the repositories: `BindingFactory(uow=uow)`."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, time
from typing import Any, TypeVar

from factory.base import Factory
from factory.declarations import LazyAttribute, Maybe, SelfAttribute, Sequence, SubFactory

from persistence.core.scope import Scope
from persistence.errors import InvalidInput, NotFound
from persistence.history.records import HistoryEntry
from persistence.routing.records import Binding, DefaultRule, Project, Route, Scene, SceneState, SideTopic
from persistence.routing.schedules.records import Plan, PlanDetails, Run
from persistence.routing.schedules.recurrence import Daily
from persistence.routing.values import Anchor, Default, SceneSettings, TurnSettings
from persistence.turns.records import Attempt, Generation, Kind, ProviderSession, Source
from persistence.unit_of_work import UnitOfWork

T = TypeVar("T")


def _numbered(prefix: str) -> Sequence:
    return Sequence(lambda number: f"{prefix}-{number}")


def _stored(factory: type["_Stored[Any]"]) -> SubFactory:
    return SubFactory(factory, uow=SelfAttribute("..uow"))


def _id(given: Project | Binding | Plan | str) -> str:
    """A record, or its alias or id, may be given."""
    if isinstance(given, Project):
        return given.alias
    return given.id if isinstance(given, Binding | Plan) else given


class ScopeFactory(Factory[Scope]):
    class Meta:
        model = Scope

    app = "bot"
    chat = _numbered("chat")
    topic = None
    kind = LazyAttribute(lambda scope: "group" if scope.topic is None else "topic")


class TurnSettingsFactory(Factory[TurnSettings]):
    class Meta:
        model = TurnSettings

    model = _numbered("model")
    effort = "high"
    tier = "standard"


class AnchorFactory(Factory[Anchor]):
    class Meta:
        model = Anchor

    message = _numbered("message")
    time = Sequence(lambda number: datetime.fromtimestamp(1_700_000_000 + number, UTC))


class SourceFactory(Factory[Source]):
    class Meta:
        model = Source

    app = "bot"
    chat = _numbered("chat")
    message = _numbered("message")


class ProviderSessionFactory(Factory[ProviderSession]):
    class Meta:
        model = ProviderSession

    provider = "provider"
    provider_session = _numbered("provider-session")


class _Stored(Factory[T]):
    """Keywords that a factory does not declare go to the repository's method."""

    class Meta:
        abstract = True

    uow = None

    @classmethod
    def _create(cls, model: object, /, uow: UnitOfWork | None, **fields: Any) -> Any:  # type: ignore[override]
        if uow is None:
            raise InvalidInput(f"{cls.__name__} stores its record, so it needs uow=.")
        return cls.store(uow, **fields)  # type: ignore[attr-defined]

    _build = _create  # type: ignore[assignment]


class ProjectFactory(_Stored[Project]):
    """An alias that is in use gives that project."""

    class Meta:
        model = Project

    alias = _numbered("project")
    cwd = LazyAttribute(lambda project: f"/srv/{project.alias}")

    @staticmethod
    def store(uow: UnitOfWork, **fields: Any) -> Project:
        with suppress(NotFound):
            return uow.projects.get(fields["alias"])
        return uow.projects.register(**fields)


class SceneFactory(_Stored[Scene]):
    class Meta:
        model = Scene

    scope = SubFactory(ScopeFactory)
    state = "allowed"
    settings = SceneSettings()

    @staticmethod
    def store(uow: UnitOfWork, scope: Scope, state: SceneState, settings: SceneSettings, **fields: Any) -> Scene:
        uow.scenes.configure(scope, settings, expected_revision=uow.scenes.see(scope, **fields).revision)
        return uow.scenes.decide(scope, state)


class RouteFactory(_Stored[Route]):
    class Meta:
        model = Route

    session = _numbered("session")
    account = "account"
    scope = SubFactory(ScopeFactory)

    @staticmethod
    def store(uow: UnitOfWork, **fields: Any) -> Route:
        return uow.routes.set(**fields)


class BindingFactory(_Stored[Binding]):
    class Meta:
        model = Binding

    scope = SubFactory(ScopeFactory)
    project = _stored(ProjectFactory)
    creator = "user"

    @staticmethod
    def store(uow: UnitOfWork, project: Project | str, thread: str | None = None, **fields: Any) -> Binding:
        binding = uow.bindings.create(project=_id(project), **fields)
        return binding if thread is None else uow.bindings.set_thread(binding.id, thread)


class SideTopicFactory(_Stored[SideTopic]):
    """It is still being created."""

    class Meta:
        model = SideTopic

    parent = _stored(BindingFactory)
    source = _numbered("source")
    creator = "user"

    @staticmethod
    def store(uow: UnitOfWork, parent: Binding | str, **fields: Any) -> SideTopic:
        return uow.side_topics.reserve(uow.bindings.get(_id(parent)).scope, parent=_id(parent), **fields)


class DefaultRuleFactory(_Stored[DefaultRule]):
    """A rule on names, unless a `chat` is given."""

    class Meta:
        model = DefaultRule

    app = "bot"
    chat = None
    name_contains = _numbered("group")
    project = _stored(ProjectFactory)

    @staticmethod
    def store(
        uow: UnitOfWork, app: str, chat: str | None, name_contains: str, project: Project | str, **fields: Any
    ) -> DefaultRule:
        default = Default(project=_id(project), **fields)
        if chat is None:
            return uow.defaults.add_for_names(app, name_contains, default)
        return uow.defaults.add_for_chat(app, chat, default)


class PlanFactory(_Stored[Plan]):
    """The target is a new chat, unless a scope or a binding is given. Other keywords are those of `PlanDetails`."""

    class Meta:
        model = Plan

    target = SubFactory(ScopeFactory)
    project = Maybe(LazyAttribute(lambda plan: isinstance(plan.target, Scope)), _stored(ProjectFactory), None)
    creator = "user"
    name = _numbered("plan")
    instructions = "Report on yesterday."
    recurrence = Daily(at=time(9), zone="UTC")

    @staticmethod
    def store(
        uow: UnitOfWork, target: Scope | Binding | str, project: Project | str | None, creator: str, **fields: Any
    ) -> Plan:
        place = target if isinstance(target, Scope) else _id(target)
        alias = uow.bindings.get(str(place)).project if project is None else _id(project)
        return uow.plans.create(PlanDetails(project=alias, **fields), target=place, creator=creator)


class RunFactory(_Stored[Run]):
    """A manual run that has just been claimed."""

    class Meta:
        model = Run

    plan = _stored(PlanFactory)

    @staticmethod
    def store(uow: UnitOfWork, plan: Plan | str, **fields: Any) -> Run:
        return uow.plans.run_now(_id(plan), **fields)


class GenerationFactory(_Stored[Generation]):
    class Meta:
        model = Generation

    runtime = _numbered("runtime")

    @staticmethod
    def store(uow: UnitOfWork, **fields: Any) -> Generation:
        return uow.runtimes.start(**fields)


class AttemptFactory(_Stored[Attempt]):
    """`through` lists the checkpoints that it has passed since it was prepared."""

    class Meta:
        model = Attempt

    generation = _stored(GenerationFactory)
    source = SubFactory(SourceFactory)

    @staticmethod
    def store(uow: UnitOfWork, generation: Generation, through: Iterable[Kind] = (), **fields: Any) -> Attempt:
        attempt = uow.turns.prepare(generation, **fields)
        for kind in through:
            attempt = uow.turns.checkpoint(generation, attempt.id, kind)
        return attempt


class HistoryEntryFactory(_Stored[HistoryEntry]):
    class Meta:
        model = HistoryEntry

    conversation = SubFactory(ScopeFactory)
    item = _numbered("text")

    @staticmethod
    def store(uow: UnitOfWork, **fields: Any) -> HistoryEntry | None:
        return uow.history.append(**fields)
