import pytest

from persistence import GroupSettings, ListedPeer, NewMember, errors, metadata
from persistence.testing.factories import (
    AuditEntryFactory,
    GroupFactory,
    HoldFactory,
    InviteFactory,
    JoinRequestFactory,
    MemberFactory,
    TranscriptEntryFactory,
)
from tests.helpers import CHAT, drain, everything, flip, ids, overtake


def test_a_group_keeps_its_fields(groups, clock):
    settings = GroupSettings(
        name="n\ud83d", purpose="p", policy={"a": [1]}, pinned_consumers=[1], safety_overrides={"x": 0}
    )
    made = groups.create(5, settings, status="joining", origin="invite", epoch=3)
    assert made == groups.get("5") and (made.settings, made.status, made.origin, made.epoch) == (
        settings,
        "joining",
        "invite",
        3,
    )
    assert groups.set_status(5, "left").status == "left" and groups.find("other") is None
    assert ids(everything(groups.page)) == ["5", "g"] and ids(groups.page(status="left").items) == ["5"]
    with pytest.raises(errors.Conflict, match="exists"):
        groups.create(5)
    with pytest.raises(errors.NotFound):
        groups.set_status("other", "left")
    with pytest.raises(errors.InvalidInput):
        groups.create(6, GroupSettings(policy=b"bytes"))


def test_a_stale_editor_loses_even_after_delete_and_create(store, groups, group):
    assert groups.set_settings("g", group.settings, expected_revision=1).revision == 1
    edits = (lambda uow, n=n: uow.groups.set_settings("g", GroupSettings(name=n), expected_revision=1) for n in "ab")
    first, second = overtake(store, *edits)
    assert first.revision == 2 and isinstance(second, errors.RevisionConflict)
    _, again = overtake(store, lambda uow: uow.groups.delete("g"), lambda uow: uow.groups.create("g"))
    assert again.revision == 3


def test_damaged_settings_keep_nobody_from_listing_or_mending(groups, raw):
    flip(raw, "gw_groups", "settings")
    [group] = groups.page().items
    assert group.settings is None
    assert groups.set_settings("g", GroupSettings(name="n"), expected_revision=group.revision).settings.name == "n"


def test_the_epoch_only_rises_and_an_own_commit_starts_the_count_anew(store, groups, clock):
    assert overtake(store, *[lambda uow: uow.groups.count_message("g")] * 2) == (1, 2)
    group = groups.advance("g", 1)
    assert (group.committed_at, group.messages_since_commit) == (None, 2)
    group = groups.advance("g", 2, own_commit=True)
    assert (group.epoch, group.committed_at, group.messages_since_commit) == (2, clock(), 0)
    with pytest.raises(errors.StateConflict, match="epoch 2"):
        groups.advance("g", 1)


def test_being_out_of_sync_has_a_reason(groups):
    group = groups.mark_out_of_sync("g", "missed a commit")
    assert (group.out_of_sync, group.out_of_sync_reason) == (True, "missed a commit")
    assert not groups.mark_in_sync("g").out_of_sync


def test_a_hidden_groups_events_reach_the_agent_only_if_it_is_revealed(groups, events):
    for name in ("revealed", "deleted"):
        assert groups.create(name, hidden=True).hidden
        events.append(name, group=name)
    assert events.read(view="agent").items == [] and not groups.set_hidden("revealed", False).hidden
    groups.delete("deleted")
    assert not groups.create("deleted").hidden and groups.set_hidden("deleted", True).hidden
    groups.set_hidden("deleted", False)
    assert [event.type for event in events.read(view="agent").items] == ["revealed"] and len(events.read().items) == 2


