"""Sequences that the random simulation is unlikely to find, on the same in-memory cluster."""

import random
from dataclasses import replace

import pytest

from api import kinds, labels
from controller.snapshot.node import UPGRADING, Taint
from controller.snapshot.pod import Report
from controller.snapshot.policy import trim_policy
from controller.snapshot.snapshot import Refusal
from controller.snapshot.workload import Unread
from controller.stored.state import NodeState
from controller.stored.state_format import decode, encode
from tests.unit.world import KERNELS, NAMES, Host, World


def spec(tag, loader="DaemonSet", plugin="dp", **driver):
    return {
        "resourceRegistration": plugin,
        "kernelModule": {"loader": loader, "image": f"r/xe:{tag}-$KERNEL_VERSION", **driver},
    }


def run(world, steps=60):
    for _ in range(steps):
        world.step()
    return {condition["type"]: condition["reason"] for condition in world.status()["conditions"]}


def settled(wanted, size=4):
    world = World(random.Random(1), size)
    world.set_spec(wanted)
    run(world, 20)
    return world, list(world.hosts.values())


def set_up(world, host, up):
    host.node, host.was_down = host.node._replace(up=up, down_since=world.now), True


def add_policy(world, wanted):
    world.other_policies["q"] = trim_policy({"metadata": {"name": "q"}, "spec": wanted})


def test_a_node_that_dies_in_its_slot_does_not_keep_the_revision_on_trial():
    world, hosts = settled(spec("1"))
    world.set_spec(spec("2"))
    while hosts[2].node.states[NAMES.state].phase.name != "Stopping":
        world.step()
    set_up(world, hosts[2], False)
    world.now += 700
    assert run(world) == {"Ready": "NodeDown"}
    assert not world.plan.result.revision.on_trial and [host.unloads for host in hosts] == [1, 1, 0, 1]


def test_a_new_node_that_dies_before_it_loads_rolls_nothing_back():
    world, hosts = settled(spec("1"))
    world.set_spec(spec("2", upgradePolicy={"paused": True}))
    world.hosts["new"] = new = Host(hosts[0].node._replace(name="new", states={}, labels=hosts[0].node.labels.copy()))
    world.relabel(new, {key: None for key in new.node.labels if labels.PREFIX in key})
    world.step()
    set_up(world, new, False)
    world.now += 700
    assert "Stalled" not in run(world, 5)


def test_removing_the_kernel_module_keeps_its_drain_settings():
    world, hosts = settled(spec("1", plugin=None, moduleName="ice", upgradePolicy={"resources": ["gpu.intel.com/xe"]}))
    for host in hosts:
        host.consumer = True
    world.set_spec({})
    run(world)
    assert [(host.loaded, host.consumer) for host in hosts] == [(None, False)] * 4


def test_drivers_that_a_vanished_kmm_left_loaded_are_replaced_within_the_budget():
    world, hosts = settled(spec("1", "Auto"))
    world.run_kmm = lambda host: None
    for host in hosts:
        host.consumer, host.protected, host.kmm = True, True, host.kmm._replace(wanted=None)
    run(world, 3)
    world.served |= dict.fromkeys(kinds.KMM, False)
    world.objects[kinds.MODULE].clear()
    run(world, 10)
    assert sorted(host.node.states[NAMES.state].phase.name for host in hosts) == ["Draining", *["Reloading"] * 3]


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_a_reboot_does_not_end_a_blocked_drain(loader):
    world, (host,) = settled(spec("1", loader), 1)
    host.consumer = host.protected = True
    world.policy = replace(world.policy, deleting=True)
    run(world, 5)
    host.node, host.loaded, host.consumer = host.node._replace(boot="again"), None, False
    for _ in range(3):
        world.run_kmm(host), world.run_kubelet(host)
    host.consumer = True
    run(world, 20)
    assert host.loaded and host.node.states[NAMES.state].phase.name == "Draining"


