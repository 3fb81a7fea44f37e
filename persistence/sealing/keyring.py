"""The keys of a store, and the file that holds them."""

import fcntl
import hmac
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from persistence.errors import InvalidInput, KeyUnavailable, NotFound
from persistence.files import absolute, make_folder, sync_folder, write_whole

_HEADER = "# Keys of a persistence store. Keep this file secret and backed up: nothing opens without it.\n"
_ENTRY = re.compile(r"gwk1:(primary|secondary):([0-9a-f]{8}):([0-9a-f]{64})")
_LARGEST_FILE = 1 << 20


class Key:
    """256 secret bits. The id and the check value are derived from them and reveal nothing."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret

    def derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self.secret, purpose, "sha256")

    @cached_property
    def id(self) -> str:
        return self.derive(b"id")[:4].hex()

    @cached_property
    def check(self) -> str:
        return self.derive(b"check").hex()

    def __repr__(self) -> str:
        return f"Key({self.id})"


class Keyring:
    """One primary key, which seals, and any number that only open."""

    def __init__(self, keys: list[Key], path: Path | None = None) -> None:
        self._keys = keys  # The primary comes first.
        self.path = path

    @classmethod
    def generate(cls) -> Self:
        """A keyring with one new key, held only in memory."""
        return cls([_new_key()])

    @classmethod
    def from_text(cls, text: str) -> Self:
        """The keyring that `export` wrote, or the content of a key file."""
        return cls(_parse(text, "the given text"))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, create: bool = False) -> Self:
        """Read a key file. With `create`, a missing one is made first; an existing one is never replaced."""
        file = _key_path(path)
        if create:
            cls.generate()._create(file)
        return cls(_read(file), file)

    @classmethod
    def new_file(cls, path: str | os.PathLike[str]) -> Self:
        """Make a key file, and refuse if there is one."""
        file = _key_path(path)
        if not cls.generate()._create(file):
            raise InvalidInput(f"{file} exists and was left as it is. Use it, or name another file.")
        return cls.from_file(file)

    @classmethod
    def from_env(cls) -> Self:
        """The keys in `PERSISTENCE_KEYS`, or else in the file that `PERSISTENCE_KEY_FILE` names."""
        if text := os.environ.get("PERSISTENCE_KEYS", "").strip():
            return cls(_parse(text, "PERSISTENCE_KEYS"))
        if path := os.environ.get("PERSISTENCE_KEY_FILE", "").strip():
            return cls.from_file(path)
        raise KeyUnavailable(
            "No keys were given. Make a key file with `persistence keys new FILE`, then pass keyring= "
            "or set PERSISTENCE_KEY_FILE or PERSISTENCE_KEYS."
        )

    @property
    def primary(self) -> Key:
        return self._keys[0]

    @property
    def ids(self) -> list[str]:
        """The id of each key, the primary first."""
        return [key.id for key in self._keys]

    def find(self, key_id: str) -> Key | None:
        return next((key for key in self._keys if key.id == key_id), None)

    def export(self) -> str:
        """The secret keys on one line, as `PERSISTENCE_KEYS` takes them."""
        return ",".join(_entries(self._keys))

    def add(self) -> str:
        """Add a new key that only opens, and return its id."""
        key = _new_key()
        self._edit(lambda keys: [*keys, key])
        return key.id

    def promote(self, key_id: str) -> None:
        """Seal under this key from now on. Every process must be able to read it first."""

        def first(keys: list[Key]) -> list[Key]:
            if all(key.id != key_id for key in keys):
                raise NotFound("The keyring has no key with that id. Choose one of keyring.ids.")
            return sorted(keys, key=lambda key: key.id != key_id)

        self._edit(first)

    def reload(self) -> None:
        """Take up changes to the key file. If it cannot be read now, the loaded keys stay."""
        if self.path:
            with suppress(KeyUnavailable):
                self._keys = _read(self.path)

    def _create(self, file: Path) -> bool:
        if os.path.lexists(file):
            with suppress(OSError):  # The racer who made it may not have synced its name yet.
                sync_folder(file.parent)
            return False
        with _editing(file):
            if os.path.lexists(file):
                return False
            _write(file, self._keys)
            return True

    def _edit(self, change: Callable[[list[Key]], list[Key]]) -> None:
        if self.path is None:
            self._keys = change(self._keys)
            return
        with _editing(self.path):
            keys = change(_read(self.path))
            _write(self.path, keys)
        self._keys = keys

    def __repr__(self) -> str:
        return f"Keyring({', '.join(self.ids)})"


def _key_path(path: str | os.PathLike[str]) -> Path:
    file = absolute(path)
    if "gwk1:" in str(file).lower():  # Any error about the path would show them.
        raise InvalidInput("Keys were given where the path of a key file belongs. Put them in PERSISTENCE_KEYS.")
    return file


def _new_key() -> Key:
    return Key(secrets.token_bytes(32))


def _entries(keys: list[Key]) -> list[str]:
    return [f"gwk1:{'secondary' if i else 'primary'}:{key.id}:{key.secret.hex()}" for i, key in enumerate(keys)]


def _parse(text: str, source: str) -> list[Key]:
    keys: dict[str, Key] = {}
    primaries: set[str] = set()
    for number, line in enumerate(text.lstrip("\ufeff").lower().splitlines(), 1):
        for entry in line.partition("#")[0].replace(",", " ").split():
            match = _ENTRY.fullmatch(entry)
            # The id doubles as a checksum, so a mistyped key is refused before it seals anything.
            if not match or (key := Key(bytes.fromhex(match[3]))).id != match[2]:
                raise KeyUnavailable(
                    f"Line {number} of {source} is not a valid key of the form gwk1:ROLE:ID:SECRET. "
                    "Restore it from your backup."
                )
            keys[key.id] = key
            if match[1] == "primary":
                primaries.add(key.id)
    if len(primaries) != 1:
        raise KeyUnavailable(f"There are {len(primaries)} primary keys in {source}. It needs exactly one.")
    return sorted(keys.values(), key=lambda key: key.id not in primaries)


def _read(file: Path) -> list[Key]:
    try:
        with file.open(encoding="utf-8", errors="replace") as stream:
            text = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise KeyUnavailable(
            f"Cannot read the key file {file}: {error.strerror}. Check the path; "
            "for a new store, make one with `persistence keys new FILE`."
        ) from None
    if len(text) > _LARGEST_FILE:
        raise KeyUnavailable(f"{file} is too large to be a key file. Check the path.")
    return _parse(text, str(file))


def _write(file: Path, keys: list[Key]) -> None:
    write_whole(file, (_HEADER + "\n".join(_entries(keys)) + "\n").encode())


@contextmanager
def _editing(file: Path) -> Iterator[None]:
    """Exclude other writers, since a lost update would lose a key. The lock is on the folder."""
    try:
        make_folder(file.parent)
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)
    except OSError as error:
        raise KeyUnavailable(f"Cannot write the key file {file}: {error.strerror}. Check the path.") from None
