import pytest

from persistence.testing.factories import GroupFactory
from tests.helpers import repository

groups, members, comparisons = repository("groups"), repository("members"), repository("comparisons")
floor, holds, tasks, hops = repository("floor"), repository("holds"), repository("tasks"), repository("hops")
invites, join_requests, knocks = repository("invites"), repository("join_requests"), repository("knocks")
listings, doors, sent_knocks = repository("listings"), repository("doors"), repository("sent_knocks")
seen_listings, inbox, outbox = repository("seen_listings"), repository("inbox"), repository("outbox")
audit, events = repository("audit"), repository("events")


@pytest.fixture(autouse=True)
def group(make, true_totals):
    return make(GroupFactory, id="g", settings__name="Team")