def test_a_node_that_returns_late_gets_its_full_time_for_kmms_check():
    world, (_, late) = settled(spec("1"), 2)
    set_up(world, late, False)
    world.set_spec(spec("1", "KMM"))
    run(world)
    world.now += 700
    set_up(world, late, True)
    assert run(world) == {"Ready": "Ready"} and late.loaded[0] == "KMM"


def test_version_labels_that_did_not_move_do_not_lift_the_budget():
    world, hosts = settled(spec("1", version="1"))
    for host in hosts:
        world.relabel(host, {NAMES.kmm_version: "1"})
    for wanted in (spec("1", version="1"), spec("1", version="1", upgradePolicy={}), spec("2", version="1")):
        world.set_spec(wanted)
        assert run(world) == {"Ready": "Ready"}


@pytest.mark.parametrize("other", [{"kernelModule": {}}, spec("9", plugin=None)], ids=["invalid", "in conflict"])
def test_another_policys_trouble_does_not_keep_the_startup_taint(other):
    world, (host,) = settled(spec("1", plugin=None), 1)
    add_policy(world, other)
    host.node = host.node._replace(taints=(Taint(labels.STARTUP_TAINT, "", "NoSchedule"),))
    run(world, 2)
    assert host.node.taints == ()


def test_another_policys_xpu_manager_stops_for_a_gpu_driver():
    world, (host,) = settled(spec("1", plugin=None), 1)
    add_policy(world, {"resourceRegistration": "dp", "resourceMonitoring": True})
    run(world, 5)
    world.set_spec(spec("2", plugin=None))
    run(world, 20)
    assert host.unloads == 1 and "xpu-manager" in [pod.role for pod in host.pods.values()]


def test_a_wrong_answer_about_dra_drains_nothing():
    world, hosts = settled(spec("1", plugin="dra"))
    world.served[kinds.DEVICE_CLASS] = False
    assert run(world, 5) == {"Ready": "DRANotAvailable"}
    assert all(NAMES.plugin in host.node.labels for host in hosts)


def test_a_dead_node_that_is_no_longer_selected_does_not_keep_the_policy_from_ready():
    world, hosts = settled(spec("1"))
    set_up(world, hosts[0], False)
    world.relabel(hosts[0], {"kubernetes.io/arch": "other"})
    assert run(world, 3) == {"Ready": "Ready"}


def test_a_check_that_keeps_failing_keeps_the_policy_stalled_between_tries():
    world, (host,) = settled(spec("1", version="1"), 1)
    world.relabel(host, {NAMES.kmm_version: "1"})
    run(world, 10)
    world.run_agent = lambda host, pod: host.pods.update(
        {pod.name: pod._replace(report=Report(host.node.boot, "WrongKernel", ""))}
        if world.now > pod.created + 4
        else {}
    )
    world.set_spec(spec("2", version="2"))
    world.relabel(host, {NAMES.kmm_version: "2"})
    run(world, 8)
    first = world.serial
    assert all("Stalled" in run(world, 1) for _ in range(50)) and world.serial > first + 1


def test_the_slot_of_a_policy_that_is_gone_holds_no_taint():
    world, (host,) = settled(spec("1"), 1)
    host.node = host.node._replace(
        taints=(UPGRADING,), states=host.node.states | {"kmod.intel.com/gone.state": NodeState(holds_budget=True)}
    )
    run(world, 2)
    assert host.node.taints == ()


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_a_first_driver_that_fails_on_one_kernel_takes_nothing_from_the_other(loader):
    world = World(random.Random(1), 2)
    good, bad = world.hosts.values()
    bad.consumer = True
    mappings = [
        {"literal": kernel, "containerImage": f"r/xe:{tag}-$KERNEL_VERSION"}
        for kernel, tag in zip(KERNELS, ("1", "bad"), strict=True)
    ]
    world.set_spec(spec("", loader, kernelMappings=mappings))
    assert "Stalled" in run(world)
    assert good.loaded and not bad.node.taints and NAMES.plugin in bad.node.labels


