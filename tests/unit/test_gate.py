"""The gate's properties, for any accounts and any order of asking."""

from hypothesis import given, settings
from hypothesis import strategies as st

from controller.rollout.gate import Account, Gate
from controller.snapshot.problem import Problem
from controller.stored.state import Exemption

NODES = "abcdefgh"
AILS = Problem("OperandFailed", "")
quick = settings(max_examples=200, derandomize=True, database=None, deadline=None)
some_nodes = st.frozensets(st.sampled_from(NODES), max_size=3)
requests = st.lists(st.tuples(st.sampled_from(NODES), st.booleans()), max_size=12)


@st.composite
def accounts(draw):
    """The first is that of the policy which asks, and serves every node."""
    found = []
    for number in range(draw(st.integers(1, 3))):
        served = frozenset(NODES) - (draw(some_nodes) if number else set())
        places = draw(some_nodes) & served
        ailing = dict.fromkeys(draw(some_nodes) & served - places, AILS)
        found.append(Account(f"p{number}", draw(st.integers(1, 6)), served, places, ailing, draw(st.integers(0, 1))))
    return found


def before(policies):
    places = {name for each in policies for name in each.places}
    return places, {name for each in policies for name in each.ailing} - places


@quick
@given(accounts(), requests)
def test_a_node_gets_a_place_just_when_each_policy_that_serves_it_has_room(policies, asked):
    gate, (places, ailing) = Gate(policies[0], policies[1:]), before(policies)
    for name, is_healthy in asked:
        out = places | ailing if is_healthy and name not in ailing else places
        has_room = all(len(out & each.served) + each.vanished < each.limit for each in policies if name in each.served)
        is_granted = gate.grant(name, is_healthy=is_healthy) is not None
        assert is_granted == (name in places or has_room)
        if is_granted:
            places, ailing = places | {name}, ailing - {name}


@quick
@given(accounts(), requests)
def test_no_order_of_asking_takes_a_policy_past_its_limit(policies, asked):
    gate, (places, _) = Gate(policies[0], policies[1:]), before(policies)
    granted = {name for name, is_healthy in asked if gate.grant(name, is_healthy=is_healthy) is not None}
    for each in policies:
        if (granted - places) & each.served:
            assert len((granted | places) & each.served) + each.vanished <= each.limit


@quick
@given(accounts(), st.sampled_from(NODES))
def test_an_exemption_always_lets_a_node_in_and_is_stored_only_where_there_was_no_room(policies, name):
    has_room = Gate(policies[0], policies[1:]).grant(name, is_healthy=True) is not None
    place = Gate(policies[0], policies[1:]).grant(name, is_healthy=True, exemption=Exemption.RECREATE)
    assert place.exemption is (Exemption.NONE if has_room else Exemption.RECREATE)


def test_the_worked_example():
    gate = Gate(Account("p", 2, frozenset(NODES), {"a"}, dict.fromkeys("bc", AILS)), [])
    assert [gate.grant(name, is_healthy=True) is not None for name in "dabcd"] == [False, True, True, False, False]
