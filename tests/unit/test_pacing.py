"""How long the operator rests between two passes."""

import pytest

from controller.process.pacing import rest_after
from tests.simulation import kernel
from tests.simulation.cases import run, settled, spec


@pytest.mark.parametrize(
    ("seconds", "cpu_seconds", "nodes", "loading_freely", "rest"),
    [
        pytest.param(0.01, 0.005, 10, 1, 0.02, id="a small fleet hardly waits"),
        pytest.param(0.2, 0.2, 10, 0, 0.2, id="a dear pass"),
        pytest.param(2, 0.2, 1000, 1000, 0.02, id="waiting for writes is rest"),
        pytest.param(0.01, 0.01, 5000, 0, 0.49, id="a large fleet"),
        pytest.param(0.01, 0.01, 1000, 100, 0.49, id="some nodes load at once"),
        pytest.param(0.01, 0.01, 5000, 5000, 1.99, id="no ready label waits for over two seconds"),
        pytest.param(60, 60, 10, 0, 10, id="the longest"),
    ],
)
def test_the_rest_after_a_pass(seconds, cpu_seconds, nodes, loading_freely, rest):
    assert rest_after(seconds, cpu_seconds, nodes, loading_freely) == pytest.approx(rest)


def test_only_loads_that_are_about_to_end_space_the_passes():
    def loading():
        return [each.node.name for each in world.operator.plans["p"].nodes if each.is_loading_freely]

    world, (_, stuck, down) = settled(spec("1"), 3)
    for host in (stuck, down):
        kernel.reboot(world, host)
        host.stalled = True
    run(world, 20)
    assert loading() == [stuck.name, down.name]
    world.set_up(down, False)
    run(world, 20)
    assert loading() == [stuck.name]
    run(world, 3600)
    assert loading() == []
