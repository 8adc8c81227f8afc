"""Sequences that the random simulation is unlikely to find, or once found, on the same world and under its oracle."""

import pytest

from api import kinds, labels
from controller.snapshot.node import UPGRADING, Taint
from controller.snapshot.snapshot import Refusal
from controller.snapshot.workload import Unread
from controller.stored.state import Change, NodeState
from controller.stored.state_format import decode, encode
from tests.simulation import kernel, kubelet
from tests.simulation.cases import NAMES, by_kernel, fleet, image, phases, run, run_until, settled, spec, tags
from tests.simulation.fleets import label_versions
from tests.simulation.host import KERNELS, PLUGINS, Job
from tests.simulation.mutations import container

READY = {"Ready": "Ready"}
ONE_KERNEL = KERNELS[:1]
on_both_loaders = pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])


def test_a_node_that_dies_within_max_failures_does_not_keep_the_revision_on_trial():
    upgrade = {"maxUnavailable": 2, "maxFailures": 1}
    world, hosts = settled(spec("1", upgradePolicy=upgrade))
    world.set_spec(spec("2", upgradePolicy=upgrade))
    run_until(world, lambda: phases(hosts)[2] == "Soaking")
    world.set_up(hosts[2], False)
    run(world, 1500)
    assert not world.operator.plans["p"].result.revision.on_trial and tags(hosts) == ["2"] * 4


def test_a_new_node_that_dies_before_it_loads_rolls_nothing_back():
    world, _ = settled(spec("1"))
    world.set_spec(spec("2", upgradePolicy={"paused": True}))
    run(world, 5)
    new = world.add_host(KERNELS[0])
    new.stalled = True
    run_until(world, lambda: phases([new]) == ["Loading"])
    world.set_up(new, False)
    assert "Stalled" not in run(world, 700)


def test_removing_the_kernel_module_keeps_its_drain_settings():
    world, hosts = settled(spec("1", plugin=None, moduleName="ice", upgradePolicy={"resources": ["example.com/nic"]}))
    for host in hosts:
        host.jobs["nic"] = Job()
    world.set_spec({})
    run(world)
    assert [(host.image("ice"), host.jobs) for host in hosts] == [("", {})] * 4


def test_drivers_that_a_vanished_kmm_left_loaded_are_replaced_within_the_budget():
    world, hosts = settled(spec("1", "Auto"))
    world.kmm.running = False
    for host in hosts:
        host.jobs["gpu"] = Job(protected=True)
        host.kmm = {key: entry._replace(wanted=None) for key, entry in host.kmm.items()}
        world.oracle.disowned(host)
    world.changed = True
    run(world, 3)
    world.served |= dict.fromkeys(kinds.KMM, False)
    world.objects[kinds.MODULE].clear()
    world.changed = True
    run(world, 20)
    assert sorted(phases(hosts)) == ["Draining", *["Reloading"] * 3]


@on_both_loaders
def test_a_reboot_does_not_end_a_blocked_drain(loader):
    world, (host,) = settled(spec("1", loader), 1)
    host.jobs["gpu"] = Job(protected=True)
    world.delete_policy()
    run(world, 10)
    world.operator.restart(after=10)
    kernel.reboot(world, host)
    run_until(world, host.image)
    host.jobs["gpu"] = Job(protected=True)
    run(world, 60)
    assert host.image() and phases([host]) == ["Draining"]


def test_a_node_that_returns_late_gets_its_full_time_for_kmms_check():
    world, (_, late) = settled(spec("1"), 2)
    world.set_up(late, False)
    world.set_spec(spec("1", "KMM"))
    run(world, 900)
    world.set_up(late, True)
    assert run(world) == READY and late.modules["xe"].loader == "KMM"


def test_version_labels_that_did_not_move_do_not_lift_the_budget():
    world, hosts = settled(spec("1", version="1"))
    label_versions(world, hosts)
    for wanted in (spec("1", version="1"), spec("1", version="1", upgradePolicy={}), spec("2", version="1")):
        world.set_spec(wanted)
        assert run(world) == READY


@pytest.mark.parametrize("other", [{"kernelModule": {}}, spec("9", plugin=None)], ids=["invalid", "in conflict"])
def test_another_policys_trouble_does_not_keep_the_startup_taint(other):
    world, (host,) = settled(spec("1", plugin=None), 1)
    world.set_spec(other, "q")
    world.edit_node(host, taints=(Taint(labels.STARTUP_TAINT, "", "NoSchedule"),))
    run(world, 2)
    assert host.node.taints == ()


