"""A change of operands takes the same path as a change of driver: node by node, verified, soaked and rolled back."""

import threading

import pytest

from api import kinds, labels
from controller.kube.cache import Cache
from hack.lab.devices import is_dra_plugin
from tests.fleet import LONG_SOAK, image


@pytest.fixture
def gpus(lab, fleets):
    """For a policy with no kernelModule."""
    return fleets(lab)


@pytest.fixture
def ready_generations(lab):
    """Each policy's name and generation that was called Ready, however briefly."""
    seen, stop = set(), threading.Event()

    def note(policy):
        for condition in policy.get("status", {}).get("conditions", ()):
            if (condition["type"], condition["status"]) == ("Ready", "True"):
                seen.add((policy["metadata"]["name"], condition["observedGeneration"]))

    threading.Thread(target=Cache(lab.client, kinds.POLICY, note).run, args=(20, stop), daemon=True).start()
    yield seen
    stop.set()


def plugin_image(tag):
    return f"r.example.com/plugin:{tag}"


def with_plugin(mode, tag):
    return {"resourceRegistration": mode, mode: {"plugin" if mode == "dp" else "image": plugin_image(tag)}}


def container(fleet, node):
    return fleet.plugin(node)["spec"]["containers"][0]


def wait_plugins(fleet, tag):
    def serves(node):
        return container(fleet, node)["image"] == plugin_image(tag) and labels.UPGRADING_TAINT not in fleet.taints(node)

    fleet.wait(lambda: all(map(serves, fleet.machines)), f"plugin {tag} on every node")


def is_run_by_kmm(fleet, node):
    return labels.KMM_PREFIX + "role" in fleet.plugin(node)["metadata"]["labels"]


def test_a_good_driver_with_a_plugin_that_cannot_be_pulled_takes_no_node(fleet, ready_generations):
    fleet.start(3, **with_plugin("dp", "v1"))
    before = fleet.plugin_uids()
    fleet.edit({"image": image("v2")}, **with_plugin("dp", "missing"))
    assert plugin_image("missing") in fleet.wait_reason("Stalled", "ImagePullFailed")["message"]
    fleet.settle()
    assert (fleet.plugin_uids(), fleet.journals(), fleet.most_out) == (before, [["load v1"]] * 3, 0)
    assert {generation for name, generation in ready_generations if name == fleet.name} == {1}


@pytest.mark.parametrize(
    ("mode", "tag", "reason"),
    [
        ("dp", "crashes", "OperandFailed"),
        ("dp", "fewer", "DevicesMissing"),
        ("dra", "crashes", "OperandFailed"),
        ("dra", "fewer", "DevicesMissing"),
    ],
)
def test_a_bad_plugin_with_no_driver_takes_only_the_canary(gpus, ready_generations, mode, tag, reason):
    gpus.add_with_slices(2)
    gpus.apply(**with_plugin(mode, "v1"))
    gpus.wait_ready()
    before = gpus.plugin_uids()
    gpus.edit(**with_plugin(mode, tag), upgradePolicy={**LONG_SOAK, "loadTimeout": "5s" if tag == "fewer" else "10m"})
    gpus.wait_reason("Stalled", reason)
    gpus.set_upgrade(soak="0s", loadTimeout="10m")
    wait_plugins(gpus, "v1")
    gpus.settle()
    assert (gpus.plugin_uids()[1], gpus.most_out) == (before[1], 1)
    assert {generation for name, generation in ready_generations if name == gpus.name} == {1}


def test_new_arguments_go_node_by_node_with_no_eviction_and_no_reload(fleet):
    first, second = fleet.start(2, resourceRegistration="dp")
    job, before = fleet.workload(first), fleet.plugin_uids()
    fleet.edit({"upgradePolicy": LONG_SOAK}, logLevel=3)
    fleet.wait(lambda: "-v=3" in container(fleet, first)["args"] and not fleet.taints(first))
    fleet.settle()
    assert fleet.plugin_uids()[1] == before[1]
    fleet.set_upgrade(soak="0s")
    fleet.wait_ready()
    assert "-v=3" in container(fleet, second)["args"]
    assert (fleet.journals(), fleet.most_out) == ([["load v1"]] * 2, 1)
    assert "deletionTimestamp" not in fleet.client.get(job)["metadata"]