def test_replacing_members_reports_changes_and_keeps_what_is_known_of_those_who_stay(groups, members):
    def replace(*new):
        return members.replace("g", [NewMember(identity=name, instances=instances) for name, instances in new])

    assert replace(("a", ["x y", "z"]), ("b", []), ("c", [])).arrived == ["a", "b", "c"]
    groups.advance("g", 4)
    for name in "ab":
        (
            members.set_display_name("g", name, "Name"),
            members.verify("g", name, epoch=4),
            members.set_card("g", name, [1]),
        )
    changes = replace(("a", ["z"]), ("c", []), ("d", ["x y", 1]))
    assert (changes.arrived, changes.departed, changes.changed) == (["d"], ["b"], ["a"])
    a, _, d = everything(members.page, group="g")
    assert (a.instances, a.display_name, a.verified_epoch, a.card, d.instances) == (
        ("z",),
        "Name",
        4,
        [1],
        ("1", "x y"),
    )
    replace(("b", []))
    b = members.find("g", "b")
    assert (b.display_name, b.verified_epoch, b.card) == (None, None, None) and members.find("g", "a") is None
    with pytest.raises(errors.InvalidInput, match="twice"):
        replace(("a", []), ("a", []))


def test_verification_is_reset_for_one_or_all(make, members):
    for name in "abc":
        make(MemberFactory, group="g", identity=name), members.verify("g", name, epoch=0)
    other = make(MemberFactory, group=make(GroupFactory, id="h"))
    members.verify("h", other.identity, epoch=0)
    assert members.unverify("g", "a").verified_epoch is None and members.reset_verification("g") == 2
    assert (members.find("g", "b").verified_epoch, members.find("h", other.identity).verified_epoch) == (None, 0)
    with pytest.raises(errors.StateConflict):
        members.verify("g", "a", epoch=1)
    with pytest.raises(errors.NotFound):
        members.verify("g", "stranger", epoch=0)


def test_of_two_replacements_each_arrival_is_reported_once(store):
    both = overtake(store, *[lambda uow: uow.members.replace("g", [NewMember(identity="a")])] * 2)
    assert [changes.arrived for changes in both] == [["a"], []]


def test_a_commitment_is_answered_once_and_old_epochs_can_be_forgotten(store, comparisons):
    assert overtake(store, *(lambda uow, n=n: uow.comparisons.answer("g", 0, "p", "c", n) for n in (1, 2))) == (
        True,
        False,
    )
    for peer in "pqr":
        comparisons.answer("g", 1, peer, "c")
    assert [one.answer for one in comparisons.answered("g", 0).items] == [1]
    (
        comparisons.commit("g", 0, "p", "old"),
        comparisons.commit("g", 1, "p", "new"),
        comparisons.forget("g", before_epoch=1),
    )
    assert comparisons.answered("g", 0).items == [] and len(everything(comparisons.answered, group="g", epoch=1)) == 3
    assert len(comparisons.answered("g", 1, peer="q").items) == 1 == comparisons.drop_unrevealed().commitments


def test_an_own_commitment_is_revealed_once(store, comparisons):
    comparisons.commit("g", 0, "p", "nonce")
    with pytest.raises(errors.Conflict):
        comparisons.commit("g", 0, "p", "another")
    first, second = overtake(store, *[lambda uow: uow.comparisons.reveal("g", 0, "p")] * 2)
    assert first == "nonce" and isinstance(second, errors.NotFound)


def test_a_restart_drops_unrevealed_commitments_and_cancels_their_messages(comparisons, outbox, raw):
    messages = {peer: outbox.enqueue(peer, peer).id for peer in ("leased", "crashed", "queued", "revealed")}
    for peer, message in messages.items():
        comparisons.commit("g", 0, peer, "nonce", message_id=message)
    outbox.claim(), outbox.claim(worker="w"), outbox.expire_leases("w")
    comparisons.reveal("g", 0, "revealed"), flip(raw, "gw_own_commitments", "secret", "peer = 'queued'")
    dropped = comparisons.drop_unrevealed()
    assert (dropped.commitments, dropped.in_flight) == (3, [messages["leased"]])
    assert drain(outbox) == ["revealed"] and raw("SELECT * FROM gw_own_commitments") == []


def test_warnings_are_counted_with_the_last_16_committers(store, comparisons):
    store.run(lambda uow: [uow.comparisons.warn("g", "p", n) for n in range(20)])
    warnings = comparisons.warnings("g", "p")
    assert (warnings.count, warnings.committers) == (20, tuple(map(str, range(4, 20))))
    comparisons.reset_warnings("g", "p")
    assert comparisons.warnings("g", "p").count == 0


