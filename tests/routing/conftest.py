import pytest

from tests.helpers import Each


@pytest.fixture
def make(store):
    """`make(BindingFactory, ...)` stores a record in a unit of its own."""
    return lambda factory, **fields: store.run(lambda uow: factory(uow=uow, **fields))


def _repository(name):
    return pytest.fixture(name=name)(lambda store: Each(store, name))


scenes, routes, accounts, projects, bindings, side_topics, defaults, plans, runs = map(
    _repository, ("scenes", "routes", "accounts", "projects", "bindings", "side_topics", "defaults", "plans", "runs")
)