def test_dp_to_dra_goes_behind_a_canary_and_comes_back_if_that_fails(fleet):
    _, next_canary, busy = fleet.add_with_slices(3)
    fleet.start(0, **with_plugin("dp", "v1"))
    job, before = fleet.workload(busy), fleet.plugin_uids()
    fleet.edit(**with_plugin("dra", "crashes"))
    fleet.wait_reason("Stalled", "OperandFailed")
    wait_plugins(fleet, "v1")

    fleet.edit({"upgradePolicy": LONG_SOAK}, **with_plugin("dra", "v2"))
    fleet.wait(lambda: is_dra_plugin(fleet.plugin(next_canary)) and not fleet.taints(next_canary))
    fleet.settle()
    assert fleet.plugin_uids()[2] == before[2] and fleet.client.get(job)
    fleet.set_upgrade(soak="0s")
    fleet.wait_ready()
    assert is_dra_plugin(fleet.plugin(busy)) and not fleet.client.get(job)
    assert (fleet.journals(), fleet.most_tainted) == ([["load v1"]] * 3, 1)


def test_a_typo_in_tolerations_takes_no_plugin_nor_keeps_one_from_coming_back(fleet):
    fleet.add(2, taints=[{"key": "gpu", "effect": "NoSchedule"}])
    operands = {**with_plugin("dp", "v1"), "resourceMonitoring": True}
    fleet.start(0, **operands, tolerations=[{"key": "gpu", "operator": "Exists"}])
    before = fleet.plugin_uids()
    fleet.edit(tolerations=[{"key": "gup", "operator": "Exists"}])
    fleet.settle()
    assert (fleet.plugin_uids(), fleet.most_out) == (before, 0)

    fleet.edit({"image": image("v2")}, **with_plugin("dp", "v2"))
    fleet.wait_images("v2", "v2")
    wait_plugins(fleet, "v2")
    assert fleet.wait_status(xpuManagerStatus="2/2") and fleet.most_out == 1


@pytest.mark.parametrize("driver", [None, {}], ids=["in-tree", "driver"])
@pytest.mark.parametrize("mode", ["dp", "dra"])
def test_the_handover_to_kmm_and_back_goes_node_by_node(gpus, mode, driver):
    first, second = gpus.add_with_slices(2)
    gpus.apply(driver, resourceRegistration=mode)
    gpus.wait_ready()
    for manager in ("KMM", "Operator"):
        to_kmm, before = manager == "KMM", gpus.plugin_uids()
        gpus.set_upgrade(**LONG_SOAK)
        gpus.edit(operandsManagedBy=manager)
        gpus.wait(lambda to_kmm=to_kmm: is_run_by_kmm(gpus, first) == to_kmm and not gpus.taints(first), manager)
        gpus.settle()
        assert gpus.plugin_uids()[1] == before[1]
        gpus.set_upgrade(soak="0s")
        gpus.wait_ready()
        assert [is_run_by_kmm(gpus, node) for node in (first, second)] == [to_kmm] * 2
        if mode == "dra":
            gpus.wait(lambda: gpus.get(kinds.DEVICE_CLASS, "gpu.intel.com"), "the DeviceClass")
    assert gpus.most_out == 1


@pytest.mark.parametrize("driver", [None, {}], ids=["in-tree", "driver"])
def test_a_bad_plugin_that_kmm_runs_takes_only_the_canary(gpus, driver):
    gpus.add(2)
    gpus.apply(driver, operandsManagedBy="KMM", **with_plugin("dp", "v1"))
    gpus.wait(lambda: gpus.wait_ready() and all(is_run_by_kmm(gpus, node) for node in gpus.machines))
    gpus.edit(**with_plugin("dp", "crashes"))
    gpus.wait_reason("Stalled", "OperandFailed")
    wait_plugins(gpus, "v1")
    gpus.settle()
    assert all(gpus.plugin_uids()) and gpus.most_out == 1
