from datetime import UTC, datetime
from functools import partial

import pytest
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from persistence import Anchor, Feedback, Scope, TurnSettings, errors
from persistence.testing.factories import AnchorFactory, BindingFactory, ProjectFactory, SideTopicFactory
from tests.helpers import CHAT, DAY, GROUP, Each, everything, ids, only_postgres

SETTINGS = TurnSettings(model="m", effort="high", tier="std")


@pytest.fixture
def create(projects, bindings):
    projects.register("p", "/p")
    return lambda scope=GROUP, **options: bindings.create(scope, **{"project": "p", "creator": "u1", **options})


def revisions(binding):
    return binding.settings_revision, binding.feedback_revision, binding.context_revision


def test_a_new_binding_is_the_active_one(create, bindings, clock):
    assert bindings.active(CHAT) is None
    first = create(CHAT, creator=7)
    assert first == bindings.active(CHAT) == bindings.get(first.id) == type(first).model_validate(first.model_dump())
    assert (first.scope, first.project, first.creator, first.thread, first.active) == (CHAT, "p", "7", None, True)
    assert (first.settings, first.context, first.anchor, revisions(first)) == (None, "current_only", None, (1, 1, 1))
    assert first.feedback == Feedback(reaction_pulse=False, progress_card=False, completion_mention=True)
    assert first.created_at == first.activated_at == clock()
    second = create(CHAT, settings=SETTINGS)
    assert (bindings.active(CHAT), second.settings, bindings.get(first.id).active) == (second, SETTINGS, False)


def test_a_refused_binding_leaves_nothing_and_the_unit_goes_on(store, create, projects, raw):
    projects.register("off", "/off", enabled=False)
    with store.unit_of_work() as uow:
        for error, options in (
            (errors.NotFound, {"project": "none"}),
            (errors.StateConflict, {"project": "off"}),
            (errors.RevisionConflict, {"expected_project_revision": 2}),
            (errors.NotFound, {"new_scope": False}),
            (errors.InvalidInput, {"settings": {"model": "m"}}),
            (errors.InvalidInput, {"settings": SETTINGS.model_copy(update={"tier": None})}),
            (errors.InvalidInput, {"context": "catch_up"}),
            (errors.InvalidInput, {"context": "all"}),
            (errors.InvalidInput, {"anchor": AnchorFactory()}),
            (errors.InvalidInput, {"scope": CHAT, "context": "catch_up", "anchor": AnchorFactory()}),
            (errors.InvalidInput, {"creator": None}),
            (errors.InvalidInput, {"activate": "no"}),
        ):
            with pytest.raises(error):
                uow.bindings.create(**{"scope": GROUP, "project": "p", "creator": "u1", **options})
        uow.state.set("k", 1)
    assert (raw("SELECT * FROM gw_scopes"), Each(store, "state").get("k")) == ([], 1)
    assert create(expected_project_revision=1).active


def test_an_administrator_adds_to_a_known_scope_without_activating(create, bindings, scenes):
    scenes.see(GROUP)
    spare = create(new_scope=False, activate=False)
    assert (spare.active, spare.activated_at, bindings.active(GROUP)) == (False, None, None)


def test_a_scopes_bindings_come_last_activated_first_whatever_the_clock(create, bindings, clock):
    first, second, never, third = create(), create(), create(activate=False), create()
    create(CHAT)
    clock.advance(-DAY)
    assert bindings.activate(GROUP, first.id).activated_at == clock()
    assert ids(everything(partial(bindings.of_scope, GROUP))) == ids([first, third, second, never])


def test_a_binding_of_another_scope_is_not_touched(create, bindings):
    mine, theirs = create(CHAT), create(GROUP)
    for call in (bindings.activate, bindings.deactivate, partial(bindings.deactivate, strict=False)):
        with pytest.raises(errors.OwnershipConflict):
            call(CHAT, theirs.id)
    assert (bindings.active(CHAT), bindings.active(GROUP)) == (mine, theirs)


@pytest.mark.parametrize("verb", ["deactivate", "archive", "delete"])
def test_the_pointer_is_cleared_only_by_its_own_binding(create, bindings, verb):
    clear = partial(bindings.deactivate, GROUP, strict=False) if verb == "deactivate" else getattr(bindings, verb)
    old, new = create(), create()
    with pytest.raises(errors.StateConflict):
        bindings.deactivate(GROUP, old.id)
    clear(old.id)
    assert bindings.active(GROUP) == new
    clear(new.id)
    assert bindings.active(GROUP) is None


def test_activating_brings_a_binding_back_from_the_archive(create, bindings, clock):
    binding = create()
    assert bindings.archive(binding.id).archived_at == clock()
    assert bindings.activate(GROUP, binding.id) == binding