def test_another_policys_xpu_manager_stops_for_a_gpu_driver():
    world, (host,) = settled(spec("1", plugin=None), 1)
    world.set_spec({"resourceRegistration": "dp", "resourceMonitoring": True}, "q")
    run(world)
    world.set_spec(spec("2", plugin=None))
    run(world)
    assert host.unloads == 1 and host.monitors()


def test_a_wrong_answer_about_dra_drains_nothing():
    world, hosts = settled(spec("1", plugin="dra"))
    world.served[kinds.DEVICE_CLASS], world.changed = False, True
    assert run(world) == {"Ready": "DRANotAvailable"}
    assert all(host.offers_gpus() for host in hosts)


def test_a_dead_node_that_is_no_longer_selected_does_not_keep_the_policy_from_ready():
    world, hosts = settled(spec("1"))
    world.set_up(hosts[0], False)
    world.relabel(hosts[0], {"kubernetes.io/arch": "other"})
    assert run(world, 5) == READY


def test_a_check_that_keeps_failing_keeps_the_policy_stalled_between_tries():
    world, hosts = settled(spec("1", version="1"), 1)
    label_versions(world, hosts)
    run(world)
    world.set_spec(spec("misbuilt", version="2"))
    label_versions(world, hosts)
    run(world, 10)
    checks = set()
    for _ in range(100):
        assert "Stalled" in run(world, 1)
        checks |= {each.pod.uid for each in hosts[0].processes.values() if each.pod.role == "check"}
    assert len(checks) > 2


def test_the_slot_of_a_policy_that_is_gone_holds_no_taint():
    world, (host,) = settled(spec("1"), 1)
    states = host.node.states | {"kmod.intel.com/gone.state": NodeState(change=Change())}
    world.edit_node(host, taints=(UPGRADING,), states=states)
    run(world, 2)
    assert host.node.taints == ()


@on_both_loaders
def test_a_first_driver_that_fails_on_one_kernel_takes_nothing_from_the_other(loader):
    world, (good, bad) = settled({"resourceRegistration": "dp"}, 2, in_tree=("xe",))
    bad.jobs["gpu"] = Job()
    world.set_spec(spec("", loader, kernelMappings=by_kernel("1", "broken")))
    assert "Stalled" in run(world)
    assert good.image() and not bad.node.taints and bad.offers_gpus()


def test_a_new_node_is_believed_to_be_in_use_but_never_to_be_free():
    world, (free, busy, unseen) = fleet(3, ONE_KERNEL)
    busy.jobs["gpu"], world.operator.unreadable = Job(), {unseen.name}
    world.set_spec(spec("1", upgradePolicy={"soak": "0s", "windows": [{"schedule": "0 0 1 1 *", "duration": "1h"}]}))
    run(world)
    world.operator.unreadable, busy.jobs, world.changed = set(world.hosts), {}, True
    run(world)
    assert tags([free, busy, unseen]) == ["1", "", ""]
    assert world.operator.plans["p"].unread == Unread(new={unseen.name}, in_use={busy.name})
    world.operator.unreadable, world.changed = set(), True
    assert run(world) == READY


def test_auto_turns_to_the_daemon_sets_once_the_module_has_been_refused_for_half_a_minute():
    world, (host,) = fleet(1)
    world.operator.refusals["p"] = {f"Module {NAMES.module}": Refusal("no", world.now)}
    world.set_spec(spec("1", "Auto"))
    run(world, 28)
    assert not host.image()
    run(world, 20)
    assert host.modules["xe"].loader == "DaemonSet"


@on_both_loaders
def test_a_pause_does_not_hold_up_a_rollback(loader):
    world, hosts = settled(spec("", loader, kernelMappings=by_kernel("1", "1")), 2)
    world.set_spec(spec("", loader, kernelMappings=by_kernel("2", "stuck")))
    run_until(world, lambda: phases(hosts) == ["Serving", "Loading"])
    assert tags(hosts)[0] == "2"
    upgrade = {"paused": True, "loadTimeout": "20s"}
    world.set_spec(spec("", loader, kernelMappings=by_kernel("2", "stuck"), upgradePolicy=upgrade))
    assert run(world)["Stalled"] == "LoadTimeout"
    assert tags(hosts) == ["1", "1"]


