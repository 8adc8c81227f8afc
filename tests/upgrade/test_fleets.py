"""What becomes of each fleet when this operator replaces the released one."""

import pytest

from api import kinds, labels
from tests.upgrade import scenarios
from tests.upgrade.swap import NEW_AGENT_IMAGE, picture

UPGRADED = ["load v1", "unload v1", "load v2"]


def tainted(taints):
    return [labels.UPGRADING_TAINT in each for each in taints]


def assert_held(scenario, found):
    """The node was in its phase, with those before it done and those after it untouched."""
    at = scenario.nodes.index(scenario.held)
    assert [state.get("phase") for state in found.states] == [
        scenario.phase if node is scenario.held else None for node in scenario.nodes
    ]
    assert tainted(found.taints) == [node is scenario.held for node in scenario.nodes]
    assert all("unload v1" in journal for journal in found.journals[:at])
    assert all(journal == ["load v1"] for journal in found.journals[at + 1 :])


def assert_each_node_was_out_once_and_alone(fleet):
    assert fleet.tainted_sets == [{node.name} for node in fleet.machines]
    assert fleet.dropped == [node.name for node in fleet.machines]
    assert not any(map(fleet.taints, fleet.machines))


@pytest.mark.parametrize("name", scenarios.ROLLOUTS)
def test_a_rollout_ends_with_one_reload_for_each_node(swap, name, scenario):
    fleet = scenario.fleet
    assert_held(scenario, swap.before[name])
    fleet.wait_images("v2", "v2", "v2")
    assert fleet.wait_ready()["kernelModule"]["loader"] == scenario.to
    restores = (fleet.loader, scenario.to) == ("KMM", "DaemonSet")
    journal = ["load v1", "unload v1", "restore xe", "restore drm_gpuvm", "load v2"] if restores else UPGRADED
    assert fleet.journals() == [journal] * 3
    assert_each_node_was_out_once_and_alone(fleet)
    assert fleet.exposed == set()
    assert not fleet.client.get(scenario.job)


@pytest.mark.parametrize("name", scenarios.BLOCKED)
def test_a_blocked_drain_keeps_its_driver_its_taint_and_the_budget(swap, name, scenario):
    found = swap.while_blocked[name]
    assert found.journals == [UPGRADED, ["load v1"], ["load v1"]]
    assert (tainted(found.taints), found.ready) == ([False, True, False], [True] * 3)


@pytest.mark.parametrize("name", scenarios.DELETIONS)
def test_a_deletion_ends_and_leaves_nothing(swap, name, scenario):
    fleet = scenario.fleet
    assert_held(scenario, swap.before[name])
    fleet.wait_gone()
    restored = ["restore xe", "restore drm_gpuvm"] if fleet.loader == "KMM" else []
    assert fleet.journals() == [["load v1", "unload v1", *restored]] * 3
    assert_each_node_was_out_once_and_alone(fleet)
    fleet.assert_no_trace()


@pytest.mark.parametrize("name", scenarios.REBOOTS)
def test_a_rebooted_node_is_ready_only_once_it_has_loaded_again(swap, name, scenario):
    fleet = scenario.fleet
    assert swap.before[name].states[0]["phase"] == "Loading"
    for found in (swap.before[name], swap.while_blocked[name]):
        assert (found.journals[0], found.ready) == (["load v1", "reboot"], [False, True])
    fleet.wait_images("v1", "v1")
    fleet.wait_ready()
    assert fleet.journals() == [["load v1", "reboot", "load v1"], ["load v1"]]
    assert (fleet.tainted_sets, fleet.dropped) == ([], [scenario.nodes[0].name])


@pytest.mark.parametrize("name", scenarios.ROLLED_BACK)
def test_a_failed_revision_stays_failed_and_is_not_tried_again(swap, name, scenario):
    before, after = swap.before[name], picture(scenario)
    assert before.journals[0][:2] == ["load v1", "unload v1"] and before.journals[0][-1] == "load v1"
    assert (after.journals, after.dropped) == (before.journals, before.dropped)
    assert (after.taints, after.ready) == ([[], []], [True, True])
    assert after.stalled["reason"] == before.stalled["reason"]
    assert after.stalled["lastTransitionTime"] == before.stalled["lastTransitionTime"]


@pytest.mark.parametrize("name", scenarios.SETTLED)
def test_a_settled_fleet_is_left_as_it_is(swap, name, scenario):
    fleet, before, after = scenario.fleet, swap.before[name], picture(scenario)
    assert (after.journals, after.tainted_sets, after.dropped) == ([["load v1"]] * 2, [], [])
    assert "deletionTimestamp" not in fleet.client.get(scenario.job)["metadata"]
    assert fleet.condition("Ready")["status"] == "True"

    operands = 2 if "resourceRegistration" in fleet.client.get(fleet.path)["spec"] else 0
    assert len(before.pods) == len(scenario.nodes) * (operands + (fleet.loader == "DaemonSet"))
    assert before.pods.items() <= after.pods.items()
    if fleet.loader == "KMM":
        assert after.module["metadata"]["uid"] == before.module["metadata"]["uid"]
        assert after.module["spec"]["moduleLoader"]["container"] == before.module["spec"]["moduleLoader"]["container"]
    else:
        assert NEW_AGENT_IMAGE in str(fleet.objects(kinds.DAEMON_SET)), "the next loader pod gets the new agent"


def test_no_driver_was_unloaded_under_a_pod_and_nothing_crashed(swap):
    lab = swap.lab
    assert lab.kubelet.violations == []
    assert lab.kubelet.errors + getattr(lab.kmm, "errors", []) == []
    assert swap.new.child.poll() is None
    assert [line for line in swap.new.log.read_text().splitlines() if '"trace"' in line or "forbidden" in line] == []
