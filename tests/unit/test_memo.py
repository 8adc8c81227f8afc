"""What one pass leaves for the next."""

from dataclasses import replace

import pytest

from api import kinds
from controller.objects.context import PlanContext, memoized
from controller.snapshot.clock import Clock
from controller.snapshot.memo import Memo
from controller.snapshot.node import Node
from controller.snapshot.policy import trim_policy
from controller.snapshot.snapshot import Settings, Snapshot

POLICY = trim_policy({"metadata": {"name": "p"}})


@memoized
def seen(context, argument):
    return [argument, context.policy.status, context.snapshot.nodes]


def after(earlier, policy=POLICY, **fields):
    fields = {"settings": Settings("ns", "agent"), "nodes": {"n": Node("n", "6.8.0", "boot", {})}} | fields
    return PlanContext(policy, Snapshot(memo=Memo(earlier and earlier.snapshot.memo), **fields), Clock(0))


def test_a_result_is_kept_through_changes_to_status_and_nodes_which_it_cannot_see():
    result = seen(first := after(None, replace(POLICY, status={"a": 1})), {"x": 1})
    assert result == [{"x": 1}, {}, {}]
    assert seen(after(first, replace(POLICY, status={"a": 2}), nodes={}), {"x": 1}) is result


@pytest.mark.parametrize(
    "change",
    [
        {"policy": trim_policy({"metadata": {"name": "p"}, "spec": {"resourceRegistration": "dp"}})},
        {"policy": replace(POLICY, deleting=True)},
        {"policy": replace(POLICY, annotations={"a": "b"})},
        {"policy": replace(POLICY, uid="another")},
        {"settings": Settings("ns", "another")},
        {"served": {kinds.SCC: True}},
        {"definition_uid": "another"},
    ],
)
def test_it_is_worked_out_again_when_anything_that_it_can_see_has_changed(change):
    result = seen(first := after(None), 1)
    assert seen(after(first, **change), 1) is not result


def test_what_a_pass_does_not_ask_for_is_dropped():
    result = seen(first := after(None), 1)
    assert seen(second := after(first), 2) != result
    assert seen(after(second), 1) is not result
