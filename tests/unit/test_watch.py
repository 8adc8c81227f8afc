"""After its soak a build is watched, and only a node that outlives that makes it good. Default settings."""

import pytest

from api import kinds
from controller.snapshot.node import Taint
from tests.simulation import events, host, kernel, kubelet
from tests.simulation.cases import by_kernel, fleet, phases, run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS, Job

OLD, NEW = KERNELS


def serving(size, tag="1", **options):
    return settled(spec(tag) | options, size, kernels=[OLD])


def upgraded_until_ready(world, tag):
    world.set_spec(spec(tag))
    run(world, 10)
    run_until(world, lambda: world.operator.is_ready("p"))


def dead(world):
    return [each.name for each in world.hosts.values() if each.hung]


def test_a_new_kernels_build_is_not_good_for_having_killed_the_only_node_that_was_watched(monkeypatch):
    monkeypatch.setitem(host.FUSES, "fussy", 100)
    world, hosts = serving(5, "fussy")
    for each in hosts:
        kernel.reboot(world, each, NEW)
        conditions = run(world, 200)
    assert (dead(world), conditions["Stalled"]) == (["n0", "n1"], "RolloutHalted")


def test_a_pool_of_one_whose_node_dies_and_is_replaced_ends_on_the_last_good_build():
    world, _ = serving(1)
    world.set_spec(spec("late"))
    for _ in range(5):
        run(world, 300)
        events.repair_nodes(world)
    assert (tags(world.hosts.values()), dead(world), run(world)["Stalled"]) == (["1"], [], "RolloutHalted")


def test_a_watch_that_an_excused_loss_cuts_short_begins_again():
    world, (only,) = serving(1)
    upgraded_until_ready(world, "2")
    run(world, 400)
    world.edit_node(only, cordoned=True)
    kernel.reboot(world, only)
    run(world, 400)
    assert world.operator.plans["p"].result.revision.on_trial
    run(world, 400)
    assert not world.operator.plans["p"].result.revision.on_trial


def test_an_edit_that_keeps_the_driver_does_not_end_its_watch(monkeypatch):
    monkeypatch.setitem(host.FUSES, "relapses", 450)
    world, hosts = serving(4)
    upgraded_until_ready(world, "relapses")
    world.set_spec(spec("relapses") | {"logLevel": 3})
    run(world, 3000)
    hosts.append(world.add_host(OLD))
    assert run(world)["Stalled"] == "RolloutHalted"
    assert (tags(hosts), dead(world)) == (["1"] * 5, [])


def test_a_driver_that_is_replaced_in_its_watch_is_the_way_back():
    world, hosts = serving(3)
    upgraded_until_ready(world, "2")
    world.set_spec(spec("broken"))
    assert run(world)["Stalled"] == "UnknownSymbol"
    assert tags(hosts) == ["2"] * 3


@pytest.mark.parametrize(("seconds", "ends_on"), [(30, "2"), (90, "1")])
def test_a_node_that_does_not_serve_for_a_whole_soak_of_its_watch_has_a_fault(seconds, ends_on):
    world, hosts = serving(3)
    upgraded_until_ready(world, "2")
    for lacks_gpus in (True, False):
        hosts[0].lacks_gpus, hosts[0].stirred = lacks_gpus, True
        world.oracle.troubled(hosts[0])
        run(world, seconds)
    run(world)
    assert tags(hosts) == [ends_on] * 3


def test_replacements_get_the_last_good_build_once_three_watched_nodes_in_a_row_have_gone():
    world, hosts = serving(5)
    upgraded_until_ready(world, "2")
    for each in hosts[:3]:
        world.delete_host(each)
        run(world, 5)
    joiner = world.add_host(OLD)
    assert run(world, 30)["Stalled"] == "NodesKeepGoing"
    assert tags([joiner]) == ["1"] and hosts[2].name in str(world.operator.status()["conditions"])


def test_nodes_that_are_removed_before_their_drains_have_ended_count_too():
    world, hosts = serving(4)
    for each in hosts:
        each.jobs["gpu"] = Job("dp", protected=True)
    world.set_spec(spec("2"))
    for each in hosts[:3]:
        run_until(world, lambda each=each: phases([each]) == ["Draining"])
        world.edit_node(each, taints=(*each.node.taints, Taint("ToBeDeletedByClusterAutoscaler", "1", "NoSchedule")))
        kernel.hang(world, each)
        run(world, 90)
        assert not each.node.up
        world.delete_host(each)
    assert run(world, 60)["Stalled"] == "NodesKeepGoing" and phases(hosts[3:]) == ["Serving"]


