"""dependsOn, on the simulated world, whose oracle objects to any load or unload that is out of order."""

import pytest

from controller.node.stack import Stack
from tests.simulation import kernel
from tests.simulation.cases import SETTLING_SECONDS, fleet, run, run_until, spec, tags
from tests.simulation.host import KERNELS, Job

READY = {"Ready": "Ready"}


def lower(tag, loader="DaemonSet", **upgrade):
    return spec(tag, loader, None, moduleName="ice", upgradePolicy=upgrade)


def upper(tag, on=("nic",), **upgrade):
    return spec(tag, "DaemonSet", upgradePolicy=upgrade) | {"dependsOn": list(on)}


def stacked(below=None, above=None, size=3):
    world, hosts = fleet(size, KERNELS[:1])
    world.set_spec(above or upper("1"))
    world.set_spec(below or lower("1"), "nic")
    assert run(world, 3 * SETTLING_SECONDS) == READY
    world.trace = []
    return world, hosts


def story(world, host):
    """Its loads, unloads and boots."""
    lines = (line.partition(f"{host.name}: ")[2] for line in world.trace if f"s  {host.name}: " in line)
    words = (line.replace("r/driver:", "").replace(f"-{KERNELS[0]}", "").partition(" by ")[0] for line in lines)
    return [each for each in words if ("loads " in each and "in-tree" not in each) or each.startswith("boots")]


def phase(world, host, policy):
    return host.node.state(world.names(policy)).phase.name


def both_are_ready(world):
    return run(world, 3000) == READY == world.operator.conditions("nic")


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_a_dependent_steps_aside_for_a_new_driver_and_comes_back(loader):
    world, hosts = stacked(lower("1", loader))
    hosts[1].jobs["gpu"] = Job()
    world.set_spec(lower("2", loader), "nic")
    assert both_are_ready(world)
    for host in hosts:
        assert story(world, host) == ["p unloads 1", "nic unloads 1", "nic loads 2", "p loads 1"]


def test_both_get_their_new_drivers_in_one_change_whichever_has_the_longer_soak():
    world, hosts = stacked(lower("1", maxUnavailable=2), upper("1", maxUnavailable=2, soak="20m"))
    world.set_spec(upper("2", maxUnavailable=2, soak="20m"))
    world.set_spec(lower("2", maxUnavailable=2), "nic")
    assert both_are_ready(world)
    for host in hosts:
        assert story(world, host) == ["p unloads 1", "nic unloads 1", "nic loads 2", "p loads 2"]


def test_a_chain_of_three_comes_off_from_the_top():
    world, hosts = fleet(2, KERNELS[:1])
    world.set_spec(upper("1"))
    world.set_spec(lower("1", "DaemonSet") | {"dependsOn": ["qat"]}, "nic")
    world.set_spec(spec("1", plugin=None, moduleName="qat"), "qat")
    assert run(world, 3000) == READY
    world.trace = []
    world.set_spec(spec("2", plugin=None, moduleName="qat"), "qat")
    assert both_are_ready(world)
    off, on = ["p unloads 1", "nic unloads 1", "qat unloads 1"], ["qat loads 2", "nic loads 1", "p loads 1"]
    assert story(world, hosts[1]) == off + on


def test_a_dependent_that_does_not_load_fails_the_driver_beneath(monkeypatch):
    world, hosts = stacked()
    insert = kernel.insert

    def needs_the_old_symbols(world, host, build):
        return "UnknownSymbol" if build.policy == "p" and ":2-" in host.image("ice") else insert(world, host, build)

    monkeypatch.setattr(kernel, "insert", needs_the_old_symbols)
    world.set_spec(lower("2"), "nic")
    assert run(world, 1500) == READY
    assert world.operator.conditions("nic")["Stalled"] == "DependentFailed"
    assert tags(hosts, "ice") == tags(hosts) == ["1"] * 3
    assert [bool(story(world, host)) for host in hosts] == [True, False, False]


def test_a_dependent_whose_unload_hangs_the_node_costs_one_node():
    world, hosts = stacked(lower("1", maxUnavailable=3), upper("clings", maxUnavailable=3))
    world.set_spec(lower("2", maxUnavailable=3), "nic")
    assert run(world, 3000, "nic")["Stalled"] == "NodeLost"
    assert [host.hung for host in hosts] == [True, False, False]