def test_a_thread_is_written_once_and_belongs_to_one_binding(store, create, bindings):
    first, second = create(), create()
    assert bindings.set_thread(first.id, 5) == bindings.set_thread(first.id, "5") == bindings.by_thread(5)
    with store.unit_of_work() as uow:
        with pytest.raises(errors.Conflict, match="never changes"):
            uow.bindings.set_thread(first.id, "other")
        with pytest.raises(errors.OwnershipConflict):
            uow.bindings.set_thread(second.id, 5)
        uow.bindings.set_thread(second.id, 6)
    assert (bindings.by_thread(6).id, bindings.by_thread("other")) == (second.id, None)


def test_a_prefix_finds_one_binding_of_the_scope(open_store, projects):
    projects.register("p", "/p")
    bindings = Each(open_store(ids=iter(["ab", "abc1", "abd%", "abd2", "ab"]).__next__), "bindings")
    for scope in (GROUP, GROUP, GROUP, CHAT):
        bindings.create(scope, project="p", creator="u")
    assert [bindings.by_prefix(GROUP, prefix).id for prefix in ("ab", "abc", "abd")] == ["ab", "abc1", "abd%"]
    with pytest.raises(errors.InvalidInput, match="Several"):
        bindings.by_prefix(GROUP, "a")
    for prefix in ("abd2", "a_", "%", "AB"):
        with pytest.raises(errors.NotFound):
            bindings.by_prefix(GROUP, prefix)
    with pytest.raises(errors.Conflict, match="id source"):
        bindings.create(GROUP, project="p", creator="u")
    assert bindings.active(GROUP).id == "abd%"


def test_a_few_characters_tell_the_default_ids_apart(create):
    assert len({create().id[:8] for _ in range(5)}) == 5


def test_each_part_has_its_own_revision(create, bindings):
    binding = create()
    assert revisions(bindings.set_settings(binding.id, SETTINGS, expected_revision=1)) == (2, 1, 1)
    assert revisions(bindings.set_settings(binding.id, SETTINGS, expected_revision=2)) == (2, 1, 1)
    assert revisions(bindings.set_feedback(binding.id, Feedback(progress_card=True), expected_revision=1)) == (2, 2, 1)
    with pytest.raises(errors.RevisionConflict) as caught:
        bindings.set_settings(binding.id, SETTINGS, expected_revision=1)
    assert (caught.value.expected, caught.value.actual) == (1, 2)
    with pytest.raises(errors.InvalidInput):
        bindings.set_settings(binding.id, None, expected_revision=None)
    assert bindings.set_settings(binding.id, None, expected_revision=2) == bindings.get(binding.id)
    assert bindings.get(binding.id).settings is None


def test_replacing_all_parts_checks_all_revisions_and_raises_only_the_changed(store, create, bindings):
    binding, anchor = create(), AnchorFactory()
    parts = {"settings": SETTINGS, "feedback": Feedback(), "context": "catch_up", "anchor": anchor}
    expected = {f"expected_{part}_revision": 1 for part in ("settings", "feedback", "context")}
    with store.unit_of_work() as uow:
        for name in expected:
            with pytest.raises(errors.RevisionConflict, match=name.split("_")[1]):
                uow.bindings.configure(binding.id, **parts, **{**expected, name: 2})
    assert bindings.get(binding.id) == binding
    changed = bindings.configure(binding.id, **parts, **expected)
    assert (revisions(changed), changed.settings, changed.anchor) == ((2, 1, 2), SETTINGS, anchor)


def test_the_anchor_advances_survives_edits_and_is_new_on_each_activation(create, bindings):
    early, first, second, third = AnchorFactory.build_batch(4)
    key = create(context="catch_up", anchor=first).id
    assert bindings.advance_anchor(key, early, expected_revision=1).anchor == first
    assert bindings.advance_anchor(key, second, expected_revision=1).context_revision == 2
    with pytest.raises(errors.RevisionConflict):
        bindings.advance_anchor(key, third, expected_revision=1)
    bindings.set_settings(key, SETTINGS, expected_revision=1)
    for anchor in (None, third):
        kept = bindings.set_context(key, "catch_up", anchor=anchor, expected_revision=2)
        assert (kept.anchor, kept.context_revision) == (second, 2)
    other = create()
    with pytest.raises(errors.InvalidInput, match="anchor"):
        bindings.activate(GROUP, key)
    assert bindings.active(GROUP) == other
    again = bindings.activate(GROUP, key, anchor=third)
    assert (again.anchor, again.context_revision) == (third, 3)
    assert bindings.set_context(key, "current_only", expected_revision=3).anchor is None
    with pytest.raises(errors.StateConflict):
        bindings.advance_anchor(key, third, expected_revision=4)
    with pytest.raises(errors.InvalidInput, match="anchor"):
        bindings.set_context(key, "catch_up", expected_revision=4)


@pytest.mark.parametrize("time", [datetime(1970, 1, 1, tzinfo=UTC), datetime(2030, 1, 1), None, 5, "2020"])
def test_an_anchor_needs_a_positive_aware_time(time):
    with pytest.raises(errors.InvalidInput):
        Anchor(message=1, at=time)


