"""Hand edits, an operator that is killed or upgraded, and nodes that come and go."""

import re
import threading

import pytest

from api import kinds
from hack.lab.lab import NAMESPACE
from hack.lab.process import wait_for
from hack.lab.proxy import Fault
from tests.faults.trial import Trial
from tests.fleet import image


def test_deleted_children_edited_labels_and_garbled_reports(lab, fleets):
    trial = Trial(lab, fleets)
    children = (kinds.DAEMON_SET, kinds.SERVICE_ACCOUNT, kinds.REVISION)
    garbled, before = [trial.moving[0].machines[1], trial.still[0].machines[0]], []
    for machine, report in zip(garbled, ('{"bootID": "trunc', "Traceback (most recent call last)"), strict=True):
        machine.garble = report
    trial.begin()
    for fleet in trial.still + trial.moving:
        for path in [kind.path(NAMESPACE, o["metadata"]["name"]) for kind in children for o in fleet.objects(kind)]:
            fleet.client.delete(path)
            before += [path] * (fleet in trial.still)
        fleet.patch_node(fleet.machines[0], {fleet.names.load: None})
    trial.finish()
    wait_for(lambda: all(map(lab.client.get, before)) and not any(machine.garble for machine in garbled))
    wait_for(lambda: trial.still[0].names.load in trial.still[0].labels(garbled[1]))
    trial.finish()


@pytest.mark.parametrize("label", ["kmm", "kmm_version"])
def test_kmm_unloads_a_node_whose_label_is_removed_and_we_report_it_and_recover(idle_lab, fleets, label):
    operator, fleet = idle_lab.start_operator(), fleets(idle_lab, "KMM")
    victim, _ = fleet.start(2)
    operator.stop()
    fleet.patch_node(victim, {getattr(fleet.names, label): None})
    fleet.wait_images(None, "v1")
    operator.start()
    assert fleet.events("DriftRepaired") == [f"Node {victim.name}: label {getattr(fleet.names, label)}"]
    fleet.wait_images("v1", "v1"), fleet.wait_ready()
    assert (fleet.journals(), fleet.dropped) == ([["load v1", "unload v1", "load v1"], ["load v1"]], [victim.name])


@pytest.mark.parametrize("label", ["kmm", "kmm_version"])
def test_a_label_removed_in_mid_rollout_reloads_that_node_alone(idle_lab, fleets, label):
    operator, fleet = idle_lab.start_operator(), fleets(idle_lab, "KMM")
    victim, draining = fleet.start(2)
    fleet.workload(draining)
    budget = fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(draining))
    operator.stop()
    fleet.patch_node(victim, {getattr(fleet.names, label): None})
    fleet.wait_images(None, "v1")
    operator.start()
    assert fleet.events("DriftRepaired") == [f"Node {victim.name}: label {getattr(fleet.names, label)}"]
    fleet.wait_images("v2", "v1")
    fleet.client.delete(budget)
    fleet.wait_images("v2", "v2"), fleet.wait_ready()
    upgrade = ["load v1", "unload v1", "load v2"]
    assert fleet.journals() == [[*upgrade, "unload v2", "load v2"], upgrade]


def test_the_operator_is_killed_after_each_write_of_a_rollout(idle_lab, proxy, fleets):
    operator = idle_lab.start_operator(server=proxy.url)
    pair = [fleets(idle_lab, loader) for loader in ("DaemonSet", "KMM")]
    for fleet in pair:
        fleet.workload(*fleet.start(1, resourceRegistration="dp"))
    stepped, done = threading.Event(), set()

    def one_step_for_each_node(request):
        if node := request.method != "GET" and re.search(r"/nodes/(.+)", request.path):
            if node[1] in done:
                stepped.set()
                return Fault(503)
            done.add(node[1])
        return None

    proxy.rule = one_step_for_each_node
    for fleet in pair:
        fleet.edit({"image": image("v2")})
    kills = 0
    while (
        pair[0].wait(
            lambda: "step" if stepped.is_set() else all(f.condition("Ready")["status"] == "True" for f in pair)
        )
        == "step"
    ):
        operator.stop()
        kills += 1
        done.clear(), stepped.clear()
        operator.start()
    proxy.rule = lambda request: None
    assert kills >= 5
    assert [(fleet.journals(), len(fleet.dropped)) for fleet in pair] == [
        ([["load v1", "unload v1", "load v2"]], 1)
    ] * 2


def test_upgrading_the_operator_reloads_no_driver(idle_lab, fleets):
    operator = idle_lab.start_operator()
    trial = Trial(idle_lab, fleets)
    own, by_kmm = trial.still
    module, pod = by_kmm.module()["spec"], own.pods(own.machines[0])[0]["metadata"]
    trial.begin()
    operator.stop()
    idle_lab.start_operator("--agent-image=localhost/kmod-operator:next")
    trial.finish()
    assert "kmod-operator:next" in str(own.objects(kinds.DAEMON_SET)[0]["spec"])
    assert (by_kmm.module()["spec"], own.pods(own.machines[0])[0]["metadata"]["uid"]) == (module, pod["uid"])


def test_nodes_join_and_leave_a_settled_fleet_by_the_hundred(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(2)
    visitors = fleet.add(100)
    fleet.wait_status(kmmStatus="102/102")
    for node in visitors:
        fleet.kubelet.remove(node.name)
    fleet.wait_status(kmmStatus="2/2"), fleet.wait_ready()
    assert (fleet.journals(), fleet.dropped) == ([["load v1"]] * 102, [])


def test_nodes_join_and_leave_by_the_hundred(daemon_set_fleet):
    fleet = daemon_set_fleet
    stayers = fleet.start(2)
    fleet.workload(stayers[1])
    budget = fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(stayers[1]))
    visitors = fleet.add(100)
    fleet.wait_status(kmmStatus="102/102")
    fleet.client.delete(budget)
    for node in visitors:
        fleet.kubelet.remove(node.name)
    fleet.wait_status(kmmStatus="2/2"), fleet.wait_ready()
    assert fleet.journals() == [["load v1", "unload v1", "load v2"]] * 2 + [["load v2"]] * 100
    assert fleet.dropped == [node.name for node in stayers]