def test_a_node_that_is_reloading_after_a_reboot_counts_against_the_budget():
    world, (rebooted, other) = settled(spec("1"), 2)
    rebooted.stalled = True
    kernel.reboot(world, rebooted)
    world.set_spec(spec("1", plugin="dra"))
    run(world, 60)
    assert phases([rebooted, other]) == ["Reloading", "Serving"] and other.offers_gpus() == "dp"
    rebooted.stalled, rebooted.stirred = False, True
    assert run(world) == READY and other.offers_gpus() == "dra"


def test_no_pod_is_evicted_from_a_node_that_lacks_its_taint():
    world, (host,) = settled(spec("1"), 1)
    host.jobs["gpu"] = job = Job(protected=True)
    world.set_spec(spec("2"))
    run_until(world, lambda: job.asked)
    world.edit_node(host, taints=())
    job.asked = False
    world.step()
    assert (job.asked, host.node.taints) == (False, (UPGRADING,))
    world.step()
    assert job.asked


def test_a_phase_from_another_release_keeps_its_taint_and_its_place_in_the_budget():
    world, (odd, other) = settled(spec("1"), 2)
    text = encode(odd.node.state(NAMES))[:-1] + ',"phase":"Dancing","slot":true}'
    world.edit_node(odd, taints=(UPGRADING,), states={NAMES.state: decode(text)})
    before = odd.node
    world.set_spec(spec("2"))
    assert run(world)["Stalled"] == "UnknownPhase"
    assert (odd.node, other.unloads, other.node.taints) == (before, 0, ())


def test_another_policys_xpu_manager_stops_for_a_first_gpu_driver():
    world, (host,) = settled({"resourceRegistration": "dp", "resourceMonitoring": True}, 1, in_tree=("xe",))
    world.set_spec(spec("1", plugin=None), "q")
    assert run(world, policy="q") == READY and host.monitors()


def test_nodes_that_lack_a_newly_added_operand_still_need_room():
    world, hosts = settled(spec("1"), kernels=ONE_KERNEL)
    world.set_spec(spec("2"))
    run_until(world, lambda: phases(hosts)[3] == "Draining")
    for host in hosts[1:3]:
        host.stalled = True
    world.set_spec(spec("1") | {"resourceMonitoring": True})
    run(world, 200)
    assert sum(bool(host.node.taints) for host in hosts) <= 1


@pytest.mark.parametrize("versions", [{}, {"version": "1"}], ids=["ours", "the admin's"])
def test_a_policy_that_keeps_its_drivers_under_kmm_ends(versions):
    world, hosts = settled(spec("1", "KMM", **versions), 2)
    label_versions(world, hosts)
    run(world)
    world.annotate("p", labels.KEEP_DRIVERS, "true")
    world.delete_policy()
    run(world)
    assert not world.policies and tags(hosts) == ["1", "1"]


@on_both_loaders
def test_a_node_that_failed_for_a_deleted_policy_passes_to_its_successor(loader):
    world, hosts = settled(spec("1", loader), 2, kernels=ONE_KERNEL)
    world.set_spec(spec("stuck", loader))
    run_until(world, lambda: phases(hosts)[0] == "Loading")
    world.set_spec(spec("1", loader), "q")
    world.delete_policy("p")
    assert run(world, 1500, "q") == READY and "p" not in world.policies


def test_a_live_driver_is_displaced_within_the_budget_though_the_checking_node_has_none():
    world, hosts = fleet(4, ONE_KERNEL)
    del hosts[0].modules["ice"]
    world.set_spec(spec("1", plugin=None, moduleName="ice"))
    assert run(world) == READY


def test_a_node_that_joined_just_before_an_edit_is_not_tainted_and_given_back_for_ever():
    world, (old,) = settled(spec("1", plugin=None, moduleName="ice"), 1)
    world.delete_host(old)
    new = world.add_host(KERNELS[0])
    world.set_spec(spec("2", plugin=None, moduleName="ice"))
    assert run(world) == READY and tags([new], "ice") == ["2"]


def test_a_node_that_was_down_while_its_policy_was_renamed_can_still_be_drained():
    world, (_, away) = settled(spec("1", plugin="dra"), 2, kernels=ONE_KERNEL)
    away.jobs["gpu"] = Job("dra")
    world.set_up(away, False)
    world.set_spec(spec("2", plugin="dra"), "q")
    world.delete_policy("p")
    run(world)
    world.set_up(away, True)
    assert run(world, policy="q") == READY


