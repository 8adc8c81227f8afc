"""The lab's way to wait, on which every test with a cluster relies."""

import pytest

from hack.lab.process import wait_for


def test_it_waits_for_an_object_and_then_for_its_field():
    readings = iter([None, {}, {"status": "Ready"}])
    assert wait_for(lambda: next(readings)["status"], every=0) == "Ready"


def test_a_mistake_in_the_condition_is_raised_at_once():
    with pytest.raises(TypeError, match="positional argument"):
        wait_for(lambda node: node, timeout=1)
