"""Which node is the canary, and what its failure means. On the simulated world."""

import pytest

from api import kinds
from controller.snapshot.snapshot import Refusal
from tests.simulation import kernel
from tests.simulation.cases import NAMES, by_kernel, fleet, phases, run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS, Job

READY = {"Ready": "Ready"}
ONE_KERNEL = KERNELS[:1]
on_both_loaders = pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])


def with_a_soaking_canary(wanted, size=3):
    world, hosts = settled(spec("1"), size, kernels=ONE_KERNEL)
    world.set_spec(wanted)
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    return world, hosts


def test_no_other_node_starts_beside_the_canary_however_large_the_budget():
    world, hosts = with_a_soaking_canary(spec("2", upgradePolicy={"maxUnavailable": 3}))
    run(world, 50)
    assert phases(hosts) == ["Soaking", "Serving", "Serving"] and run(world) == READY


def test_a_canary_that_comes_back_with_another_kernel_fails_its_revision():
    world, hosts = with_a_soaking_canary(spec("2"))
    kernel.reboot(world, hosts[0], KERNELS[1])
    assert run(world)["Stalled"] == "NodeRebooted" and tags(hosts) == ["1"] * 3


def test_an_edit_to_the_operands_does_not_excuse_a_driver_that_then_kills_its_canary():
    world, hosts = with_a_soaking_canary(spec("2", upgradePolicy={"maxUnavailable": 2}))
    world.set_spec(spec("2", upgradePolicy={"maxUnavailable": 2}) | {"logLevel": 3})
    kernel.hang(world, hosts[0])
    assert run(world)["Stalled"] == "NodeLost" and tags(hosts[1:]) == ["1", "1"]


@pytest.mark.parametrize("fate", ["panics", "reboots"])
def test_a_first_canarys_failure_is_remembered_though_the_revision_could_not_be_written(fate):
    world, hosts = fleet(4, ONE_KERNEL)
    world.set_spec(spec(fate))
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    refused = {f"{kinds.REVISION.name} {name}": Refusal("no", world.now) for name in world.objects[kinds.REVISION]}
    world.operator.refusals = {"p": refused}
    run_until(world, lambda: phases(hosts)[0] == "Failed")
    run(world, 3)
    world.operator.refusals, world.changed = {}, True
    assert "Stalled" in run(world) and [host.crashes > 0 for host in hosts] == [True, False, False, False]


def test_a_canary_that_has_failed_is_not_the_next_revisions():
    world, hosts = settled(spec("1"), 3, kernels=ONE_KERNEL)
    world.set_spec(spec("broken"))
    run(world)
    world.set_spec(spec("2"))
    run_until(world, lambda: "Soaking" in phases(hosts))
    assert tags(hosts) == ["1", "2", "1"] and run(world) == READY


def test_a_node_that_takes_no_new_driver_vetoes_no_later_revision():
    upgrade = {"maxUnavailable": 2, "maxFailures": 1, "loadTimeout": "60s"}
    world, hosts = settled(spec("1", upgradePolicy=upgrade), 3, kernels=ONE_KERNEL)
    hosts[2].loads_nothing_new = True
    for tag in ("2", "3"):
        world.set_spec(spec(tag, upgradePolicy=upgrade))
        run(world, 1500)
        assert tags(hosts) == [tag, tag, "1"]


@on_both_loaders
def test_older_nodes_that_are_selected_while_a_revision_stands_failed_get_a_canary(loader):
    world, hosts = fleet(5, [KERNELS[0], *[KERNELS[1]] * 4])
    world.relabel(hosts[0], {"early": "yes"})
    for tag in ("1", "broken"):
        wanted = spec("1", loader, kernelMappings=by_kernel(tag, "panics"))
        world.set_spec(wanted | {"nodeSelector": {"early": "yes"}})
        run(world, 1500)
    world.set_spec(wanted)
    assert "Stalled" in run(world, 1500) and sum(not host.node.up for host in hosts) == 1


@on_both_loaders
def test_an_edit_to_the_operands_does_not_load_a_failed_driver_again(loader):
    upgrade = {"autoRollback": False}
    world, hosts = fleet(1)
    world.set_spec(spec("broken", loader, upgradePolicy=upgrade))
    run(world)
    assert phases(hosts) == ["Failed"]
    world.set_spec(spec("broken", loader, upgradePolicy=upgrade) | {"logLevel": 3})
    world.run(500, until=lambda: phases(hosts) != ["Failed"])
    assert phases(hosts) == ["Failed"]
    world.retry()
    run_until(world, lambda: phases(hosts) != ["Failed"])


def test_a_node_is_not_taken_to_have_what_kmm_gave_an_earlier_one_of_its_name():
    world, (old,) = settled(spec("1", "KMM"), 1)
    world.delete_host(old)
    new = world.add_host(KERNELS[0], old.name)
    new.kmm = old.kmm
    world.step()
    assert not new.node.state(NAMES).driver.ever_loaded and run(world) == READY


