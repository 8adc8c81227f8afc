"""The admin's terms where they meet trouble, or each other. The simulation's oracle watches each case too."""

import pytest

from api import labels
from tests.simulation import kernel, kubelet
from tests.simulation.cases import NAMES, fleet, phases, run, run_until, settled, spec, tags
from tests.simulation.host import AWAITED, BYSTANDER, KERNELS, Job

ONE_KERNEL = KERNELS[:1]
NEVER = [{"schedule": "0 0 1 1 *", "duration": "1h"}]
WAIT = {"podSelector": {"matchLabels": AWAITED}}
on_both_loaders = pytest.mark.parametrize("loader", ["KMM", "DaemonSet"])


def on_terms(tag, loader="DaemonSet", **terms):
    return spec(tag, loader, upgradePolicy={"maxUnavailable": 1, "loadTimeout": "90s"} | terms)


def start(size=3, loader="DaemonSet", **terms):
    return settled(on_terms("1", loader, **terms), size, kernels=ONE_KERNEL)


def tainted(hosts):
    return [host.name for host in hosts if host.node.has_taint(labels.UPGRADING_TAINT)]


def boots(world):
    return [line.split()[1].rstrip(":") for line in world.trace if ": boots " in line]


# Windows


def test_a_node_starts_only_in_a_window_and_finishes_outside_it():
    world, hosts = start(2)
    world.now += 3600 - world.now % 3600 + 60
    world.set_spec(on_terms("2", windows=[{"schedule": "*/30 * * * *", "duration": "15s"}]))
    assert run(world, 1700)["Reconciling"] == "AwaitingWindow" and tags(hosts) == ["1", "1"]
    assert run(world, 1700)["Reconciling"] == "AwaitingWindow" and tags(hosts) == ["2", "1"]
    assert run(world, 1700) == {"Ready": "Ready"}


def test_a_rollback_waits_for_no_window_but_a_reload_and_a_leaving_node_still_do():
    world, hosts = start()
    world.set_spec(on_terms("flawed", soak="5m"))
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    world.set_spec(on_terms("flawed", soak="5m", windows=NEVER))
    kernel.reboot(world, hosts[0])
    assert run(world)["Stalled"] == "NodeRebooted" and tags(hosts) == ["1"] * 3
    world.relabel(hosts[1], {NAMES.reload: "true"})
    world.relabel(hosts[2], {"pool": "b"})
    world.set_spec(on_terms("flawed", windows=NEVER) | {"nodeSelector": {"pool": "a"}})
    run(world, 1000)
    assert [host.unloads for host in hosts[1:]] == [0, 0]


def test_a_second_edit_does_not_drain_a_soaking_node_outside_a_window():
    world, hosts = start(2)
    world.set_spec(on_terms("2"))
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    world.set_spec(on_terms("3", windows=NEVER))
    assert run(world)["Reconciling"] == "AwaitingWindow" and tags(hosts) == ["2", "1"]


def test_a_closed_window_hides_no_spent_budget():
    world, hosts = start()
    world.set_spec(on_terms("2"))
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    world.set_spec(on_terms("2", windows=NEVER))
    run(world)
    world.set_up(hosts[0], False)
    assert run(world)["Stalled"] == "BudgetSpent"


# Zones


def test_a_zone_is_finished_before_the_next_begins():
    world, hosts = start(6)
    world.set_spec(on_terms("2", topologyKey="zone", maxUnavailable="100%"))
    run_until(world, lambda: any(host.zone == "b" and host.unloads for host in hosts))
    assert tags(hosts[::2]) == ["2"] * 3 and phases(hosts[::2]) == ["Serving"] * 3


