"""Driver changes, on both loaders."""

import pytest

from api import kinds, labels
from hack.lab.lab import NAMESPACE
from tests.fleet import RHEL, cli, image, metric

UPGRADED = ["load v1", "unload v1", "load v2"]
EL9 = {"regexp": "el9", "containerImage": image("el9")}


def test_one_canary_for_each_kernel_and_then_the_budget(fleet):
    fleet.add(3, RHEL)
    fleet.start(4, {"upgradePolicy": {"maxUnavailable": 2}})
    fleet.edit({"image": image("v2")})
    fleet.wait_ready()
    assert fleet.journals() == [UPGRADED] * 7
    assert fleet.tainted_sets[:2] == [{fleet.machines[0].name}, {fleet.machines[3].name}]
    assert fleet.most_tainted == 2
    assert not any(map(fleet.taints, fleet.machines))
    assert len(fleet.objects(kinds.REVISION)) == 2


def test_only_nodes_whose_own_driver_changed_are_reloaded(fleet):
    fleet.add(1, RHEL)
    fleet.start(1, {"kernelMappings": [EL9, {"regexp": "generic"}]})
    fleet.edit({"image": image("v2")})
    fleet.wait_ready()
    fleet.edit(
        {"imagePullPolicy": "Always", "kernelMappings": [{"literal": "1.2.3"}, EL9, {"regexp": "generic"}]},
        pullSecret={"name": "s"},
    )
    fleet.wait_ready()
    fleet.kubelet.reboot(fleet.machines[0].name)
    fleet.wait(lambda: fleet.machines[0].image() and fleet.wait_ready())
    assert fleet.journals() == [["load el9", "reboot", "load el9"], UPGRADED]


def test_an_image_that_fails_its_check_touches_no_node(fleet):
    fleet.start(2)
    bad = image(f"missing-{fleet.pool}")
    fleet.edit({"image": bad})
    stalled = fleet.wait_stalled()
    assert stalled["reason"] == "ImageCheckFailed" and bad in stalled["message"]
    fleet.settle()
    assert (fleet.journals(), fleet.most_tainted, fleet.status()["kmmStatus"]) == ([["load v1"]] * 2, 0, "2/2")
    fleet.add()
    fleet.wait_images("v1", "v1", "v1")

    fleet.kubelet.push(bad)
    assert cli("retry", fleet.name, "--kubeconfig", fleet.lab.kubeconfig).returncode == 0
    fleet.wait_ready()
    fleet.wait_images(*[f"missing-{fleet.pool}"] * 3)


