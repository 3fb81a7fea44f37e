"""A run's way through its phases."""

import signal
from functools import partial

import pytest
from sqlalchemy.exc import IntegrityError

from persistence import Feedback, errors
from persistence.testing.factories import BindingFactory, PlanFactory, RunFactory, SideTopicFactory, TurnSettingsFactory
from tests.helpers import GROUP, MINUTE, ids, run_python

TOPIC = GROUP.replace(kind="topic", topic="t")
PHASES = ["claimed", "publishing_topic", "binding_ready", "starting_turn", "handed_off"]


@pytest.fixture
def plan(make):
    return make(PlanFactory, target=GROUP, settings=TurnSettingsFactory(), feedback=Feedback(progress_card=True))


@pytest.fixture
def reach(runs, plans, plan):
    """A run of the plan, taken to a phase."""

    def take(phase):
        run = plans.run_now(plan.id)
        steps = [
            lambda: runs.record_topic(runs.begin_publishing(run.id).id, message="m", topic="t"),
            lambda: runs.bind(run.id),
            lambda: runs.start_turn(run.id, run.binding),
            lambda: runs.hand_off(run.id, "turn"),
        ]
        for step in steps[: PHASES.index(phase)]:
            run = step()
        assert run.phase == phase
        return run

    return take


def test_a_run_makes_its_binding_and_its_turns_end_releases_it(runs, bindings, plans, plan, reach, raw):
    run = reach("handed_off")
    binding = bindings.active(TOPIC)
    assert (binding.id, binding.run, binding.project, binding.creator) == (run.binding, run.id, plan.project, "user")
    assert (binding.settings, binding.feedback) == (plan.details.settings, plan.details.feedback)
    assert (run.message, run.topic, run.turn, runs.hand_off(run.id, "turn")) == ("m", "t", "turn", run)
    assert runs.turn_ended(binding.id, "another") == runs.turn_ended("another", "turn") == []
    [ended] = runs.turn_ended(binding.id, "turn")
    assert (ended.phase, ended.outcome, ended.instructions, ended) == ("released", "finished", None, runs.get(run.id))
    assert (runs.turn_ended(binding.id, "turn"), raw("SELECT brief FROM gw_runs")) == ([], [(None,)])
    assert plans.run_now(plan.id).phase == "claimed"


@pytest.mark.parametrize("phase", [*PHASES, "released"])
def test_a_run_moves_only_forward_and_step_by_step(runs, reach, phase):
    run = runs.release(reach("binding_ready").id) if phase == "released" else reach(phase)
    steps = {
        ("claimed",): runs.begin_publishing,
        ("publishing_topic", "binding_ready"): runs.bind,
        ("binding_ready",): partial(runs.start_turn, binding_id=run.binding or "none"),
        ("starting_turn", "handed_off"): partial(runs.hand_off, turn="turn"),
    }
    for allowed, step in steps.items():
        if phase not in allowed:
            with pytest.raises(errors.StateConflict):
                step(run.id)
    assert runs.get(run.id) == run


def test_ids_are_written_once(store, runs, reach):
    run = reach("claimed")
    with pytest.raises(errors.StateConflict):
        runs.record_topic(run.id, message="m")
    runs.begin_publishing(run.id)
    with pytest.raises(errors.StateConflict, match="no topic"):
        runs.bind(run.id)
    runs.record_topic(run.id, topic="t")
    with store.unit_of_work() as uow, pytest.raises(errors.Conflict):
        uow.runs.record_topic(run.id, message="half", topic="other")
    runs.record_topic(run.id, message="m")
    run = runs.bind(run.id)
    assert runs.bind(run.id) == runs.record_topic(run.id, message="m", topic="t") == run
    runs.start_turn(run.id, run.binding, turn="mine")
    with pytest.raises(errors.Conflict):
        runs.hand_off(run.id, "another")


