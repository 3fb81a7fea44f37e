import hmac

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from persistence import errors
from persistence.sealing import cipher


def test_the_format_is_as_documented(keyring):
    key = keyring.primary
    sealed = cipher.Sealer(key).seal(b"text", b"place")
    assert sealed[:5] == b"\x01" + hmac.digest(key.secret, b"id", "sha256")[:4]
    aes = AESGCM(hmac.digest(key.secret, b"seal" + sealed[:17], "sha256"))
    assert aes.decrypt(sealed[17:29], sealed[29:], b"place") == b"text"


def test_no_edit_and_no_cut_opens(keyring):
    sealed, opener = cipher.Sealer(keyring.primary).seal(b"text", b"place"), cipher.Opener(keyring)
    for n in range(len(sealed)):
        for damaged in (sealed[:n], sealed[:n] + bytes([sealed[n] ^ 1]) + sealed[n + 1 :]):
            with pytest.raises((errors.Unreadable, cipher.UnknownKey)):
                opener.open(damaged, b"place")


def test_each_aes_key_seals_a_bounded_number_of_values_with_distinct_nonces(keyring, monkeypatch):
    monkeypatch.setattr(cipher, "VALUES_PER_SALT", 10)
    monkeypatch.setattr(cipher, "time_ns", lambda: 0)
    sealer, opener = cipher.Sealer(keyring.primary), cipher.Opener(keyring)
    values = [sealer.seal(b"text", b"") for _ in range(50)]
    assert (len({value[:17] for value in values}), len({value[:29] for value in values})) == (5, 50)
    assert {opener.open(value, b"") for value in values} == {b"text"}
