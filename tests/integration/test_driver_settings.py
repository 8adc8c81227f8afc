"""The settings that KMM cannot express, on a real API server."""

import json

from api import kinds
from hack.lab.machine import FROM_HOST
from tests.fleet import UBUNTU, data, image, run

LNET = {"name": "lnet", "parameters": ["networks=o2ib0(ib0), tcp0(eth0)"]}


def loader_pod(fleet, node):
    (pod,) = fleet.pods(node, "-driver-")
    return pod["spec"]


def request_on(fleet, node):
    return json.loads(loader_pod(fleet, node)["initContainers"][-1]["command"][-1])


def test_a_policy_on_kmm_that_gains_such_a_setting_moves_node_by_node_and_says_why(lab, fleets):
    fleet, plain = fleets(lab, "Auto"), ["networks=o2ib0(ib0)", "cpu_pattern=0[0-15]"]
    nodes = fleet.start(3, {"parameters": plain}, resourceRegistration="dp", operandsManagedBy="KMM")
    assert fleet.module()["spec"]["moduleLoader"]["container"]["modprobe"]["parameters"] == plain
    assert "loaderReason" not in fleet.status()["kernelModule"]
    job = fleet.workload(nodes[1])

    fleet.edit({"modules": [LNET], "hostNetwork": True})
    status = fleet.wait_ready()
    summary, (fallback,) = status["kernelModule"], status["errors"]
    assert summary["loader"] == "DaemonSet" and "kernelModule.hostNetwork, as KMM" in summary["loaderReason"]
    assert "kernelModule.modules; the operator runs the plugin" in fallback
    assert {node.loaded["xe"][0] for node in nodes} == {"agent"} and all(map(fleet.plugin, nodes))
    assert fleet.most_tainted == 1 and not fleet.client.get(job)
    assert request_on(fleet, nodes[0])["modules"] == [LNET] and loader_pod(fleet, nodes[0])["hostNetwork"]
    fleet.wait(lambda: not fleet.module(), "the Module to go")


def test_a_failed_edit_takes_every_setting_back(daemon_set_fleet):
    fleet = daemon_set_fleet
    nodes = fleet.start(2, {"modules": [LNET]})
    fleet.edit({"image": image("broken"), "modules": [{"name": "lnet"}], "blacklist": ["nouveau"]})
    fleet.wait_stalled()
    requests = [request_on(fleet, node) for node in nodes]
    assert [(each["modules"], "blacklist" in each) for each in requests] == [([LNET], False)] * 2


def test_two_policies_cannot_have_the_same_further_module(lab, fleets):
    first, second = fleets(lab, "Auto"), fleets(lab, "Auto")
    first.start(1, {"modules": [LNET]})
    second.apply({"moduleName": "other", "modules": [LNET]}, nodeSelector={"pool": first.pool})
    assert "module lnet" in second.problem("Conflict")["message"]


def test_the_nodes_own_modules_need_no_image_in_any_pod_or_command(lab, fleets):
    fleet = fleets(lab, "Auto")
    (node,) = fleet.start(1, {"source": "Host", "image": "", "moduleName": "nvme-tcp"})
    assert [each["name"] for each in loader_pod(fleet, node)["initContainers"]] == ["agent"]
    assert node.image("nvme-tcp") == FROM_HOST and not fleet.module() and "errors" not in fleet.status()
    for form in ((), ("-o", "json")):
        assert run(fleet, "status", fleet.name, *form).stdout.count("kernelModule.source, as KMM") == 1
    for command in (("status", fleet.name), ("nodes", fleet.name), ("explain", node.name)):
        assert "(host modules)" in run(fleet, *command).stdout, command

    edited = fleet.client.get(fleet.path)
    edited["spec"]["kernelModule"]["parameters"] = ["so_priority=1"]
    planned = run(fleet, "plan", "-f", "-", stdin=json.dumps(edited)).stdout
    assert f"{UBUNTU} (1 node) -> (host modules)" in planned and f"reload (1): {node.name}" in planned

    fleet.edit({"source": "Image", "image": image("v1")})
    assert fleet.wait_ready()["kernelModule"]["loader"] == "KMM"
    changes = data(fleet, "history", fleet.name)["revisions"][-1]["changes"]
    assert {"field": "kernelModule.source", "from": "Host", "to": None} in changes
    assert run(fleet, "undo", fleet.name).returncode == 0
    assert fleet.wait_ready()["kernelModule"]["loader"] == "DaemonSet" and node.image("nvme-tcp") == FROM_HOST
    fleet.delete()
    fleet.wait_gone()
    assert not node.loaded and not fleet.objects(kinds.DAEMON_SET)
