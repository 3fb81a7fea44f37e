import linecache
import logging
import sys
from contextlib import suppress
from itertools import count
from threading import Barrier

import pytest
from sqlalchemy import select, text

from persistence import errors
from tests.app import Note, notes
from tests.helpers import CHAT, DAY, MOMENT, PRIVATE, Each, drain, elsewhere, everything_about, only_postgres, race

pytestmark = pytest.mark.usefixtures("app_tables")


def write_everywhere(uow):
    uow.outbox.enqueue(CHAT, "x", key=1)
    uow.inbox.receive(CHAT, "x", key=1)
    uow.state.set("k", 1)
    uow.dedup.mark("k", DAY)
    uow.events.append("t")
    uow.session.add(Note(text="x"))


def written(store):
    with store.read() as uow:
        found = uow.outbox.find(CHAT, 1), uow.inbox.find(CHAT, 1), uow.state.get("k"), uow.dedup.seen("k")
        return [bool(one) for one in (*found, uow.events.read().items, notes(uow.session))]


@pytest.mark.parametrize("interruption", [ValueError, KeyboardInterrupt, SystemExit])
def test_everything_commits_together_or_not_at_all(store, interruption):
    with pytest.raises(interruption), store.unit_of_work() as uow:
        write_everywhere(uow)
        uow.session.commit()
        raise interruption
    assert written(store) == [False] * 6
    with store.unit_of_work() as uow:
        write_everywhere(uow)
    assert written(store) == [True] * 6


def test_savepoints_nest(store):
    called = []

    def note(uow, name):
        uow.session.add(Note(text=name))
        uow.outbox.enqueue(CHAT, name)
        uow.after_commit(lambda: called.append(name))

    with store.unit_of_work() as uow:
        with uow.savepoint():
            with suppress(ValueError), uow.savepoint():
                note(uow, "undone")
                with uow.savepoint():
                    note(uow, "undone with its parent")
                raise ValueError
            note(uow, "a")
        note(uow, "b")
        assert called == []
    assert called == drain(Each(store, "outbox")) == store.run(lambda uow: notes(uow.session)) == ["a", "b"]


def test_a_callback_may_write_and_its_error_undoes_nothing(store, caplog):
    def broken():
        raise ValueError(PRIVATE)

    with store.unit_of_work() as uow:
        uow.after_commit(broken)
        uow.after_commit(lambda: Each(store, "state").set("k", 1))
    assert Each(store, "state").get("k") == 1
    assert "ValueError" in caplog.text and PRIVATE not in caplog.text


def test_a_read_sees_the_units_writes_whichever_way_they_went(store):
    with store.unit_of_work() as uow:
        uow.outbox.enqueue(CHAT, "x")
        uow.outbox.ack(uow.outbox.claim()[0])
        assert uow.session.scalar(text("SELECT state FROM gw_messages")) == "acked"
        uow.session.execute(text("INSERT INTO gw_counters VALUES ('counter', '=n', 7, NULL)"))
        assert uow.state.counter("n") == 7


def test_misuse_raises_at_once(store):
    with store.unit_of_work() as uow:
        outbox, session = uow.outbox, uow.session
        with pytest.raises(errors.InvalidInput, match="already has a write unit"), store.unit_of_work():
            pass
        with pytest.raises(errors.InvalidInput, match="already has a write unit"):
            store.run(lambda uow: None)
    for use in (
        lambda: outbox.enqueue(CHAT, 1),
        lambda: uow.state.get("k"),
        lambda: uow.session,
        lambda: notes(session),
    ):
        with pytest.raises(errors.InvalidInput, match="ended"):
            use()


@pytest.mark.parametrize(
    "write",
    [
        lambda uow: uow.outbox.enqueue(CHAT, 1),
        lambda uow: uow.outbox.claim(),
        lambda uow: uow.state.next("n"),
        lambda uow: uow.after_commit(print),
        lambda uow: uow.session.execute(text("DELETE FROM notes")),
        lambda uow: uow.session.add(Note(text="x")),
    ],
)
def test_a_read_unit_cannot_write(store, write):
    with pytest.raises(errors.InvalidInput, match="write"), store.read() as uow:
        write(uow)


def test_a_read_unit_is_one_snapshot_and_blocks_no_writer(store):
    state = Each(store, "state")
    state.set("k", "old")
    with store.read() as uow:
        assert uow.state.get("k") == "old"
        state.set("k", "new")
        assert uow.state.get("k") == "old"


def test_a_unit_goes_on_after_an_error_of_the_caller(store):
    with store.unit_of_work() as uow:
        uow.state.set("k", 1)
        for error, mistake in [
            (errors.Conflict, lambda: uow.state.set("k", 2, expected_revision=9)),
            (errors.NotFound, lambda: uow.outbox.cancel("unknown")),
            (errors.InvalidInput, lambda: uow.outbox.enqueue_many([(CHAT, "half"), (CHAT, object())])),
            (errors.LimitExceeded, lambda: uow.outbox.enqueue_many([(CHAT, "half"), (CHAT, "x" * (5 << 20))])),
        ]:
            with pytest.raises(error):
                mistake()
        uow.outbox.enqueue(CHAT, "whole")
    assert (drain(Each(store, "outbox")), Each(store, "state").get("k")) == (["whole"], 1)


@pytest.mark.parametrize("same_store", [True, False])
def test_a_writer_waits_a_bounded_time(open_store, same_store):
    impatient = open_store(busy_timeout=100 * MOMENT)
    state = Each(impatient, "state")
    with (impatient if same_store else open_store()).unit_of_work() as uow:
        uow.state.next("n")
        with pytest.raises(errors.StoreBusy):
            elsewhere(lambda: state.next("n"))
    assert state.next("n") == 2


