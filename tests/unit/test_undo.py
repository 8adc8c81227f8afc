"""Which revision an undo goes to, and the patch that puts it back. The revisions are the simulated operator's."""

import pytest

from api import kinds, labels
from api.v1alpha1.spec import Spec
from controller.cli import history
from controller.cli.revisions import Revisions, merge_patch
from controller.objects.context import PlanContext
from controller.planning.revisions import load_history
from controller.snapshot.clock import Clock
from controller.snapshot.snapshot import Settings, Snapshot
from tests.simulation.cases import NAMES, fleet, image, run, spec

PAUSED = {"upgradePolicy": {"paused": True}}
# As release 0.1.0 stored them: with no operands, and nothing of what the spec asked for.
RELEASED = {
    "metadata": {
        "name": "old",
        "labels": {labels.POLICY: "p"},
        "annotations": {
            labels.RECORD: '{"good":true,"attempt":"1.e3b0c4","since":5.0,"failure":[],"upgradePolicy":{}}'
        },
    },
    "revision": 0,
    "data": {"format": 1, "kernelModule": {"image": image("0")}, "loader": "DaemonSet", "manual": False},
}


def after(*specs, further=(), unseen=None):
    world, _ = fleet(1)
    for each in specs:
        world.set_spec(each)
        run(world)
    if unseen:
        world.set_spec(unseen)
    settings, policy = Settings(NAMES.namespace, "agent"), world.policies["p"]
    stored = world.objects[kinds.REVISION] | {each["metadata"]["name"]: each for each in further}
    snapshot = Snapshot(settings, objects={kinds.REVISION: stored})
    found, _ = load_history(PlanContext(policy, snapshot, Clock(0)))
    return Revisions(policy.spec.dump(), found, snapshot, policy)


def undone(revisions):
    restored = revisions.spec_with(revisions.previous)
    Spec.model_validate(restored)
    return merge_patch(revisions.spec, restored)


def to_image(tag):
    return {"kernelModule": {"image": image(tag)}}


@pytest.mark.parametrize(
    ("before", "now", "patch"),
    [
        (
            spec("1"),
            spec("2", parameters=["a=1"], serviceAccountName="mine", **PAUSED) | {"tolerations": [{"key": "a"}]},
            {"kernelModule": {"image": image("1"), "parameters": None}},
        ),
        (spec("1", "Auto"), spec("2", "Auto"), to_image("1")),
        (spec("1", "Auto"), spec("1", "DaemonSet"), {"kernelModule": {"loader": None}}),
        (spec("1", "KMM"), spec("1", "DaemonSet"), {"kernelModule": {"loader": "KMM"}}),
        (spec("1"), spec("1") | {"dp": {"plugin": "r/p:2", "levelzero": "r/l:1"}}, {"dp": {"plugin": None}}),
        (spec("1") | {"logLevel": 2}, spec("2") | {"logLevel": 2}, to_image("1")),
        (spec("1"), spec("1") | {"logLevel": 3}, {"logLevel": None}),
        (spec("1") | {"logLevel": 2}, spec("1"), {"dp": {"logLevel": 2}}),
        (spec("1"), spec("1") | {"resourceMonitoring": True}, {"resourceMonitoring": None}),
        (spec("1", plugin=None), spec("1"), {"resourceRegistration": None}),
        (spec("1", "KMM") | {"operandsManagedBy": "KMM"}, spec("1", "KMM"), {"operandsManagedBy": "KMM"}),
        ({"resourceRegistration": "dp"}, spec("1", **PAUSED), {"kernelModule": None, **PAUSED}),
        (
            spec("1"),
            {"resourceRegistration": "dp", **PAUSED},
            {"kernelModule": spec("1", **PAUSED)["kernelModule"], "upgradePolicy": None},
        ),
    ],
)
def test_an_undo_changes_what_the_revisions_differ_in_and_no_more(before, now, patch):
    assert undone(after(before, now)) == patch


@pytest.mark.parametrize(
    ("tags", "goes_to"),
    [("1 2 3", "2"), ("1 2 1", "2"), ("1 2 broken", "2"), ("1 broken broken.2", "1"), ("1 broken 3", "1")],
)
def test_an_undo_goes_to_the_newest_other_revision_that_has_not_failed(tags, goes_to):
    assert undone(after(*map(spec, tags.split()))) == to_image(goes_to)


def test_an_edit_that_has_no_revision_yet_is_undone_to_the_latest():
    revisions = after(spec("1"), spec("2"), unseen=spec("3"))
    assert revisions.current is None and undone(revisions) == to_image("2")


def test_a_released_revision_is_listed_and_takes_no_operand_away():
    revisions = after(spec("1"), further=[RELEASED])
    old, new = history.rows(revisions)
    assert (old["fate"], old["since"], new["current"]) == ("Good", "1970-01-01T00:00:05Z", True)
    assert new["changes"] == [{"field": "kernelModule.image", "from": image("0"), "to": image("1")}]
    assert undone(revisions) == to_image("0")
