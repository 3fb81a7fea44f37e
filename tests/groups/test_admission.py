from contextlib import suppress

import pytest

from persistence import GroupPolicy, OwnJoin, errors
from persistence.testing.factories import DoorFactory, InviteFactory, JoinRequestFactory, KnockFactory
from tests.helpers import DAY, MOMENT, Each, everything, flip, ids, overtake, race_units, winners


class Way:
    """Join requests or knocks, with a cap of three for each gate and two for each identity."""

    def __init__(self, store, name):
        self.store, self.name, self.requests = store, name, Each(store, name)

    def gate(self, **fields):
        if self.name == "knocks":
            return self.store.run(lambda uow: DoorFactory(uow=uow, **fields)).id
        return self.store.run(lambda uow: InviteFactory(uow=uow, group="g", max_uses=9, **fields)).id

    def arrival(self, gate, id_, **fields):
        fields = {"identity": id_, "key_package": id_, "body": "body", **fields}
        return lambda uow: getattr(uow, self.name).receive(gate, id_, **fields)

    def receive(self, *arguments, **fields):
        return self.store.run(self.arrival(*arguments, **fields))

    def approve(self, id_):
        return self.requests.approve(id_, *["g"] * (self.name == "knocks"))


@pytest.fixture(params=["join_requests", "knocks"])
def way(request, open_store):
    caps = {"max_invite_requests": 3, "max_door_knocks": 3, "max_identity_requests": 2, "max_identity_knocks": 2}
    return Way(open_store(groups=GroupPolicy(**caps)), request.param)


def test_a_request_is_stored_once_and_replays_get_its_outcome(way):
    gate = way.gate()
    assert [one.created for one in overtake(way.store, *[way.arrival(gate, "r")] * 2)] == [True, False]
    assert way.requests.begin_approval("r").body == "body" and way.receive(gate, "r").state == "approving"
    assert way.approve("r").body is None and way.receive(gate, "r").state == "approved"
    assert way.requests.by_key_package("r").id == "r" and way.requests.by_key_package("other") is None
    with pytest.raises(errors.OwnershipConflict):
        way.receive(gate, "r", identity="another")


def test_only_the_legal_moves_are_made(way):
    way.receive(way.gate(), "r")
    steps = [("release", "approve"), ("reject", "begin_approval"), ("release", "approve"), ("begin_approval", "reject")]
    for move, refused in zip((None, "begin_approval", "release", "reject"), steps, strict=True):
        if move:
            getattr(way.requests, move)("r")
        for verb in refused:
            with pytest.raises(errors.StateConflict):
                way.approve("r") if verb == "approve" else getattr(way.requests, verb)("r")
    assert way.requests.get("r").state == "rejected"


@pytest.mark.parametrize("verbs", [("begin_approval", "reject"), ("reject", "begin_approval"), ("begin_approval",) * 2])
def test_of_two_decisions_one_wins(way, verbs):
    way.receive(way.gate(), "r")
    first, second = overtake(way.store, *(lambda uow, v=v: getattr(getattr(uow, way.name), v)("r") for v in verbs))
    assert isinstance(second, errors.StateConflict) and way.requests.get("r") == first


def test_the_caps_hold_in_a_race_and_a_decision_frees_a_place(way):
    gates = [way.gate() for _ in range(3)]
    way.receive(gates[0], "a", identity="same")
    _, late = overtake(way.store, *(way.arrival(gates[n], n, identity="same") for n in (1, 2)))
    assert isinstance(late, errors.LimitExceeded) and "identity" in str(late)
    way.receive(gates[0], "b")
    _, late = overtake(way.store, way.arrival(gates[0], "c"), way.arrival(gates[0], "d"))
    assert isinstance(late, errors.LimitExceeded) and way.requests.find("d") is None
    way.requests.reject("a")
    assert way.receive(gates[0], "d").created and ids(
        everything(lambda **page: way.requests.page(gates[0], **page))
    ) == ["b", "c", "d"]


def test_a_key_package_has_one_open_request(way):
    _, second = overtake(way.store, *(way.arrival(way.gate(), name, key_package="k") for name in "ab"))
    assert isinstance(second, errors.Conflict)
    way.requests.reject("a")
    assert way.receive(way.gate(), "b", key_package="k").created and way.requests.by_key_package("k").id == "b"
    way.requests.refuse(gate := way.gate(), "c", identity="i", key_package="k")
    assert way.requests.by_key_package("k").id == "b" and way.requests.count_ledger(gate) == 1


def test_a_request_lapses_at_its_time_whether_or_not_maintenance_runs(way, clock):
    gate, requests = way.gate(), way.requests
    for name in "abc":
        way.receive(gate, name)
    requests.begin_approval("c"), clock.advance(7 * DAY)
    for maintained in (False, True):
        assert ids(requests.page(state="lapsed").items) == ["a", "b"] and requests.page().items == []
        assert (requests.get("b").state, requests.get("b").body) == ("lapsed", None)
        with pytest.raises(errors.StateConflict, match="lapsed"):
            requests.begin_approval("b")
        if not maintained:
            requests.reject(way.receive(gate, "d", key_package="a").id)
            assert way.store.maintain().done[f"{way.name}.lapsed"] == 1
    assert way.approve("c").state == "approved"


def test_the_ledger_remembers_until_its_time_but_never_forgets_an_open_request(way, clock):
    gate, requests = way.gate(expires_at=clock() + 100 * DAY), way.requests
    assert requests.refuse(gate, "refused", identity="i", key_package="k").state == "rejected"
    for name in ("brief", "approving"):
        way.receive(gate, name, forget_at=clock() + DAY)
    requests.reject("brief"), requests.begin_approval("approving"), clock.advance(99 * DAY), way.store.maintain()
    assert requests.find("brief") is None and not way.receive(gate, "refused", identity="i", key_package="k").created
    clock.advance(100 * DAY), way.store.maintain()
    assert requests.find("refused") is None and requests.release("approving").state == "lapsed"