def test_a_retry_under_kmm_loads_again_a_driver_that_its_canary_has_run():
    wanted = spec("2", "KMM", upgradePolicy={"autoRollback": False})
    world, hosts = settled(spec("1", "KMM"), 2, kernels=ONE_KERNEL)
    world.set_spec(wanted)
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    hosts[0].loads_nothing_new = True
    kernel.reboot(world, hosts[0])
    assert "Stalled" in run(world)
    hosts[0].loads_nothing_new = False
    world.retry()
    assert run(world, 1500) == READY


def test_a_lone_node_that_is_drained_for_its_first_driver_checks_the_image_once():
    world, _ = fleet(1, in_tree=("xe",))
    world.trace = []
    world.set_spec(spec("1"))
    assert run(world) == {"Ready": "Ready"}
    assert sum("agent check" in line for line in world.trace) == 1


NEVER = [{"schedule": "0 1 1 1 *", "duration": "1h"}]
STAGING = {"nodeSelector": {"tier": "staging"}}


@pytest.mark.parametrize("terms", [{"paused": True}, {"windows": NEVER, "canary": STAGING}])
@pytest.mark.parametrize(("good", "dead", "loaded"), [("1", 0, 3), ("fussy", 1, 1)])
def test_on_patch_day_in_a_trial_that_waits_the_good_revisions_build_gets_a_canary(terms, good, dead, loaded):
    world, (staging, *hosts) = settled(spec(good), kernels=KERNELS[:1])
    world.relabel(staging, STAGING["nodeSelector"])
    world.set_spec(spec("2", upgradePolicy=terms))
    run(world, 100)
    for host in hosts:
        kernel.reboot(world, host, KERNELS[1])
    run(world)
    assert (sum(host.hung for host in hosts), sorted(filter(None, tags(hosts)))) == (dead, [good] * loaded)


def test_a_protected_pod_in_the_canary_group_is_named_as_what_holds_the_rest_up():
    world, hosts = settled(spec("1"), kernels=KERNELS[:1])
    for host in hosts[:2]:
        world.relabel(host, STAGING["nodeSelector"])
    hosts[1].jobs["gpu"] = Job(bare=True)
    world.set_spec(spec("2", upgradePolicy={"canary": STAGING}))
    assert run(world, 2000)["Stalled"] == "ConsumerProtected"
    assert tags(hosts) == ["2", "1", "1", "1"]


def test_status_says_that_a_dead_canary_keeps_the_place_that_another_kernel_waits_for():
    world, hosts = fleet(4, KERNELS[::-1])
    world.set_spec(spec("fussy"))
    assert run(world)["Stalled"] == "NodeLost"
    assert f"is used up. Out: {hosts[0].name}" in str(world.operator.status()["conditions"])


def test_a_policy_that_is_renamed_while_its_canary_soaks_tries_the_build_on_no_second_node():
    world, hosts = settled(spec("1"), 3, kernels=ONE_KERNEL)
    hosts[0].jobs["gpu"] = hosts[1].jobs["gpu"] = Job()
    world.set_spec(wanted := spec("2", upgradePolicy={"maxUnavailable": 2}))
    run_until(world, lambda: phases(hosts)[2] == "Soaking")
    hosts[0].jobs, hosts[2].jobs["gpu"] = {}, Job()
    world.set_spec(wanted, "renamed")
    world.delete_policy()
    run(world, 45)
    assert tags(hosts) == ["1", "1", "2"] and run(world, 1000, "renamed") == READY


@on_both_loaders
def test_a_first_driver_whose_canary_crashes_into_another_kernel_as_it_loads_gets_no_second(loader):
    world, hosts = fleet(3, ONE_KERNEL)
    world.set_spec(spec("stuck", loader, kernelMappings=by_kernel("stuck", "1")))
    run_until(world, lambda: phases(hosts)[0] == "Loading")
    run(world, 20)
    kernel.reboot(world, hosts[0], KERNELS[1])
    assert "Stalled" in run(world) and phases(hosts[1:]) == ["Unmanaged"] * 2


def test_a_node_that_uses_up_the_budget_is_mended_before_another_kernels_canary():
    world, (first, second) = settled(spec("1", "KMM"), 2)
    world.relabel(second, {NAMES.hold: "true"})
    world.set_spec(spec("2", "KMM"))
    run(world, 200)
    kernel.lose(world, first, "xe")
    run_until(world, lambda: phases([first]) == ["Reloading"])
    for is_up in (False, True):
        world.set_up(first, is_up)
        run(world, 30)
    world.relabel(second, {NAMES.hold: None})
    assert run(world)["Stalled"] == "BudgetSpent"
    world.retry()
    assert run(world, 3000) == {"Ready": "Ready"} and tags([first, second]) == ["2", "2"]