def test_a_node_that_is_passed_over_does_not_keep_a_build_from_becoming_good():
    world, hosts = serving(3)
    hosts[1].jobs["gpu"] = Job(bare=True)
    world.set_spec(spec("2"))
    run(world, 3000)
    world.set_spec(spec("missing"))
    assert run(world)["Stalled"] == "ImageCheckFailed"
    assert tags(hosts) == ["2", "1", "2"]


def patched_to(tag):
    return settled(spec("1", kernelMappings=by_kernel("1", tag)), 6, kernels=[OLD])


def test_losses_on_a_new_kernels_build_add_up_however_slowly_nodes_come_to_it():
    world, hosts = patched_to("relapses")
    for each in hosts:
        kernel.reboot(world, each, NEW)
        conditions = run(world, 1000)
    assert ([each.crashes for each in hosts], conditions["Stalled"]) == ([1, 1, 0, 0, 0, 0], "RolloutHalted")


def test_nodes_that_die_in_a_row_under_a_patch_tools_cordon_stall_the_policy():
    world, hosts = patched_to("picky")
    for each in (hosts[0], *hosts[1::2]):
        assert "Stalled" not in run(world, 0)
        world.edit_node(each, cordoned=True)
        kernel.reboot(world, each, NEW)
        run(world, 90)
    assert (dead(world), run(world)["Stalled"]) == (["n1", "n3", "n5"], "JoinersLost")


@pytest.mark.parametrize("edit_comes_first", [True, False])
@pytest.mark.parametrize("undone", [True, False])
def test_a_driver_that_loses_nodes_in_its_watch_is_no_way_back_whenever_it_is_replaced(
    edit_comes_first, undone, monkeypatch
):
    monkeypatch.setitem(host.FUSES, "relapses", 400)
    world, hosts = serving(3)
    upgraded_until_ready(world, "relapses")
    if not edit_comes_first:
        run_until(world, lambda: hosts[0].crashes)
        run(world, 15)
    world.set_spec(spec("missing"))
    if undone:
        run(world, 10)
        world.set_spec(spec("relapses"))
    run(world, 3000)
    hosts.append(world.add_host(OLD))
    assert "Stalled" in run(world) and (tags(hosts), dead(world)) == (["1"] * 4, [])


def test_a_driver_that_is_replaced_in_its_watch_stays_the_way_back_after_one_loss_in_it_and_one_later():
    world, hosts = serving(3)
    upgraded_until_ready(world, "2")
    world.set_spec(spec("missing"))
    for each, seconds in ((hosts[2], 30), (hosts[1], 700)):
        run(world, seconds)
        kernel.reboot(world, each)
    assert run(world)["Stalled"] == "ImageCheckFailed" and tags(hosts) == ["2"] * 3


def test_deleted_nodes_that_use_up_the_budget_are_named_with_their_cause():
    world, _ = serving(4)
    world.set_spec(spec("clings"))
    run(world, 3000)
    world.set_spec(spec("1"))
    for _ in range(4):
        run(world, 200)
        events.repair_nodes(world)
    assert run(world)["Stalled"] == "BudgetSpent"
    assert "On n1: The node went down during its change" in str(world.operator.status()["conditions"])


def test_a_patch_tool_that_reboots_each_node_twice_raises_no_alarm():
    world, hosts = patched_to("2")
    for each in hosts:
        world.edit_node(each, cordoned=True)
        kernel.reboot(world, each, NEW)
        run(world, 90)
        world.set_up(each, False)
        run(world, 30)
        kernel.reboot(world, each)
        run(world, 20)
        world.edit_node(each, cordoned=False)
    assert run(world, 30) == {"Ready": "Ready"}


def test_one_loss_is_tolerated_also_on_a_node_that_has_had_a_fault():
    wanted = spec("2", upgradePolicy={"maxUnavailable": 2, "maxFailures": 1})
    world, hosts = serving(3)
    world.set_spec(wanted)
    run_until(world, lambda: phases(hosts)[1] == "Soaking")
    kernel.lose(world, hosts[1], "xe")
    run_until(world, lambda: phases(hosts)[1] == "Failed")
    run_until(world, lambda: phases(hosts)[1] == "Serving")
    kernel.hang(world, hosts[1])
    assert run(world, 200)["Stalled"] == "NodeLost"