def test_the_floor_orders_its_writes_and_refuses_a_repeat(store, floor):
    keys = [
        (0, 9, "z", "z"),
        (0, 10, "a", "z"),
        (0, 10, "b", "a"),
        (0, 10, "b", "b"),
        (2**62 - 1, 0, "a", "a"),
        (2**62 - 1, 1, "a", "a"),
        (2**62 - 1, 2, "a", "a"),
    ]

    def write(uow, key):
        uow.floor.write("g", list(key), **dict(zip(("epoch", "counter", "sender", "instance"), key, strict=True)))

    store.run(lambda uow: [write(uow, key) for key in reversed(keys[1:])])
    assert isinstance(overtake(store, *[lambda uow: write(uow, keys[0])] * 2)[1], errors.Conflict)
    assert [tuple(one.value) for one in everything(floor.writes, group="g")] == keys
    floor.forget("g", before_epoch=1), floor.set_holder("g", "a")
    assert len(floor.writes("g").items) == 3 and floor.holder("g") == "a"


def fill(uow, group):
    MemberFactory(uow=uow, group=group)
    uow.comparisons.answer(group, 0, "p", "c"), uow.comparisons.warn(group, "p", "q")
    uow.comparisons.commit(group, 0, "p", "nonce", message_id=uow.outbox.enqueue(group, "commitment").id)
    uow.floor.set_holder(group, "p"), uow.floor.write(group, 1, epoch=0, counter=0, sender="p", instance="i")
    uow.tasks.ask(group, "r", ["p"]), uow.tasks.accept(group, "r", requester="p"), uow.hops.remember(group, "m", 1)
    uow.tasks.assign(group, "agent", group, requester="p")
    uow.seen_listings.set_peer(group, ListedPeer(identity="p", directory="d", name="n"))
    HoldFactory(uow=uow, group=group, task="t"), HoldFactory(uow=uow, group=group, direction="out")
    AuditEntryFactory(uow=uow, group=group), TranscriptEntryFactory(uow=uow, group=group)


@pytest.mark.parametrize("verb", ["clear", "delete"])
def test_clearing_removes_what_hangs_on_the_group_and_touches_neither_log(store, groups, floor, make, raw, verb):
    children = [name for name, table in metadata.tables.items() if table.foreign_keys and "group_id" in table.c]
    children = [*(set(children) - {"gw_events_owed"}), "gw_vault"]

    def dump(tables):
        return [sorted(raw(f"SELECT * FROM {table}"), key=repr) for table in tables]

    store.run(lambda uow: fill(uow, GroupFactory(uow=uow, id="other").id))
    others = dump(children)
    store.run(lambda uow: fill(uow, "g"))
    logs = dump(["gw_audit", "gw_transcript"])
    assert all(others) and getattr(groups, verb)("g") == 2
    assert dump(children) == others and dump(["gw_audit", "gw_transcript"]) == logs
    states = raw("SELECT state, count(*), count(payload) FROM gw_messages GROUP BY state ORDER BY state")
    assert states == [("cancelled", 1, 0), ("dropped", 2, 0), ("held", 2, 2), ("queued", 1, 1)]
    assert groups.find("g") is None if verb == "delete" else floor.holder("g") is None


def test_deleting_revokes_its_invites_and_keeps_their_ledger(make, groups, invites, join_requests):
    request = make(JoinRequestFactory, invite=make(InviteFactory, group="g"))
    groups.delete("g")
    assert (invites.get(request.invite).state, join_requests.get(request.id).state) == ("revoked", "lapsed")


@pytest.mark.parametrize(
    "write",
    [
        lambda uow: uow.hops.remember("g", "m", 1),
        lambda uow: uow.tasks.ask("g", "r", ["p"]),
        lambda uow: uow.holds.receive("g", CHAT, "x", identity="p"),
        lambda uow: InviteFactory(uow=uow, group="g"),
    ],
)
def test_nothing_is_hung_on_a_group_that_is_being_deleted(store, write):
    assert isinstance(overtake(store, lambda uow: uow.groups.delete("g"), write)[1], errors.NotFound)
