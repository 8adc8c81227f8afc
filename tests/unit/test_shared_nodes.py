"""One policy's change, and what another may meanwhile do on the same nodes. On the simulated world."""

from api import labels
from tests.simulation import kernel
from tests.simulation.cases import fleet, phases, run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS, Job

READY = {"Ready": "Ready"}
ONE_KERNEL = KERNELS[:1]
MONITORED_PLUGIN = {"resourceRegistration": "dp", "resourceMonitoring": True}


def nic(tag):
    return spec(tag, plugin=None, moduleName="ice")


def phase(world, host, policy):
    return host.node.state(world.names(policy)).phase.name


def test_a_node_that_only_reboots_is_not_kept_out_beside_another_policys_change():
    world, hosts = fleet(2, ONE_KERNEL, in_tree=("ice", "xe"))
    world.set_spec(nic("1"), "nic")
    world.set_spec({"resourceRegistration": "dp"})
    run(world)
    world.set_spec(nic("2"), "nic")
    run_until(world, lambda: phase(world, hosts[0], "nic") == "Soaking")
    world.set_spec({"resourceRegistration": "dp", "logLevel": 3})
    run(world, 5)
    hosts[1].stalled = True
    kernel.reboot(world, hosts[1])
    run(world, 10)
    assert not hosts[1].node.taints


def test_a_first_load_is_not_turned_to_another_driver_in_another_policys_change():
    world, hosts = fleet(1)
    world.set_spec(nic("1"), "nic")
    run(world)
    world.set_spec(spec("broken", plugin=None))
    run_until(world, lambda: phases(hosts) == ["Failed"])
    world.set_spec(nic("2"), "nic")
    run_until(world, lambda: phase(world, hosts[0], "nic") == "Soaking")
    world.set_spec(spec("1", plugin=None))
    run(world, 30)
    assert phases(hosts) == ["Failed"]
    assert run(world) == READY


def test_a_failed_change_does_not_keep_another_policys_driver_from_a_new_kernel():
    world, hosts = settled(spec("1", plugin=None), 2, kernels=ONE_KERNEL)
    world.set_spec({"resourceRegistration": "dp"}, "plugin")
    run(world)
    world.set_spec({"resourceRegistration": "dp", "logLevel": 3}, "plugin")
    run_until(world, lambda: phase(world, hosts[0], "plugin") == "Soaking")
    kernel.reboot(world, hosts[0], KERNELS[1])
    assert run(world, 1500) == READY and hosts[0].offers_gpus() and not hosts[0].node.taints


def test_a_policy_is_not_orphaned_while_its_monitor_is_stopped_for_anothers_driver():
    world, hosts = settled(spec("1", plugin=None), 1)
    world.set_spec(MONITORED_PLUGIN, "plugin")
    run(world)
    world.set_spec(spec("2", plugin=None))
    run_until(world, lambda: not hosts[0].monitors())
    world.delete_policy("plugin", "orphan")
    assert run(world) == READY and "plugin" not in world.policies
    assert tags(hosts) == ["2"] and hosts[0].monitors()


def test_a_node_that_a_first_driver_was_taken_off_still_counts_against_that_policy():
    world, hosts = fleet(2, in_tree=("ice", "xe"))
    world.relabel(hosts[0], {"gpu": "yes"})
    world.relabel(hosts[1], {"pool": "b"})
    world.set_spec(spec("1") | {"nodeSelector": {"gpu": "yes"}})
    run(world)
    world.set_spec(nic("broken") | {"nodeSelector": {"pool": "a"}}, "nic")
    assert run(world, 1500, "nic")["Stalled"] == "Quarantined"
    world.set_spec(spec("2") | {"nodeSelector": {"gpu": "yes"}})
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    world.relabel(hosts[1], {"pool": "a"})
    run(world, 30)
    assert phase(world, hosts[1], "nic") == "Unmanaged" and not hosts[1].node.taints


def test_a_driver_that_a_deleted_policy_has_left_is_replaced_only_behind_a_taint():
    world, hosts = settled(spec("1"), size=3)
    world.annotate("p", labels.KEEP_DRIVERS, "true")
    world.delete_policy()
    world.run(600)
    world.set_spec(spec("2"), "q")
    world.run(1500)
    # The oracle objects to an unload with no taint.
    assert tags(hosts) == ["2"] * 3