def test_an_expired_or_unknown_gate_takes_nothing(way, clock):
    gate = way.gate(expires_at=clock() + DAY)
    clock.advance(DAY)
    with pytest.raises(errors.StateConflict, match="expired"):
        way.receive(gate, "r")
    with pytest.raises(errors.NotFound):
        way.receive("unknown", "r")


def test_ten_approvals_for_three_uses(store, make, invites, join_requests):
    invite = make(InviteFactory, group="g", max_uses=3)
    requests = [make(JoinRequestFactory, invite=invite).id for _ in range(10)]
    results = race_units(store, *(lambda uow, one=one: uow.join_requests.begin_approval(one) for one in requests))
    assert len(winners(results)) == 3 == sum(not isinstance(one, errors.StateConflict) for one in results)
    assert (invites.get(invite.id).uses, invites.get(invite.id).state) == (3, "used_up")

    join_requests.release(winners(results)[0].id)
    waiting = ids(join_requests.page(invite.id).items)[:2]
    _, second = overtake(store, *(lambda uow, one=one: uow.join_requests.begin_approval(one) for one in waiting))
    assert isinstance(second, errors.StateConflict) and "used_up" in str(second)


def test_an_unreadable_request_takes_no_use_and_can_be_rejected(make, invites, join_requests, raw):
    request = make(JoinRequestFactory)
    flip(raw, "gw_join_requests", "body")
    with pytest.raises(errors.Unreadable):
        join_requests.begin_approval(request.id)
    assert join_requests.page().items[0].body is None and invites.get(request.invite).uses == 0
    assert join_requests.reject(request.id).state == "rejected"


def test_revoking_ends_what_is_pending_and_lets_an_approval_finish(store, make, invites, join_requests):
    invite = make(InviteFactory, group="g", max_uses=5, secret="s")
    pending, finished, released = (make(JoinRequestFactory, invite=invite).id for _ in range(3))
    join_requests.begin_approval(finished), join_requests.begin_approval(released)
    assert invites.secret(invite.id) == "s"
    _, late = overtake(
        store, lambda uow: uow.invites.revoke(invite.id), lambda uow: JoinRequestFactory(uow=uow, invite=invite)
    )
    assert isinstance(late, errors.StateConflict) and invites.secret(invite.id) is None
    states = join_requests.get(pending), join_requests.approve(finished), join_requests.release(released)
    assert [one.state for one in states] == ["lapsed", "approved", "lapsed"]


def test_an_invites_ledger_is_counted_and_dropped(store, make, invites, join_requests, clock):
    invite = make(InviteFactory, group="g", max_uses=5, expires_at=clock() + DAY)
    _, rejected, approving, approved = (make(JoinRequestFactory, invite=invite).id for _ in range(4))
    join_requests.reject(rejected), join_requests.begin_approval(approving), join_requests.begin_approval(approved)
    join_requests.approve(approved), make(JoinRequestFactory)
    assert join_requests.count_ledger(invite.id) == 2
    with pytest.raises(errors.StateConflict, match="Revoke it first"):
        invites.drop_ledger(invite.id)
    clock.advance(DAY)
    assert invites.drop_ledger(invite.id) == 3 and join_requests.find(approving)
    clock.advance(30 * DAY), store.maintain()
    assert ids(invites.page("g").items) == [invite.id]
    join_requests.approve(approving), store.maintain()
    assert invites.page("g").items == []


def test_the_joiner_records_its_own_joins(store):
    joins = Each(store, "invites.own_joins")
    joins.put("invite", OwnJoin(state="requested", inviter="host"))
    assert joins.merge("invite", lambda old: old.replace(state="joined", group="g")).inviter == "host"
    assert joins.get("invite").group == "g"


def test_a_knock_loses_its_note_at_once_and_its_name_and_secret_at_the_end(make, knocks):
    knock = make(KnockFactory, name="Name", note="Let me in", secret="reply key")
    assert (knock.name, knock.note) == ("Name", "Let me in") and "reply key" not in knocks.page().model_dump_json()
    knock = knocks.begin_approval(knock.id)
    assert (knock.name, knock.note, knocks.secret(knock.id)) == ("Name", None, "reply key")
    with pytest.raises(errors.NotFound):
        knocks.approve(knock.id, "unknown")
    knock = knocks.approve(knock.id, "g")
    assert (knock.group, knock.name, knocks.secret(knock.id)) == ("g", None, None)


def test_a_door_that_closes_takes_no_more_knocks_but_keeps_those_that_wait(store, make, knocks):
    knock = make(KnockFactory)
    _, late = overtake(
        store, lambda uow: uow.doors.close(knock.door), lambda uow: KnockFactory(uow=uow, door=knock.door)
    )
    assert isinstance(late, errors.StateConflict) and knocks.begin_approval(knock.id).state == "approving"


def test_a_request_that_lapses_during_its_approval_takes_no_use(open_store, make, invites, clock):
    def tick():
        clock.advance(MOMENT)
        return clock()

    ticking, outcomes = open_store(clock=tick), set()
    for ticks in range(1, 6):
        request = make(JoinRequestFactory)
        clock.now = request.expires_at - ticks * MOMENT
        with ticking.unit_of_work() as uow, suppress(errors.StateConflict):
            uow.join_requests.begin_approval(request.id)
        outcomes.add((Each(ticking, "join_requests").get(request.id).state, invites.get(request.invite).uses))
    assert outcomes == {("lapsed", 0), ("approving", 1)}