def test_the_agent_checks_an_image_on_a_node_of_that_kernel(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(1)
    fleet.edit({"image": image("wrong-kernel")})
    assert "another kernel" in fleet.wait_stalled()["message"]
    fleet.settle()
    assert fleet.most_tainted == 0


def test_a_check_that_times_out_stalls(fleet):
    (node,) = fleet.start(1)
    # The lab's machines are shared with later tests.
    running = [machine for machine in fleet.kubelet.machines.values() if machine.up]
    try:
        for machine in running:
            machine.up = False
        fleet.edit({"image": image("v2"), "upgradePolicy": {"loadTimeout": "2s"}})
        assert "in time" in fleet.wait_stalled()["message"]
    finally:
        for machine in running:
            machine.up = True
        fleet.kubelet.touch()
    fleet.settle()
    assert (node.image(), fleet.most_tainted) == (image("v1"), 0), "a check that passes too late starts nothing"


@pytest.mark.parametrize(("tag", "timeout"), [("broken", "10m"), ("hangs", "3s")])
def test_a_failed_canary_goes_back_and_the_policy_stalls(fleet, tag, timeout):
    fleet.start(3)
    good = fleet.status()["kernelModule"]["revision"]
    fleet.edit({"image": image(tag), "upgradePolicy": {"loadTimeout": timeout}})
    stalled = fleet.wait_stalled()
    assert fleet.machines[0].name in stalled["message"]
    assert (stalled["reason"] == "LoadTimeout") == (tag == "hangs")
    fleet.wait_images("v1", "v1", "v1")
    assert fleet.journals()[1:] == [["load v1"]] * 2
    status = fleet.status()
    assert (status["kmmStatus"], status["kernelModule"]["updated"], status["kernelModule"]["revision"]) == (
        "3/3",
        0,
        good,
    )
    assert fleet.client.get(fleet.path)["spec"]["kernelModule"]["image"] == image(tag)
    assert metric(fleet.lab.operators[0], "kmod_operator_rollbacks_total", policy=fleet.name) == 1
    fleet.edit({"image": image("v1")})
    fleet.wait_ready()


def test_a_late_failure_returns_every_changed_node(fleet):
    fleet.add(2), fleet.add(1, RHEL)
    fleet.apply({"kernelMappings": [EL9, {"regexp": "generic"}]})
    fleet.wait_ready()
    fleet.edit(
        {"image": image("v2"), "kernelMappings": [EL9 | {"containerImage": image("broken")}, {"regexp": "generic"}]}
    )
    fleet.wait_stalled()
    fleet.wait_images("v1", "v1", "el9")
    assert fleet.journals()[:2] == [[*UPGRADED, "unload v2", "load v1"], ["load v1"]]
    assert fleet.most_tainted == 1


def test_without_auto_rollback_the_rollout_only_stops(fleet):
    fleet.start(2, {"upgradePolicy": {"autoRollback": False}})
    fleet.edit({"image": image("broken")})
    fleet.wait(lambda: "stopped" in fleet.condition("Stalled")["message"])
    fleet.settle()
    canary, other = fleet.journals()
    # The agent itself puts back a build whose successor does not load, but that is no rollback: the node stays out.
    assert (canary, other) == (["load v1", "unload v1", *["load v1"] * (fleet.loader == "DaemonSet")], ["load v1"])
    assert [fleet.taints(node) for node in fleet.machines] == [[labels.UPGRADING_TAINT], []]
    assert fleet.status()["kmmStatus"] == "1/2"
    fleet.edit({"image": image("v2")})
    fleet.wait_ready()
    fleet.wait_images("v2", "v2")


def test_a_node_that_reboots_mid_load_stops_the_rollout(fleet):
    canary, _ = fleet.start(2)
    fleet.edit({"image": image("hangs")})
    fleet.wait(lambda: "Loading" in fleet.node(canary)["metadata"]["annotations"][fleet.names.state])
    fleet.kubelet.reboot(canary.name)
    assert fleet.wait_stalled()["reason"] == "NodeRebooted"
    fleet.wait_images("v1", "v1")
    assert fleet.journals()[1] == ["load v1"]


def test_paused_holds_a_rollout(fleet):
    fleet.start(2)
    fleet.edit({"image": image("v2"), "upgradePolicy": {"paused": True}})
    fleet.wait_reason("Reconciling", "Paused")
    fleet.settle()
    assert (fleet.most_tainted, fleet.status()["kernelModule"]["updated"]) == (0, 0)
    fleet.edit({"upgradePolicy": {"paused": False}})
    fleet.wait_ready()
    assert fleet.journals() == [UPGRADED] * 2


def test_a_node_that_is_down_is_skipped_named_and_caught_up(fleet):
    _, down, _ = fleet.start(3)
    fleet.kubelet.set_up(down.name, False)
    assert fleet.problem("NodeDown")["nodes"] == [down.name]
    fleet.edit({"image": image("v2")})
    fleet.wait_images("v2", "v1", "v2")
    fleet.kubelet.set_up(down.name, True)
    fleet.wait_ready()
    assert fleet.journals() == [UPGRADED] * 3


def test_a_drain_evicts_only_consumers_and_honours_budgets_cordons_and_taints(fleet):
    upgrade = {"drainTimeout": "1s", "podSelector": {"matchLabels": {"needs": "driver"}}}
    (node,) = fleet.start(1, {"upgradePolicy": upgrade})
    fleet.patch_node(node, unschedulable=True, taints=[{"key": "admin", "effect": "NoSchedule"}])
    gpu = fleet.workload(node)
    selected = fleet.workload(node, "selected", None, {"needs": "driver", "uses": "gpu"})
    bystander = fleet.workload(node, "bystander", None, {})
    budget = fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    assert f"default/{node.name}-job" in fleet.wait_reason("Stalled", "DrainBlocked")["message"]
    assert f"{node.name}-job" in fleet.events("DrainBlocked")[0]
    assert metric(fleet.lab.operators[0], "kmod_operator_drain_started_timestamp_seconds", policy=fleet.name) > 0
    fleet.settle()
    assert fleet.client.get(gpu) and fleet.client.get(selected), "the timeout forces no pod out"
    assert fleet.is_ready(node) and fleet.taints(node) == ["admin", labels.UPGRADING_TAINT]
    fleet.client.delete(budget)
    fleet.wait_ready()
    assert [bool(fleet.client.get(path)) for path in (gpu, selected, bystander)] == [False, False, True]
    assert fleet.node(node)["spec"] == {"unschedulable": True, "taints": [{"key": "admin", "effect": "NoSchedule"}]}


def test_a_revert_or_second_edit_in_mid_rollout(fleet):
    _, blocked, last = fleet.start(3)
    job, budget = fleet.workload(blocked), fleet.protect_workloads()
    # An idle node would go first.
    fleet.workload(last)
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(blocked))
    fleet.edit({"image": image("v1")})
    fleet.wait_ready()
    assert fleet.client.get(job) and blocked.name not in fleet.dropped
    assert fleet.journals() == [[*UPGRADED, "unload v2", "load v1"], ["load v1"], ["load v1"]]

    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(blocked))
    fleet.edit({"image": image("v3")})
    fleet.client.delete(budget)
    fleet.wait_ready()
    assert fleet.journals()[2] == ["load v1", "unload v1", "load v3"]
    assert fleet.most_tainted == 1


