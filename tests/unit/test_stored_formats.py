"""What users' clusters hold. If one of these fails, upgrading the operator would reload drivers or lose progress."""

import pytest

from api import kinds, labels
from api.v1alpha1.kernel_module import KernelModule
from controller.drivers.history import Revision
from controller.objects.manifests import Builder
from controller.planning import revisions
from controller.snapshot import state
from controller.snapshot.policy import trim_policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Settings, Snapshot
from tests.policies import EVERY_DRIVER_FIELD

NAMES = labels.Names("p", "ns")


def test_hashes_and_shortened_names_never_change():
    revision = Revision(NAMES, KernelModule.model_validate(EVERY_DRIVER_FIELD), "KMM")
    long = labels.Names("gpu.example.com", "kmod-operator")
    found = (revision.name, revision.driver("5.14.0-1").digest, long.id, long.module)
    assert found == ("p-5bcc4130-kmm", "775f76cb7dfa", "gpu-example-com_7c4d38c2", "gpu-example-com-gp-ec78efb1")


def test_a_stored_state_opens_whole():
    text = (
        '{"loader":"KMM","driver":"d","module":"xe","kernel":"6.8.0","version":"v","manual":true,"boot":"b","ready":true,'
        '"proven":true,"vacant":true,"reboots":2,"barred":"d/1","phase":"Draining","since":1.5,"slot":true,"heading":"h",'
        '"detached":true,"staged":true,"left":2.0,"plugin":"dra"}'
    )
    assert state.decode(text).encode() == text
    assert state.decode('{"plugin":"dp","fromALaterRelease":1}') == state.State(plugin="dp")


@pytest.mark.parametrize("text", ["", "[]", "7", '{"ready":"yes"}', '{"phase":"Dancing"}', '{"loader":"KMM"'])
def test_a_damaged_state_is_no_state(text):
    assert state.decode(text) is None


def test_a_stored_revision_opens_whole():
    record = (
        '{"good":false,"attempt":"2.e3b0c4","since":5.0,"failure":["LoadFailed","why"],"upgradePolicy":{"paused":true}}'
    )
    stored = {
        "metadata": {"name": "r", "labels": {labels.POLICY: "p"}, "annotations": {labels.RECORD: record}},
        "revision": 3,
        "data": {"format": 1, "kernelModule": {"image": "r/xe:1"}, "loader": "KMM", "manual": False},
    }
    snapshot = Snapshot(Settings("ns", "agent"), objects={kinds.REVISION: {"r": stored}})
    builder = Builder(trim_policy({"metadata": {"name": "p"}}), snapshot, NAMES)
    history = revisions.load(builder)
    assert (history.latest.failure, history.latest.revision.driver("6.8.0").image) == (
        Problem("LoadFailed", "why"),
        "r/xe:1",
    )
    revisions.store(builder, history)
    (written,) = (child.obj for child in builder.children)
    assert (written["data"], written["metadata"]["annotations"]) == (stored["data"], stored["metadata"]["annotations"])
