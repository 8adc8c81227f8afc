"""Nothing holds a rollout up for good without status saying so. Default settings."""

import pytest

from controller.snapshot.node import Taint
from tests.simulation import kernel
from tests.simulation.cases import phases, run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS

OLD, NEW = KERNELS
READY = {"Ready": "Ready"}


def upgrading(size):
    world, hosts = settled(spec("1"), size, kernels=[OLD])
    world.set_spec(spec("2"))
    return world, hosts


def in_phase(phase, hosts):
    return [each for each in hosts if phases([each]) == [phase]]


def test_nodes_that_are_down_for_maintenance_keep_their_places_but_do_not_fill_the_wave():
    world, hosts = upgrading(30)
    run_until(world, lambda: len(in_phase("Soaking", hosts)) == 2)
    for each in in_phase("Soaking", hosts):
        world.edit_node(each, cordoned=True)
        kernel.hang(world, each)
    run(world, 4000)
    assert tags(hosts) == ["2"] * 30


def test_a_loss_stays_excused_if_the_cordon_is_lifted_before_the_node_is_back_but_the_next_loss_is_not():
    world, hosts = upgrading(4)
    run_until(world, lambda: phases(hosts)[2] == "Stopping")
    world.edit_node(hosts[2], cordoned=True)
    world.set_up(hosts[2], False)
    run(world, 120)
    world.edit_node(hosts[2], cordoned=False)
    run(world, 5)
    kernel.reboot(world, hosts[2])
    run_until(world, lambda: phases(hosts)[2] == "Soaking")
    assert not world.operator.plans["p"].result.revision.fate.ledger.failed
    world.set_up(hosts[2], False)
    assert run(world)["Stalled"] == "NodeLost"


def test_a_node_that_is_marked_for_removal_and_is_never_removed_stalls_the_policy():
    world, hosts = upgrading(4)
    run_until(world, lambda: phases(hosts)[2] == "Soaking")
    mark = Taint("aws-node-termination-handler/spot-itn", "1", "NoSchedule")
    world.edit_node(hosts[2], taints=(*hosts[2].node.taints, mark))
    kernel.hang(world, hosts[2])
    assert "Stalled" not in run(world, 200)
    assert run(world, 3000)["Stalled"] == "BudgetSpent"


@pytest.mark.parametrize(("lapses", "ends_on"), [(4, "2"), (5, "1")])
def test_a_canary_that_keeps_lapsing_has_a_fault_however_short_each_lapse_is(lapses, ends_on):
    world, hosts = upgrading(2)
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    for _ in range(lapses):
        for lacks_gpus, seconds in ((True, 10), (False, 40)):
            hosts[0].lacks_gpus, hosts[0].stirred = lacks_gpus, True
            world.oracle.troubled(hosts[0])
            run(world, seconds)
    run(world)
    assert tags(hosts) == [ends_on] * 2


def test_the_node_whose_place_a_new_kernels_canary_waits_for_is_named_before_those_that_wait():
    world, (*others, last) = upgrading(8)
    run(world, 10)
    run_until(world, lambda: world.operator.is_ready("p"))
    kernel.hang(world, last)
    run(world, 3000)
    for each in others:
        kernel.reboot(world, each, NEW)
    run(world)
    stalled = next(each for each in world.operator.status()["conditions"] if each["type"] == "Stalled")
    assert f"Out: {last.name} (NodeLost)" in stalled["message"]
    world.delete_host(last)
    assert run(world) == READY
