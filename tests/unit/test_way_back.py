"""What becomes of a revision that an edit supersedes before it is good, when that edit fails. Default settings."""

import pytest

from tests.simulation import kernel
from tests.simulation.cases import run, run_until, settled, spec, tags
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


def test_a_spared_node_goes_back_once_it_has_rebooted():
    world, hosts = blocked_on_its_last_node("DaemonSet")
    world.set_spec(spec("missing"))
    run(world, 3000)
    kernel.reboot(world, hosts[1])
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
