from functools import partial

import pytest

from persistence import BindingDefaults, Feedback, errors
from persistence.testing.factories import DefaultRuleFactory, ProjectFactory, TurnSettingsFactory
from tests.helpers import CHAT, GROUP, everything, ids


@pytest.fixture
def rule(make):
    return partial(make, DefaultRuleFactory, app="bot1", project=make(ProjectFactory, alias="p"))


def test_the_chats_rule_wins_and_then_the_first_match_in_any_case(defaults, rule):
    street, percent, any_e = rule(name_contains="STRASSE"), rule(name_contains="%"), rule(name_contains="e")
    rule(name_contains="x", app="bot2")
    names = "Hauptstraße", "100%", "TEAM", "x", "", None
    assert [defaults.resolve(GROUP, name) for name in names] == [street, percent, any_e, None, None, None]
    assert defaults.resolve(CHAT, "Peter") is None
    own = rule(chat=GROUP.chat, settings=TurnSettingsFactory(), feedback=Feedback(progress_card=True))
    assert defaults.resolve(GROUP.replace(kind="topic", topic=1), "Hauptstraße") == own == defaults.get(own.id)
    assert own.default.feedback.progress_card and own.default.settings


def test_a_chat_has_one_rule_and_a_stale_editor_cannot_reach_its_successor(defaults, rule, make):
    first, other = rule(chat=1), BindingDefaults(project=make(ProjectFactory).alias)
    with pytest.raises(errors.Conflict):
        rule(chat=1)
    assert defaults.update(first.id, first.default, expected_revision=1) == first
    assert defaults.update(first.id, other, expected_revision=1).revision == 2
    for stale in (partial(defaults.update, default=other), defaults.delete):
        with pytest.raises(errors.RevisionConflict):
            stale(first.id, expected_revision=1)
    with pytest.raises(errors.NotFound):
        defaults.update(first.id, BindingDefaults(project="none"), expected_revision=2)
    with pytest.raises(errors.InvalidInput):
        defaults.update(first.id, other, name_contains="x", expected_revision=2)
    defaults.delete(first.id, expected_revision=2)
    kept = [rule(chat=chat) for chat in (1, 2, 3)]
    with pytest.raises(errors.NotFound):
        defaults.update(first.id, other, expected_revision=1)
    assert everything(partial(defaults.chat_rules, "bot1")) == kept


def test_the_order_has_its_own_revision_and_takes_a_whole_permutation(defaults, rule):
    assert defaults.name_rules("bot1").revision == 0
    a, b, c = (rule(name_contains=text) for text in "abc")
    for wrong in ([a, b], [a, b, b], [a, b, c, c], [a, b, rule(chat=1)]):
        with pytest.raises(errors.InvalidInput):
            defaults.reorder("bot1", ids(wrong), expected_revision=3)
    assert defaults.reorder("bot1", ids([a, b, c]), expected_revision=3).revision == 3
    order = defaults.reorder("bot1", ids([c, a, b]), expected_revision=3)
    assert (order.items, order.revision, defaults.resolve(GROUP, "abc")) == ([c, a, b], 4, c)
    b = defaults.update(b.id, b.default, name_contains="z", expected_revision=1)
    assert (defaults.resolve(GROUP, "z"), b.revision, defaults.name_rules("bot1").revision) == (b, 2, 4)
    defaults.delete(a.id, expected_revision=1)
    with pytest.raises(errors.RevisionConflict):
        defaults.reorder("bot1", ids([b, c]), expected_revision=4)
    last = rule()
    assert defaults.name_rules("bot1").items == [c, b, last]


def test_an_app_has_at_most_200_rules_on_names(store, rule):
    store.run(lambda uow: DefaultRuleFactory.create_batch(200, uow=uow, app="bot1", project="p"))
    with pytest.raises(errors.LimitExceeded):
        rule()
    assert rule(app="bot2") and rule(chat=1)


def test_a_damaged_rule_is_not_passed_over_in_silence(defaults, rule, raw):
    damaged, good = rule(name_contains="a"), rule(name_contains="b")
    raw("UPDATE gw_defaults SET name_contains = (SELECT name_contains FROM gw_defaults WHERE position = 2)")
    with pytest.raises(errors.Unreadable):
        defaults.resolve(GROUP, "ab")
    assert [one.name_contains for one in defaults.name_rules("bot1").items] == [None, "b"]
    defaults.delete(damaged.id, expected_revision=1)
    assert defaults.resolve(GROUP, "ab") == good
