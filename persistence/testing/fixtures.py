"""pytest fixtures. Name them in `conftest.py`: `pytest_plugins = ["persistence.testing.fixtures"]`."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import pytest
from sqlalchemy import URL, Engine
from sqlalchemy.schema import CreateSchema, DropSchema

from persistence.core.clock import random_id
from persistence.core.opening import upgrade
from persistence.dialects import locate, open_database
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
    """An empty store in a SQLite file or a PostgreSQL schema of its own. It ignores the environment."""
    options: dict[str, Any] = {"keyring": Keyring.generate(), "clock": clock} | store_options
    with ExitStack() as stack:
        if (target := options.pop("target", None)) is None:
            target = shutil.copy(_migrated_store_file, tmp_path_factory.mktemp("store") / "gateway.db")
        elif not isinstance(target, Engine) and locate(target).get_backend_name() != "sqlite":
            target = stack.enter_context(_new_schema(locate(target)))
        yield stack.enter_context(Store.open(target, **options))


@contextmanager
def _new_schema(url: URL) -> Iterator[URL]:
    name = f"test_{random_id()}"
    with closing(open_database(url)) as database:
        with database.upgrading() as connection:
            connection.execute(CreateSchema(name))
        try:
            yield url.update_query_dict({"options": f"{url.query.get('options', '')} -csearch_path={name}".strip()})
        finally:
            with database.upgrading() as connection:
                connection.execute(DropSchema(name, cascade=True))
