import pytest

from persistence import Capabilities, KeyPackage, Mark, NameClaim, PeerSession, Slot, Transfer, VaultPolicy, errors
from tests.helpers import DAY, Each, flip, overtake, race_units


def damage(raw, category, id_=""):
    flip(raw, "gw_vault", "value", f"category = 'gw.{category}' AND path LIKE '%{id_}'")


def test_key_packages_last_30_days_and_the_newest_1000_stay(store, clock):
    packages = Each(store, "peers.key_packages")
    store.run(lambda uow: [uow.peers.key_packages.put(n, KeyPackage(data=n)) for n in range(1001)])
    assert (packages.count(), packages.get(0), packages.take(1).data) == (1000, None, 1)
    clock.advance(29 * DAY)
    assert packages.count() == 999
    clock.advance(DAY)
    assert packages.count() == 0


def test_direct_capabilities_beat_attested_ones(peers):
    steps = [(1, "attested"), (2, "attested"), (3, "direct"), (4, "attested"), (5, "direct")]
    held = [peers.set_capabilities("p", Capabilities(features=n, source=source)).features for n, source in steps]
    assert held == [1, 2, 3, 3, 5] and peers.capabilities("p").features == 5


def test_the_capabilities_of_peers_with_a_session_are_evicted_last(open_store):
    store = open_store(vault=VaultPolicy(max_capabilities=2))

    def meet(names, sessions=""):
        with store.unit_of_work() as uow:
            for name in sessions:
                uow.peers.sessions.put(name, PeerSession(state="confirmed"))
            for name in names:
                uow.peers.set_capabilities(name, Capabilities(features=[], source="direct"))
            return "".join(name for name in "abcdef" if uow.peers.capabilities(name))

    assert [meet("abcd", sessions="a"), meet("e", sessions="d"), meet("f", sessions="f")] == ["ad", "ad", "df"]


def test_the_mark_that_a_peer_can_encrypt_outlasts_time_and_damage(store, peers, raw, clock):
    assert not peers.can_encrypt("p")
    peers.mark_can_encrypt("p"), damage(raw, "can_encrypt"), peers.mark_can_encrypt("p")
    clock.advance(10_000 * DAY), store.maintain()
    assert peers.can_encrypt("p")


def test_a_bad_session_is_an_error(store, raw):
    sessions = Each(store, "peers.sessions")
    sessions.put("p", PeerSession(state="confirmed")), damage(raw, "sessions")
    with pytest.raises(errors.Unreadable):
        sessions.get("p")


def test_markers_slots_and_claims_are_typed_and_apart(store, clock):
    values = {
        "simultaneous_creates": Mark(),
        "slots": Slot(item=1, published_at=clock()),
        "claims": NameClaim(proof=[1]),
    }
    for name, value in values.items():
        shelf = Each(store, f"peers.{name}")
        assert shelf.add("k", value) and shelf.get("k") == value
        with pytest.raises(errors.InvalidInput):
            shelf.put("k", KeyPackage(data=1))


def test_the_newest_16_transfers_need_a_resend(store, peers):
    store.run(lambda uow: [uow.peers.transfers.put(n, Transfer(peer="p", details=n)) for n in range(20)])
    assert [one.value.details for one in peers.transfers_to_resend()] == list(range(19, 3, -1))
    assert Each(store, "peers.transfers").count() == 20


def test_frames_are_carried_once_in_order_and_never_evicted(open_store):
    peers = Each(open_store(vault=VaultPolicy(max_frames=3)), "peers")
    assert [peers.carry(to, n, n) for to, n in [("p", 9), ("p", 1), ("p", 9), ("q", 1)]] == [True, True, False, True]
    with pytest.raises(errors.LimitExceeded):
        peers.carry("r", 1, 1)
    assert [one.value.data for one in peers.carried("p")] == [9, 1]
    assert peers.hand_over("p", 9) and [one.id for one in peers.carried("p")] == [("p", "1")]


def test_the_block_list_refuses_the_local_id_and_never_evicts(open_store):
    assert VaultPolicy().max_blocked == 10_000
    blocks = Each(open_store(vault=VaultPolicy(max_blocked=2)), "blocks")
    with pytest.raises(errors.InvalidInput, match="own id"):
        blocks.add(7, local_id="7")
    assert [blocks.add(name, local_id="me") for name in "aba"] == [True, True, False]
    with pytest.raises(errors.LimitExceeded):
        blocks.add("c", local_id="me")
    assert [blocks.is_blocked(name) for name in "abc"] == [True, True, False]
    assert blocks.remove("a") and blocks.add("c", local_id="me") and not blocks.is_blocked("a")


