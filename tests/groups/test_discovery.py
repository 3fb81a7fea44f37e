import pytest

from persistence import GroupPolicy, ListedPeer, errors
from persistence.testing.factories import DoorFactory, KnockFactory, ListingFactory, SentKnockFactory
from tests.helpers import DAY, MINUTE, SECOND, Each, everything, ids, overtake


def test_a_listing_keeps_the_published_document_while_the_next_is_pending(listings, clock):
    def due():
        return len(listings.page(due=True).items)

    listings.stage("d", "n", "first", sequence=1), listings.set_token("d", "n", "token")
    assert due() == 1 and listings.set_retry_at("d", "n", clock() + MINUTE).pending == "first" and due() == 0
    listings.publish("d", "n", sequence=1, renew_at=clock() + DAY), clock.advance(MINUTE)
    assert due() == 0
    clock.advance(DAY)
    assert due() == 1
    listing = listings.stage("d", "n", "second", sequence=5)
    assert (listing.published, listing.pending, listings.token("d", "n")) == ("first", "second", "token")
    with pytest.raises(errors.StateConflict):
        listings.publish("d", "n", sequence=1)
    assert listings.publish("d", "n", sequence=5).published == "second" and listings.find("other", "n") is None


def test_the_sequence_never_falls_even_after_withdrawal(store, listings, make, doors):
    _, second = overtake(store, *[lambda uow: uow.listings.stage("d", "n", "x", sequence=7)] * 2)
    assert isinstance(second, errors.Conflict)
    door = make(DoorFactory, listing=listings.find("d", "n"))
    listings.set_token("d", "n", "token")
    listing = listings.withdraw("d", "n", sequence=8)
    assert (listing.withdrawn, listing.pending, listings.token("d", "n"), doors.get(door.id).state) == (
        True,
        None,
        None,
        "closed",
    )
    assert listings.withdraw("d", "n", sequence=2).sequence == 8
    with pytest.raises(errors.StateConflict, match="withdrawn"):
        make(DoorFactory, listing=listing)
    with pytest.raises(errors.Conflict):
        listings.stage("d", "n", "x", sequence=8)
    assert not listings.stage("d", "n", "x", sequence=9).withdrawn


def test_the_life_of_a_door(store, make, doors, clock):
    make(ListingFactory, directory="d", name="n")
    for name in "abc":
        assert doors.add("d", "n", name, secret="s", expires_at=clock() + DAY).state == "registering"
    with pytest.raises(errors.StateConflict, match="registering"):
        make(KnockFactory, door="a")
    with pytest.raises(errors.Conflict, match="exists"):
        doors.add("d", "n", "a", secret="s", expires_at=clock())
    assert (doors.open("a").state, doors.secret("a"), doors.close("b").has_secret, doors.secret("b")) == (
        "open",
        "s",
        False,
        None,
    )
    clock.advance(DAY)
    assert [door.state for door in everything(doors.page, directory="d", name="n")] == ["expired", "closed", "expired"]
    for name in "bc":
        with pytest.raises(errors.StateConflict):
            doors.open(name)
    clock.advance(30 * DAY)
    assert store.maintain().done["doors.forgotten"] == 3


def test_a_sent_knock_loses_its_secret_at_the_end(make, sent_knocks):
    joined, failed = (make(SentKnockFactory, secret="s").id for _ in range(2))
    assert (sent_knocks.mark_sent(joined).state, sent_knocks.secret(joined)) == ("sent", "s")
    assert (sent_knocks.join(joined, "g").group, sent_knocks.fail(failed).state) == ("g", "failed")
    assert (sent_knocks.secret(joined), sent_knocks.secret(failed)) == (None, None)
    for late in (
        lambda: sent_knocks.fail(joined),
        lambda: sent_knocks.join(failed, "g"),
        lambda: make(SentKnockFactory, id=joined),
    ):
        with pytest.raises(errors.Conflict):
            late()