def test_a_reboot_that_another_policy_asks_for_is_no_loss():
    world, hosts = fleet(2, ONE_KERNEL)
    world.set_spec(nic("1"), "nic")
    world.set_spec(spec("1"))
    run(world, 3000)
    world.set_spec(nic("2"), "nic")
    run_until(world, lambda: tags(hosts, "ice") == ["2"] * 2)
    world.set_spec(spec("2", upgradePolicy={"strategy": "Reboot"}))
    assert run(world, 1500, "nic") == run(world, 0) == READY
    assert tags(hosts) == tags(hosts, "ice") == ["2"] * 2


def test_a_soak_does_not_run_behind_another_policys_taint():
    verify = {"upgradePolicy": {"verify": {"image": "r/test:good"}}}
    world, (host,) = fleet(1, ONE_KERNEL)
    world.set_spec(spec("1", plugin=None, moduleName="ice", **verify), "nic")
    world.set_spec(spec("1") | {"dependsOn": ["nic"]})
    run(world, 3000)
    world.set_spec(spec("2", plugin=None, moduleName="ice", **verify), "nic")
    run_until(world, lambda: (phase(world, host, "p"), phase(world, host, "nic")) == ("Soaking", "Testing"))
    host.stalled = True
    run(world, 300)
    assert host.node.taints and phases([host]) == ["Soaking"]
    host.stalled, host.stirred = False, True
    run_until(world, lambda: not host.node.taints)
    run(world, 30)
    assert phases([host]) == ["Soaking"] and run(world) == READY


def test_a_node_whose_fault_has_failed_two_policies_is_rolled_back_by_one_at_a_time():
    world, (host,) = fleet(1, ONE_KERNEL, in_tree=("ice", "xe"))
    world.set_spec(spec("1", plugin=None), "xe")
    world.set_spec({"resourceRegistration": "dra"}, "plugin")
    run(world, 3000)
    world.set_spec(spec("2", plugin=None), "xe")
    world.set_spec({"resourceRegistration": "dra", "logLevel": 3}, "plugin")
    run(world, 300)
    host.jobs["gpu"] = Job("dra")
    host.lacks_gpus = host.stirred = world.changed = True
    world.oracle.troubled(host)
    seen = set()
    world.run(600, until=lambda: seen.add((phase(world, host, "xe"), phase(world, host, "plugin"))))
    assert ("Failed", "Failed") in seen and tags([host]) == ["1"]
    assert not seen & {("Draining", "Stopping"), ("Stopping", "Stopping")}


def test_a_lost_driver_is_loaded_again_though_its_loss_has_failed_another_policys_change():
    world, (host,) = fleet(1, ONE_KERNEL)
    world.set_spec(spec("1", "KMM", plugin=None), "xe")
    for level in (1, 2):
        world.set_spec({"resourceRegistration": "dp", "logLevel": level}, "plugin")
        run(world, 3000, "xe")
    world.set_spec({"resourceRegistration": "dp", "logLevel": 1}, "plugin")
    run_until(world, lambda: phase(world, host, "plugin") == "Soaking")
    kernel.lose(world, host, "xe")
    assert run(world, 3000, "xe") == READY and host.offers_gpus()


def test_the_change_that_an_orphaned_policy_leaves_on_a_node_holds_up_no_other_policys_soak():
    world, (host,) = fleet(1)
    world.set_spec(nic("stuck"))
    run_until(world, lambda: phases([host]) == ["Loading"])
    world.delete_policy(cascade="orphan")
    run_until(world, lambda: not world.policies)
    assert host.node.state(world.names()).is_tainted
    world.set_spec(spec("1"), "gpu")
    assert run(world, policy="gpu") == READY


def test_a_node_that_died_of_a_reverted_driver_still_counts_against_another_policys_budget():
    at_once = {"upgradePolicy": {"soak": "0s", "resources": ["example.com/nic"]}}
    world, (dead, other) = settled(spec("1", plugin=None, moduleName="ice", **at_once), 2, kernels=ONE_KERNEL)
    world.set_spec(spec("1", **at_once), "gpu")
    run(world)
    other.jobs["nic"] = Job(protected=True)
    world.set_spec(spec("2", plugin=None, moduleName="ice", **at_once))
    run_until(world, lambda: tags([dead], "ice") == ["2"] and phases([other]) == ["Draining"])
    world.set_up(dead, False)
    world.set_spec(spec("1", plugin=None, moduleName="ice", **at_once))
    run(world)
    other.jobs.clear()
    world.set_spec(spec("2", **at_once), "gpu")
    assert run(world, policy="gpu")["Stalled"] == "BudgetSpent" and tags([other]) == ["1"]
    world.set_up(dead, True)
    assert run(world, policy="gpu") == READY
