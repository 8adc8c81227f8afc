"""What a plan takes over from the last one about a resting node. On the simulated world."""

import pytest

from tests.simulation.cases import NAMES, phases, run, run_until, settled, spec
from tests.simulation.host import KERNELS, PLUGINS

on_both_loaders = pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])


def kept_in_the_next_pass(world):
    world.changed = True
    world.operator.step()
    nodes = world.operator.plans["p"].nodes
    kept = {name: each.is_kept for each in nodes for name in (each.node.name, *each.represents)}
    return [kept[name] for name in world.hosts]


@on_both_loaders
def test_only_the_node_that_changes_is_worked_out_again_in_a_rollout(loader):
    world, hosts = settled(spec("1", loader), 3, kernels=KERNELS[:1])
    assert kept_in_the_next_pass(world) == [True, True, True]
    world.set_spec(spec("2", loader))
    run_until(world, lambda: phases(hosts)[1] == "Soaking")
    run(world, 20)
    assert kept_in_the_next_pass(world) == [True, False, True]


def lose_the_plugin(world, host):
    (plugin,) = host.operands(*PLUGINS)
    world.edit_pod(host, plugin, ready=False)


def lose_the_slice(world, host):
    host.lacks_gpus = True


def lose_a_label(world, host):
    world.relabel(host, {NAMES.ready: None})


def be_forgotten_by_kmm(world, host):
    host.kmm = {}


@pytest.mark.parametrize("befall", [lose_the_plugin, lose_the_slice, lose_a_label, be_forgotten_by_kmm])
def test_a_node_is_looked_at_again_when_any_object_of_its_own_changes(befall):
    world, hosts = settled(spec("1", "KMM", "dra"), 2)
    assert kept_in_the_next_pass(world) == [True, True]
    befall(world, hosts[0])
    assert kept_in_the_next_pass(world) == [False, True]


def test_every_node_is_looked_at_again_after_an_edit():
    world, _ = settled(spec("1"), 2)
    assert kept_in_the_next_pass(world) == [True, True]
    world.set_spec(spec("1", upgradePolicy={"strategy": "OnNextBoot"}))
    assert kept_in_the_next_pass(world) == [False, False]