def test_a_join_that_overtakes_the_confirmation_of_the_send_stands(store, make):
    knock = make(SentKnockFactory).id
    _, second = overtake(
        store, lambda uow: uow.sent_knocks.join(knock, "g"), lambda uow: uow.sent_knocks.mark_sent(knock)
    )
    assert second.state == "joined"


@pytest.mark.parametrize("maintained", [False, True])
def test_joined_wins_over_a_lapse(store, make, sent_knocks, clock, maintained):
    knock = make(SentKnockFactory, ttl=MINUTE).id
    clock.advance(MINUTE)
    assert not maintained or store.maintain().done["sent_knocks.lapsed"] == 1
    assert ids(sent_knocks.page(state="lapsed").items) == [knock] and sent_knocks.secret(knock) is None
    sent_knocks.join(knock, "g"), store.maintain()
    assert sent_knocks.get(knock).state == "joined"
    clock.advance(30 * DAY), store.maintain()
    assert sent_knocks.page().items == []


def test_sent_knocks_are_counted_by_time_and_door_without_a_race(store, make, sent_knocks, clock):
    make(SentKnockFactory, door="a"), clock.advance(DAY), make(SentKnockFactory, door="a"), make(SentKnockFactory)
    assert [sent_knocks.count(since=clock() - days * DAY, door=door) for days in (0, 1) for door in ("a", None)] == [
        1,
        2,
        2,
        3,
    ]

    def knock_unless_too_many(uow):
        return uow.sent_knocks.count(since=clock()) < 3 and bool(SentKnockFactory(uow=uow))

    assert overtake(store, knock_unless_too_many, knock_unless_too_many) == (True, False)


def test_a_listing_cannot_be_rolled_back(store, seen_listings, clock):
    def see(identity, seconds):
        return lambda uow: uow.seen_listings.see("d", "n", identity=identity, issued_at=clock() + seconds * SECOND)

    assert store.run(see("a", 0)) is None and store.run(see("a", 0)).identity == "a"
    before, late = overtake(store, see("b", 2), see("a", 1))
    assert before.identity == "a" and isinstance(late, errors.StateConflict)
    with pytest.raises(errors.StateConflict):
        store.run(see("c", 2))
    with pytest.raises(errors.InvalidInput, match="ahead"):
        store.run(see("c", 100_000))
    mark = seen_listings.find("d", "n")
    assert (mark.identity, mark.issued_at) == ("b", clock() + 2 * SECOND)


def test_listings_that_were_knocked_on_or_recorded_stay_and_of_the_rest_the_newest(open_store, make, groups, clock):
    assert GroupPolicy().max_seen_listings == 1024
    seen = Each(open_store(groups=GroupPolicy(max_seen_listings=2)), "seen_listings")

    def see(names):
        for name in names:
            seen.see("d", name, identity="i", issued_at=clock())
        return "".join(name for name in "kpabcde" if seen.find("d", name))

    peer = ListedPeer(identity="i", directory="d", name="p", owner_state="verified", hash="h")
    make(SentKnockFactory, directory="d", name="k"), see("p"), groups.create("h")
    seen.set_peer("g", peer), seen.set_peer("h", peer), seen.set_peer("h", peer)
    assert see("kabac") == "kpac" and seen.peer("g") == peer and seen.find("d", "k").kept
    groups.clear("g")
    assert see("de") == "kpde" and seen.peer("g") is None
    seen.set_peer("h", peer.replace(name="k")), seen.set_peer("h", None)
    assert see("ab") == "kab"


def test_listings_seen_at_once_keep_to_the_cap(open_store, clock, raw):
    store = open_store(groups=GroupPolicy(max_seen_listings=1))
    overtake(store, *(lambda uow, n=n: uow.seen_listings.see("d", n, identity="i", issued_at=clock()) for n in "ab"))
    assert raw("SELECT name FROM gw_seen_listings") == [("b",)]