def test_in_a_rename_a_node_that_only_the_old_policy_still_has_out_keeps_its_zone_open():
    terms = {"maxUnavailable": 2, "topologyKey": "zone", "soak": "0s"}
    world, (leaving, other) = start(2, **terms)
    world.set_spec(on_terms("1", **terms) | {"nodeSelector": {"pool": "a"}}, "q")
    world.delete_policy("p")
    run_until(world, lambda: phases([leaving]) == ["Stopping"])
    world.relabel(leaving, {"pool": "b"})
    run_until(world, lambda: other.name in tainted([other]))
    assert tainted([leaving]) == []


def test_a_rebooted_node_that_takes_its_turn_opens_no_second_zone():
    terms = {"topologyKey": "zone", "maxUnavailable": 4, "strategy": "OnNextBoot", "soak": "5m"}
    world, hosts = start(6)
    world.set_spec(on_terms("2", **terms))
    run(world, 30), kernel.reboot(world, hosts[4]), run(world)
    world.relabel(hosts[0], {NAMES.reload: "true"})
    run(world, 30), kernel.reboot(world, hosts[1]), run(world, 30)
    world.relabel(hosts[3], {NAMES.reload: "true"})
    run(world, 30)
    assert tags(hosts) == ["2", "2", "1", "1", "2", "1"]


def test_a_zone_whose_nodes_get_no_place_does_not_keep_an_ailing_node_of_another_from_its_fix():
    terms = {"topologyKey": "zone", "soak": "0s"}
    world, hosts = start(4, **terms)
    world.set_spec(on_terms("2", **terms))
    run_until(world, lambda: phases(hosts)[1] == "Loading")
    hosts[0].blips_until, hosts[0].stirred = world.now + 1e4, True
    world.oracle.troubled(hosts[0])
    assert run(world)["Stalled"] == "BudgetSpent"
    world.set_spec(on_terms("1", **terms))
    run_until(world, lambda: tags(hosts)[0] == "1")


def test_a_node_whose_reboot_is_stuck_pins_no_zone():
    world, hosts = start(4)
    world.set_spec(on_terms("2", topologyKey="zone", strategy="Reboot", maxUnavailable=2, maxFailures=1))
    run_until(world, lambda: phases(hosts)[2] == "Rebooting")
    hosts[2].boots_at, hosts[2].stalled = None, True
    world.oracle.troubled(hosts[2])
    run(world)
    assert tags(hosts) == ["2", "2", "1", "2"]


# Jobs


def test_a_job_is_evicted_only_after_the_timeout():
    world, hosts = start(1)
    hosts[0].jobs["gpu"] = job = Job(awaited=True)
    world.set_spec(on_terms("2", waitFor=WAIT | {"timeout": "1h"}))
    assert run(world, 3500)["Reconciling"] == "AwaitingJobs" and not job.asked
    assert run(world) == {"Ready": "Ready"} and job.evicted


@pytest.mark.parametrize("first_job", [False, True])
def test_a_job_that_lands_in_the_soak_has_its_own_wait_when_the_driver_is_lost(first_job):
    world, (host,) = start(1)
    if first_job:
        host.jobs["gpu"] = Job(awaited=True)
    world.set_spec(on_terms("2", waitFor=WAIT | {"timeout": "20m"}))
    run_until(world, lambda: phases([host]) == ["Soaking"])
    host.jobs["gpu"] = job = Job(awaited=True)
    (loader,) = (each for each in host.processes.values() if each.pod.role == "loader")
    world.edit_pod(host, loader, ready=False, unready_since=world.now)
    world.oracle.troubled(host)
    host.loads_nothing_new = True
    run(world, 1100)
    assert tainted([host]) and not job.asked
    host.loads_nothing_new = False
    run(world)
    assert job.evicted and tags([host]) == ["1"]


def test_a_job_that_slips_in_after_the_drain_is_spared():
    world, (host,) = start(1)
    world.set_spec(on_terms("2", waitFor=WAIT | {"timeout": "20m"}))
    run_until(world, lambda: phases([host]) == ["Stopping"])
    host.jobs["gpu"] = job = Job(awaited=True)
    assert "Stalled" not in run(world, 1100) and not job.asked
    assert run(world) == {"Ready": "Ready"} and job.evicted