def test_a_bad_block_never_reads_as_not_blocked(store, blocks, raw):
    blocks.add("a", local_id="me"), blocks.add("b", local_id="me"), damage(raw, "blocks", "a")
    with pytest.raises(errors.Unreadable):
        blocks.is_blocked("a")
    assert store.run(lambda uow: [one.id for one in uow.blocks.load()]) == ["a", "b"]


def test_a_secret_is_made_once_and_the_install_id_is_stable(store, secrets, open_store):
    with store.read() as uow, pytest.raises(errors.InvalidInput, match="read unit"):
        uow.secrets.get_or_create("s")
    secret, install = secrets.get_or_create("s"), secrets.install_id()
    with open_store().read() as uow:
        assert (uow.secrets.get_or_create("s"), uow.secrets.install_id()) == (secret, install)
    assert (len(secret), len(install), len(secrets.get_or_create("long", 64))) == (
        32,
        32,
        64,
    ) and secrets.get_or_create("t") != secret


def test_first_reads_of_a_secret_at_once_agree(store, secrets):
    first, second = overtake(store, *[lambda uow: uow.secrets.get_or_create("s")] * 2)
    assert first == second == secrets.get_or_create("s")
    assert set(race_units(store, *[lambda uow: uow.secrets.install_id()] * 6)) == {secrets.install_id()}


def test_a_secret_is_not_replaced_on_a_bad_read(secrets, raw):
    secrets.install_id(), damage(raw, "secrets")
    before = raw("SELECT * FROM gw_vault")
    with pytest.raises(errors.Unreadable):
        secrets.install_id()
    assert raw("SELECT * FROM gw_vault") == before


def parts(document):
    return document.snapshot, document.deltas, document.last


def test_a_compaction_keeps_the_deltas_that_came_meanwhile(documents, raw):
    assert documents.load("d") is None
    assert [documents.append("d", delta) for delta in "abc"] == [1, 2, 3]
    documents.compact("d", "ab", through=2)
    assert parts(documents.load("d")) == ("ab", ["c"], 3)
    assert raw.value("SELECT count(*) FROM gw_vault WHERE category = 'gw.deltas'") == 1
    for stale in (0, 1, 2, 4):
        with pytest.raises(errors.StateConflict):
            documents.compact("d", "stale", through=stale)
    documents.compact("new", "start", through=0)
    assert parts(documents.load("new")) == ("start", [], 0)


def test_a_refused_write_leaves_the_document_whole(store, documents):
    documents.append("d", "a")
    with store.unit_of_work() as uow:
        for write in (lambda: uow.documents.compact("d", {1}, through=1), lambda: uow.documents.append("d", {1})):
            with pytest.raises(errors.InvalidInput):
                write()
    assert parts(documents.load("d")) == (None, ["a"], 1)


def test_a_removed_document_stays_removed(documents, raw):
    documents.append("d", "a"), documents.compact("d", "a", through=1), documents.append("d", "b")
    assert not documents.is_removed("d")
    documents.remove("d")
    assert documents.is_removed("d") and documents.load("d") is None and len(raw("SELECT * FROM gw_vault")) == 1
    with pytest.raises(errors.StateConflict, match="removed"):
        documents.append("d", "late")


def test_a_document_with_a_bad_or_missing_delta_does_not_load_in_part(documents, raw):
    documents.append("d", "a"), damage(raw, "deltas")
    for _ in range(2):
        with pytest.raises(errors.Unreadable):
            documents.load("d")
        raw("DELETE FROM gw_vault WHERE category = 'gw.deltas'")


def test_racing_on_a_document(store, documents):
    assert overtake(store, *[lambda uow: uow.documents.append("d", "x")] * 2) == (1, 2)
    _, second = overtake(store, *[lambda uow: uow.documents.compact("d", "x", through=1)] * 2)
    assert isinstance(second, errors.StateConflict)
    _, loaded = overtake(
        store, lambda uow: uow.documents.compact("d", "xx", through=2), lambda uow: uow.documents.load("d")
    )
    assert parts(loaded) == ("xx", [], 2)
    _, second = overtake(store, lambda uow: uow.documents.remove("d"), lambda uow: uow.documents.append("d", "late"))
    assert isinstance(second, errors.StateConflict)


def test_a_built_in_record_takes_a_model_as_any_payload_does(documents):
    documents.append("d", Slot(item=1))
    assert documents.load("d").deltas == [{"item": "1", "published_at": None}]
