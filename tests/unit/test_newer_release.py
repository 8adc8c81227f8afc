"""What counts as stored by a newer release, and what as damaged or invalid."""

import json

import pytest

from api import kinds, labels
from controller.objects.context import PlanContext
from controller.planning.revisions import written_by_a_newer_release
from controller.snapshot.clock import Clock
from controller.snapshot.policy import trim_policy
from controller.snapshot.snapshot import Settings, Snapshot
from controller.stored import revisions
from controller.stored.ledger import Ledger

DRIVER = {"image": "r/xe:1"}
NEW_OPERAND = {"spec": {"operands": [{"name": "a", "novelty": 1}]}}


def said(spec=None, data=None, record=None, owner="p"):
    fate = json.loads(revisions.encode_fate(revisions.Fate())[labels.RECORD]) | (record or {})
    stored = {
        "metadata": {"name": "r", "labels": {labels.POLICY: owner}, "annotations": {labels.RECORD: json.dumps(fate)}},
        "revision": 1,
        "data": revisions.encode_data(DRIVER, "KMM", False, {}, {}) | (data or {}),
    }
    snapshot = Snapshot(Settings("ns", "agent"), objects={kinds.REVISION: {"r": stored}})
    context = PlanContext(trim_policy({"metadata": {"name": "p"}, "spec": spec}), snapshot, Clock(0))
    return [problem.message for problem in written_by_a_newer_release(context)]


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ({"spec": {"novelty": 1}}, "novelty"),
        ({"spec": {"kernelModule": DRIVER | {"loader": "Novel"}}}, "kernelModule.loader"),
        ({"data": {"format": 2, "kernelModule": []}}, "format 2"),
        ({"data": {"novelty": 1}}, "novelty"),
        ({"data": {"kernelModule": DRIVER | {"novelty": 1}}}, "novelty"),
        ({"data": {"operands": {"novelty": 1}}}, "novelty"),
        ({"data": {"operands": NEW_OPERAND}}, "operands.0.novelty"),
        ({"data": {"driverOperands": NEW_OPERAND}}, "operands.0.novelty"),
        ({"record": {"novelty": 1}}, "novelty"),
        ({"record": {"upgradePolicy": {"strategy": "Novel"}}}, "strategy"),
    ],
)
def test_what_is_not_known_is_named(stored, named):
    (message,) = said(**stored)
    assert f"does not know {named}." in message


@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"spec": {"kernelModule": {"image": "untagged"}}},
        {"data": {"kernelModule": {"image": 1}}},
        {"record": {"since": "never"}},
        {"data": {"format": 2}, "owner": "another"},
    ],
)
def test_damage_a_typo_and_another_policys_revision_are_not_newer(stored):
    assert said(**stored) == []


def test_every_key_that_this_release_writes_is_known_to_it():
    some = frozenset("a")
    fate = revisions.Fate(
        *(True, some, True, some, "1", 1.0, ("R", "m"), revisions.UpgradePolicy(soak="1s"), ("a",), ("R", "m")),
        *(some, some, some, Ledger(direction="forward"), some, revisions.Asked("KMM", ""), {"u": 1.0}),
        *({"KMM/d/amd64": revisions.Suspect("6.8", "R", "m")}, True, "c"),
    )
    assert all(fate) and revisions.decode_fate(revisions.encode_fate(fate)) == fate
