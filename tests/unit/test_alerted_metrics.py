"""Troubles in the simulated world give the samples that the alerts look for. promtool tests the rules themselves."""

import pytest

from controller.status.metrics import Metrics
from tests.simulation.cases import fleet as bare_fleet
from tests.simulation.cases import image, phases, run, run_until, settled, spec
from tests.simulation.host import KERNELS


def sample(world, name, **labels):
    metrics = Metrics()
    metrics.show({"p": world.operator.plans["p"].result}, {"p": world.operator.status()})
    return metrics.registry.get_sample_value(f"kmod_operator_{name}", {"policy": "p", **labels})


def test_a_rollout_is_halted_from_its_second_lost_node_until_a_retry():
    world, hosts = settled(spec("1"), kernels=KERNELS[:1])
    world.set_spec(spec("2"))
    run_until(world, lambda: phases(hosts)[1] == "Soaking")
    for lost, is_halted in zip(hosts, (0, 1), strict=False):
        world.set_up(lost, False)
        run(world, 5)
        world.delete_host(lost)
        run(world, 5)
        assert sample(world, "rollout_halted") == is_halted
    world.retry()
    run(world)
    assert sample(world, "rollout_halted") == 0


def test_a_first_driver_that_hangs_its_canary_counts_as_halted():
    world, _ = bare_fleet(3, KERNELS[:1])
    world.set_spec(spec("panics"))
    run(world)
    assert sample(world, "rollout_halted") == 1


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_a_node_whose_module_is_in_use_is_counted_for_as_long_as_it_keeps_the_old_driver(loader):
    world, (busy, _) = settled(spec("1", loader), 2, kernels=KERNELS[:1])
    busy.busy = True
    world.set_spec(spec("2", loader))
    run(world, 3600)
    assert sample(world, "node_problems", reason="ModuleInUse") == 1


def test_an_upcoming_kernel_with_no_driver_gives_a_false_condition():
    mappings = [{"literal": KERNELS[0], "containerImage": image("1")}]
    world, _ = settled(spec("1", kernelMappings=mappings, upcomingKernels=[KERNELS[1]]), 1)
    assert sample(world, "condition", type="UpcomingKernelsReady", reason="NoKernelMapping") == 0
