import os
import subprocess
import sys
import textwrap


def test_an_applications_tests_get_a_ready_store(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["persistence.testing.fixtures"]')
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
    (tmp_path / "test_app.py").write_text(textwrap.dedent(tests))
    env = os.environ | {"PERSISTENCE_URL": str(tmp_path / "production.db"), "PERSISTENCE_KEYS": "nonsense"}
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "3 passed" in done.stdout and not (tmp_path / "production.db").exists()
