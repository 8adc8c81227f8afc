"""One resting node represents those like it, and the plan is the same as with all of them. On the simulated world."""

import pytest

from api import labels
from tests.simulation.cases import NAMES, phases, run, run_until, settled, spec, tags
from tests.simulation.history import play
from tests.simulation.host import KERNELS, PLUGINS

SIZE = 12
ONE_AT_A_TIME = {"maxUnavailable": 1, "soak": "10s"}


def crowd(loader="DaemonSet", **upgrade):
    """Each of its plans is compared with one that is made afresh, with every node."""
    world, hosts = settled(spec("1", loader, upgradePolicy=ONE_AT_A_TIME | upgrade), SIZE, kernels=KERNELS[:1])
    world.operator.is_thorough = True
    return world, hosts


def shown_in_the_next_passes(world):
    for _ in range(3):
        world.changed = True
        world.operator.step()
    return {each.node.name: each.count for each in world.operator.plans["p"].nodes}


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_a_plan_is_shown_the_changing_node_the_head_of_the_queue_and_one_of_the_rest(loader):
    world, hosts = crowd(loader)
    assert list(shown_in_the_next_passes(world).values()) == [SIZE]
    world.set_spec(spec("2", loader, upgradePolicy=ONE_AT_A_TIME))
    run_until(world, lambda: phases(hosts)[1] == "Soaking")
    shown = shown_in_the_next_passes(world)
    assert len(shown) <= 7 and sum(shown.values()) == SIZE
    assert world.operator.status()["kmmStatus"] == f"{SIZE}/{SIZE}"
    assert run(world, 3000) == {"Ready": "Ready"} and tags(hosts) == ["2"] * SIZE


def test_a_node_that_was_represented_is_noticed_when_it_fails():
    world, hosts = crowd()
    hidden = next(host for host in hosts if host.name not in shown_in_the_next_passes(world))
    (plugin,) = hidden.operands(*PLUGINS)
    world.edit_pod(hidden, plugin, ready=False)
    assert shown_in_the_next_passes(world)[hidden.name] == 1
    assert world.operator.status()["devicePluginStatus"] == f"{SIZE - 1}/{SIZE}"


def test_a_halt_is_told_of_every_queued_node():
    world, hosts = crowd()
    world.set_spec(spec("2", upgradePolicy=ONE_AT_A_TIME))
    run_until(world, lambda: phases(hosts)[1] == "Stopping")
    assert max(shown_in_the_next_passes(world).values()) > 1
    world.set_up(hosts[1], False)
    run(world, 100)
    problems = {each["reason"]: each["count"] for each in world.operator.status()["kernelModule"]["problems"]}
    assert problems["RolloutStopped"] == SIZE - 2


def test_the_next_zone_and_a_node_that_is_asked_to_reload_are_not_lost_among_the_others():
    upgrade = ONE_AT_A_TIME | {"topologyKey": "zone"}
    world, hosts = crowd(**upgrade)
    world.set_spec(spec("2", upgradePolicy=upgrade))
    run_until(world, lambda: tags(hosts).count("2") == SIZE // 2)
    assert tags(hosts) == ["2", "1"] * (SIZE // 2)
    run(world, 3000)
    world.relabel(hosts[5], {NAMES.reload: "true"})
    run_until(world, lambda: hosts[5].node.has_taint(labels.UPGRADING_TAINT))


@pytest.mark.parametrize("seed", range(0, 20, 5))
def test_every_plan_of_a_crowded_history_is_the_same_with_every_node(seed):
    assert play(seed, crowded=True).operator.moves
