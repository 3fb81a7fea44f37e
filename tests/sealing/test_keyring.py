import os
import stat

import pytest

from persistence import Keyring, Store, errors
from tests.helpers import everything_about, race


@pytest.fixture
def file(tmp_path):
    return tmp_path / "secrets" / "gateway.keys"


def test_a_key_file_is_private_and_made_only_when_asked(file):
    with pytest.raises(errors.KeyUnavailable, match="persistence keys new"):
        Keyring.from_file(file)
    keyring = Keyring.from_file(file, create=True)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    assert Keyring.from_file(file, create=True).ids == keyring.ids
    with pytest.raises(errors.InvalidInput, match="exists"):
        Keyring.new_file(file)
    assert list(file.parent.iterdir()) == [file]


def test_a_key_file_is_synced_before_it_has_its_name_and_its_name_afterwards(tmp_path, monkeypatch):
    file, syncs, sync = tmp_path / "keys", [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (syncs.append((stat.S_ISDIR(os.fstat(fd).st_mode), file.exists())), sync(fd))
    )
    Keyring.from_file(file, create=True)
    assert syncs == [(False, False), (True, True)]


def test_racers_all_get_the_winners_key(file):
    assert len({keyring.primary.id for keyring in race(*[lambda: Keyring.from_file(file, create=True)] * 8)}) == 1


def test_racing_editors_lose_no_key(file):
    first = Keyring.from_file(file, create=True).primary.id
    added = race(*(Keyring.from_file(file).add for _ in range(8)))
    assert sorted(Keyring.from_file(file).ids) == sorted([first, *added])


def test_a_promoted_key_becomes_the_primary(file):
    keyring = Keyring.from_file(file, create=True)
    old, new = keyring.primary.id, keyring.add()
    assert Keyring.from_file(file).ids == [old, new]
    keyring.promote(new)
    assert Keyring.from_file(file).ids == [new, old]
    with pytest.raises(errors.NotFound):
        keyring.promote("00000000")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", " \r\n\r\n  "),
        str.upper,
        str.strip,
        lambda text: "\n".join(reversed(text.splitlines())),
    ],
)
def test_a_file_that_an_editor_saved_reads_the_same(file, resave):
    keyring = Keyring.from_file(file, create=True)
    keyring.add()
    file.write_bytes(resave(file.read_text()).encode())
    assert Keyring.from_file(file).export() == keyring.export()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[:-9].encode(),
        lambda text: (text[:-2] + ("0" if text[-2] != "0" else "1")).encode(),
        lambda text: text.replace("gwk1", "gwk2").encode(),
        lambda text: (text + Keyring.generate().export()).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode() * 20_000,
    ],
)
def test_a_damaged_file_is_refused_and_never_replaced_or_quoted(file, damage):
    secret = Keyring.from_file(file, create=True).primary.secret.hex()
    file.write_bytes(content := damage(file.read_text()))
    with pytest.raises(errors.KeyUnavailable, match=file.name) as caught:
        Keyring.from_file(file, create=True)
    assert file.read_bytes() == content and secret[:16] not in everything_about(caught.value)


def test_keys_come_from_the_environment(file, tmp_path, monkeypatch):
    with pytest.raises(errors.KeyUnavailable, match="persistence keys new"):
        Store.open(tmp_path / "gateway.db")
    assert list(tmp_path.iterdir()) == []
    in_file, given = Keyring.from_file(file, create=True), Keyring.generate()
    given.add()
    monkeypatch.setenv("PERSISTENCE_KEY_FILE", str(file))
    assert Keyring.from_env().ids == in_file.ids
    monkeypatch.setenv("PERSISTENCE_KEYS", given.export())
    assert Keyring.from_env().ids == given.ids


def test_keys_given_as_a_path_are_not_shown(keyring, monkeypatch):
    monkeypatch.setenv("PERSISTENCE_KEY_FILE", keyring.export())
    with pytest.raises(errors.InvalidInput, match="PERSISTENCE_KEYS") as caught:
        Keyring.from_env()
    assert keyring.primary.secret.hex() not in everything_about(caught.value)


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file away")
def test_a_key_file_that_root_edits_keeps_its_owner(file):
    keyring = Keyring.from_file(file, create=True)
    os.chown(file, 1234, 5678)
    keyring.add()
    assert (file.stat().st_uid, file.stat().st_gid, len(Keyring.from_file(file).ids)) == (1234, 5678, 2)