def test_a_deletion_that_gives_a_node_up_evicts_no_job_that_is_waited_for():
    world, (host,) = start(1, "KMM", waitFor=WAIT)
    host.jobs["gpu"] = job = Job(awaited=True)
    world.set_up(host, False)
    world.delete_policy()
    run_until(world, lambda: phases([host]) == ["Unmanaged"])
    assert not job.asked


# Canaries


def test_a_canary_that_gave_up_its_lane_does_not_try_the_driver_beside_its_stand_in():
    world, hosts = start()
    for host in hosts:
        host.jobs["gpu"] = Job(awaited=True)
    world.set_spec(on_terms("smoulders", maxUnavailable=3, waitFor=WAIT))
    run(world, 30)
    assert tainted(hosts) == ["n0"]
    hosts[1].jobs, world.changed = {}, True
    run_until(world, lambda: tags(hosts)[1] == "smoulders")
    hosts[0].jobs, world.changed = {}, True
    run(world, 30)
    assert phases(hosts) == ["Draining", "Soaking", "Serving"] and hosts[0].offers_gpus()
    assert run(world)["Stalled"] == "NodeLost"
    assert [host.unloads for host in hosts] == [0, 1, 0]


# Reboots


@on_both_loaders
def test_each_node_reboots_once(loader):
    world, hosts = start(3, loader)
    world.trace = []
    for host in hosts:
        host.jobs[BYSTANDER] = Job()
    world.set_spec(on_terms("2", loader, strategy="Reboot"))
    assert run(world) == {"Ready": "Ready"} and tags(hosts) == ["2"] * 3
    assert boots(world) == ["n0", "n1", "n2"] and not any(host.unloads for host in hosts)


@on_both_loaders
def test_a_reboot_pod_that_is_lost_in_the_shutdown_is_not_made_again(loader):
    world, (host,) = start(1, loader)
    world.trace = []
    world.set_spec(on_terms("2", loader, strategy="Reboot"))
    run_until(world, lambda: host.boots_at)
    (pod,) = (each for each in host.processes.values() if each.pod.role == "reboot" and not each.pod.terminating)
    kernel.reboot(world, host)
    world.remove_pod(host, pod)
    assert run(world) == {"Ready": "Ready"} and boots(world) == ["n0"]


def test_an_unload_that_the_seal_refused_is_no_failure_after_the_reboot():
    world, (host,) = start(1, "KMM")
    world.set_spec(on_terms("2", "KMM", strategy="Reboot"))
    run_until(world, lambda: host.boots_at)
    world.kmm.running = False
    run_until(world, lambda: phases([host]) == ["Unloading"])
    assert "Stalled" not in run(world, 30)
    world.kmm.running = host.stirred = True
    assert run(world) == {"Ready": "Ready"}


def test_a_load_that_may_have_begun_is_not_undone_live():
    world, (host,) = start(1)
    world.set_spec(on_terms("2", strategy="Reboot"))
    run_until(world, lambda: tags([host]) == ["2"])
    (loader,) = (each for each in host.processes.values() if each.pod.role == "loader")
    reported = loader.pod
    world.edit_pod(host, loader, report=None, agent_done=False, ready=False)
    world.set_spec(on_terms("3", strategy="Reboot"))
    run(world, 10)
    world.edit_pod(host, loader, report=reported.report, agent_done=True, ready=True)
    assert run(world) == {"Ready": "Ready"} and host.unloads == 0


@on_both_loaders
def test_the_reboot_of_a_handover_fails_nothing(loader):
    world, hosts = start(2, loader, strategy="Reboot")
    world.set_spec(on_terms("2", loader, strategy="Reboot"), "heir")
    world.delete_policy()
    assert run(world, policy="heir") == {"Ready": "Ready"} and tags(hosts) == ["2", "2"]


