import pytest

from tests.helpers import repository

peers, blocks, secrets = repository("peers"), repository("blocks"), repository("secrets")
documents, welcomes = repository("documents"), repository("welcomes")


@pytest.fixture(autouse=True)
def true_sizes(store, raw):
    """After the test, each category's counter must be unknown or equal to its rows."""
    yield
    counted = "(SELECT count(*) FROM gw_vault WHERE category = name)"
    assert raw(f"SELECT name, value FROM gw_counters WHERE kind = 'vault' AND value NOT IN (0, {counted})") == []
