"""Two events that are each harmless, and together could slip past the budget or the status. On the simulated world."""

import pytest

from controller.snapshot.node import Taint
from tests.simulation import kernel
from tests.simulation.cases import by_kernel, fleet, phases, run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS, Job

READY = {"Ready": "Ready"}
ONE_KERNEL = KERNELS[:1]
POOL_TAINT = Taint("gpu", "", "NoSchedule")
on_both_loaders = pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])


def tolerating(key):
    return {"tolerations": [{"key": key, "operator": "Exists"}]}


def with_only_the_first_selected(world, hosts, wanted):
    world.relabel(hosts[0], {"early": "yes"})
    world.set_spec(wanted | {"nodeSelector": {"early": "yes"}})
    assert run(world) == READY


def after_the_first_has_changed(size=4):
    world, hosts = settled(spec("1"), size, kernels=ONE_KERNEL)
    world.set_spec(spec("2"))
    run_until(world, lambda: phases(hosts)[1] == "Soaking")
    return world, hosts


def test_node_repair_frees_the_place_of_one_lost_node_and_of_no_second():
    world, hosts = after_the_first_has_changed(5)
    for lost in hosts[:2]:
        world.set_up(lost, False)
        assert run(world, 100)["Stalled"] in ("BudgetSpent", "RolloutHalted")
        world.delete_host(lost)
        run(world, 30)
    assert run(world)["Stalled"] == "RolloutHalted" and tags(hosts[3:]) == ["1", "1"]


def test_an_edit_to_the_operands_does_not_lift_a_halt():
    world, hosts = after_the_first_has_changed()
    for lost in hosts[:2]:
        world.set_up(lost, False)
        run(world, 5)
        world.delete_host(lost)
    run(world, 100)
    world.set_spec(spec("2") | {"logLevel": 3})
    assert run(world)["Stalled"] == "RolloutHalted" and tags(hosts[2:]) == ["1", "1"]


def test_a_changed_node_that_later_offers_no_devices_lets_no_further_node_start():
    world, hosts = after_the_first_has_changed()
    hosts[0].stalled = True
    world.edit_node(hosts[0], allocatable=())
    assert run(world)["Stalled"] == "DevicesMissing" and [host.unloads for host in hosts[2:]] == [0, 0]


@on_both_loaders
def test_older_nodes_of_an_untried_kernel_get_a_canary_when_they_are_selected(loader):
    world, hosts = fleet(5, [KERNELS[0], *[KERNELS[1]] * 4])
    wanted = spec("1", loader, kernelMappings=by_kernel("1", "panics"))
    with_only_the_first_selected(world, hosts, wanted)
    world.set_spec(wanted)
    assert "Stalled" in run(world, 1500) and sum(not host.node.up for host in hosts) == 1


@on_both_loaders
def test_older_nodes_that_are_selected_later_keep_a_live_driver_through_a_pause(loader):
    world, hosts = fleet(4, ONE_KERNEL)
    del hosts[0].modules["ice"]
    with_only_the_first_selected(world, hosts, spec("1", loader, plugin=None, moduleName="ice"))
    world.set_spec(spec("1", loader, plugin=None, moduleName="ice", upgradePolicy={"paused": True}))
    assert run(world)["Reconciling"] == "Paused" and tags(hosts, "ice") == ["1", "", "", ""]


def test_an_edit_to_the_operands_starts_no_second_canary_of_a_first_driver():
    world, hosts = fleet(3, ONE_KERNEL)
    world.set_spec(spec("1"))
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    world.set_spec(spec("1") | {"logLevel": 3})
    run(world, 40)
    assert tags(hosts) == ["1", "", ""] and run(world) == READY


def test_a_revision_that_lost_a_kernels_mapping_is_not_that_kernels_way_back():
    world, hosts = settled(spec("1", kernelMappings=by_kernel("1", "1")))
    world.set_spec(spec("1", kernelMappings=by_kernel("1", "broken")[:1]))
    run(world)
    world.set_spec(spec("1", kernelMappings=by_kernel("1", "broken")))
    assert "Stalled" in run(world, 1500) and tags(hosts) == ["1"] * 4


def test_a_rollback_takes_away_a_first_plugin_that_failed():
    world, hosts = settled(spec("1", plugin=None), 3, kernels=ONE_KERNEL)
    world.set_spec(spec("2") | {"dp": {"plugin": "r/plugin:missing"}})
    assert "Stalled" in run(world, 1500)
    assert tags(hosts) == ["1"] * 3 and not any(host.node.taints for host in hosts)