@pytest.mark.parametrize("version", KERNELS)
def test_after_a_reboot_they_load_in_order(version):
    world, hosts = stacked(lower("1", "KMM"))
    world.operator.restart(after=30)
    kernel.reboot(world, hosts[0], version)
    assert both_are_ready(world)
    assert [line.split()[0] for line in story(world, hosts[0])] == ["boots", "nic", "p"]


@pytest.mark.parametrize("reboots", ["p", "nic"])
def test_if_either_cannot_be_unloaded_one_reboot_serves_both(reboots):
    strategy = {name: "Reboot" if name == reboots else "Live" for name in ("p", "nic")}
    world, hosts = stacked(lower("1", strategy=strategy["nic"]), upper("1", strategy=strategy["p"]))
    world.set_spec(upper("2", strategy=strategy["p"]))
    world.set_spec(lower("2", strategy=strategy["nic"]), "nic")
    assert both_are_ready(world)
    assert [line.partition(" 6")[0] for line in story(world, hosts[2])] == ["boots", "nic loads 2", "p loads 2"]


def test_a_dependent_that_cannot_be_unloaded_is_not_when_the_driver_beneath_is_renamed():
    world, hosts = stacked(above=upper("1", strategy="Reboot"))
    world.set_spec(lower("2"), "nic-new")
    world.set_spec(upper("1", ["nic-new"], strategy="Reboot"))
    world.delete_policy("nic")
    assert run(world, 3000) == READY and tags(hosts, "ice") == ["2"] * 3
    assert not any("p unloads 1" in story(world, host) for host in hosts)


def test_a_node_whose_dependent_is_in_use_or_held_keeps_both():
    world, hosts = stacked()
    hosts[0].busy = True
    world.relabel(hosts[1], {world.names("p").hold: "true"})
    world.set_spec(lower("2"), "nic")
    assert run(world, 1500) == READY
    problems = world.operator.status("nic")["kernelModule"]["problems"]
    assert {each["reason"]: each["nodes"] for each in problems} == {"ModuleInUse": ["n0"], "Held": ["n1"]}
    assert tags(hosts, "ice") == ["1", "1", "2"] and not any(host.node.taints for host in hosts)


def test_a_pause_brings_the_dependent_back_and_a_paused_dependent_comes_back_as_it_was():
    world, hosts = stacked()
    world.set_spec(upper("2", paused=True))
    world.set_spec(lower("2"), "nic")
    run_until(world, lambda: phase(world, hosts[0], "p") == "Unloading")
    world.set_spec(lower("2", paused=True), "nic")
    run(world)
    assert story(world, hosts[0]) == ["p unloads 1", "p loads 1"] and not hosts[0].node.taints
    world.set_spec(lower("2"), "nic")
    assert run(world, 1500, "nic") == READY and tags(hosts) == ["1"] * 3


def test_a_policy_that_another_depends_on_stays_until_that_has_gone():
    world, hosts = stacked()
    world.delete_policy("nic")
    assert run(world, 1500) == READY and world.operator.conditions("nic")["Stalled"] == "DependentsRemain"
    assert not any(story(world, host) for host in hosts)
    world.delete_policy("p")
    run(world, 1500)
    assert not world.policies


@pytest.mark.parametrize("deleted", [("nic", "p"), ("p", "nic")])
def test_deletion_goes_from_the_top(deleted):
    world, hosts = stacked()
    for name in deleted:
        world.delete_policy(name)
    run(world, 1500)
    assert not world.policies
    for host in hosts:
        assert story(world, host) == ["p unloads 1", "nic unloads 1"] and not host.node.taints


@pytest.mark.parametrize(
    ("on", "reason", "says"),
    [
        (["nic", "ofed"], "DependencyMissing", "policy ofed, which does not exist"),
        (["nic", "p"], "DependencyCycle", "p -> p"),
    ],
)
def test_a_bad_name_is_told_and_costs_no_driver_even_at_a_reboot(on, reason, says):
    world, hosts = stacked()
    world.set_spec(upper("2", on))
    kernel.reboot(world, hosts[0])
    assert run(world, 1500)["Stalled"] == reason and says in str(world.operator.status())
    assert tags(hosts) == ["1"] * 3 and not any(host.unloads for host in hosts)


