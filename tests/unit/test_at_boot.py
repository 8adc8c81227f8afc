"""loadAtBoot, on the simulated world, whose hosts load what they have kept as they boot."""

import pytest

from tests.simulation import kernel
from tests.simulation.cases import fleet, phases, run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS, Job
from tests.simulation.troubles import Troubles

READY = {"Ready": "Ready"}
ONE_KERNEL = KERNELS[:1]


def nic(tag, *, at_boot=True, **upgrade):
    return spec(tag, "Auto", None, moduleName="ice", loadAtBoot=at_boot, upgradePolicy=upgrade)


def kept(hosts):
    return [host.kept["ice"][0].image.partition(":")[2].partition("-")[0] if host.kept else "" for host in hosts]


def loaded(hosts):
    return tags(hosts, "ice")


def said(world):
    return world.operator.status()["conditions"][0]["message"]


def test_a_build_is_kept_only_once_it_is_good_and_the_last_good_one_until_then():
    world, hosts = fleet(2, ONE_KERNEL)
    for tag, before in (("1", ""), ("2", "1")):
        world.set_spec(nic(tag))
        assert run(world, 400) == READY and (loaded(hosts), kept(hosts)) == ([tag] * 2, [before] * 2)
        assert "Not every node loads this build at boot yet" in said(world)
        assert run(world, 1000) == READY and kept(hosts) == [tag] * 2 and "at boot yet" not in said(world)


def test_a_build_that_fails_is_never_kept_and_an_undo_is_followed():
    world, hosts = settled(nic("1"), 2, kernels=ONE_KERNEL)
    world.set_spec(nic("broken"))
    assert "Stalled" in run(world, 3000) and kept(hosts) == ["1", "1"]
    for tag, seconds in (("2", 3000), ("1", 400)):
        world.set_spec(nic(tag))
        assert run(world, seconds) == READY and kept(hosts) == [tag] * 2


def test_setting_it_and_unsetting_it_reload_nothing():
    wanted = spec("1", plugin=None, moduleName="ice")
    world, hosts = settled(wanted, 2)
    world.set_spec(spec("1", plugin=None, moduleName="ice", loadAtBoot=True))
    assert run(world, 20) == READY and kept(hosts) == ["1", "1"]
    world.set_spec(wanted)
    assert run(world, 20) == READY and kept(hosts) == ["", ""] and [host.unloads for host in hosts] == [0, 0]


def test_unsetting_it_together_with_a_new_driver_takes_the_old_one_out_of_each_boot():
    world, hosts = settled(nic("1"), 2)
    world.set_spec(spec("2", plugin=None, moduleName="ice"))
    assert run(world) == READY and kept(hosts) == ["", ""]


@pytest.mark.parametrize("strategy", ["Live", "Reboot"])
def test_it_goes_with_the_policy(strategy):
    world, hosts = settled(nic("1", strategy=strategy), 2)
    for host in hosts:
        host.has_tunnel = strategy == "Reboot"
    world.delete_policy()
    run(world)
    assert not world.policies and (kept(hosts), loaded(hosts)) == (["", ""], ["", ""])


def test_a_reload_keeps_it_again():
    world, (host,) = settled(nic("1"), 1)
    world.relabel(host, {world.names().reload: "true"})
    assert run(world) == READY and (host.unloads, kept([host])) == (1, ["1"])


def test_a_swap_that_would_delete_a_link_is_refused_before_the_drain():
    world, hosts = settled(nic("1"), 2, kernels=ONE_KERNEL)
    for host in hosts:
        host.has_tunnel, host.jobs["nic"] = True, Job()
    world.trace = []
    world.set_spec(nic("2", resources=["example.com/nic"]))
    assert run(world, 3000)["Stalled"] == "ModuleInUse"
    assert loaded(hosts) == ["1", "1"] and not any("ADMITTED" in line for line in world.trace)


def test_with_reboots_a_driver_that_cannot_be_swapped_is_installed_upgraded_and_rolled_back():
    world, hosts = fleet(2, ONE_KERNEL)
    for host in hosts:
        host.has_tunnel = True
    for tag in ("1", "2"):
        world.set_spec(nic(tag, strategy="Reboot"))
        assert run(world, 3000) == READY and (loaded(hosts), kept(hosts)) == ([tag] * 2, [tag] * 2)
    world.set_spec(nic("reboots", strategy="Reboot"))
    assert "Stalled" in run(world, 3000) and loaded(hosts) == ["2", "2"] and sum(host.crashes for host in hosts) == 1


