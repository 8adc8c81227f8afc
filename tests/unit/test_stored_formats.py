"""What users' clusters hold. If one of these fails, upgrading the operator would reload drivers or lose progress."""

import json

import pytest

from api import kinds, labels
from api.v1alpha1.kernel_module import KernelModule
from controller.drivers.revision import Revision
from controller.objects.context import PlanContext
from controller.planning import revisions
from controller.snapshot.clock import Clock
from controller.snapshot.policy import trim_policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Settings, Snapshot
from controller.stored import ledger, phases
from controller.stored.ledger import Entry, Ledger
from controller.stored.state import AssignedDriver, Change, Exemption, Failure, NodeState, RolloutId, SetAside, Watch
from controller.stored.state_format import decode, encode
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
        '"staged":true,"left":2.0,"plugin":"dra"}'
    )
    driver = AssignedDriver("KMM", "d", "xe", "6.8.0", "v", True, "b", loaded=True, ever_loaded=True, reboots=2)
    assert decode(text) == NodeState(
        phase=phases.Draining("h"),
        since=1.5,
        driver=driver,
        operands="dra",
        change=Change(boot="b", previous=driver),
        no_consumers=True,
        quarantined="d/1",
        staged=True,
        unselected_since=2.0,
    )
    assert json.loads(encode(decode(text))).items() >= json.loads(text).items()
    assert decode('{"plugin":"dp","fromALaterRelease":1}') == NodeState(phases.Serving(), operands="dp")


@pytest.mark.parametrize(
    ("stored", "phase"),
    [
        ({"vacant": True}, phases.Unmanaged()),
        ({"loader": "KMM"}, phases.Serving()),
        ({"phase": "Stopping"}, phases.Stopping(changes_driver=False)),
        ({"phase": "Stopping", "detached": True}, phases.Stopping(changes_driver=True)),
        ({"phase": "Unloading"}, phases.Unloading()),
        ({"phase": "Restoring"}, phases.Restoring()),
        ({"phase": "Loading"}, phases.Loading()),
        ({"phase": "Loading", "proven": True}, phases.Reloading()),
        ({"phase": "Draining", "step": "Inheriting"}, phases.Inheriting()),
        ({"phase": "Stopping", "step": "Probing"}, phases.Probing()),
        ({"phase": "Loading", "step": "Verifying"}, phases.Verifying()),
        ({"phase": "Loading", "step": "Failed"}, phases.Failed()),
        ({"phase": "Draining", "step": "Unstacking", "waitingTo": "d"}, phases.Unstacking("d")),
        ({"phase": "Unloading", "step": "Suspended", "awaitsReboot": True}, phases.Suspended(awaits_reboot=True)),
        ({"step": "Soaking", "faltering": 2.0}, phases.Soaking(2.0)),
    ],
)
def test_each_phase_has_its_stored_form(stored, phase):
    state = decode(json.dumps(stored))
    assert state.phase == phase and json.loads(encode(state)).items() >= stored.items()


def test_a_change_opens_whole():
    text = (
        '{"loader":"DaemonSet","driver":"new","phase":"Loading","step":"Failed","stoppedPlugin":"dp","delegated":true,'
        '"move":"FAILED","slot":true,"change":{"out":true,"evicts":true,"disrupted":true,"boot":"b","inherited":true,'
        '"offeredBy":"dp","offered":4,"offeredUnder":"u","operands":"c","previous":{"loader":"KMM","driver":"old"},'
        '"failure":["NodeLost","why","r",true]},"setAside":["k","ModuleInUse","how"]}'
    )
    state, failure = decode(text), Failure("NodeLost", "why", RolloutId("r"), True)
    before = {
        "previous": AssignedDriver("KMM", "old"),
        "offered_by": "dp",
        "offered": (("gpu.intel.com/xe", 4),),
        "offered_under": "u",
    }
    assert state.change == Change(
        disrupted=True, boot="b", inherited=True, operand_config="c", failure=failure, **before
    )
    assert (state.set_aside, decode(encode(state))) == (SetAside("k", "ModuleInUse", "how"), state)
    assert decode('{"plugin":"dra","devices":true}').offered == (("gpu.intel.com", 1),)