# Single nodes


def test_a_reload_does_not_hide_a_canarys_failure():
    world, hosts = start()
    world.set_spec(on_terms("smoulders", maxUnavailable=3))
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    world.set_spec(on_terms("smoulders", maxUnavailable=3, paused=True))
    world.relabel(hosts[0], {NAMES.reload: "true"})
    run(world, 100)
    world.set_spec(on_terms("smoulders", maxUnavailable=3))
    assert run(world)["Stalled"] == "NodeLost" and tags(hosts)[1:] == ["1", "1"]


@pytest.mark.parametrize("drop", ["deleted", "unselected"])
def test_a_node_that_the_old_name_is_unloading_keeps_its_place_when_the_new_one_no_longer_wants_it(drop):
    world, (claimed, other) = start(2, soak="0s")
    heir, terms = world.names("heir"), {"soak": "0s", "leaveGracePeriod": "0s"}
    world.relabel(other, {"pool": "b"})
    world.set_spec(on_terms("1", **terms) | {"nodeSelector": {"pool": "a"}})
    world.set_spec(on_terms("1", **terms) | {"nodeSelector": {"zone": "b"}}, "heir")
    run(world, policy="heir")
    world.relabel(claimed, {"zone": "b"})
    world.delete_policy()
    run_until(world, lambda: phases([claimed]) == ["Unloading"])
    claimed.stalled = True
    if drop == "deleted":
        world.delete_policy("heir")
    else:
        world.relabel(claimed, {"zone": "a"})
        world.set_spec(on_terms("2", **terms) | {"nodeSelector": {"zone": "b"}}, "heir")
    run(world, 60)
    assert tainted([claimed, other]) == [claimed.name] and tags([other]) == ["1"]
    claimed.stalled, claimed.stirred = False, True
    run(world)
    assert not tainted([claimed, other]) and heir.state not in claimed.node.states
    assert tags([claimed, other]) == ["", "" if drop == "deleted" else "2"]


@on_both_loaders
def test_a_rename_that_is_replaced_by_another_in_mid_handover_finishes(loader):
    world, hosts = settled(spec("1", loader), 2, kernels=ONE_KERNEL)
    world.set_spec(spec("2", loader), "typo")
    world.delete_policy()
    run_until(world, lambda: "Stopping" in phases(hosts))
    world.delete_policy("typo")
    world.set_spec(spec("3", loader), "heir")
    assert run(world, 3000, "heir") == {"Ready": "Ready"}
    assert list(world.policies) == ["heir"] and tags(hosts) == ["3", "3"] and not tainted(hosts)


def test_a_node_that_is_held_for_the_old_name_holds_up_no_rename():
    world, hosts = start()
    world.relabel(hosts[0], {NAMES.hold: "true"})
    world.set_spec(on_terms("2"), "heir")
    world.delete_policy()
    run(world)
    assert tags(hosts) == ["1", "2", "2"] and not tainted(hosts)
    world.relabel(hosts[0], {NAMES.hold: None})
    assert run(world, policy="heir") == {"Ready": "Ready"}


# Verify


def test_an_edit_to_the_operands_gives_no_untested_driver_back():
    world, hosts = start(2)
    wanted = on_terms("2", verify={"image": "r/test:unready"})
    world.set_spec(wanted)
    run_until(world, lambda: phases(hosts)[0] == "Testing")
    world.set_spec(wanted | {"logLevel": 3})
    run_until(world, lambda: not tainted(hosts))
    assert tags(hosts) == ["1", "1"]


# On the next boot