def test_a_driver_that_leaves_another_policys_plugin_no_devices_is_rolled_back():
    world, hosts = settled(spec("1", plugin=None), 3, kernels=ONE_KERNEL)
    world.set_spec({"resourceRegistration": "dp"}, "q")
    run(world)
    world.set_spec(spec("deviceless", plugin=None))
    assert "Stalled" in run(world, 1500) and all(host.offers_gpus() for host in hosts)


def test_a_handover_waits_for_a_third_policys_change():
    def nic(tag):
        return spec(tag, plugin=None, moduleName="ice", upgradePolicy={"maxUnavailable": 2})

    world, (host,) = settled(spec("1"), 1)
    world.set_spec(nic("1"), "nic")
    run(world)
    world.set_spec(nic("stuck"), "nic")
    run(world, 20)
    world.set_spec(spec("2"), "q")
    world.delete_policy("p")
    run(world, 60)
    assert tags([host]) == ["1"]


def test_a_module_that_is_held_by_a_stall_keeps_the_plugin_that_it_runs():
    delegated = spec("1", "KMM") | {"operandsManagedBy": "KMM"}
    world, hosts = settled(delegated, 2)
    world.set_spec(delegated | {"resourceRegistration": None, "nodeSelector": {"pool": "typo"}})
    assert run(world)["Stalled"] == "SelectorMatchesNothing"
    assert [host.offers_gpus() for host in hosts] == ["dp"] * 2


@pytest.mark.parametrize("loader", ["KMM", "DaemonSet"])
def test_nodes_that_are_held_from_leaving_get_the_driver_of_a_new_kernel(loader):
    world, hosts = settled(spec("1", loader), 4, kernels=KERNELS[:1])
    world.relabel(hosts[0], {"tier": "typo"})
    world.set_spec(spec("1", loader) | {"nodeSelector": {"tier": "typo"}})
    run(world, 2000)
    for host in reversed(hosts):
        kernel.reboot(world, host, KERNELS[1])
        run(world, 100)
    assert run(world, 2000)["Stalled"] == "LeavingHeld"
    assert tags(hosts) == ["1", "", "1", "1"]


def test_a_canary_that_is_lost_on_each_of_two_kernels_fails_both_builds():
    world, (canary, other) = fleet(2, ONE_KERNEL)
    world.set_spec(spec("reboots", plugin=None, moduleName="ice"))
    run_until(world, lambda: canary.crashes == 1)
    kernel.reboot(world, canary, KERNELS[1])
    run_until(world, lambda: canary.crashes == 2)
    run(world)
    kernel.reboot(world, other, KERNELS[1])
    assert "Stalled" in run(world) and other.crashes == 0


@on_both_loaders
def test_work_that_another_policys_plugin_lets_onto_the_in_tree_driver_after_a_boot_is_drained(loader):
    world, (canary, other) = fleet(2, ONE_KERNEL, in_tree=("xe",))
    world.set_spec(spec("1", plugin=None))
    world.set_spec({"resourceRegistration": "dp"}, "plugin")
    run(world, 3000)
    for host in (canary, other):
        kernel.reboot(world, host, KERNELS[1])
    world.set_spec(spec("2", loader, plugin=None))
    run_until(world, lambda: phases([canary]) == ["Soaking"])
    other.jobs["gpu"] = job = Job()
    assert run(world, 3000) == READY and job.evicted and tags([other]) == ["2"]


def test_a_node_whose_module_is_in_use_keeps_the_driver_that_it_was_soaking_on():
    world, (host, _) = settled(spec("1"), 2, kernels=ONE_KERNEL)
    world.set_spec(spec("2"))
    run_until(world, lambda: phases([host]) == ["Soaking"])
    host.busy = True
    world.set_spec(spec("3"))
    run(world)
    assert (phases([host]), tags([host])) == (["Serving"], ["2"])


def test_a_first_load_that_may_have_happened_unseen_is_replaced_behind_a_taint():
    world, (host,) = fleet(1, ONE_KERNEL, in_tree=())
    world.run(7200)
    world.set_spec(spec("stuck"))
    run_until(world, lambda: phases([host]) == ["Loading"])
    assert not host.node.taints and not host.node.state(NAMES).driver.loaded
    world.set_spec(spec("2"))
    run_until(world, lambda: phases([host]) != ["Loading"])
    assert host.node.taints


