from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from persistence import AuditPolicy, BindingDefaults, Category, PeerSession, Scope, VaultPolicy, errors, ops
from persistence.testing.factories import (
    BindingFactory,
    GenerationFactory,
    GroupFactory,
    PlanFactory,
    ProjectFactory,
    ProviderSessionFactory,
    RunFactory,
    SideTopicFactory,
)
from tests.helpers import MOMENT, PRIVATE, Each, contents, file_bytes, only_sqlite

GONE = Scope(app="bot1", chat="gone-chat", kind="group")
ITS_TOPIC = GONE.replace(kind="topic", topic="its-topic")
NEIGHBOURS = [GONE.replace(app="bot2"), GONE.replace(chat="gone-chat2"), ITS_TOPIC.replace(app="bot2")]
NOTES = Category(name="notes", model=PeerSession, max_records=100)


@pytest.fixture
def store(open_store):
    return open_store(audit=AuditPolicy(max_security_rows=1), vault=VaultPolicy(categories=[NOTES]))


def use(store, scope):
    """Leave a trace of the scope wherever one can be left."""
    session = f"session of {scope.app} {scope.chat} {scope.topic}"
    with store.unit_of_work() as uow:
        uow.outbox.enqueue(scope, PRIVATE), uow.outbox.fail(uow.outbox.claim()[0], PRIVATE, permanent=True)
        uow.inbox.mark_unacknowledged(uow.inbox.receive(scope, PRIVATE, key=f"in {scope.topic}").id)
        generation = GenerationFactory(uow=uow, thread=f"thread {uow.state.next('threads')}")
        turn = uow.turns.begin(generation, uow.inbox.claim()[0])
        uow.turns.checkpoint(generation, turn.attempt, "write_attempted")
        uow.turns.checkpoint(generation, turn.attempt, "contained", reason="crash")
        uow.holds.receive(GroupFactory(uow=uow).id, scope, PRIVATE, identity="p")
        uow.history.append(scope, PRIVATE), uow.shards.freeze(scope, [uow.history.append(scope, PRIVATE)], PRIVATE)
        uow.state.set(scope, PRIVATE), uow.state.set(("a", scope), PRIVATE), uow.state.next((scope, "n"))
        uow.vault[NOTES].put(scope, PeerSession(state="pending"))
        uow.events.append("t", PRIVATE, group=scope), uow.events.hide(scope)
        uow.transcript.add(scope, PRIVATE, direction="in")
        for _ in range(4):
            uow.audit.add(scope, direction="in", decision="hold", sender="p")
        uow.scenes.see(scope, group_name=PRIVATE), uow.routes.set(session, account="a", scope=scope)
        uow.accounts.touch(scope.app, session=session)
        uow.providers.save(GenerationFactory(uow=uow, session=session, thread=session), ProviderSessionFactory())
        binding = BindingFactory(uow=uow, scope=scope)
        uow.bindings.set_thread(binding.id, session)
        SideTopicFactory(uow=uow, parent=binding), RunFactory(uow=uow, plan=PlanFactory(uow=uow, target=binding))
        if scope.topic is None:
            PlanFactory(uow=uow, target=scope)
            uow.defaults.add_for_chat(scope.app, scope.chat, BindingDefaults(project=ProjectFactory(uow=uow).alias))


def traces(rows, *words):
    return {name for name in rows for row in rows[name] if all(word in repr(row) for word in words)}


def test_nothing_of_the_scope_is_left_and_its_neighbours_keep_everything(store, db, keyring):
    for scope in NEIGHBOURS:
        use(store, scope)
    before = contents(db, keyring)
    use(store, GONE), use(store, ITS_TOPIC)
    full = contents(db, keyring)
    announced = ops.erase(store, GONE, topics=True, dry_run=True)
    assert contents(db, keyring) == full
    assert ops.erase(store, GONE, topics=True) == announced and ops.erase(store, GONE, topics=True) == {}
    after = contents(db, keyring)
    for name in after.keys() - {"gw_accounts", "gw_counters", "gw_log_shares", "gw_state"}:
        assert set(before[name]) <= set(after[name]) and len(full[name]) - len(after[name]) == announced.get(
            name, len(full[name]) - len(after[name]) if name == "gw_events_owed" else 0
        ), name
    new = {name: set(after[name]) - set(before[name]) for name in after}
    assert traces(new, "gone-chat") == {"gw_generations"}  # The session's name, which the application chose.
    assert len(after["gw_events"]) == len(before["gw_events"]) and ops.check(store, deep=True).findings == []
    use(store, GONE)


