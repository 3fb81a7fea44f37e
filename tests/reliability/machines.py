"""What the state machines share."""

from contextlib import nullcontext
from itertools import count

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from persistence import ops


def explore(machine, store, clock):
    """All examples share the store, each under a name of its own. `--hypothesis-profile=long` runs many more."""
    names = count()
    budget = settings(max_examples=settings().max_examples // 5, stateful_step_count=50)
    run_state_machine_as_test(lambda: machine(store, clock, f"example{next(names)}"), settings=budget)
    assert ops.check(store, deep=True).findings == []


def refused(error):
    """Expects this error, or with None that there is none."""
    return pytest.raises(error) if error else nullcontext()