def test_kmm_is_not_shown_a_rebooted_node_while_it_has_its_own_copy_of_the_version(monkeypatch):
    """It keeps that until its plugin has stopped, and would load the old driver again."""
    wanted = spec("1", "KMM", upgradePolicy={"strategy": "Reboot"}) | {"operandsManagedBy": "KMM"}
    world, (host,) = settled(wanted, 1, kernels=ONE_KERNEL)
    with monkeypatch.context() as patched:
        end = kubelet._end
        patched.setattr(kubelet, "_end", lambda *arguments: arguments[-1].operand in PLUGINS or end(*arguments))
        world.relabel(host, {NAMES.reload: "true"})
        run_until(world, lambda: phases([host]) == ["Unloading"])
        run(world, 30)
        assert not host.image()
    host.stirred = True
    assert run(world) == READY and tags([host]) == ["1"]


def test_a_version_label_that_the_admin_sets_in_the_middle_of_our_unload_stays():
    world, (host,) = settled(spec("1", "KMM"), 1)
    world.set_spec(spec("2", "KMM"))
    run_until(world, lambda: phases([host]) == ["Unloading"])
    world.set_spec(spec("3", "KMM", version="v3"))
    label_versions(world, [host])
    assert run(world) == READY and tags([host]) == ["3"]


def test_a_rollback_adds_no_driver_to_a_module_whose_plugin_runs_without_one():
    """KMM would leave that plugin's DaemonSet running beside the new one."""
    delegated = {"operandsManagedBy": "KMM"}
    world, (old,) = settled(spec("1", "KMM") | delegated, 1, kernels=ONE_KERNEL, in_tree=("xe",))
    world.delete_host(old)
    world.set_spec({"resourceRegistration": "dp"} | delegated)
    run(world, 10)
    hosts = [world.add_host(KERNELS[0]) for _ in range(2)]
    run_until(world, lambda: all(NAMES.delegated in host.node.labels for host in hosts))
    world.set_spec(spec("1", "KMM") | delegated | {"dp": {"plugin": "r/operand:crashes"}})
    run(world, 3000)
    assert tags(hosts) == ["1", "1"]
    assert {host.node.state(NAMES).driver.loader for host in hosts} == {"KMM"}


def test_a_plugin_that_was_removed_from_the_in_tree_driver_is_not_missed_under_a_later_driver():
    world, (host,) = settled({"resourceRegistration": "dp"}, 1, kernels=ONE_KERNEL, in_tree=("xe",))
    host.busy = True
    world.set_spec(spec("1"))
    run(world)
    world.set_spec(spec("1", plugin=None))
    run(world)
    host.busy = False
    world.retry()
    assert run(world, 3000) == READY and tags([host]) == ["1"]


def nic_policy(tag, loader):
    terms = {"resources": ["example.com/nic"]}
    return {"kernelModule": {"moduleName": "ice", "loader": loader, "image": image(tag), "upgradePolicy": terms}}


def test_work_that_lands_on_the_in_tree_driver_while_a_booted_node_waits_for_its_canary_is_drained():
    world, (canary, other) = settled(nic_policy("1", "DaemonSet"), 2, kernels=ONE_KERNEL)
    for host in (canary, other):
        kernel.reboot(world, host, KERNELS[1])
    run_until(world, lambda: phases([canary]) == ["Soaking"])
    other.jobs["nic"] = job = Job("dp")
    assert run(world, 3000) == READY and job.evicted and tags([other], "ice") == ["1"]


def test_a_pod_that_waits_for_a_vendors_container_after_a_new_kernel_is_not_evicted():
    terms = {"resources": ["gpu.intel.com/xe"]}
    world, (host, _) = settled({"operands": [container(image("1"))], "upgradePolicy": terms}, 2)
    kernel.reboot(world, host, KERNELS[1])
    host.jobs["gpu"] = job = Job("dp")
    assert run(world, 3000) == READY and tags([host]) == ["1"] and not job.asked


def test_work_that_lands_on_the_in_tree_driver_while_a_booted_node_changes_its_loader_is_drained():
    world, (host, _) = settled(nic_policy("1", "DaemonSet"), 2, kernels=ONE_KERNEL)
    world.set_spec(nic_policy("2", "KMM"))
    kernel.reboot(world, host, KERNELS[1])
    run_until(world, lambda: phases([host]) == ["Unloading"])
    assert not host.node.taints and not host.image("ice")
    host.jobs["nic"] = job = Job("dp")
    assert run(world, 3000) == READY and job.evicted and tags([host], "ice") == ["2"]