def test_nodes_that_had_no_devices_are_watched_for_losses_like_any_other():
    world, hosts = serving(6)
    for each in hosts:
        each.lacks_gpus = each.stirred = True
        world.oracle.troubled(each)
    run(world, 100)
    world.set_spec(spec("late"))
    assert run(world, 3000)["Stalled"] == "RolloutHalted" and len(dead(world)) == 3


@pytest.mark.parametrize(("seconds", "left", "fails"), [(100, 0, True), (100, 1, False), (700, 0, False)])
def test_devices_that_no_policy_names_count_if_all_go_before_the_watch_ends(seconds, left, fails, monkeypatch):
    """They come from other people's plugins. That long after the soak, only so many of the two kinds are left."""
    kinds = ("example.com/a", "8"), ("example.com/b", "2")
    monkeypatch.setattr(kubelet, "_OFFERED", kinds)
    monkeypatch.setattr(host.Host, "offers_gpus", lambda _: "dp")
    world, (only,) = settled(spec("1", plugin=None, moduleName="qat"), 1)
    world.set_spec(spec("2", plugin=None, moduleName="qat"))
    run_until(world, lambda: phases([only]) == ["Soaking"])
    run(world, 70 + seconds)
    monkeypatch.setattr(kubelet, "_OFFERED", kinds[:left])
    only.lacks_gpus = only.stirred = True
    world.oracle.troubled(only)
    conditions = run(world, 200)
    assert (conditions.get("Stalled"), tags([only], "qat")) == (("DevicesMissing", ["1"]) if fails else (None, ["2"]))


@pytest.mark.parametrize("phase", ["Soaking", "Serving"])
def test_a_node_that_reboots_on_trial_is_drained_of_a_job_that_came_before_any_cache_showed_its_driver(
    phase, monkeypatch
):
    world, hosts = serving(2)
    world.set_spec(spec("2"))
    run_until(world, lambda: "Soaking" in phases(hosts))
    canary = hosts[phases(hosts).index("Soaking")]
    run_until(world, lambda: phases([canary]) == [phase])
    pods = world.operator._pods()
    world.operator.restart(after=10)
    kernel.reboot(world, canary)
    world.run(5)
    job = canary.jobs["gpu"] = Job()
    with monkeypatch.context() as trailing:
        trailing.setattr(world.operator, "_pods", lambda: dict(pods))
        world.run(9)
    world.operator.behind = True
    run(world)
    assert job.evicted and tags([canary]) == ["1"]


def test_a_node_that_was_lost_on_its_first_driver_does_not_miss_the_devices_of_a_plugin_that_an_edit_has_replaced():
    world, (only,) = fleet(1)
    world.set_spec(spec("1"))
    run_until(world, lambda: world.operator.plans and world.operator.is_ready("p"))
    world.set_up(only, False)
    run(world, 120)
    world.set_spec(spec("2", plugin="dra"))
    kernel.reboot(world, only)
    assert run(world, 3000) == {"Ready": "Ready"} and only.offers_gpus() == "dra"


def test_a_soaking_node_that_is_replaced_under_its_name_fails_no_build_though_the_node_cache_trails(monkeypatch):
    world, hosts = settled(spec("1", "KMM"), 3, kernels=[OLD])
    world.set_spec(spec("2", "KMM"))
    run_until(world, lambda: phases(hosts)[1] == "Soaking")
    nodes = world.operator._nodes()
    world.delete_host(hosts[1])
    world.add_host(OLD, hosts[1].name)
    with monkeypatch.context() as trailing:
        trailing.setattr(world.operator, "_nodes", lambda: dict(nodes))
        world.run(2)
    world.operator.behind = True
    assert run(world, 3000) == {"Ready": "Ready"} and tags(world.hosts.values()) == ["2"] * 3


def test_a_changed_node_that_is_down_as_a_rollout_with_no_soak_ends_goes_on_counting_until_it_is_back():
    terms = {"soak": "0s"}
    world, (first, last) = serving(2)
    world.set_spec(spec("2", upgradePolicy=terms))
    run_until(world, lambda: phases([first, last]) == ["Serving", "Draining"])
    world.set_up(first, False)
    run(world)
    world.set_spec(spec("2", plugin="dra", upgradePolicy=terms))
    run(world)
    assert (tags([last]), last.offers_gpus()) == (["2"], "dp")
    world.set_up(first, True)
    assert run(world) == {"Ready": "Ready"} and last.offers_gpus() == "dra"