def test_a_canary_that_dies_while_the_selector_has_a_typo_fails_its_revision():
    world, hosts = settled(spec("1"), 3, kernels=ONE_KERNEL)
    world.set_spec(spec("2"))
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    world.set_spec(spec("2") | {"nodeSelector": {"typo": "x"}})
    run(world, 5)
    world.set_up(hosts[0], False)
    run(world, 5)
    world.set_spec(spec("2"))
    world.set_up(hosts[0], True)
    assert run(world)["Stalled"] == "NodeLost" and tags(hosts) == ["1"] * 3


def test_a_rename_with_a_typo_in_its_tolerations_unloads_nothing():
    world, hosts = settled(spec("1") | tolerating("gpu"), 3, taints=(POOL_TAINT,))
    world.set_spec(spec("1") | tolerating("gpus"), "q")
    world.delete_policy("p")
    assert run(world, policy="q")["Ready"] == "TaintNotTolerated" and tags(hosts) == ["1"] * 3
    world.set_spec(spec("1") | tolerating("gpu"), "q")
    assert run(world, policy="q") == READY and "p" not in world.policies


def test_a_policy_that_is_split_in_two_hands_over_its_driver_first():
    world, hosts = settled(spec("1"), 3, kernels=ONE_KERNEL)
    world.set_spec({"resourceRegistration": "dp"}, "plugin")
    world.set_spec(spec("misbuilt", plugin=None), "driver")
    world.delete_policy("p")
    assert run(world, policy="plugin")["Ready"] == "AwaitingHandover"
    assert all(host.offers_gpus() and not host.node.taints for host in hosts)
    world.set_spec(spec("2", plugin=None), "driver")
    assert run(world, 1500, "plugin") == READY and tags(hosts) == ["2"] * 3


def test_a_policy_whose_plugin_runs_nowhere_is_not_ready():
    world, _ = fleet(3, taints=(POOL_TAINT,))
    world.set_spec({"resourceRegistration": "dp"} | tolerating("gpus"))
    assert run(world) == {"Ready": "TaintNotTolerated"}


def test_a_policy_that_waits_behind_anothers_failed_node_is_stalled():
    world, _ = settled(spec("1", upgradePolicy={"autoRollback": False}), 3, kernels=ONE_KERNEL)
    world.set_spec(spec("1", plugin=None, moduleName="ice"), "nic")
    run(world)
    world.set_spec(spec("broken", upgradePolicy={"autoRollback": False}))
    run(world)
    world.set_spec(spec("2", plugin=None, moduleName="ice"), "nic")
    assert run(world, policy="nic")["Stalled"] == "BudgetSpent"


def test_reverting_an_edit_that_offered_more_devices_strands_no_node():
    denying = spec("1") | {"dp": {"denyIDs": ["0x1234"]}}
    world, hosts = settled(denying, 3, kernels=ONE_KERNEL)
    world.set_spec(spec("1"))
    run_until(world, lambda: phases(hosts)[1] == "Soaking")
    ((resource, count),) = hosts[0].node.allocatable
    world.edit_node(hosts[0], allocatable=((resource, str(int(count) + 1)),))
    hosts[0].stalled = True
    world.set_spec(denying)
    run_until(world, lambda: phases(hosts)[0] == "Stopping")
    hosts[0].stalled, hosts[0].stirred = False, True
    assert run(world, 1500) == READY


def test_a_policy_is_not_ready_while_a_new_node_has_only_the_last_good_driver():
    world, hosts = settled(spec("1", plugin=None), 1)
    world.delete_host(hosts[0])
    world.set_spec(spec("2", plugin=None))
    run(world, 5)
    joined = world.add_host(KERNELS[0])
    run_until(world, lambda: phases([joined]) == ["Serving"])
    assert tags([joined]) == ["1"] and world.operator.conditions() != READY


def test_a_policy_is_not_ready_as_a_node_ends_its_soak_without_an_added_plugin():
    world, hosts = settled(spec("1"), 2, kernels=ONE_KERNEL)
    world.set_spec(spec("1", plugin=None))
    run_until(world, lambda: phases(hosts)[1] == "Soaking")
    world.set_spec(spec("1"))
    run_until(world, lambda: world.operator.conditions() == READY)
    assert all(host.offers_gpus() for host in hosts)


@pytest.mark.parametrize("plugin", ["dp", None])
def test_a_restart_of_the_dra_plugin_that_becomes_its_removal_drains_the_node(plugin):
    world, hosts = settled(spec("1", plugin="dra"), 2, kernels=ONE_KERNEL)
    hosts[0].jobs["gpu"] = Job("dra")
    world.set_spec(spec("1", plugin="dra") | {"logLevel": 3})
    run_until(world, lambda: not hosts[0].offers_gpus())
    world.set_spec(spec("1", plugin=plugin))
    assert run(world) == READY and not hosts[0].jobs