def test_with_a_version_the_admins_label_decides(fleet):
    first, second = fleet.add(2)
    label = fleet.names.kmm_version
    fleet.apply({"version": "1"})
    assert f"{label}=1" in fleet.problem("AwaitingVersionLabel")["message"]
    for node in (first, second):
        fleet.patch_node(node, {label: "1"})
    fleet.wait_ready()

    fleet.edit({"image": image("v2")})
    assert fleet.wait_stalled()["reason"] == "VersionUnchanged"
    assert image("v2") not in str(fleet.module())
    fleet.edit({"version": "2"})
    assert fleet.problem("AwaitingVersionLabel")["count"] == 2
    fleet.patch_node(second, {label: "2"})
    fleet.wait(lambda: fleet.status()["kernelModule"]["updated"] == 1)
    assert fleet.journals() == [["load v1"], UPGRADED]

    fleet.patch_node(first, {label: None})
    fleet.wait_images(None, "v2")
    fleet.set_upgrade(soak="0s")
    fleet.wait_ready()
    assert fleet.journals()[1] == UPGRADED


def test_a_change_of_loader_goes_node_by_node(fleet):
    other = "KMM" if fleet.loader == "DaemonSet" else "DaemonSet"
    nodes = fleet.start(3)
    job = fleet.workload(nodes[1])
    fleet.edit({"loader": other})
    assert fleet.wait_ready()["kernelModule"]["loader"] == other
    assert {node.loaded["xe"][0] for node in nodes} == {"KMM" if other == "KMM" else "agent"}
    assert fleet.most_tainted == 1 and not fleet.client.get(job)
    fleet.wait(lambda: fleet.daemon_set_roles() == {"proof" if other == "KMM" else "loader"}, "the old pods to go")
    fleet.wait(lambda: bool(fleet.module()) == (other == "KMM"), "the Module to go")


def test_a_node_that_stops_matching_keeps_its_driver_for_a_grace_period(fleet):
    leaving, _ = fleet.start(2)
    fleet.patch_node(leaving, {"pool": None})
    fleet.wait_status(kmmStatus="1/1")
    fleet.settle()
    assert (leaving.image(), fleet.is_ready(leaving), fleet.most_tainted) == (image("v1"), True, 0)
    fleet.patch_node(leaving, {"pool": fleet.pool})
    fleet.wait_status(kmmStatus="2/2")
    assert (fleet.journals(), fleet.dropped) == ([["load v1"]] * 2, [])
    fleet.edit({"upgradePolicy": {"leaveGracePeriod": "1s"}})
    job = fleet.workload(leaving)
    fleet.patch_node(leaving, {"pool": None})
    fleet.wait(lambda: not any(labels.PREFIX in key for key in fleet.labels(leaving)) and not fleet.taints(leaving))
    assert leaving.image() is None and not fleet.client.get(job)


def test_deletion_names_what_blocks_it_and_does_not_wait_for_a_dead_node(fleet):
    busy, dead = fleet.start(2, {"upgradePolicy": {"leaveGracePeriod": "1s"}})
    busy.busy = True
    fleet.kubelet.set_up(dead.name, False)
    fleet.delete()
    assert fleet.problem("UnloadFailed" if fleet.loader == "KMM" else "ModuleInUse")["nodes"] == [busy.name]
    assert dead.name in fleet.events("NodesAbandoned")[0]
    fleet.kubelet.reboot(busy.name)
    fleet.wait_gone()
    assert not any(labels.PREFIX in key for node in (busy, dead) for key in fleet.labels(node))


def test_deletion_waits_for_a_dead_node_for_the_grace_period(fleet):
    (dead,) = fleet.start(1)
    fleet.kubelet.set_up(dead.name, False)
    fleet.problem("NodeDown")
    fleet.delete()
    fleet.settle()
    assert fleet.is_ready(dead), "the operator has not given the node up"
    fleet.kubelet.set_up(dead.name, True)
    fleet.wait_gone()
    assert dead.image() is None


def test_a_revert_cancels_an_unload_that_is_failing(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1)
    node.busy = True
    fleet.apply()
    fleet.problem("ModuleInUse")
    fleet.apply({})
    fleet.wait_ready()
    fleet.wait(lambda: not fleet.pods(node, "unload"))
    assert fleet.journals() == [["load v1"]]


def test_an_annotation_leaves_the_drivers_loaded_and_a_new_policy_adopts_them(fleet):
    (node,) = fleet.start(1)
    fleet.annotate(labels.KEEP_DRIVERS)
    fleet.delete()
    fleet.wait_gone()
    assert not fleet.is_ready(node)
    if fleet.loader == "KMM":
        assert "ownerReferences" not in fleet.module()["metadata"]
        assert fleet.get(kinds.SERVICE_ACCOUNT, fleet.module()["spec"]["moduleLoader"]["serviceAccountName"], NAMESPACE)
    else:
        fleet.assert_no_trace()
    fleet.apply({})
    fleet.wait_ready()
    assert fleet.journals() == [["load v1"]]