def test_a_new_node_is_believed_to_be_in_use_but_never_to_be_free():
    world = World(random.Random(1), 3)
    busy, unseen, free = world.hosts.values()
    busy.consumer, world.unreadable = True, {unseen.node.name}
    world.set_spec(spec("1", upgradePolicy={"paused": True}))
    run(world, 5)
    world.unreadable, busy.consumer = set(world.hosts), False
    run(world, 5)
    assert (bool(free.loaded), busy.loaded, unseen.loaded) == (True, None, None)
    assert world.plan.unread == Unread(new={unseen.node.name}, in_use={busy.node.name})
    world.unreadable = set()
    assert run(world, 5) == {"Ready": "Ready"}


def test_auto_turns_to_the_daemon_sets_once_the_module_has_been_refused_for_half_a_minute():
    world = World(random.Random(1), 1)
    world.refusals[f"Module {NAMES.module}"] = Refusal("no", world.now)
    world.set_spec(spec("1", "Auto"))
    run(world, 14)
    assert world.hosts["n0"].loaded is None
    run(world, 10)
    assert world.hosts["n0"].loaded[0] == "DaemonSet"


def phases(hosts):
    return [host.node.state(NAMES).phase.name for host in hosts]


def run_until(world, condition):
    for _ in range(100):
        if condition():
            return
        world.step()
    pytest.fail(f"never came about: {world.status()}")


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_a_pause_does_not_hold_up_a_rollback(loader):
    def by_kernel(*tags, **upgrade):
        mappings = [
            {"literal": kernel, "containerImage": f"r/xe:{tag}-$KERNEL_VERSION"}
            for kernel, tag in zip(KERNELS, tags, strict=True)
        ]
        return spec("", loader, kernelMappings=mappings, upgradePolicy=upgrade)

    world, (changed, failing) = settled(by_kernel("1", "1"), 2)
    world.set_spec(by_kernel("2", "hang"))
    run_until(world, lambda: phases([changed, failing]) == ["Serving", "Loading"])
    assert changed.loaded == (loader, f"r/xe:2-{KERNELS[0]}")
    world.set_spec(by_kernel("2", "hang", paused=True, loadTimeout="20s"))
    assert run(world)["Stalled"] == "LoadTimeout"
    assert [host.loaded for host in (changed, failing)] == [(loader, f"r/xe:1-{kernel}") for kernel in KERNELS]


def test_a_node_that_is_reloading_after_a_reboot_counts_against_the_budget():
    world, (rebooted, other) = settled(spec("1", upgradePolicy={"maxUnavailable": 1}), 2)
    run_kubelet = world.run_kubelet
    world.run_kubelet = lambda host: host is rebooted or run_kubelet(host)
    rebooted.node, rebooted.loaded = rebooted.node._replace(boot="again"), None
    world.set_spec(spec("1", plugin="dra", upgradePolicy={"maxUnavailable": 1}))
    run(world, 20)
    assert phases([rebooted, other]) == ["Reloading", "Serving"] and other.node.labels[NAMES.plugin] == "dp"
    world.run_kubelet = run_kubelet
    assert run(world) == {"Ready": "Ready"} and other.node.labels[NAMES.plugin] == "dra"


def test_no_pod_is_evicted_from_a_node_that_lacks_its_taint():
    world, (host,) = settled(spec("1"), 1)
    host.consumer = host.protected = True
    world.set_spec(spec("2"))
    run_until(world, lambda: host.evicted)
    host.node, host.evicted = host.node._replace(taints=()), False
    world.step()
    assert (host.evicted, host.node.taints) == (False, (UPGRADING,))
    world.step()
    assert host.evicted


def test_a_phase_from_another_release_keeps_its_taint_and_its_place_in_the_budget():
    world, (odd, other) = settled(spec("1"), 2)
    text = encode(odd.node.state(NAMES))[:-1] + ',"phase":"Dancing","slot":true}'
    odd.node = before = odd.node._replace(taints=(UPGRADING,), states={NAMES.state: decode(text)})
    world.set_spec(spec("2"))
    assert run(world)["Stalled"] == "UnknownPhase"
    assert (odd.node, other.unloads, other.node.taints) == (before, 0, ())