@on_both_loaders
def test_of_nodes_that_reboot_together_one_tries_the_new_driver(loader):
    world, hosts = start(3, loader)
    world.set_spec(on_terms("2", loader, strategy="OnNextBoot", maxUnavailable=3))
    assert run(world)["Reconciling"] == "AwaitingReboot" and tags(hosts) == ["1"] * 3
    for host in hosts:
        kernel.reboot(world, host)
    assert run(world, 1000)["Reconciling"] == "AwaitingReboot" and sorted(tags(hosts)) == ["1", "1", "2"]
    world.set_spec(on_terms("2", loader, strategy="OnNextBoot", windows=NEVER))
    for host in hosts:
        kernel.reboot(world, host)
    assert run(world) == {"Ready": "Ready"}


# Deletion


def test_an_orphaning_waits_for_the_operands_of_a_rebooted_node():
    world, (host,) = start(1, "KMM")
    kernel.reboot(world, host)
    host.stalled = True
    world.delete_policy(cascade="orphan")
    run(world, 30)
    host.stalled, host.stirred = False, True
    run(world)
    assert not world.policies and host.offers_gpus()


def test_a_node_that_is_still_evicting_when_its_window_closes_is_given_back():
    world, (host,) = settled(spec("1"), 1)
    host.jobs["gpu"] = Job(protected=True)
    world.set_spec(spec("2", upgradePolicy={"windows": [{"schedule": "*/10 * * * *", "duration": "2m"}]}))
    run_until(world, lambda: "gpu" in host.jobs and host.jobs["gpu"].asked)
    assert run(world, 180)["Reconciling"] == "AwaitingWindow"
    assert (phases([host]), tags([host]), host.node.taints) == (["Serving"], ["1"], ())


def test_an_evicted_pod_that_never_ends_is_named_though_each_window_is_shorter_than_the_drain_timeout():
    world, (host,) = settled(spec("1"), 1)
    # It has a claim, and the node has no DRA plugin.
    host.jobs["gpu"] = Job("dra")
    world.set_spec(spec("2", upgradePolicy={"windows": [{"schedule": "*/10 * * * *", "duration": "2m"}]}))
    assert run(world, 7200)["Stalled"] == "DrainBlocked" and "jobs/n0" in str(world.operator.status())


def test_a_driver_that_kmm_loads_for_a_new_kernel_as_the_module_rolls_back_is_not_unloaded_live():
    world, hosts = start(2, "KMM", strategy="Reboot")
    world.set_spec(on_terms("2", "KMM", strategy="Reboot"))
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    for host in hosts:
        kernel.reboot(world, host, KERNELS[1])
    run(world, 3000)
    assert (tags(hosts)[1], hosts[1].unloads) == ("1", 0)


def test_a_node_whose_fault_is_its_own_waits_for_another_to_be_the_canary():
    world, hosts = start(2)
    world.set_spec(on_terms("2"))
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    hosts[0].lacks_gpus = hosts[0].stirred = True
    world.oracle.troubled(hosts[0])
    run(world, 1000)
    world.set_spec(on_terms("3", windows=NEVER))
    run(world)
    assert tags(hosts) == ["1", "1"]
    world.set_spec(on_terms("3"))
    run(world, 1000)
    assert tags(hosts) == ["3", "3"]


def test_a_first_driver_that_loads_again_unseen_after_its_node_has_crashed_is_not_unloaded_live():
    world, (host,) = fleet(1)
    world.set_spec(on_terms("1", strategy="Reboot"))
    run_until(world, lambda: host.image())
    kernel.reboot(world, host)
    host.stalled = True
    run_until(world, lambda: phases([host]) == ["Failed"])
    trailing = world.operator._pods()
    world.operator._pods = lambda: dict(trailing)
    host.stalled, host.stirred = False, True
    kubelet.sync_host(world, host)
    world.step()
    del world.operator._pods
    assert "Stalled" in run(world) and (host.image(), host.unloads) == ("", 0)


def test_an_orphaned_policy_leaves_no_reboot_waiting_for_a_node_that_is_cut_off():
    world, (host,) = start(1, strategy="Reboot")
    world.set_spec(on_terms("2", strategy="Reboot"))
    run_until(world, lambda: phases([host]) == ["Rebooting"])
    world.silence(host)
    world.delete_policy(cascade="orphan")
    run(world)
    boot = host.node.boot
    world.set_up(host, True)
    run(world)
    assert not world.policies and host.node.boot == boot