@pytest.mark.parametrize("how", ["joins", "boots another kernel"])
def test_a_node_that_comes_up_on_the_in_tree_driver_gets_ours_with_one_reboot(how):
    world, (host, _) = settled(nic("1", strategy="Reboot"), 2, kernels=ONE_KERNEL)
    world.trace = []
    if how == "joins":
        host = world.add_host(KERNELS[0])
    else:
        kernel.reboot(world, host, KERNELS[1])
        assert loaded([host]) == [""]
    host.has_tunnel = True
    assert run(world, 3000) == READY and (loaded([host]), kept([host])) == (["1"], ["1"])
    assert reboots(world) == 1


def test_a_host_that_does_not_load_it_at_boot_is_not_rebooted_again(monkeypatch):
    world, (host,) = fleet(1)
    host.has_tunnel, world.trace = True, []
    monkeypatch.setattr(kernel, "boot", lambda host, boot=kernel.boot: (boot(host), host.kept_once.clear()))
    world.set_spec(nic("1", strategy="Reboot"))
    assert run(world, 6000)["Ready"] == "ModuleInUse" and phases([host]) == ["Unmanaged"]
    assert reboots(world) == 1


def test_given_up_for_on_next_boot_the_host_does_not_load_the_old_driver_again():
    world, (host,) = settled(nic("1"), 1)
    world.set_spec(nic("2", at_boot=False, strategy="OnNextBoot"))
    run_until(world, lambda: kept([host]) == [""])
    kernel.reboot(world, host)
    assert run(world, 3000) == READY and (host.unloads, loaded([host])) == (0, ["2"])


def test_a_dependent_is_told_that_the_driver_beneath_needs_it_too():
    world, _ = settled(spec("1", loadAtBoot=True) | {"dependsOn": ["nic"]}, 1)
    world.set_spec(nic("1", at_boot=False), "nic")
    run(world, 3000)
    assert [(each["reason"], each["subject"]) for each in world.operator.status()["warnings"]] == [
        ("NotLoadedAtBoot", "nic")
    ]


def test_a_dependent_that_has_stepped_aside_is_kept_again():
    world, (host,) = settled(spec("1", loadAtBoot=True) | {"dependsOn": ["nic"]}, 1)
    world.set_spec(nic("1"), "nic")
    run(world, 3000)
    world.relabel(host, {world.names("nic").reload: "true"})
    assert run(world, 3000) == READY and (host.unloads, sorted(host.kept)) == (2, ["ice", "xe"])


def test_a_swap_during_which_the_api_server_was_away_is_no_fault(monkeypatch):
    world, hosts = settled(nic("1"), 2, kernels=ONE_KERNEL)
    troubles = Troubles(world, monkeypatch, "2")
    troubles.load = "APIServerAway"
    world.set_spec(nic("2"))
    assert "Stalled" not in run(world, 200)
    assert [each["reason"] for each in world.operator.status()["kernelModule"]["problems"]] == ["APIServerAway"]
    troubles.mend()
    assert run(world, 3000) == READY and loaded(hosts) == ["2", "2"]


def reboots(world):
    return sum("REBOOT ->" in line for line in world.trace)


def test_under_reboots_a_node_that_boots_with_the_last_good_build_gets_the_new_one_with_another():
    world, (host,) = settled(nic("1", strategy="Reboot"), 1)
    world.set_spec(nic("2", strategy="Reboot"))
    assert run(world, 200) == READY
    world.trace = []
    world.edit_node(host, cordoned=True)
    kernel.reboot(world, host)
    assert loaded([host]) == ["1"]
    assert run(world, 3000) == READY and (loaded([host]), host.unloads, reboots(world)) == (["2"], 0, 1)