def test_a_failed_insert_shows_its_private_text_nowhere(store, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "sqlalchemy.engine")
    store.run(lambda uow: uow.session.add(Note(text=PRIVATE)))
    with pytest.raises(errors.Conflict) as caught, store.unit_of_work() as uow:
        uow.session.add(Note(text=PRIVATE))
    assert PRIVATE not in everything_about(caught.value) + caplog.text


def test_a_failed_insert_of_a_message_shows_its_text_nowhere(open_store, caplog):
    caplog.set_level(logging.DEBUG)
    outbox = Each(open_store(ids=lambda: "always the same"), "outbox")
    outbox.enqueue(CHAT, PRIVATE)
    with pytest.raises(errors.Conflict) as caught:
        outbox.enqueue(CHAT, PRIVATE)
    assert PRIVATE not in everything_about(caught.value) + caplog.text
    assert caught.value.__context__ is None


@pytest.mark.parametrize("mishap", ["flush", "execute", "rollback"])
def test_a_unit_whose_session_went_wrong_commits_nothing(store, mishap):
    with pytest.raises(errors.PersistenceError, match="failed earlier"), store.unit_of_work() as uow:
        write_everywhere(uow)
        uow.session.flush()
        with suppress(errors.Conflict):
            if mishap == "flush":
                uow.session.add(Note(text="x"))
                uow.session.flush()
            elif mishap == "execute":
                uow.session.execute(text("INSERT INTO notes (text) VALUES ('x')"))
            else:
                uow.session.rollback()
    assert written(store) == [False] * 6


def test_a_savepoint_contains_a_failed_insert(store):
    with store.unit_of_work() as uow:
        write_everywhere(uow)
        with pytest.raises(errors.Conflict), uow.savepoint():
            uow.session.add(Note(text="x"))
    assert written(store) == [True] * 6


def test_the_sessions_own_savepoints_are_refused(store):
    with store.unit_of_work() as uow, pytest.raises(errors.InvalidInput, match=r"uow\.savepoint"):
        uow.session.begin_nested()


@pytest.mark.parametrize("undone", ["unit", "savepoint"])
def test_objects_whose_writes_were_undone_can_be_written_again(store, undone):
    old, new = Note(text="old"), Note(text="new")
    store.run(lambda uow: uow.session.add(old))

    def write(uow):
        uow.session.add_all([old, new])
        old.text = "changed"
        uow.session.commit()

    with suppress(ValueError), store.unit_of_work() as uow:
        with suppress(KeyError), uow.savepoint():
            write(uow)
            if undone == "savepoint":
                raise KeyError
        if undone == "unit":
            raise ValueError
    store.run(write)
    assert store.run(lambda uow: notes(uow.session)) == ["changed", "new"]


def test_a_result_that_was_read_in_part_keeps_no_snapshot(store):
    state = Each(store, "state")
    store.run(lambda uow: uow.session.add_all(Note(text=str(n)) for n in range(5)))
    with store.read() as uow:
        result = uow.session.execute(text("SELECT * FROM notes"))
        result.fetchone()
    state.set("k", "new")
    with store.read() as uow:
        assert uow.state.get("k") == "new"


def test_a_keyboard_interrupt_at_any_line_leaves_the_store_usable_and_the_unit_whole(open_store):
    store = open_store(busy_timeout=100 * MOMENT)

    def work():
        with store.unit_of_work() as uow:
            uow.outbox.enqueue(CHAT, "x", key=uow.state.next("a"))

    def interrupt(frame, event, _):
        nonlocal lines
        if frame.f_globals["__name__"].partition(".")[0] != "persistence" or frame.f_code.co_name == "__del__":
            return None
        lines -= event == "line"
        # Python delivers no signal between a block's last line and its exit, where tracing would.
        if lines < 0 and not linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip().startswith("with "):
            raise KeyboardInterrupt
        return interrupt

    work()
    for budget in count():
        lines = budget
        sys.settrace(interrupt)
        with suppress(KeyboardInterrupt):
            work()
        sys.settrace(None)
        assert store.run(lambda uow: uow.state.counter("a") - uow.outbox.lane(CHAT).depth) == 0
        if lines >= 0:
            break
    assert budget > 100


@pytest.mark.parametrize("ending", ["close", "reset"])
def test_closing_the_session_loses_nothing(store, ending):
    with store.unit_of_work() as uow:
        uow.session.scalars(select(Note)).all()
        write_everywhere(uow)
        getattr(uow.session, ending)()
    assert written(store) == [True] * 6


@only_postgres
def test_a_deadlock_is_busy_in_a_unit_and_retried_by_run(store):
    def crossing(first, second, barrier):
        tries = []

        def work(uow):
            uow.after_commit(lambda: tries.append("committed"))
            uow.state.next(first)
            if not tries:
                tries.append("met")
                barrier.wait()
            uow.state.next(second)
            return tries

        return work

    def in_unit(work):
        with store.unit_of_work() as uow:
            work(uow)

    barrier = Barrier(2)
    results = race(lambda: in_unit(crossing("a", "b", barrier)), lambda: in_unit(crossing("b", "a", barrier)))
    assert sorted(isinstance(result, errors.StoreBusy) for result in results) == [False, True]
    results = race(lambda: store.run(crossing("a", "b", barrier)), lambda: store.run(crossing("b", "a", barrier)))
    assert results == [["met", "committed"]] * 2
    assert Each(store, "state").counter("a") == 3