@pytest.mark.parametrize("occupant", ["binding", "topic", "root", "disabled project"])
def test_a_binding_is_made_only_in_a_free_topic(store, runs, reach, plan, make, occupant, raw):
    run = reach("publishing_topic")
    with store.unit_of_work() as uow:
        if occupant == "binding":
            BindingFactory(uow=uow, scope=TOPIC, activate=False)
        elif occupant == "disabled project":
            uow.projects.update(plan.project, enabled=False, expected_revision=1)
        else:
            side = SideTopicFactory(uow=uow, parent__scope=GROUP)
            uow.side_topics.set_root(side.id, "m" if occupant == "root" else "r")
            uow.side_topics.set_topic(side.id, "t" if occupant == "topic" else "u")
    before = raw("SELECT * FROM gw_scopes"), raw("SELECT * FROM gw_bindings")
    with store.unit_of_work() as uow, pytest.raises(errors.Conflict):
        uow.runs.bind(run.id)
    assert (runs.get(run.id), (raw("SELECT * FROM gw_scopes"), raw("SELECT * FROM gw_bindings"))) == (run, before)


def test_the_binding_is_reserved_until_the_hand_off(runs, bindings, reach, make):
    run = reach("binding_ready")
    intruder = make(RunFactory, plan__target=run.binding)
    for other in (
        lambda: bindings.confirm(run.binding),
        lambda: bindings.set_thread(run.binding, "a user's"),
        lambda: runs.start_turn(intruder.id, run.binding),
    ):
        with pytest.raises(errors.OwnershipConflict, match="reserved"):
            other()
    runs.start_turn(run.id, run.binding)
    bindings.set_thread(run.binding, "thread", run=run.id), runs.hand_off(run.id, "turn")
    assert bindings.confirm(run.binding).thread == "thread"


def test_the_first_turn_starts_only_on_that_binding_active_and_without_a_thread(runs, bindings, reach, make):
    run = reach("binding_ready")
    with pytest.raises(errors.OwnershipConflict):
        runs.start_turn(run.id, make(BindingFactory, scope=TOPIC).id)
    with pytest.raises(errors.StateConflict, match="not active"):
        runs.start_turn(run.id, run.binding)
    bindings.activate(TOPIC, run.binding), bindings.set_thread(run.binding, "early", run=run.id)
    with pytest.raises(errors.StateConflict, match="thread"):
        runs.start_turn(run.id, run.binding)


def test_an_end_before_the_hand_off_releases_the_run(runs, reach):
    run = reach("starting_turn")
    [ended] = runs.turn_ended(run.binding, "turn")
    assert (ended.outcome, ended.turn, runs.hand_off(run.id, "turn")) == ("finished", "turn", ended)


@pytest.mark.parametrize(("turn", "phase"), [("second", "released"), ("fourth", "handed_off")])
def test_on_a_shared_binding_only_the_runs_own_turn_releases_it(runs, make, turn, phase):
    run = make(RunFactory, plan__target=make(BindingFactory, thread="in use"))
    with pytest.raises(errors.StateConflict):
        runs.begin_publishing(run.id)
    runs.start_turn(run.id, run.binding)
    assert [runs.turn_ended(run.binding, ended) for ended in ("first", "second", "third")] == [[]] * 3
    assert runs.hand_off(run.id, turn).phase == phase


def test_one_turn_may_serve_two_runs_and_a_late_hand_off_ends_the_doubt(runs, make):
    binding = make(BindingFactory)
    made = [runs.start_turn(make(RunFactory, plan__target=binding).id, binding.id) for _ in range(2)]
    runs.recover()
    assert [runs.hand_off(run.id, "turn").phase for run in made] == ["handed_off"] * 2
    assert ids(runs.turn_ended(binding.id, "turn")) == ids(made)