def test_two_drivers_that_change_by_reboots_do_not_undo_each_other():
    def gpu(tag):
        return spec(tag, loadAtBoot=True, upgradePolicy={"strategy": "Reboot"})

    world, (host,) = settled(nic("1", strategy="Reboot"), 1)
    world.set_spec(gpu("1"), "gpu")
    run(world, 3000)
    world.trace = []
    world.set_spec(nic("2", strategy="Reboot"))
    world.set_spec(gpu("2"), "gpu")
    assert run(world, 3000) == READY and (loaded([host]), tags([host]), reboots(world)) == (["2"], ["2"], 2)


def test_a_policy_that_is_deleted_while_its_node_boots_the_new_build_takes_that_off_with_another_reboot():
    world, (host,) = settled(nic("1", strategy="Reboot"), 1)
    world.set_spec(nic("2", strategy="Reboot"))
    run_until(world, lambda: host.boots_at)
    world.delete_policy()
    run(world)
    assert not world.policies and (loaded([host]), kept([host]), host.unloads) == ([""], [""], 0)


def test_an_undo_during_the_reboot_takes_another_reboot_though_the_old_driver_is_not_loaded_at_boot():
    old = spec("1", plugin=None, moduleName="ice", upgradePolicy={"strategy": "Reboot"})
    world, (host,) = settled(old, 1)
    world.set_spec(nic("2", strategy="Reboot"))
    run_until(world, lambda: host.boots_at)
    world.set_spec(old)
    assert run(world, 3000) == READY and (host.unloads, loaded([host])) == (0, ["1"])


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_build_that_a_host_boots_with_before_we_reboot_it_is_not_unloaded_live(is_stored):
    world, (host,) = settled(spec("1", moduleName="ice", upgradePolicy={"strategy": "Reboot"}), 1)
    world.set_spec(spec("2", moduleName="ice", loadAtBoot=True, upgradePolicy={"strategy": "Reboot"}))
    run_until(world, lambda: host.node.state(world.names()).driver.kept if is_stored else host.kept_once)
    assert phases([host]) == ["Stopping"]
    kernel.reboot(world, host)
    assert run(world, 3000)["Stalled"] == "RolloutHalted" and host.unloads == 0
    world.retry()
    assert run(world, 3000) == READY and (host.unloads, loaded([host])) == (0, ["2"])


def test_a_build_that_is_kept_just_as_load_at_boot_is_unset_is_taken_out_again():
    world, hosts = settled(wanted := spec("1", plugin=None, moduleName="ice"), 1)
    world.set_spec(spec("1", plugin=None, moduleName="ice", loadAtBoot=True))
    run_until(world, lambda: kept(hosts) == ["1"])
    world.set_spec(wanted)
    assert run(world) == READY and kept(hosts) == [""]


def test_a_canary_that_is_unselected_as_it_reboots_into_its_build_gets_no_second_beside_it():
    terms = {"strategy": "Reboot", "maxUnavailable": 2}
    world, (canary, other) = settled(nic("1", **terms) | {"nodeSelector": {"pool": "a"}}, 2, kernels=ONE_KERNEL)
    world.set_spec(nic("2", **terms) | {"nodeSelector": {"pool": "a"}})
    run_until(world, lambda: canary.boots_at)
    canary.boots_at += 40
    world.relabel(canary, {"pool": "b"})
    run(world, 30)
    assert phases([canary, other]) == ["Rebooting", "Serving"]
    assert run(world, 3000) == READY and loaded([canary, other]) == ["", "2"]


@pytest.mark.parametrize("phase", ["Stopping", "Rebooting"])
def test_an_edit_that_overtakes_a_wave_of_reboots_is_booted_by_one_canary(phase):
    def wanted(tag):
        return spec(tag, loadAtBoot=True, upgradePolicy={"strategy": "Reboot", "maxUnavailable": 2})

    world, hosts = settled(wanted("1"), 4, kernels=ONE_KERNEL)
    world.set_spec(wanted("2"))
    run_until(world, lambda: phases(hosts).count(phase) == 2)
    world.set_spec(wanted("3"))
    run_until(world, lambda: any(phases([each]) == ["Soaking"] and tags([each]) == ["3"] for each in hosts))
    assert tags(hosts).count("3") == 1 and not any(each.kept_once or each.boots_at for each in hosts)
    assert run(world, 3000) == READY and tags(hosts) == ["3"] * 4