def test_a_cycle_of_two_is_named_in_both():
    world, hosts = fleet(1)
    world.set_spec(upper("1"))
    world.set_spec(lower("1", "DaemonSet") | {"dependsOn": ["p"]}, "nic")
    assert run(world)["Stalled"] == world.operator.conditions("nic")["Stalled"] == "DependencyCycle"
    assert "p -> nic -> p" in str(world.operator.status()) and not hosts[0].image()


def test_a_node_that_the_dependency_does_not_select_is_named():
    world, hosts = fleet(2, KERNELS[:1])
    world.set_spec(upper("1"))
    world.set_spec(lower("1") | {"nodeSelector": {"zone": "a"}}, "nic")
    assert run(world, 1500) == {"Ready": "AwaitingDependency"}
    assert tags(hosts) == ["1", ""]


def test_the_oracle_objects_to_a_planner_that_ignores_dependents(monkeypatch):
    world, _ = stacked()
    monkeypatch.setattr(Stack, "in_the_way", "")
    world.set_spec(lower("2"), "nic")
    with pytest.raises(AssertionError, match="from beneath"):
        run(world)


@pytest.mark.parametrize("on", [[], ["nci"]])
def test_a_dependent_whose_dependency_is_edited_away_while_it_is_aside_comes_back(on):
    world, hosts = stacked()
    world.set_spec(lower("2"), "nic")
    run_until(world, lambda: phase(world, hosts[0], "p") == "Suspended")
    world.set_spec(upper("1", on))
    assert run(world, 3000, "nic") == READY
    assert (tags(hosts), tags(hosts, "ice")) == (["1"] * 3, ["2"] * 3) and not hosts[0].node.taints


@pytest.mark.parametrize("edits", [{"p": upper("1", ["nci"])}, {"nic": lower("1") | {"dependsOn": ["p"]}}])
def test_a_typo_or_a_cycle_does_not_undo_the_order(edits):
    world, hosts = stacked()
    for name, edited in edits.items():
        world.set_spec(edited, name)
    world.delete_policy("nic")
    run(world, 3000)
    assert not any(story(world, host) for host in hosts)
    world.delete_policy("p")
    run(world, 3000)
    assert [story(world, host) for host in hosts] == [["p unloads 1", "nic unloads 1"]] * 3


def test_two_dependents_both_step_aside():
    world, hosts = stacked()
    world.set_spec(spec("1", plugin=None, moduleName="qat") | {"dependsOn": ["nic"]}, "qat")
    assert run(world, 1500, "qat") == READY
    world.trace = []
    world.set_spec(lower("2"), "nic")
    assert both_are_ready(world)
    told = story(world, hosts[1])
    assert set(told[:2]) == {"p unloads 1", "qat unloads 1"} and set(told[4:]) == {"p loads 1", "qat loads 1"}


def test_a_driver_soaks_afresh_when_a_dependent_has_closed_its_node_to_work():
    world, hosts = stacked()
    world.set_spec(lower("2"), "nic")
    run_until(world, lambda: phase(world, hosts[0], "nic") == "Soaking")
    run(world, 40)
    world.delete_policy("p")
    run_until(world, lambda: phase(world, hosts[0], "p") == "Unmanaged")
    opened = world.now
    run_until(world, lambda: phase(world, hosts[0], "nic") == "Serving")
    assert world.now >= opened + 60


def test_a_dependents_first_change_does_not_hold_up_the_driver_that_it_waits_for():
    world, (host,) = stacked(size=1)
    world.set_spec(upper("2"), "q")
    world.delete_policy("p")
    run_until(world, lambda: phase(world, host, "p") == "Unloading")
    kernel.reboot(world, host, KERNELS[1])
    assert run(world, 1000, "q")["Stalled"] == "RolloutHalted"
    world.retry("q")
    assert run(world, 3000, "q") == READY


def renamed(world, wanted):
    world.set_spec(wanted, "p-2")
    world.delete_policy()