def test_a_late_write_from_before_a_delete_and_a_new_binding_is_refused(store, create, bindings):
    old = create(context="catch_up", anchor=AnchorFactory())
    bindings.delete(old.id)
    new = create(context="catch_up", anchor=old.anchor)
    for late in (
        lambda uow: uow.bindings.set_thread(old.id, "t"),
        lambda uow: uow.bindings.advance_anchor(old.id, AnchorFactory(), expected_revision=old.context_revision),
        lambda uow: uow.bindings.set_settings(old.id, SETTINGS, expected_revision=old.settings_revision),
        lambda uow: uow.side_topics.reserve(GROUP, 1, parent=old.id, creator="u"),
        lambda uow: (uow.outbox.enqueue(GROUP, "reply"), uow.bindings.confirm(old.id)),
    ):
        with pytest.raises(errors.NotFound):
            store.run(late)
    assert (bindings.confirm(new.id), Each(store, "outbox").claim()) == (new, [])
    create()
    with pytest.raises(errors.StateConflict):
        bindings.confirm(new.id)
    assert not bindings.confirm(new.id, active=False).active


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE gw_bindings SET model = 'm'",
        "UPDATE gw_bindings SET model = 'm', effort = 'e'",
        "UPDATE gw_bindings SET context = 'catch_up' WHERE kind = 'group'",
        "UPDATE gw_bindings SET context = 'catch_up', anchor_message = '1' WHERE kind = 'group'",
        "UPDATE gw_bindings SET context = 'catch_up', anchor_message = '1', anchor_at = 0 WHERE kind = 'group'",
        "UPDATE gw_bindings SET context = 'catch_up', anchor_message = '1', anchor_at = 1 WHERE kind = 'direct'",
        "UPDATE gw_bindings SET context = 'catch_up', anchor_message = '1', anchor_at = 1, kind = 'group'",
        "UPDATE gw_bindings SET anchor_message = '1', anchor_at = 1",
        "UPDATE gw_bindings SET context = 'all'",
        # The scope of chat 0 has no active binding.
        "UPDATE gw_bindings SET active_in = '@4:bot1 1:0 5:group' WHERE chat = '-7' AND active_in IS NOT NULL",
        "UPDATE gw_bindings SET scope = '@4:bot1 1:0 5:group' WHERE chat = '-7' AND active_in IS NOT NULL",
        "UPDATE gw_bindings SET active_in = scope WHERE chat = '-7'",
        "UPDATE gw_bindings SET archived_at = 1",
        "UPDATE gw_bindings SET thread = 't'",
        "UPDATE gw_scopes SET kind = 'group'",
        "DELETE FROM gw_projects",
        "UPDATE gw_projects SET state = 'deleting'",
        "UPDATE gw_side_topics SET state = 'open'",
        "UPDATE gw_side_topics SET topic = '1'",
        "UPDATE gw_scenes SET history_limit = 1",
    ],
)
def test_the_database_itself_refuses_a_broken_shape(create, make, scenes, raw, damage):
    scenes.see(Scope(app="bot1", chat=0, kind="group"))
    create(), create(), make(SideTopicFactory, parent=create(CHAT))
    with pytest.raises(IntegrityError):
        raw(damage)


@pytest.mark.parametrize("owner", [Session, lambda engine: engine.connect()])
def test_routing_commits_and_rolls_back_with_a_joined_transaction(store, engine, bindings, owner):
    for end in ("rollback", "commit"):
        with owner(engine) as joined:
            with store.join(joined) as uow:
                project = ProjectFactory(uow=uow, alias="p")
                BindingFactory(uow=uow, project=project, thread="t")
                second = BindingFactory(uow=uow, project=project)
                with pytest.raises(errors.OwnershipConflict):
                    uow.bindings.set_thread(second.id, "t")
                assert uow.bindings.page(has_thread=False, projects=["p", "q"]).items == [second]
            getattr(joined, end)()
        assert len(bindings.page().items) == (2 if end == "commit" else 0)


@only_postgres
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_a_joined_transaction_with_an_old_snapshot_reads_but_cannot_change(store, engine, create, level):
    binding = create()
    with engine.connect().execution_options(isolation_level=level) as connection, store.join(connection) as uow:
        with pytest.raises(errors.InvalidInput, match="READ COMMITTED"):
            uow.bindings.delete(binding.id)
        assert uow.bindings.active(GROUP) == binding and uow.outbox.enqueue(GROUP, "queues are not affected").created


def test_a_read_unit_reads_and_cannot_write(store, create):
    binding = create()
    with store.read() as uow:
        for write in (uow.bindings.archive, uow.bindings.confirm, lambda _: uow.scenes.see(CHAT)):
            with pytest.raises(errors.InvalidInput, match="read unit"):
                write(binding.id)
        assert uow.bindings.page().items == [uow.bindings.active(GROUP)] == [binding]
