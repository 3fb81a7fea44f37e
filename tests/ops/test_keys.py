import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from itertools import count
from threading import Event

import pytest

from persistence import Keyring, errors, ops
from persistence.ops import scanning
from tests.helpers import (
    CHAT,
    PRIVATE,
    Each,
    contents,
    drain,
    elsewhere,
    flip,
    only_postgres,
    race,
    run_python,
    wait_until,
    winners,
    with_sqlcipher,
)


@pytest.fixture
def keyring(tmp_path, file_key):
    return Keyring.from_file(tmp_path / "gateway.keys", create=True)


def values_by_key(store):
    return {key.id: key.values for key in ops.list_keys(store) if key.values}


def new_primary(keyring):
    old = keyring.primary.id
    keyring.promote(new := keyring.add())
    return old, new


def set_many(store, count, size=1):
    store.run(lambda uow: [uow.state.set(number, str(number) * size) for number in range(count)])


@with_sqlcipher
def test_a_rotation_covers_every_table_and_changes_nothing_else(store, records, open_store, db, keyring):
    [(old, total)], before = values_by_key(store).items(), contents(db, keyring)
    assert all(before.values())
    done = ops.rotate_keys(store)
    assert (done.retired, done.resealed, values_by_key(store)) == ([old], total, {done.primary: total})
    after = contents(db, keyring)
    for name in before.keys() - {"gw_keys"}:
        for row, same in zip(before[name], after[name], strict=True):
            assert [(a == b) != isinstance(a, bytes) for a, b in zip(row, same, strict=True)] == [True] * len(row)
    ops.forget_key(store, old)
    fresh = open_store(keyring=Keyring.from_file(keyring.path))
    assert fresh.keyring.ids == [done.primary] and ops.check(fresh, deep=True) == ops.CheckReport(
        findings=[], opened=total
    )
    assert Each(fresh, "dedup").value(PRIVATE) == PRIVATE


def test_a_reseal_is_killed_and_resumed_while_a_gateway_writes(store, open_store, db, keyring):
    set_many(store, 2000)
    gateway, stop, written = open_store(keyring=Keyring.from_file(keyring.path)), Event(), {}

    def write():
        for number in count():
            key = number * 37 % 2000
            gateway.run(lambda uow: (uow.state.set(key, number), uow.outbox.enqueue(CHAT, number)))  # noqa: B023
            written[key] = number
            if stop.is_set():
                break
        return number + 1

    with ThreadPoolExecutor(1) as thread:
        writer = thread.submit(write)
        try:
            wait_until(lambda: written)
            old, new = new_primary(keyring)
            killed = """
                from persistence import ops
                ops.reseal(Store.open(), progress=lambda done, total: 2 * done > total and os.kill(os.getpid(), 9))
            """
            run_python(killed, db, keyring, status=-signal.SIGKILL)
            assert values_by_key(store).keys() == {old, new}
            with pytest.raises(errors.StateConflict, match="Re-seal"):
                ops.retire_key(store, old)
            while ops.reseal(store).skipped:
                pass
            ops.retire_key(store, old)
            ops.forget_key(store, old)
            second = ops.rotate_keys(store)
        finally:
            stop.set()
        sent = writer.result()
    assert values_by_key(store).keys() == {second.primary} and ops.check(store, deep=True).ok
    with store.read() as uow:
        assert [uow.state.get(key) for key in range(2000)] == [written.get(key, str(key)) for key in range(2000)]
    assert drain(Each(store, "outbox"), per_lane=1000) == list(range(sent))


def test_a_write_between_the_scan_and_the_batch_is_not_undone(store, keyring, monkeypatch):
    set_many(store, 3)
    new_primary(keyring)
    state, next_keys = Each(store, "state"), scanning.Scan.next_keys

    def then_write(scan, *arguments):
        keys = next_keys(scan, *arguments)
        if keys and scan.table.name == "gw_state":
            elsewhere(lambda: (state.set(0, "newer"), state.delete(1)))
        return keys

    monkeypatch.setattr(scanning.Scan, "next_keys", then_write)
    assert ops.reseal(store).resealed == 2  # One is the store's own secret.
    assert [state.get(key) for key in range(3)] == ["newer", None, "2"]


@only_postgres
def test_a_locked_row_is_skipped_and_holds_up_the_retirement(store, keyring):
    set_many(store, 3)
    with store.unit_of_work() as uow:
        uow.state.set(0, "from before the promotion")
        old, _ = new_primary(keyring)
        assert elsewhere(lambda: ops.reseal(store)) == ops.ResealReport(resealed=3, skipped=1)
    with pytest.raises(errors.StateConflict, match=r"gw_state\.value"):
        ops.retire_key(store, old)
    assert ops.reseal(store).resealed == 1 and Each(store, "state").get(0) == "from before the promotion"