def test_a_node_that_waits_for_its_turn_after_a_boot_offers_no_devices_meanwhile():
    world, (slow, host) = settled(on_terms("1", strategy="OnNextBoot"), 2, kernels=ONE_KERNEL, in_tree=("xe",))
    slow.stalled = True
    world.set_spec(on_terms("2", strategy="OnNextBoot"))
    run(world, 5)
    kernel.reboot(world, host)
    run(world, 30)
    assert phases([host]) == ["Reloading"] and not host.image() and not host.offers_gpus()
    slow.stalled, slow.stirred = False, True
    run(world)
    assert tags([host]) == ["2"] and host.offers_gpus()


def lost_with_its_first_driver(phase):
    world, (host,) = fleet(1)
    world.set_spec(on_terms("1", "KMM"))
    run_until(world, lambda: phases([host]) == [phase] and tags([host]) == ["1"])
    world.set_up(host, False)
    run(world, 3)
    return world, host


def set_hold(world, host, value):
    world.relabel(host, {NAMES.hold: value})
    world.oracle.relabelled(host)


def test_a_hold_keeps_a_failed_first_driver_on_a_node_that_is_yet_to_be_drained_for_its_removal():
    world, host = lost_with_its_first_driver("Loading")
    kernel.reboot(world, host)
    run_until(world, lambda: phases([host]) == ["Stopping"])
    assert not tainted([host])
    set_hold(world, host, "true")
    run(world)
    assert tags([host]) == ["1"] and NAMES.ready in host.node.labels and not tainted([host])
    set_hold(world, host, None)
    run(world)
    assert tags([host]) == [""]


def test_a_retry_calls_off_the_drain_of_a_node_that_still_has_the_first_driver_that_it_was_lost_on():
    world, host = lost_with_its_first_driver("Loading")
    kernel.reboot(world, host)
    run_until(world, lambda: phases([host]) == ["Stopping"])
    job = host.jobs["gpu"] = Job()
    world.retry("p")
    assert run(world) == {"Ready": "Ready"} and not job.asked


def test_a_node_that_is_held_while_it_is_lost_comes_back_with_its_first_driver_and_its_devices():
    world, host = lost_with_its_first_driver("Soaking")
    set_hold(world, host, "true")
    kernel.reboot(world, host)
    run(world)
    assert tags([host]) == ["1"] and host.offers_gpus() and not tainted([host])
    set_hold(world, host, None)
    run(world)
    assert tags([host]) == [""]


def test_a_node_that_waited_for_its_next_boot_loads_its_old_driver_once_its_policy_is_orphaned():
    world, (host,) = start(1, strategy="OnNextBoot")
    world.set_spec(on_terms("2", strategy="OnNextBoot"))
    run(world)
    world.delete_policy(cascade="orphan")
    run(world)
    kernel.reboot(world, host)
    run(world)
    assert not world.policies and tags([host]) == ["1"]


def test_a_tainted_node_that_still_has_its_job_waits_for_a_window_before_a_further_edit_drains_it():
    world, (host,) = settled(spec("1"), 1)
    job = host.jobs["gpu"] = Job()
    world.now += 3600 - world.now % 3600
    terms = {"windows": [{"schedule": "*/30 * * * *", "duration": "1m"}]}
    unready = {"dp": {"plugin": "r/operand:unready.1"}}
    world.set_spec(spec("1", upgradePolicy=terms) | unready)
    run(world, 120)
    world.set_spec(spec("2", upgradePolicy=terms) | unready)
    world.trace = []
    run(world, 120)
    assert phases([host]) == ["Verifying"] and not job.asked and not any("ADMITTED" in line for line in world.trace)