def test_a_topic_is_a_scope_of_its_own(store, db, keyring):
    use(store, GONE), use(store, ITS_TOPIC), use(store, other := ITS_TOPIC.replace(topic="other"))
    for scope, left in (ITS_TOPIC, [GONE, other]), (GONE, [other]):
        ops.erase(store, scope)
        with store.read() as uow:
            for there in (uow.bindings.active, uow.history.window, uow.state.get, uow.scenes.find):
                assert [one for one in (GONE, ITS_TOPIC, other) if there(one)] == left
            assert len(uow.turns.attempts().items) == len(uow.side_topics.page().items) == len(left)
            assert [event.type for event in uow.events.read().items].count("turn.parked") == len(left)
    with pytest.raises(errors.InvalidInput):
        ops.erase(store, other, topics=True)
    with pytest.raises(errors.InvalidInput):
        ops.erase(store, "a plain id")


def test_a_chat_of_the_other_kind_keeps_its_rows(store, db, keyring):
    use(store, GONE)
    before, twin = contents(db, keyring), GONE.replace(kind="direct")
    with pytest.raises(errors.NotFound, match="'group'"):
        ops.erase(store, twin, topics=True)
    Each(store, "history").append(twin, 1)
    assert ops.erase(store, twin) == {"gw_conversations": 1, "gw_history": 1} and contents(db, keyring) == before


@only_sqlite
def test_a_reader_that_keeps_the_old_pages_is_reported(store, open_store, caplog):
    Each(store, "history").append(GONE, 1)
    with store.read() as uow:
        uow.history.window(GONE)
        ops.erase(open_store(busy_timeout=200 * MOMENT), GONE)
    assert "persistence maintain" in caplog.text


def test_a_worker_loses_its_lease_and_a_projects_deletion_goes_on(store, make):
    outbox, projects = Each(store, "outbox"), Each(store, "projects")
    outbox.enqueue(GONE, 1)
    [claim], binding = outbox.claim(), make(BindingFactory, scope=GONE)
    Each(store, "bindings").set_thread(binding.id, "t"), make(SideTopicFactory, parent=binding)
    proof = projects.preview_delete(binding.project).proof
    projects.begin_delete(binding.project, proof)
    ops.erase(store, GONE)
    projects.finish_delete(binding.project, proof)
    outbox.enqueue("another lane", 2), outbox.claim()
    with pytest.raises(errors.LeaseLost):
        outbox.ack(claim)


@only_sqlite
def test_the_files_keep_no_trace(store, db):
    with store.unit_of_work() as uow:
        uow.outbox.enqueue(GONE, 1), uow.history.append(GONE, 1), BindingFactory(uow=uow, scope=GONE)
    assert b"gone-chat" in file_bytes(db) or store.keyring.file_secret
    ops.erase(store, GONE)
    assert b"gone-chat" not in file_bytes(db)


def test_an_erasure_waits_for_a_writer_and_takes_its_rows_too(store):
    def write(uow):
        uow.history.append(GONE, 1), uow.outbox.enqueue(GONE, 1)

    store.run(write)
    with ThreadPoolExecutor(1) as thread:
        with store.unit_of_work() as uow:
            write(uow)
            assert not wait([erasure := thread.submit(ops.erase, store, GONE)], timeout=0.3).done
        assert erasure.result() == {"gw_conversations": 1, "gw_history": 2, "gw_lanes": 1, "gw_messages": 2}