@only_postgres
@pytest.mark.parametrize("through_pooler", [False, True])
def test_retiring_waits_for_a_writer_that_has_yet_to_seal(store, open_store, keyring, request, through_pooler):
    operator = open_store(request.getfixturevalue("pooled")) if through_pooler else store
    with store.unit_of_work() as uow:
        old, _ = new_primary(keyring)
        elsewhere(lambda: ops.reseal(operator))
        with pytest.raises(errors.StoreBusy, match="still open"):
            elsewhere(lambda: ops.retire_key(operator, old, wait=timedelta(milliseconds=100)))
        uow.state.set("late", 1)
    with pytest.raises(errors.StateConflict):
        ops.retire_key(operator, old)
    assert ops.reseal(operator).resealed == 1
    ops.retire_key(operator, old)
    operator.close()


def test_a_damaged_value_keeps_its_bytes_and_holds_up_neither_the_key_nor_its_lane(store, open_store, keyring, raw):
    Each(store, "outbox").enqueue_many([(CHAT, "first", 1), (CHAT, "second", 2)])
    flip(raw, "gw_messages", "payload", "key = '1'")
    damaged = raw("SELECT payload FROM gw_messages WHERE key = '1'")
    done = ops.rotate_keys(store)
    ops.forget_key(store, *done.retired)
    assert done.unreadable == 1 and drain(Each(open_store(), "outbox")) == ["second"]
    assert raw("SELECT payload FROM gw_messages WHERE key = '1'") == damaged


def test_each_step_refuses_to_come_early(store, keyring, open_store):
    old, new = new_primary(keyring)
    for refused, key_id in (ops.retire_key, new), (ops.forget_key, new), (ops.forget_key, old), (ops.retire_key, old):
        with pytest.raises(errors.StateConflict):
            refused(store, key_id)
    with pytest.raises(errors.StateConflict, match="closed"):
        ops.promote_key(store, old)
    for step in ops.retire_key, ops.forget_key, ops.promote_key:
        with pytest.raises(errors.NotFound):
            step(store, "nonsense")
    with pytest.raises(errors.InvalidInput, match="key file"):
        ops.rotate_keys(open_store(keyring=Keyring.from_text(keyring.export())))
    listed = [(key.id, key.role, key.state) for key in ops.list_keys(store) if key.role != "file"]
    assert listed == [(new, "primary", "active"), (old, "secondary", "closed")]


def test_a_key_is_not_forgotten_while_a_value_has_come_back_under_it(store, raw):
    set_many(store, 1)
    before = raw.value("SELECT value FROM gw_state")
    [old] = ops.rotate_keys(store).retired
    raw("UPDATE gw_state SET value = :before", before=before)
    with pytest.raises(errors.StateConflict):
        ops.forget_key(store, old)
    assert Each(store, "state").get(0) == "0"


def test_batches_are_bounded_in_bytes_too(store, keyring):
    set_many(store, 5, size=900_000)
    new_primary(keyring)
    steps = []
    ops.reseal(store, progress=lambda *step: steps.append(step))
    assert steps == [(1, 6), (3, 6), (5, 6), (6, 6)]


def test_overlapping_rotations_leave_a_key_that_seals(store, open_store, keyring):
    stores = [open_store(keyring=Keyring.from_file(keyring.path)) for _ in range(2)]
    for _ in range(3):
        assert len(winners(race(*(partial(ops.rotate_keys, one) for one in stores)))) == 2
        assert Each(store, "state").next("n") and ops.check(store, deep=True).ok


def test_a_mounted_key_file_is_followed_when_its_link_is_swapped(open_store, tmp_path):
    master, mount = Keyring.from_file(tmp_path / "master", create=True), tmp_path / "mount"

    def publish(version):
        (tmp_path / version).mkdir(), shutil.copy(master.path, tmp_path / version / "keys")
        mount.unlink(missing_ok=True), mount.symlink_to(version)

    publish("first")
    gateway = open_store(keyring=Keyring.from_file(mount / "keys"))
    ops.rotate_keys(open_store(keyring=master)), publish("second")
    assert Each(gateway, "state").next("n") == 1
    (link := tmp_path / "link").symlink_to(master.path)
    assert Keyring.from_file(link).add() in Keyring.from_file(master.path).ids
