"""Seals and opens values.

A sealed value is: version (1 byte), key id (4), salt (12), nonce (12), AES-256-GCM ciphertext, tag (16).
The first three form the header, and the AES key is HMAC-SHA256(key, "seal" + header). A salt seals at most
2^20 values, so after 2^40 values the chance that one AES key has met a nonce twice is about 2^-37.
"""

import os
from contextlib import suppress
from itertools import count

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from persistence.errors import KeyUnavailable, Unreadable
from persistence.sealing.keyring import Key, Keyring

_VERSION = b"\x01"
_HEADER = 17
_BODY = _HEADER + 12
_SHORTEST = _BODY + 16
VALUES_PER_SALT = 1 << 20
_CACHED_SALTS = 1024


class UnknownKey(KeyUnavailable):
    """The value names a key that the keyring lacks."""


def key_id_of(sealed: bytes) -> str:
    return sealed[1:5].hex()


class Sealer:
    """Seals under one key."""

    def __init__(self, key: Key) -> None:
        self.key = key
        self._renew()

    def _renew(self) -> None:
        header = _VERSION + bytes.fromhex(self.key.id) + os.urandom(12)
        self._current = header, _aes(self.key, header), count(1)

    def seal(self, plain: bytes, context: bytes) -> bytes:
        header, aes, uses = self._current
        if next(uses) >= VALUES_PER_SALT:
            self._renew()
        nonce = os.urandom(12)
        return header + nonce + aes.encrypt(nonce, plain, context)


class Opener:
    """Opens values under any key of a keyring."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._by_header: dict[bytes, AESGCM] = {}

    def open(self, sealed: bytes, context: bytes) -> bytes:
        # SQLite lets any type into any column, and some drivers hand back a memoryview.
        if isinstance(sealed, bytes | memoryview) and len(sealed) >= _SHORTEST:
            header = bytes(sealed[:_HEADER])
            aes = self._by_header.get(header) or self._load(header)
            with suppress(InvalidTag):
                return aes.decrypt(sealed[_HEADER:_BODY], sealed[_BODY:], context)
        raise Unreadable("A stored value was edited, damaged or moved, and does not open. Restore it from a backup.")

    def _load(self, header: bytes) -> AESGCM:
        if not header.startswith(_VERSION):
            raise Unreadable("A stored value is damaged, or in a newer format. Upgrade, or restore a backup.")
        key_id = key_id_of(header)
        if self._keyring.find(key_id) is None:
            self._keyring.reload()
        if (key := self._keyring.find(key_id)) is None:
            raise UnknownKey(f"A value is sealed under key {key_id}, which the keyring lacks. Add that key.")
        if len(self._by_header) >= _CACHED_SALTS:
            self._by_header.clear()
        aes = self._by_header[header] = _aes(key, header)
        return aes


def _aes(key: Key, header: bytes) -> AESGCM:
    return AESGCM(key.derive(b"seal" + header))
