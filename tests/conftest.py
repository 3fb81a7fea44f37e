import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from sqlalchemy import create_engine, make_url, text

from persistence import Keyring, Store, prepare_engine, upgrade
from persistence.testing import Clock
from tests import app, cluster
from tests.helpers import Raw, engine_url

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    if not cluster.available():
        terminalreporter.write_line(
            f"SKIPPED every PostgreSQL test: install PostgreSQL's server, or set {cluster.VARIABLE}.", yellow=True
        )


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("PERSISTENCE_URL", "PERSISTENCE_KEYS", "PERSISTENCE_KEY_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def server():
    if not cluster.available():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    with cluster.server("fsync = off\ndeadlock_timeout = 100ms") as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    upgrade(path := tmp_path_factory.mktemp("template") / "gateway.db")
    return path


@pytest.fixture(scope="session")
def migrated_database(server):
    with server.database() as url:
        upgrade(url)
        yield make_url(url).database


@pytest.fixture
def db(kind, request, tmp_path):
    """The path or URL of an empty database. For a test with a `store` it has the schema, which is quicker to copy."""
    migrated = "store" in request.fixturenames
    if kind == "sqlite":
        if migrated:
            shutil.copy(request.getfixturevalue("migrated_file"), tmp_path)
        yield str(tmp_path / "gateway.db")
    else:
        template = f"TEMPLATE {request.getfixturevalue('migrated_database')}" if migrated else ""
        with request.getfixturevalue("server").database(template) as url:
            yield url


@pytest.fixture
def keyring():
    return Keyring.generate()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_store(db, keyring, clock):
    """Opens stores on the test's database, by default with its keyring and a clock that stands still."""
    with ExitStack() as stack:

        def open_(target=db, **options):
            return stack.enter_context(Store.open(target, **{"keyring": keyring, "clock": clock, **options}))

        yield open_


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def make(store):
    """`make(BindingFactory, ...)` stores a record in a unit of its own."""
    return lambda factory, **fields: store.run(lambda uow: factory(uow=uow, **fields))


@pytest.fixture
def engine(db):
    """The application's own engine."""
    engine = create_engine(engine_url(db))
    prepare_engine(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def raw(engine):
    return Raw(engine)


@pytest.fixture
def app_tables(store, engine):
    app.Base.metadata.create_all(engine)


@pytest.fixture
def true_totals(engine):
    """After the test, every lane's running totals must equal its rows."""
    yield
    with engine.connect() as connection:
        wrong = connection.execute(
            text("""
            SELECT name FROM gw_lanes l WHERE
                depth <> (SELECT count(*) FROM gw_messages WHERE lane_id = l.id AND state = 'queued')
                OR outside <> (SELECT count(*) FROM gw_messages WHERE lane_id = l.id AND state <> 'queued')
                OR size <> (SELECT coalesce(sum(m.size), 0) FROM gw_messages m WHERE lane_id = l.id)
                OR EXISTS (SELECT 1 FROM gw_messages WHERE lane_id = l.id AND state = 'queued'
                           AND (seq < l.head OR seq > l.tail))
            """)
        ).all()
    assert wrong == []


@pytest.fixture
def command(tmp_path):
    def run(*arguments, env=None):
        line = [sys.executable, "-m", "persistence", *map(str, arguments)]
        return subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run
