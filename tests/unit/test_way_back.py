"""What becomes of a revision that an edit supersedes before it is good, when that edit fails. Default settings."""

import pytest

from tests.simulation import kernel
from tests.simulation.cases import by_kernel, run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS, Job

on_both_loaders = pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])


def superseded_in_its_watch(loader, size=4):
    world, hosts = settled(spec("1", loader), size, kernels=KERNELS[:1])
    world.set_spec(spec("2", loader))
    run(world, 10)
    run_until(world, lambda: world.operator.is_ready("p"))
    world.set_spec(spec("missing", loader))
    assert run(world, 30)["Stalled"] == "ImageCheckFailed"
    return world, hosts


def blocked_on_its_last_node(loader):
    world, hosts = settled(spec("1", loader), 4, kernels=KERNELS[:1])
    hosts[-1].jobs["gpu"] = Job(protected=True)
    world.set_spec(spec("2", loader))
    run(world, 3000)
    assert tags(hosts) == ["2", "2", "2", "1"]
    return world, hosts


@on_both_loaders
@pytest.mark.parametrize(("edit", "reason"), [("missing", "ImageCheckFailed"), ("broken", None)])
def test_a_failed_edit_takes_back_only_the_nodes_that_it_changed(loader, edit, reason):
    world, hosts = blocked_on_its_last_node(loader)
    world.set_spec(spec(edit, loader))
    stalled = run(world, 3000)["Stalled"]
    assert reason in (None, stalled) and tags(hosts).count("2") == (3 if reason else 2)
    assert set(tags(hosts)) == {"1", "2"}


@on_both_loaders
def test_the_nodes_that_were_spared_follow_the_next_edit(loader):
    world, hosts = blocked_on_its_last_node(loader)
    world.set_spec(spec("missing", loader))
    run(world, 3000)
    world.set_spec(spec("1", loader))
    assert run(world, 3000) == {"Ready": "Ready"} and tags(hosts) == ["1"] * 4


def lose_gpus(world, host):
    host.lacks_gpus = host.stirred = True
    world.oracle.troubled(host)


@pytest.mark.parametrize("befall", [kernel.reboot, lose_gpus])
def test_a_spared_node_goes_back_once_it_has_rebooted_or_shows_a_fault(befall):
    world, hosts = blocked_on_its_last_node("DaemonSet")
    world.set_spec(spec("missing"))
    run(world, 3000)
    assert "which has not failed: 3." in str(world.operator.status())
    befall(world, hosts[1])
    run(world, 3000)
    assert tags(hosts) == ["2", "1", "2", "1"]


@on_both_loaders
def test_losses_in_its_watch_leave_the_nodes_that_serve_as_they_are(loader):
    world, hosts = superseded_in_its_watch(loader)
    for is_up in (False, True):
        for each in hosts[-2:]:
            world.set_up(each, is_up)
        run(world, 3)
    run(world, 3000)
    joiner = world.add_host(KERNELS[0])
    run(world)
    assert (tags(hosts), tags([joiner])) == (["2"] * 4, ["1"])


@on_both_loaders
@pytest.mark.parametrize(("seconds", "ends_on"), [(30, "2"), (90, "1")])
def test_a_fault_in_its_watch_rolls_it_back_as_if_there_had_been_no_edit(loader, seconds, ends_on):
    world, hosts = superseded_in_its_watch(loader)
    for lacks_gpus in (True, False):
        hosts[-1].lacks_gpus, hosts[-1].stirred = lacks_gpus, True
        world.oracle.troubled(hosts[-1])
        run(world, seconds)
    run(world, 3000)
    assert tags(hosts) == [ends_on] * 4
    assert ("Revision 2 has failed too. On n3: The node offers 0" in str(world.operator.status())) == (ends_on == "1")


@on_both_loaders
def test_a_typo_in_one_kernels_image_spares_the_nodes_of_the_other(loader):
    world, hosts = settled(spec("1", loader))
    hosts[-1].jobs["gpu"] = Job(protected=True)
    world.set_spec(spec("2", loader))
    run(world, 3000)
    world.set_spec(spec("2", loader, kernelMappings=by_kernel("2", "missing")))
    assert run(world, 3000)["Stalled"] == "ImageCheckFailed" and tags(hosts) == ["2", "2", "2", "1"]


def test_a_driver_that_fails_after_an_edit_to_its_operands_is_not_spared():
    world, hosts = settled(spec("1"), kernels=KERNELS[:1])
    world.set_spec(spec("2"))
    run_until(world, lambda: tags(hosts).count("2") == 3)
    for each in hosts:
        each.loads_nothing_new = each is hosts[-1]
    world.oracle.troubled(hosts[-1])
    world.set_spec(spec("2") | {"logLevel": 3})
    assert run(world, 3000)["Stalled"] == "UnknownSymbol" and "2" not in tags(hosts)


def test_a_rollback_gives_no_second_canary_to_modules_that_have_hung_a_new_kernels_first():
    old, new = KERNELS
    wanted = spec("1", kernelMappings=by_kernel("1", "panics"), upgradePolicy={"maxUnavailable": 2})
    world, hosts = settled(wanted, kernels=[old], size=3)
    world.set_spec(wanted | {"logLevel": 3})
    first = world.add_host(new)
    run_until(world, lambda: not first.node.up)
    run(world, 5)
    lose_gpus(world, hosts[0])
    assert run(world, 3000)["Stalled"] == "DevicesMissing"
    second = world.add_host(new)
    run(world)
    assert first.hung and tags([second]) == [""]


def test_a_renamed_policy_inherits_as_untried_a_build_that_no_node_has_run():
    old, new = KERNELS
    two_at_once = {"upgradePolicy": {"maxUnavailable": 2}}
    world, hosts = settled(spec("1", **two_at_once), kernels=[old])
    hosts[-1].jobs["gpu"] = Job(protected=True)
    world.set_spec(spec("2", **two_at_once))
    run(world, 3000)
    for each in hosts[:3]:
        kernel.reboot(world, each, new)
    run(world, 3000)
    assert tags(hosts) == ["2", "2", "2", "1"]
    world.set_spec(spec("missing", **two_at_once), "renamed")
    world.delete_policy()
    run(world, 100, "renamed")
    hosts[-1].jobs = {}
    world.set_spec(spec("1", **two_at_once), "renamed")
    run_until(world, lambda: "1" in tags(hosts[:3]))
    run(world, 45, "renamed")
    assert tags(hosts[:3]).count("1") == 1
    assert run(world, 3000, "renamed") == {"Ready": "Ready"} and tags(hosts) == ["1"] * 4
