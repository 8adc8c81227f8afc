"""Our annotations are read as people write them. test_takeover.py has allow-recreate."""

import pytest

from api import labels


def wait_reported(fleet, key, value):
    fleet.wait(lambda: any(key in error and value in error for error in fleet.status()["errors"]), f"{key} in errors")


@pytest.mark.parametrize(("value", "kept"), [("False", False), ("no", False), ("", False), ("Yes", True)])
def test_keep_drivers(daemon_set_fleet, value, kept):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1)
    fleet.annotate(labels.KEEP_DRIVERS, value)
    fleet.delete()
    fleet.wait_gone()
    assert bool(node.image()) == kept


def test_an_unclear_keep_drivers_keeps_them_and_is_reported(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(1)
    fleet.annotate(labels.KEEP_DRIVERS, "ture")
    wait_reported(fleet, labels.KEEP_DRIVERS, "ture")
    fleet.delete()
    fleet.wait_gone()
    fleet.settle()
    assert fleet.journals() == [["load v1"]]


def test_an_allow_leave_that_is_off_or_unclear_lets_no_node_leave(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(2, {"upgradePolicy": {"leaveGracePeriod": "0s"}})
    fleet.annotate(labels.ALLOW_LEAVE, "False")
    fleet.edit(nodeSelector={"pool": "typo"})
    fleet.wait_reason("Stalled", "SelectorMatchesNothing")
    assert not any(labels.ALLOW_LEAVE in error and "False" in error for error in fleet.status().get("errors", ()))
    fleet.annotate(labels.ALLOW_LEAVE, "ture")
    wait_reported(fleet, labels.ALLOW_LEAVE, "ture")
    fleet.settle()
    assert (fleet.journals(), fleet.most_tainted) == ([["load v1"]] * 2, 0)
