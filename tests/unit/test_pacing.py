"""How long the operator rests between two passes."""

import pytest

from controller.process.pacing import rest_after


@pytest.mark.parametrize(
    ("seconds", "cpu_seconds", "nodes", "loading_freely", "rest"),
    [
        pytest.param(0.01, 0.005, 10, 1, 0.02, id="a small fleet hardly waits"),
        pytest.param(0.2, 0.2, 10, 0, 0.4, id="a dear pass"),
        pytest.param(2, 0.2, 1000, 1000, 0.02, id="waiting for writes is rest"),
        pytest.param(0.01, 0.01, 5000, 0, 0.49, id="a large fleet"),
        pytest.param(0.01, 0.01, 1000, 100, 0.49, id="some nodes load at once"),
        pytest.param(0.01, 0.01, 5000, 5000, 0.99, id="no ready label waits for over a second"),
        pytest.param(60, 60, 10, 0, 10, id="the longest"),
    ],
)
def test_the_rest_after_a_pass(seconds, cpu_seconds, nodes, loading_freely, rest):
    assert rest_after(seconds, cpu_seconds, nodes, loading_freely) == pytest.approx(rest)
