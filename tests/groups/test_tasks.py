import pytest

from persistence import GroupPolicy, errors
from tests.helpers import DAY, Each, overtake


@pytest.fixture(params=["asking", "answering"])
def side(request, tasks):
    """Records a request with the party `p`, and returns how to report on it."""

    def record(**terms):
        if request.param == "asking":
            tasks.ask("g", "r", ["p"], **terms)
        else:
            tasks.accept("g", "r", requester="p", **terms)

        def report(state, party="p", tasks=tasks, **about):
            about = {"task": "t", "instance": "i", "state": state, **about}
            if request.param == "asking":
                return tasks.update("g", "r", sender=party, **about)
            return tasks.report("g", "r", requester=party, **about)

        return report

    return record


def test_each_state_triggers_once_and_none_after_a_final_one(store, side):
    report = side()
    assert overtake(store, *[lambda uow: report("working", tasks=uow.tasks)] * 2) == (True, False)
    states = ["input-required", "working", "completed", "completed", "failed", "new"]
    assert [report(state) for state in states] == [True, False, True, False, False, False]


def test_the_first_report_fixes_the_task_and_the_instance(store, side):
    report = side()
    _, second = overtake(store, *(lambda uow, t=t: report("working", tasks=uow.tasks, task=t) for t in "tu"))
    assert isinstance(second, errors.OwnershipConflict)
    for wrong in ({"party": "stranger"}, {"instance": "j"}, {"instance": None}):
        with pytest.raises(errors.OwnershipConflict):
            report("completed", **wrong)
    assert report("completed")


def test_a_requests_own_task_and_instance_are_the_only_ones(side):
    report = side(task="t", instance="i")
    side(task="u")
    for wrong in ({"task": "u"}, {"instance": "j"}):
        with pytest.raises(errors.OwnershipConflict):
            report("working", **wrong)
    assert report("working", final=True) and not report("completed")


def test_invented_states_cannot_grow_a_record_for_ever(store, side):
    report = side()
    store.run(lambda uow: [report(n, tasks=uow.tasks) for n in range(32)])
    with pytest.raises(errors.LimitExceeded):
        report("more")
    assert report("failed")


def test_each_who_was_asked_has_a_task_of_their_own_and_the_sides_are_apart(tasks):
    assert [tasks.ask("g", "r", asked) for asked in (["p", "q"], ["late"])] == [True, False]
    assert all(tasks.update("g", "r", sender=name, task=name, state="completed") for name in "pq")
    assert tasks.progress("g", "r", "q").task == "q" and tasks.progress("g", "r", "late") is None
    assert tasks.accept("g", "r", requester="p") and tasks.accepted("g", "r", "p").states == ()
    for asked in ([], "pq"):
        with pytest.raises(errors.InvalidInput):
            tasks.ask("g", "other", asked)


def test_each_requester_keeps_its_own_newest_tasks(open_store):
    tasks = Each(open_store(groups=GroupPolicy(max_requester_tasks=2)), "tasks")
    tasks.assign("g", "agent", "quiet", requester="q", request_id="r"), tasks.assign("g", "other", "a", requester="p")
    for name in "abac":
        tasks.assign("g", "agent", name, requester="p")
    assert [bool(tasks.requester("agent", name)) for name in "abc"] == [True, False, True] and tasks.requester(
        "other", "a"
    )
    assert tasks.requester("agent", "quiet").model_dump() == {"group": "g", "identity": "q", "request_id": "r"}


def test_a_task_has_one_requester_also_across_groups(store, groups):
    groups.create("h")
    _, second = overtake(store, *(lambda uow, g=g: uow.tasks.assign(g, "agent", "t", requester="p") for g in "gh"))
    assert isinstance(second, errors.OwnershipConflict)


def test_a_replay_cannot_lower_a_hop_count_or_reroute_replies(hops):
    hops.remember("g", "m", 3, consumer="first"), hops.remember("g", "m", 0, consumer="second")
    assert hops.find("g", "m").model_dump() == {"hops": 3, "consumer": "first"} and hops.find("g", "n") is None


def test_hops_and_tasks_age_out(store, hops, tasks, clock, raw):
    hops.remember("g", "m", 1), tasks.ask("g", "r", ["p"]), tasks.accept("g", "r", requester="p")
    tasks.assign("g", "agent", "t", requester="p"), clock.advance(7 * DAY), store.maintain()
    assert hops.find("g", "m") is None and tasks.progress("g", "r", "p") and tasks.requester("agent", "t")
    clock.advance(23 * DAY), store.maintain()
    assert raw("SELECT * FROM gw_vault") == [] and tasks.requester("agent", "t") is None