def test_a_drain_that_blocks_the_mending_of_a_failed_node_stalls_the_policy():
    upgrade = {"autoRollback": False}
    world, hosts = settled(spec("1", upgradePolicy=upgrade), 2, kernels=ONE_KERNEL)
    world.set_spec(spec("deviceless", upgradePolicy=upgrade))
    run(world, 1500)
    hosts[0].jobs["gpu"] = Job(protected=True)
    world.set_spec(spec("2", upgradePolicy=upgrade))
    assert run(world, 7200)["Stalled"] == "DrainBlocked"


def test_a_node_whose_mapping_goes_in_its_handover_keeps_its_place_until_it_serves():
    world, hosts = settled(spec("1"), 2)
    world.set_spec(spec("1"), "q")
    world.delete_policy("p")
    run_until(world, lambda: phases(hosts)[0] == "Unloading")
    world.set_spec(spec("1", kernelMappings=by_kernel("1", "1")[1:]), "q")
    assert run(world, 1500, "q")["Stalled"] == "DevicesMissing" and hosts[1].offers_gpus()


@on_both_loaders
def test_a_handover_that_the_old_policy_cannot_end_stalls_the_new_one(loader):
    world, hosts = settled(spec("1", loader), 2, kernels=ONE_KERNEL)
    hosts[0].busy = True
    world.set_spec(spec("1", loader), "q")
    world.delete_policy("p")
    assert run(world, 1500, "q")["Stalled"] == "AwaitingHandover" and hosts[1].offers_gpus()


def test_a_drain_is_not_forced_once_its_timeout_has_passed():
    world, hosts = settled(spec("1"), 2, kernels=ONE_KERNEL)
    hosts[0].jobs["gpu"] = Job(protected=True)
    world.set_spec(spec("2", upgradePolicy={"drainTimeout": "1m"}))
    assert run(world, 3600)["Stalled"] == "DrainBlocked"
    assert phases(hosts) == ["Draining", "Serving"] and hosts[0].offers_gpus()


def test_a_node_that_kmm_will_unload_on_its_return_is_drained_before_it_is_given_up():
    world, hosts = settled(spec("1", "KMM"), 2, kernels=ONE_KERNEL)
    hosts[0].jobs["gpu"] = job = Job(protected=True)
    world.set_up(hosts[0], False)
    world.delete_policy()
    assert run(world)["Ready"] == "DrainBlocked" and phases(hosts)[0] == "Serving"
    job.protected, world.changed = False, True
    run(world)
    assert job.evicted and phases(hosts)[0] == "Unmanaged"
    world.set_up(hosts[0], True)
    run(world)
    assert tags(hosts) == ["", ""] and not world.policies


def test_a_first_load_that_is_turned_to_another_driver_looks_for_consumers_again():
    world, _ = settled(spec("1", "KMM", upgradePolicy={"soak": "0s"}), 1, in_tree=("xe",))
    joined = world.add_host(KERNELS[0])
    joined.stalled = True
    run_until(world, lambda: phases([joined]) == ["Loading"])
    world.set_spec(spec("2", "KMM", upgradePolicy={"soak": "0s"}))
    run_until(world, lambda: phases([joined]) == ["Unloading"])
    joined.jobs["gpu"] = Job()
    joined.stalled, joined.stirred = False, True
    assert run(world, 1500) == READY and not joined.jobs


def test_a_reboot_of_the_whole_fleet_halts_and_each_changed_node_comes_back_on_the_good_driver():
    world, hosts = settled(spec("1"), size=4, kernels=KERNELS[:1])
    world.set_spec(spec("2"))
    run_until(world, lambda: phases(hosts)[2] == "Soaking")
    for host in hosts:
        kernel.reboot(world, host)
    assert run(world)["Stalled"] == "RolloutHalted" and tags(hosts) == ["1"] * 4


def test_a_node_that_stays_down_with_a_reverted_driver_makes_no_other_outage_count():
    world, hosts = settled(spec("1"), 20, kernels=KERNELS[:1])
    world.set_spec(spec("2"))
    run(world, 1200)
    world.set_up(hosts[-1], False)
    run(world, 100)
    world.set_spec(spec("1"))
    run(world, 86400)
    world.set_up(hosts[3], False)
    run(world, 600)
    world.set_spec(spec("3"))
    run(world, 3000)
    assert tags(hosts).count("3") == 18
