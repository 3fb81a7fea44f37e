"""pytest fixtures. Name them in `conftest.py`: `pytest_plugins = ["persistence.testing.fixtures"]`."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from persistence.core.opening import upgrade
from persistence.sealing.keyring import Keyring
from persistence.store import Store
from persistence.testing import Clock


@pytest.fixture
def clock() -> Clock:
    """The store's clock. It stands still until the test moves it."""
    return Clock()


@pytest.fixture
def store_options() -> dict[str, Any]:
    """Override it to give `Store.open` your policies, or a `target` of your own."""
    return {}


@pytest.fixture(scope="session")
def _migrated_store_file(tmp_path_factory: pytest.TempPathFactory) -> Path:
    upgrade(path := tmp_path_factory.mktemp("persistence") / "empty.db", keyring=Keyring.generate())
    return path


@pytest.fixture
def store(
    _migrated_store_file: Path, tmp_path_factory: pytest.TempPathFactory, clock: Clock, store_options: dict[str, Any]
) -> Iterator[Store]:
    """An empty store in a SQLite file of its own. It never touches the database or the keys in the environment."""
    target = shutil.copy(_migrated_store_file, tmp_path_factory.mktemp("store") / "gateway.db")
    options: dict[str, Any] = {"target": target, "keyring": Keyring.generate(), "clock": clock} | store_options
    with Store.open(**options) as opened:
        yield opened
