"""What users' clusters hold. If one of these fails, upgrading the operator would reload drivers or lose progress."""

import dataclasses
import json
from pathlib import Path

import pytest

from api import kinds, labels
from api.v1alpha1.kernel_module import KernelModule
from controller.drivers.revision import Revision
from controller.node.step import HANDLERS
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
# What that release wrote in the scenarios of tests/upgrade. It is a record, so never edit it to make a test pass.
FORMAT_2 = json.loads(Path(__file__).with_name("stored_by_b1d79ac.json").read_text())


def written_of(context, history):
    return [revisions.revision_object(context, record).obj for record in history.records]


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
    assert json.loads(encode(decode(text))).items() >= without(json.loads(text), "slot").items()
    assert decode(encode(decode(text))) == decode(text)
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


@pytest.mark.parametrize("kind", [each for each in phases.members(phases.Phase) if each is not phases.Unknown])
def test_every_phase_has_a_handler_and_opens_as_it_was_stored(kind):
    examples = {str: "a", bool: True, float: 2.0, tuple[str, ...]: ("a",)}
    phase = kind(*(examples[each.type] for each in dataclasses.fields(kind)))
    driver = AssignedDriver("" if kind is phases.Unmanaged else "KMM", ever_loaded=kind is not phases.Loading)
    state = NodeState(phase, driver=driver, change=Change())
    assert kind in HANDLERS and decode(encode(state)) == state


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
        '"ownFault":true,"excused":true,"failure":["NodeLost","why","r",true,true,"KMM/d/amd64"],"offeredByName":{"a/b":2},'
        '"exemption":"Lost"},"watch":[9.0,"b",true,false,3.0,true,true],"offered":{"a/b":3},'
        '"offeredUnnamed":{"c/d":1},"returning":["why",0.0,4.0]}'
    )
    state = decode(text)
    assert (state.change.exemption, encode(state)) == (Exemption.LOST, text)
    assert state.watch == Watch(
        9.0, "b", was_changed=True, is_first=False, faltering_since=3.0, is_excused=True, lacks_devices=True
    )
    assert decode(text.replace("3.0,true,true", "3.0,true")).watch == state.watch._replace(lacks_devices=False)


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
    (written,) = written_of(context, history)
    assert (written["data"], written["metadata"]["annotations"]) == (stored["data"], stored["metadata"]["annotations"])


def test_a_revision_with_operands_and_a_ledger_opens_whole():
    entry = '["u1","n1","KMM/d",["driver 6.8.0 KMM/d"],true,false,"NodeLost","why"]'
    record = (
        '{"good":true,"attempt":"2.e3b0c4","since":5.0,"failure":[],"upgradePolicy":{"soak":"5m"},'
        '"suspects":{"KMM/f/amd64":["6.8.0","NodeLost","why"]},'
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
    (written,) = written_of(context, history)
    assert (written["data"], written["metadata"]["annotations"]) == (stored["data"], stored["metadata"]["annotations"])
    assert written["metadata"]["name"] == "p-44136fa3-in-tree-b579d5c7"


def test_the_ledger_of_the_largest_fleet_fits_in_an_annotation():
    entries = {
        f"{n:08}": Entry(
            f"{n}".ljust(63, "n"), "KMM/d", ("driver 6.8.0 KMM/d",), False, False, "LoadFailed", f"{n:1000}"
        )
        for n in range(5000)
    }
    failed = {(uid, entry.key): entry for uid, entry in entries.items()}
    stored = ledger.encode(Ledger("forward", entries, failed, frozenset(f"c{n:07}" for n in range(5000))))
    assert len(json.dumps(stored)) < 256 * 1024
    assert ledger.decode(stored).failed.keys() == failed.keys() and ledger.encode(ledger.decode(stored)) == stored


@pytest.mark.parametrize("name", FORMAT_2["states"])
def test_a_state_of_format_2_keeps_its_phase_its_taint_its_place_and_its_fields(name):
    stored = FORMAT_2["states"][name]
    state = decode(json.dumps(stored))
    assert state.phase.name == name.split()[0]
    assert (state.is_tainted, state.holds_a_place) == ("slot" in stored, "change" in stored)

    # Devices are stored otherwise now, and "slot" follows from the change.
    written = json.loads(encode(state))
    assert decode(encode(state)) == state
    assert without(written, "offered", "change") == without(stored, "devices", "change", "slot")
    assert without(written.get("change", {}), "offeredByName") == without(stored.get("change", {}), "offered")


def without(stored, *keys):
    return {key: value for key, value in stored.items() if key not in keys}


@pytest.mark.parametrize(
    ("name", "at_rest", "in_the_change"),
    [
        ("Serving with dp", (("gpu.intel.com/xe", 1),), None),
        ("Serving with dra that KMM runs", (("gpu.intel.com", 1),), None),
        ("Stopping", (("gpu.intel.com", 1),), (("gpu.intel.com", 2),)),
        ("Verifying", (("gpu.intel.com/xe", 1),), (("gpu.intel.com/xe", 4),)),
        ("Testing", (), ()),
    ],
)
def test_the_devices_of_format_2_get_their_names(name, at_rest, in_the_change):
    state = decode(json.dumps(FORMAT_2["states"][name]))
    assert (state.offered, state.change and state.change.offered) == (at_rest, in_the_change)


def history_of_format_2(name):
    stored = FORMAT_2["revisions"][name]
    objects = {kinds.REVISION: {each["metadata"]["name"]: each for each in stored}}
    policy = trim_policy({"metadata": {"name": stored[0]["metadata"]["labels"][labels.POLICY]}})
    context = PlanContext(policy, Snapshot(Settings("ns", "agent"), objects=objects), Clock(0))
    return context, revisions.load_history(context)[0]


@pytest.mark.parametrize("name", FORMAT_2["revisions"])
def test_the_revisions_of_format_2_are_written_back_as_they_were(name):
    def parts(obj):
        return obj["metadata"]["name"], obj["metadata"]["annotations"], obj["revision"], obj["data"]

    written = written_of(*history_of_format_2(name))
    assert list(map(parts, written)) == list(map(parts, FORMAT_2["revisions"][name]))


def test_a_good_revision_of_format_2_gives_the_driver_that_its_nodes_have_and_lists_no_builds():
    good, node = history_of_format_2("dp")[1].last_good, FORMAT_2["states"]["Serving with dp"]
    assert good.revision.driver(node["kernel"]).digest == node["driver"]
    # None, and not empty, has them worked out from the nodes.
    assert good.fate.good_builds is None


def test_a_ledger_of_format_2_keeps_its_proof_and_its_losses():
    assert history_of_format_2("past its canary")[1].latest.fate.ledger == Ledger(
        "forward", changed=("86ba4c5c",), proven=frozenset({"KMM/572bf313e3d4/amd64"})
    )
    (entry,) = history_of_format_2("lost canary")[1].latest.fate.ledger.failed.values()
    assert (entry.node, entry.key, entry.reason) == ("f43-000", "DaemonSet/38dc8b71b2f6/amd64", "NodeLost")
    assert (entry.is_canary, entry.is_first_install, entry.is_loss, entry.was_given) == (True, False, True, True)