def test_no_effect_begins_for_a_project_that_is_disabled(runs, projects, make):
    own, visiting = (
        make(RunFactory, plan__project__alias="p"),
        make(RunFactory, plan__target=make(BindingFactory, project__alias="p")),
    )
    projects.update("p", enabled=False, expected_revision=1)
    for step in (lambda: runs.begin_publishing(own.id), lambda: runs.start_turn(visiting.id, visiting.binding)):
        with pytest.raises(errors.StateConflict, match="disabled"):
            step()


def test_a_run_keeps_what_its_plan_said_when_it_was_claimed(runs, plans, bindings, plan, reach):
    run = reach("publishing_topic")
    plans.update(plan.id, plan.details.replace(settings=None, instructions="Other"), expected_revision=1)
    plans.delete(plan.id, expected_revision=2)
    run = runs.bind(run.id)
    assert (run.instructions, bindings.get(run.binding).settings) == (plan.details.instructions, plan.details.settings)


@pytest.mark.parametrize(("verb", "state"), [("archive", "active"), ("delete", "ended")])
def test_taking_a_binding_away_releases_its_runs(runs, plans, bindings, plan, reach, make, verb, state):
    own = reach("handed_off")
    visiting, unrelated = make(RunFactory, plan__target=own.binding), make(RunFactory)
    getattr(bindings, verb)(own.binding)
    assert [runs.get(run.id).reason for run in (own, visiting, unrelated)] == [f"binding_{verb}d"] * 2 + [None]
    assert (plans.get(visiting.plan).state, plans.get(plan.id).state) == (state, "active")


@pytest.mark.parametrize(
    ("phase", "after"), list(zip(PHASES, ["released", "unknown", "released", "unknown", "handed_off"], strict=True))
)
@pytest.mark.parametrize("way", ["recover", "maintain"])
def test_after_a_crash_a_run_that_may_have_had_an_effect_is_unknown(store, runs, reach, clock, phase, after, way):
    run = reach(phase)
    clock.advance(14 * MINUTE)
    store.maintain(), runs.recover(app="another")
    assert runs.get(run.id) == run
    if way == "recover":
        clock.advance(-60 * MINUTE)
        runs.recover()
    else:
        clock.advance(MINUTE)
        store.maintain()
    assert (runs.get(run.id).phase, runs.get(run.id).outcome) == (after, "interrupted" if after == "released" else None)


def test_a_scheduler_killed_while_publishing_blocks_its_plan_until_someone_settles(
    db, keyring, runs, plans, plan, reach
):
    run = reach("claimed")
    code = """
        Store.open().run(lambda uow: uow.runs.begin_publishing(sys.argv[1]))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run_python(code, db, keyring, run.id, status=-signal.SIGKILL)
    assert (runs.recover(), runs.recover(), plans.run_now(plan.id).reason) == (1, 0, "run_unsettled")
    assert runs.record_topic(run.id, message="found", topic="t").phase == "unknown"
    for step in (runs.begin_publishing, runs.bind, partial(runs.hand_off, turn="t")):
        with pytest.raises(errors.StateConflict):
            step(run.id)
    with pytest.raises(errors.InvalidInput):
        runs.release(run.id, error=401)
    settled = runs.release(run.id, error="401 with Bearer abc.def")
    assert (settled.outcome, settled.error, runs.release(run.id)) == ("settled", "401 with Bearer [redacted]", settled)
    assert plans.run_now(plan.id).phase == "claimed"


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE gw_runs SET state = 'claimed', outcome = NULL, settlement = NULL, brief = (SELECT brief FROM gw_plans)",
        "UPDATE gw_runs SET state = 'released'",
        "UPDATE gw_plans SET binding = 'too'",
        "UPDATE gw_plans SET state = 'deleted', next_at = NULL",
        "UPDATE gw_plans SET through_at = next_at",
    ],
)
def test_the_database_itself_refuses_a_broken_schedule(plans, plan, raw, damage):
    plans.run_now(plan.id), plans.run_now(plan.id)
    with pytest.raises(IntegrityError):
        raw(damage)
