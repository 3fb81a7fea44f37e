from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from persistence import NewEntry, Permanent, ShardPolicy, Worker, errors
from tests.helpers import (
    CHAT,
    DAY,
    GROUP,
    MINUTE,
    MOMENT,
    Each,
    elsewhere,
    items,
    only_postgres,
    overtake,
    payloads,
    race,
    race_units,
)

pytestmark = pytest.mark.usefixtures("true_totals")


@pytest.fixture(autouse=True)
def entries(history):
    """The letters a to d, with the message ids 1 to 4."""
    return history.extend(CHAT, [NewEntry(item=text, message=n, sender="s") for n, text in enumerate("abcd", 1)])


def window(history):
    return "".join(items(history.window(CHAT)))


def test_freezing_takes_entries_out_of_the_window_and_the_same_set_gives_the_same_shard(history, shards, entries):
    first = shards.freeze(CHAT, [3, 1], "payload")
    assert (first.created, window(history), history.revision(CHAT)) == (True, "bd", 2)
    again = shards.freeze(CHAT, [entries[0], "3", 3], "other")
    assert (again.id, again.created, history.revision(CHAT)) == (first.id, False, 2)
    [claim] = shards.claim()
    assert (claim.scope, claim.payload, items(shards.entries(claim))) == (CHAT, "payload", ["a", "c"])
    shards.ack(claim)
    assert shards.freeze(CHAT, [1, 3], "late").model_dump() == {"id": first.id, "created": False, "state": "acked"}


def test_what_cannot_be_frozen(store, history, shards, entries):
    shards.freeze(CHAT, [1], "p")
    call, result = history.append_exchange(CHAT, ["e", "f"])
    with store.unit_of_work() as uow:
        for conversation, chosen, error in [
            (CHAT, [1, 2], errors.StateConflict),
            (CHAT, [2, 9], errors.NotFound),
            (CHAT, [], errors.InvalidInput),
            (GROUP, entries[1:2], errors.InvalidInput),
            (CHAT, [call], errors.InvalidInput),
            (CHAT, [2, result], errors.InvalidInput),
        ]:
            with pytest.raises(error):
                uow.shards.freeze(conversation, chosen, "p")
    assert (window(history), shards.lane(CHAT).depth) == ("bcdef", 1)
    assert shards.freeze(CHAT, [result, call], "p").created


def test_shards_are_a_queue_with_a_lane_for_each_conversation(history, shards, clock):
    history.append(GROUP, "g", message=1)
    for conversation, message in (CHAT, 2), (CHAT, 1), (GROUP, 1):
        shards.freeze(conversation, [message], message)
    assert shards.claim(9, skip=[CHAT, GROUP]) == []
    assert [claim.scope for claim in shards.claim(skip=[CHAT, "other"])] == [GROUP]
    assert payloads(shards.claim(9)) == [2]
    clock.advance(5 * MINUTE - MOMENT)
    assert shards.claim(9) == []
    clock.advance(MOMENT)
    assert len(shards.claim(9)) == 2


def test_completing_erases_the_entries_and_remembers_their_ids_for_30_days(store, history, shards, clock, raw):
    shards.freeze(CHAT, [1, 2], "p")
    [claim] = shards.claim()
    with pytest.raises(ZeroDivisionError), store.unit_of_work() as uow:
        uow.shards.ack(claim)
        raise ZeroDivisionError
    assert len(shards.entries(claim)) == 2
    shards.ack(claim)
    assert raw.value("SELECT count(item) + count(about) FROM gw_history") == 4 and shards.entries(claim) == []
    clock.advance(30 * DAY - MOMENT)
    store.maintain()
    assert history.append(CHAT, "a", message=1) is None
    clock.advance(MOMENT)
    assert store.maintain().done["history.consumed"] == 2 and history.append(CHAT, "a", message=1)


@pytest.mark.parametrize("consumed", [False, True])
def test_nothing_brings_back_what_a_shard_owns_or_has_consumed(history, shards, entries, consumed):
    nameless = history.append(CHAT, "e")
    shards.freeze(CHAT, [1, nameless], "p")
    [claim] = shards.claim()
    if consumed:
        shards.ack(claim)
    assert history.append(CHAT, "a", message=1) is None and history.extend(CHAT, [nameless]) == []
    history.replace(CHAT, ["s", *entries[:2], nameless], expected_revision=history.revision(CHAT))
    assert window(history) == "sb" and items(shards.entries(claim)) == ([] if consumed else ["a", "e"])


@pytest.mark.parametrize("end", ["failures", "lapses", "permanent", "cancelled", "expired", "evicted"])
def test_a_shard_that_is_not_completed_gives_its_entries_back_in_their_old_order(open_store, clock, end):
    store = open_store(shards=ShardPolicy(max_attempts=2, ttl=9 * DAY, max_lane_messages=1, when_full="evict"))
    history, shards = Each(store, "history"), Each(store, "shards")
    shard = shards.freeze(CHAT, [3, 1], "p")
    extra, revision = history.append(CHAT, "e"), history.revision(CHAT)
    if end in ("failures", "lapses", "permanent"):
        while claims := shards.claim():
            assert window(history) == "bde"
            if end != "lapses":
                shards.fail(claims[0], "no", permanent=end == "permanent")
            clock.advance(DAY)
    elif end == "cancelled":
        shards.cancel(shard.id)
    elif end == "expired":
        clock.advance(9 * DAY), store.maintain()
    else:
        shards.cancel(shards.freeze(CHAT, [extra], "p").id)
    assert window(history) == "abcde" and history.revision(CHAT) > revision
    again = shards.freeze(CHAT, [1, 3], "p")
    if end != "cancelled":
        with pytest.raises(errors.StateConflict):
            shards.retry(shard.id)
        shards.discard(shard.id)
    assert again.created and window(history) == "bde"