def test_a_node_that_uses_up_the_budget_gets_a_fix_without_waiting_for_the_canary_group():
    terms = {"canary": {"nodeSelector": {"zone": "a"}}, "maxFailures": 1}
    world, (of_the_group, other) = settled(spec("1", upgradePolicy=terms), 2, kernels=ONE_KERNEL)
    world.set_spec(spec("2", upgradePolicy=terms))
    run(world, 300)
    other.lacks_gpus = other.stirred = True
    world.oracle.troubled(other)
    assert "Stalled" in run(world, 200) and phases([other]) == ["Failed"]
    world.set_spec(spec("3", upgradePolicy=terms))
    run_until(world, lambda: tags([other]) == ["3"])
    other.lacks_gpus, other.stirred = False, True
    assert run(world, 3000) == READY and tags([of_the_group, other]) == ["3", "3"]


@pytest.mark.parametrize("budget", [1, 2])
def test_a_new_plugin_that_fails_on_a_node_whose_first_driver_has_failed_goes_to_no_other(budget):
    world, hosts = settled({"resourceRegistration": "dp"}, 3, kernels=ONE_KERNEL, in_tree=("xe",))
    world.set_spec(spec("broken", upgradePolicy={"maxUnavailable": budget}) | {"dp": {"plugin": "r/operand:crashes"}})
    assert "Stalled" in run(world, 3000)
    assert all(host.offers_gpus() for host in hosts)


def test_a_new_kernel_has_one_canary_at_a_time_though_two_revisions_have_a_build_for_it():
    old, new = KERNELS
    terms = {"maxUnavailable": 3, "canary": {"nodeSelector": {"zone": "a"}, "soak": "1h"}}
    world, hosts = settled(spec("1", upgradePolicy={"maxUnavailable": 3}), 4, kernels=[old])
    world.set_spec(spec("1", upgradePolicy=terms, postLoad={"image": "r/hook:good", "command": ["true"]}))
    run(world, 30)
    outside_the_group, in_the_group = hosts[1:3]
    for each in (outside_the_group, in_the_group):
        kernel.reboot(world, each, new)
    run(world, 50)
    assert sorted(tags([outside_the_group, in_the_group])) == ["", "1"]
    assert run(world, 20000) == {"Ready": "Ready"} and tags(hosts) == ["1"] * 4


def test_the_canary_of_the_good_revisions_build_stays_one_though_the_new_build_has_failed():
    old, new = KERNELS
    terms = {"maxUnavailable": 4, "canary": {"nodeSelector": {"zone": "a"}, "soak": "1h"}}
    world, hosts = settled(spec("1", upgradePolicy={"maxUnavailable": 4}), 6, kernels=[old])
    world.set_spec(spec("1", upgradePolicy=terms, kernelMappings=by_kernel("2", "broken")))
    run(world, 30)
    in_the_group, outside_it = hosts[2::2], hosts[1:4:2]
    for group in (in_the_group, outside_it):
        for each in group:
            kernel.reboot(world, each, new)
        run(world, 55)
    assert sorted(tags(outside_it)) == ["", "1"]


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_a_first_driver_that_loaded_as_its_node_was_lost_comes_off_behind_a_taint(loader):
    world, hosts = fleet(2, ONE_KERNEL)
    run(world, 7200)
    world.set_spec(spec("1", loader))
    run_until(world, lambda: "1" in tags(hosts))
    canary = hosts[tags(hosts).index("1")]
    world.set_up(canary, False)
    run(world, 100)
    world.set_up(canary, True)
    run_until(world, lambda: tags([canary]) == [""])
    assert canary.node.state(NAMES).is_tainted


def test_kmm_is_not_told_to_load_on_a_canary_that_has_booted_another_kernel_meanwhile():
    old, new = KERNELS
    world, (first, second) = fleet(2)
    run(world, 7200)
    world.set_spec(spec("1", "KMM", upgradePolicy={"maxUnavailable": 2}))
    run_until(world, lambda: phases([first, second]) == ["Loading"] * 2)
    assert (first.node.kernel, tags([first])) == (old, [""])
    kernel.reboot(world, first, new)
    run(world, 40)
    assert tags([first, second]) == ["", "1"]
    run(world, 3000)
    assert tags([first, second]) == ["1", "1"]


@pytest.mark.parametrize("loader", ["KMM", "DaemonSet"])
@pytest.mark.parametrize("fate", ["crashes", "flaky"])
def test_a_canary_that_keeps_its_busy_driver_is_still_the_only_node_to_try_the_new_plugin(loader, fate):
    two_at_once = {"upgradePolicy": {"maxUnavailable": 2}}
    world, hosts = settled(spec("1", loader, **two_at_once), 4, kernels=ONE_KERNEL)
    world.trace = []
    world.set_spec(spec("2", loader, **two_at_once) | {"dp": {"plugin": f"r/operand:{fate}"}})
    run_until(world, lambda: phases(hosts)[0] == "Stopping")
    hosts[0].busy = True
    assert "Stalled" in run(world, 3000)
    assert {line.split()[1] for line in world.trace if f"from r/operand:{fate}" in line} == {"n0:"}
    assert all(host.offers_gpus() for host in hosts) and tags(hosts) == ["1"] * 4