def test_nodes_that_are_marked_for_removal_as_they_change_stop_a_rollout_that_has_no_soak_and_so_no_watch():
    world, hosts = serving(6)
    world.set_spec(spec("2", upgradePolicy={"soak": "0s"}))
    for each in hosts[1:4]:
        run_until(world, lambda each=each: phases([each]) == ["Loading"])
        world.edit_node(each, taints=(*each.node.taints, Taint("ToBeDeletedByClusterAutoscaler", "", "NoSchedule")))
    assert run(world)["Stalled"] == "NodesKeepGoing" and tags(hosts)[4:] == ["1", "1"]


def test_a_cordon_excuses_no_fault_in_a_watch():
    world, hosts = serving(3)
    upgraded_until_ready(world, "2")
    hosts[0].lacks_gpus = hosts[0].stirred = True
    world.oracle.troubled(hosts[0])
    world.edit_node(hosts[0], cordoned=True)
    assert run(world, 1000)["Stalled"] == "DevicesMissing" and tags(hosts) == ["1"] * 3


def lost_as_its_build_becomes_good():
    """The last node of an upgrade, which had lost its GPUs before, reboots once only its own watch is left."""
    world, hosts = settled(spec("1", plugin="dra"), 3, kernels=[OLD])
    first_revision, lost = next(iter(world.objects[kinds.REVISION].values())), hosts[-1]
    lost.lacks_gpus = True
    world.set_spec(spec("2", plugin="dra"))
    run_until(world, lambda: tags(hosts) == ["2"] * 3 and phases(hosts) == ["Serving"] * 3)
    run_until(world, lambda: world.operator.plans["p"].result.revision.fate.ledger.watched == {lost.node.uid})
    kernel.reboot(world, lost)
    run_until(world, lambda: phases([lost]) == ["Failed"])
    return world, lost, first_revision


def test_a_lost_node_gets_the_build_before_the_one_that_has_just_become_good():
    world, lost, _ = lost_as_its_build_becomes_good()
    assert (run(world, 3000)["Stalled"], tags([lost])) == ("Quarantined", ["1"])


def test_a_lost_node_with_no_build_to_go_back_to_is_told_as_quarantined_and_not_as_short_of_devices():
    world, lost, first_revision = lost_as_its_build_becomes_good()
    world.delete(first_revision)
    assert (run(world, 3000).get("Stalled"), tags([lost])) == ("Quarantined", [""])


def lost_in_a_first_install():
    """The last node reboots in its watch, and is left with no driver. The build becomes good on the others.

    The budget is two, so there is a place for that node beside the next canary.
    """
    world, hosts = fleet(20, kernels=[OLD])
    world.set_spec(spec("1"))
    run_until(world, lambda: set(tags(hosts)) == {"1"} and set(phases(hosts)) == {"Serving"})
    kernel.reboot(world, hosts[-1])
    assert (run(world, 3000)["Stalled"], tags(hosts)) == ("Quarantined", ["1"] * 19 + [""])
    return world, hosts


def tags_seen(world, lost, seconds):
    seen = set()
    world.run(seconds, until=lambda: seen.update(tags([lost])))
    return seen


def test_a_quarantined_node_does_not_get_the_same_driver_while_it_waits_for_the_fix():
    world, hosts = lost_in_a_first_install()
    world.set_spec(spec("2"))
    assert (tags_seen(world, hosts[-1], 3000), tags(hosts)) == ({"", "2"}, ["2"] * 20)


def test_a_quarantined_node_does_not_get_the_same_driver_in_a_rollback():
    world, hosts = lost_in_a_first_install()
    world.set_spec(spec("broken"))
    assert (tags_seen(world, hosts[-1], 3000), tags(hosts[:-1])) == ({""}, ["1"] * 19)
    world.set_spec(spec("2"))
    assert "Stalled" not in run(world, 3000)
    assert tags(hosts) == ["2"] * 20


def test_a_quarantined_node_gets_the_same_driver_once_the_spec_goes_back_to_it():
    world, hosts = lost_in_a_first_install()
    world.set_spec(spec("broken"))
    run(world, 3000)
    world.set_spec(spec("1"))
    world.retry()
    assert (run(world, 3000), tags(hosts)) == ({"Ready": "Ready"}, ["1"] * 20)


def test_a_build_that_fails_on_nodes_which_a_mistyped_selector_keeps_goes_to_no_third():
    world, hosts = serving(4)
    world.set_spec(spec("broken") | {"nodeSelector": {"pool": "typo"}})
    for each in hosts:
        kernel.reboot(world, each, NEW)
        run(world, 100)
    assert phases(hosts).count("Failed") == 2