@pytest.mark.parametrize(("frozen", "kept", "after"), [("c", "bd", "sbcd"), ("cd", "", "scd"), ("a", "d", "asd")])
def test_entries_come_back_in_their_places_after_a_compaction(history, shards, entries, frozen, kept, after):
    shard = shards.freeze(CHAT, [entry for entry in entries if entry.item in frozen], "p")
    history.replace(CHAT, ["s", *(entry for entry in entries if entry.item in kept)], expected_revision=2)
    shards.cancel(shard.id)
    assert window(history) == after


def test_clearing_cancels_a_shard_whose_lease_has_run_out(history, shards, clock):
    shards.freeze(CHAT, [1], "p"), shards.claim(), clock.advance(DAY), history.clear(CHAT)
    assert shards.claim() == []


def test_nothing_comes_back_to_a_cleared_conversation(history, shards):
    shards.freeze(CHAT, [1], "leased")
    waiting, [claim] = shards.freeze(CHAT, [2], "waiting"), shards.claim()
    history.clear(CHAT)
    shards.fail(claim, "no", permanent=True)
    assert (window(history), shards.get(waiting.id).state, shards.claim()) == ("", "cancelled", [])


async def test_a_worker_completes_shards(store, history, shards):
    def remember(claim):
        if claim.payload == "bad":
            raise Permanent("no")
        return None if claim.payload == "plain" else lambda uow: uow.history.append(CHAT, "s")

    for message, payload in enumerate(["plain", "bad", "with a summary"], 1):
        shards.freeze(CHAT, [message], payload)
    await Worker(store, "shards", remember).run(until_idle=True)
    assert window(history) == "bds" and history.append(CHAT, "a", message=1) is None


def compact(revision):
    return lambda uow: uow.history.replace(CHAT, ["s"], expected_revision=revision)


def freeze(*chosen):
    return lambda uow: uow.shards.freeze(CHAT, chosen, "p")


def test_a_compaction_that_races_a_new_shard(store, history, entries):
    assert isinstance(overtake(store, freeze(1), compact(1))[1], errors.RevisionConflict)
    assert isinstance(overtake(store, compact(2), freeze(entries[1]))[1], errors.StateConflict)
    assert window(history) == "s"


@pytest.mark.parametrize("compaction_first", [False, True])
def test_a_compaction_that_races_the_return_of_entries_keeps_them(store, history, shards, clock, compaction_first):
    shards.freeze(CHAT, [1], "p")
    for _ in range(8):
        shards.claim(), clock.advance(DAY)
    calls = [lambda uow: uow.shards.claim(), compact(2)]
    overtake(store, *(calls[::-1] if compaction_first else calls))
    shards.claim()  # The first may have passed over the busy conversation.
    assert window(history) == ("as" if compaction_first else "abcd")


def test_racing_shards_never_share_an_entry(store):
    first, same = overtake(store, freeze(1, 2), freeze(2, 1))
    assert (same.id, same.created) == (first.id, False)
    assert isinstance(overtake(store, freeze(3, 4), freeze(4))[1], errors.StateConflict)


@pytest.mark.parametrize("call", ["ack", "cancel", "claim", "maintain"])
def test_the_end_of_a_shard_does_not_deadlock_with_a_unit_that_appends_and_freezes(open_store, history, clock, call):
    store = open_store(shards=ShardPolicy(ttl=DAY))
    shard = store.run(freeze(1))
    claims = Each(store, "shards").claim() if call == "ack" else clock.advance(DAY)
    calls = {
        "ack": lambda uow: (uow.shards.ack(claims[0]), uow.history.append(CHAT, "s")),
        "cancel": lambda uow: uow.shards.cancel(shard.id),
        "claim": lambda uow: uow.shards.claim(),
    }
    with ThreadPoolExecutor(1) as thread, store.unit_of_work() as uow:
        entry = uow.history.append(CHAT, "e")
        other = thread.submit(race_units, store, calls[call]) if call in calls else thread.submit(race, store.maintain)
        wait([other], timeout=0.5)
        uow.shards.freeze(CHAT, [entry], "p")
    assert not isinstance(other.result()[0], Exception) and "e" not in window(history)


@only_postgres
def test_a_claim_passes_over_a_busy_conversation_and_locks_none_that_it_skips(store, history, shards):
    for name in "xyz":
        shards.freeze(name, [history.append(name, "a")], name)
    with store.unit_of_work() as uow:
        uow.history.append("x", "b")
        assert payloads(elsewhere(shards.claim)) == ["y"]
    with store.unit_of_work() as uow:
        assert payloads(uow.shards.claim(skip=["x"])) == ["z"]
        assert payloads(elsewhere(shards.claim)) == ["x"]
