"""Taking a driver away is as guarded as giving one."""

import json

from api import labels
from tests.fleet import run

SOON = {"upgradePolicy": {"leaveGracePeriod": "1s"}}


def stripped(fleet):
    return [machine.name for machine in fleet.machines if not machine.image()]


def assert_one_leaves_and_the_rest_are_held(fleet, leavers):
    fleet.wait(lambda: stripped(fleet), "the node that the budget allows to leave")
    fleet.play_out("LeavingHeld", harm=lambda: len(stripped(fleet)) > 1)
    assert len(stripped(fleet)) == 1 and fleet.ever_tainted() == set(stripped(fleet))
    assert fleet.condition("Ready")["status"] == "False"
    assert any(node.name in fleet.says("LeavingHeld").get("message", "") for node in leavers if node.image())


def test_a_selectors_typo_that_still_matches_one_node_strips_no_more_than_the_budget(fleet):
    matches, *others = fleet.start(4, SOON)
    fleet.patch_node(matches, {"tier": "typo"})
    edited = fleet.client.get(fleet.path)
    edited["spec"]["nodeSelector"]["tier"] = "typo"
    assert "LeavingHeld" in run(fleet, "plan", "-f", "-", stdin=json.dumps(edited)).stdout
    fleet.edit(nodeSelector={"tier": "typo"})
    assert_one_leaves_and_the_rest_are_held(fleet, others)

    fleet.edit(nodeSelector={"tier": None})
    fleet.wait_images(*["v1"] * 4)
    assert sorted(journal.count("load v1") for journal in fleet.journals()) == [1, 1, 1, 2]
    fleet.wait_ready()


def test_nodes_that_lose_their_label_are_held_until_allow_leave(fleet):
    _, *leavers = fleet.start(4, SOON)
    for node in leavers:
        fleet.patch_node(node, {"pool": None})
    assert_one_leaves_and_the_rest_are_held(fleet, leavers)

    fleet.annotate(labels.ALLOW_LEAVE)
    fleet.wait_images("v1", None, None, None)
    assert fleet.most_tainted == 1
    fleet.wait_ready()
