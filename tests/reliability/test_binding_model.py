"""Random calls on bindings, against a dict."""

from dataclasses import dataclass

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from persistence import Scope, TurnSettings, errors
from tests.helpers import Each
from tests.reliability.machines import explore, refused

CHATS, PICK = st.sampled_from("ab"), st.integers(0, 5)


@dataclass
class Binding:
    id: str
    chat: str
    thread: str | None = None
    model: str | None = None
    revision: int = 1
    archived: bool = False
    deleted: bool = False


class BindingMachine(RuleBasedStateMachine):
    def __init__(self, store, clock, name):
        super().__init__()
        self.store, self.name, self.repository = store, name, Each(store, "bindings")
        self.scopes = {chat: Scope(app=name, chat=chat, kind="direct") for chat in "ab"}
        self.bindings, self.active = [], dict.fromkeys("ab")

    @initialize()
    def start(self):
        Each(self.store, "projects").register(self.name, "/work")
        self.create("a", True)

    @rule(chat=CHATS, activate=st.booleans())
    def create(self, chat, activate):
        made = self.repository.create(self.scopes[chat], project=self.name, creator="u", activate=activate)
        self.bindings.append(Binding(made.id, chat))
        if activate:
            self.active[chat] = made.id

    @rule(pick=PICK, chat=CHATS)
    def activate(self, pick, chat):
        if self._try(one := self._pick(pick), self._foreign(one, chat), "activate", self.scopes[chat], one.id):
            one.archived, self.active[chat] = False, one.id

    @rule(pick=PICK, chat=CHATS)
    def deactivate(self, pick, chat):
        one = self._pick(pick)
        error = self._foreign(one, chat) or (self.active[chat] != one.id and errors.StateConflict)
        if self._try(one, error, "deactivate", self.scopes[chat], one.id):
            self.active[chat] = None

    @rule(pick=PICK, verb=st.sampled_from(["archive", "archive", "delete"]))
    def put_away(self, pick, verb):
        if self._try(one := self._pick(pick), None, verb, one.id):
            one.archived, one.deleted = True, verb == "delete"
            if self.active[one.chat] == one.id:
                self.active[one.chat] = None

    @rule(pick=PICK, thread=st.sampled_from("xyz"))
    def set_thread(self, pick, thread):
        one, thread = self._pick(pick), self.name + thread
        taken = any(other.thread == thread and other is not one and not other.deleted for other in self.bindings)
        error = errors.Conflict if one.thread not in (None, thread) else taken and errors.OwnershipConflict
        if self._try(one, error, "set_thread", one.id, thread):
            one.thread = thread

    @rule(pick=PICK, model=st.sampled_from([None, "m", "n"]), off=st.sampled_from([0, 0, -1, 1]))
    def edit(self, pick, model, off):
        one, settings = self._pick(pick), model and TurnSettings(model=model, effort="high", tier="std")
        error, expected = off and errors.RevisionConflict, one.revision + off
        if self._try(one, error, "set_settings", one.id, settings, expected_revision=expected):
            one.model, one.revision = model, one.revision + (model != one.model)

    @invariant()
    def agrees(self):
        with self.store.read() as uow:
            active = {chat: uow.bindings.active(scope) for chat, scope in self.scopes.items()}
            stored = uow.bindings.page(app=self.name, limit=100).items[::-1]
        assert {chat: one and one.id for chat, one in active.items()} == self.active
        assert {one.id for one in stored if one.active} == set(self.active.values()) - {None}
        assert [
            Binding(
                b.id, b.scope.chat, b.thread, b.settings and b.settings.model, b.settings_revision, bool(b.archived_at)
            )
            for b in stored
        ] == [one for one in self.bindings if not one.deleted]

    def _pick(self, back):
        return self.bindings[-1 - back % len(self.bindings)]

    def _foreign(self, one, chat):
        return one.chat != chat and errors.OwnershipConflict

    def _try(self, one, error, method, *arguments, **options):
        with refused(error := errors.NotFound if one.deleted else error):
            getattr(self.repository, method)(*arguments, **options)
        return not error


def test_bindings_follow_their_model(store, clock):
    explore(BindingMachine, store, clock)