def test_an_exemption_and_a_watch_open_whole():
    text = (
        '{"loader":"DaemonSet","phase":"Loading","step":"Failed","change":{"disrupted":true,"hadFault":true,'
        '"ownFault":true,"excused":true,"failure":["NodeLost","why","r",true,true],"offeredByName":{"a/b":2},'
        '"exemption":"Lost"},"watch":[9.0,"b",true,false],"offered":{"a/b":3},"returning":["why",0.0,4.0]}'
    )
    state = decode(text)
    assert (state.change.exemption, state.watch, encode(state)) == (Exemption.LOST, Watch(9.0, "b", True, False), text)


@pytest.mark.parametrize(
    "stored",
    [{"phase": "Dancing", "slot": True}, {"step": "Dancing"}, {"phase": "Dancing", "loader": "Other", "plugin": "x"}],
)
def test_a_phase_from_another_release_holds_a_place_in_the_budget(stored):
    state = decode(json.dumps(stored))
    assert isinstance(state.phase, phases.Unknown) and state.change.takes_node_out


@pytest.mark.parametrize("text", ["", "[]", "7", '{"ready":"yes"}', '{"loader":"Other"}', '{"loader":"KMM"'])
def test_a_damaged_state_is_no_state(text):
    assert decode(text) is None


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
    context = PlanContext(trim_policy({"metadata": {"name": "p"}}), snapshot, Clock(0))
    history, _ = revisions.load_history(context)
    assert (history.latest.failure, history.latest.revision.driver("6.8.0").image) == (
        Problem("LoadFailed", "why"),
        "r/xe:1",
    )
    (written,) = (child.obj for child in revisions.history_objects(context, history))
    assert (written["data"], written["metadata"]["annotations"]) == (stored["data"], stored["metadata"]["annotations"])


def test_a_revision_with_operands_and_a_ledger_opens_whole():
    entry = '["u1","n1","KMM/d",["driver 6.8.0 KMM/d"],true,false,"NodeLost","why"]'
    record = (
        '{"good":true,"attempt":"2.e3b0c4","since":5.0,"failure":[],"upgradePolicy":{"soak":"5m"},'
        '"culprits":["operands c"],"untried":["KMM/e"],"ledger":{"direction":"forward",'
        f'"changing":[{entry}],"failed":[{entry}],"changed":"u2 u3","proven":["KMM/d"]}},'
        '"displaces":true,"adoptedOperands":"c"}'
    )
    operands = {"spec": {"resourceRegistration": "dp", "dp": {"plugin": "r/p:1"}}, "outside": "", "delegated": True}
    stored = {
        "metadata": {"name": "r", "labels": {labels.POLICY: "p"}, "annotations": {labels.RECORD: record}},
        "revision": 3,
        "data": {"format": 1, "kernelModule": {}, "loader": "", "manual": False, "operands": operands},
    }
    snapshot = Snapshot(Settings("ns", "agent"), objects={kinds.REVISION: {"r": stored}})
    context = PlanContext(trim_policy({"metadata": {"name": "p"}}), snapshot, Clock(0))
    history, _ = revisions.load_history(context)
    (written,) = (child.obj for child in revisions.history_objects(context, history))
    assert (written["data"], written["metadata"]["annotations"]) == (stored["data"], stored["metadata"]["annotations"])
    assert written["metadata"]["name"] == "p-44136fa3-in-tree-b579d5c7"


def test_the_ledger_of_the_largest_fleet_fits_in_an_annotation():
    entries = {
        f"{n:08}": Entry(
            f"{n}".ljust(63, "n"), "KMM/d", ("driver 6.8.0 KMM/d",), False, False, "LoadFailed", f"{n:1000}"
        )
        for n in range(5000)
    }
    stored = ledger.encode(Ledger("forward", entries, entries, frozenset(f"c{n:07}" for n in range(5000))))
    assert len(json.dumps(stored)) < 256 * 1024
    assert ledger.decode(stored).failed.keys() == entries.keys() and ledger.encode(ledger.decode(stored)) == stored
