import os
import subprocess
import sys
import textwrap

from tests.helpers import only_postgres


def run_pytest(folder, tests, **variables):
    (folder / "conftest.py").write_text('pytest_plugins = ["persistence.testing.fixtures"]')
    (folder / "test_app.py").write_text(textwrap.dedent(tests))
    command, env = [sys.executable, "-m", "pytest"], os.environ | variables
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


def test_an_applications_tests_get_a_ready_store(tmp_path):
    tests = """
        from datetime import timedelta
        import pytest
        from persistence import OutboxPolicy

        @pytest.mark.parametrize("again", [False, True])
        def test_each_is_empty_and_goes_by_the_clock(store, clock, again):
            for wait, first in (0, True), (1, False), (1, True):
                clock.advance(timedelta(days=wait))
                assert store.run(lambda uow: uow.dedup.first_seen("k", timedelta(days=2))) == first

        @pytest.mark.parametrize("store_options", [{"outbox": OutboxPolicy(max_attempts=1)}])
        def test_options(store):
            with store.unit_of_work() as uow:
                uow.outbox.enqueue("chat", "x"), uow.outbox.fail(uow.outbox.claim()[0], "no")
                assert uow.outbox.dead_letters().items
    """
    output = run_pytest(tmp_path, tests, PERSISTENCE_URL=str(tmp_path / "production.db"), PERSISTENCE_KEYS="nonsense")
    assert "3 passed" in output and not (tmp_path / "production.db").exists()


@only_postgres
def test_on_postgres_each_has_a_database_of_its_own(tmp_path, db, store, raw):
    store.run(lambda uow: uow.state.next("n"))
    tests = f"""
        import pytest, sqlalchemy
        left_open = []

        @pytest.mark.parametrize("store_options", [{{"target": {db!r}}}] * 2)
        def test_each_is_empty(store):
            left_open.append(sqlalchemy.create_engine(store.url).connect())
            left_open[-1].exec_driver_sql("SELECT * FROM gw_state")
            assert store.run(lambda uow: uow.state.next("n")) == 1
    """
    assert "2 passed" in run_pytest(tmp_path, tests)
    assert store.run(lambda uow: uow.state.next("n")) == 2
    assert raw("SELECT datname FROM pg_database WHERE datname ~ '^test_[0-9a-f]{32}$'") == []