def test_a_dependent_that_comes_back_in_the_middle_of_its_rename_serves_with_its_old_operands():
    world, (host,) = stacked(size=1)
    world.set_spec(lower("2"), "nic")
    run_until(world, lambda: phase(world, host, "p") == "Stopping")
    renamed(world, upper("2"))
    world.set_spec(lower("3"), "nic")
    assert run(world, 3000, "p-2") == READY and list(world.policies) == ["nic", "p-2"]


def test_a_renamed_dependents_driver_for_an_earlier_kernel_does_not_fail_the_driver_beneath():
    world, (host,) = stacked(size=1)
    world.set_spec(lower("2"), "nic")
    run(world, 3000)
    world.set_spec(lower("1"), "nic")
    run_until(world, lambda: phase(world, host, "nic") == "Soaking")
    kernel.hang(world, host)
    run(world, 100)
    renamed(world, upper("2"))
    kernel.reboot(world, host, KERNELS[1])
    assert run(world, 3000, "p-2") == READY and list(world.policies) == ["nic", "p-2"]


def test_a_rename_can_fix_a_dependent_whose_failure_has_failed_the_way_back_of_the_driver_beneath():
    world, (host,) = stacked(size=1)
    world.set_spec(lower("2"), "nic")
    run(world, 3000)
    world.set_spec(lower("1"), "nic")
    world.set_spec(upper("broken"))
    run_until(world, lambda: phase(world, host, "p") == "Loading")
    renamed(world, upper("2", paused=True))
    run(world, 1000, "p-2")
    assert phase(world, host, "nic") == phase(world, host, "p") == "Failed"
    world.set_spec(upper("2"), "p-2")
    assert run(world, 3000, "p-2") == READY and list(world.policies) == ["nic", "p-2"]


def test_a_dependent_that_needs_a_reboot_gets_one_though_the_change_beneath_is_called_off_as_it_steps_aside():
    world, (host,) = stacked(above=upper("1", strategy="Reboot"), size=1)
    world.set_spec(upper("2", strategy="Reboot"))
    world.set_spec(lower("2"), "nic")
    run_until(world, lambda: phase(world, host, "p") == "Draining")
    world.set_spec(lower("1"), "nic")
    assert both_are_ready(world) and tags([host]) == ["2"]
    assert not host.unloads


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_a_dependents_pod_that_first_starts_after_a_reboot_waits_for_the_driver_beneath(loader):
    world, (host,) = stacked(lower("1", loader), size=1)
    kernel.lose(world, host, "xe")
    host.stalled = True
    run_until(world, lambda: world.names().load in host.node.labels)
    world.operator.restart(after=30)
    world.trace = []
    kernel.reboot(world, host)
    host.stalled = False
    assert both_are_ready(world)
    assert [line.split()[0] for line in story(world, host)] == ["boots", "nic", "p"]


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_an_orphaned_dependent_loads_again_after_each_boot_and_in_order(loader):
    world, (host,) = stacked(lower("1", loader), size=1)
    world.delete_policy(cascade="orphan")
    run_until(world, lambda: "p" not in world.policies)
    for _ in range(2):
        run(world)
        world.trace = []
        kernel.reboot(world, host)
        run(world)
        assert [line.split()[0] for line in story(world, host)] == ["boots", "nic", "p"] and host.offers_gpus()


def test_a_dependent_that_has_waited_since_a_reboot_does_not_load_once_the_driver_beneath_has_left():
    world, (host, _) = stacked(size=2)
    world.set_spec(upper("2"))
    world.set_spec(lower("2"), "nic")
    run_until(world, lambda: phase(world, host, "p") == phase(world, host, "nic") == "Soaking")
    kernel.reboot(world, host)
    run_until(world, lambda: phase(world, host, "nic") == "Stopping")
    world.delete_policy("nic")
    run(world, 3000)
    assert tags([host]) == tags([host], "ice") == [""] and not host.node.taints


def test_a_driver_that_has_never_had_its_dependency_on_a_node_loads_again_after_a_reboot():
    world, (host,) = fleet(1, KERNELS[:1])
    world.set_spec(upper("1", on=()))
    world.set_spec(lower("1") | {"nodeSelector": {"pool": "another"}}, "nic")
    run(world)
    world.set_spec(upper("1"))
    run(world)
    kernel.reboot(world, host)
    run(world)
    assert tags([host]) == ["1"]
