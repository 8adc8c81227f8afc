"""What becomes of each fleet when this operator replaces a released one."""

import pytest

from api import kinds, labels
from controller.kube.client import path_of
from hack.lab.released import COMMITS, FORMAT_1
from tests.fleet import image
from tests.upgrade import scenarios
from tests.upgrade.scenarios import phase_of
from tests.upgrade.swap import NEW_AGENT_IMAGE, picture

UPGRADED = ["load v1", "unload v1", "load v2"]
# In these the node already has its new driver.
PROVING = ("Verifying", "Testing", "Soaking")


def each_of(*classes, but=()):
    return pytest.mark.parametrize(("commit", "name"), scenarios.cases(classes, but))


def phases(found):
    return list(map(phase_of, found.states))


def resident_pods(commit, loader):
    """On each node. Format 1 had no pod to prove what KMM loads."""
    return int((commit, loader) != (FORMAT_1, "KMM"))


def driver_fields(found):
    """KMM reloads every node on the present version when these change."""
    return found.module and (found.module["metadata"]["uid"], found.module["spec"]["moduleLoader"]["container"])


def tainted(taints):
    return [labels.UPGRADING_TAINT in each for each in taints]


def assert_held(scenario, found):
    """The node was in its phase, with those before it done and those after it untouched."""
    at = scenario.nodes.index(scenario.held)
    assert phases(found) == [scenario.phase if node is scenario.held else None for node in scenario.nodes]
    assert tainted(found.taints) == [node is scenario.held and scenario.phase != "Soaking" for node in scenario.nodes]
    assert all({"unload v1", "reboot"} & set(journal) for journal in found.journals[:at])
    assert all(journal == ["load v1"] for journal in found.journals[at + 1 :])


def assert_each_node_was_out_once_and_alone(fleet):
    assert fleet.tainted_sets == [{node.name} for node in fleet.machines]
    assert fleet.dropped == [node.name for node in fleet.machines]
    assert not any(map(fleet.taints, fleet.machines))


def journal_of_a_rollout(scenario):
    if scenario.upgrade.get("strategy") == "Reboot":
        return ["load v1", "reboot", "load v2"]
    if (scenario.fleet.loader, scenario.to) == ("KMM", "DaemonSet"):
        return ["load v1", "unload v1", "restore xe", "restore drm_gpuvm", "load v2"]
    return UPGRADED


@each_of(scenarios.Rollout, but=scenarios.Deletion)
def test_a_rollout_ends_with_one_reload_for_each_node(swap, commit, name, scenario):
    fleet, before = scenario.fleet, swap.before[name]
    assert_held(scenario, before)
    fleet.wait_images(*["v2"] * scenario.size)
    assert fleet.wait_ready()["kernelModule"]["loader"] == scenario.to
    assert fleet.journals() == [journal_of_a_rollout(scenario)] * scenario.size
    assert_each_node_was_out_once_and_alone(fleet)
    assert fleet.exposed == set()
    assert not any(map(fleet.client.get, scenario.jobs))

    after = picture(scenario)
    for at in range(scenario.nodes.index(scenario.held) + (scenario.phase in PROVING)):
        assert len(before.loaders[at]) == resident_pods(commit, scenario.to)
        assert before.loaders[at] <= after.loaders[at]
    if scenario.to == "KMM":
        assert driver_fields(before) and driver_fields(after) == driver_fields(before)


@each_of(*scenarios.STANDING)
def test_a_fleet_that_has_to_wait_goes_on_waiting_as_it_was(swap, name, scenario):
    before, found = swap.before[name], swap.while_blocked[name]
    assert any(phases(before)) and phases(found) == phases(before)
    assert (found.journals, found.taints, found.ready) == (before.journals, before.taints, before.ready)
    assert (found.tainted_sets, found.dropped) == (before.tainted_sets, before.dropped)
    # A lost node is to come back without the pod that would load its bad driver again.
    kept = [earlier <= later for earlier, later in zip(before.loaders, found.loaders, strict=True)]
    assert kept == ["NodeLost" not in str(state) for state in before.states]
    assert driver_fields(found) == driver_fields(before)
    assert found.stalled.get("reason") == before.stalled.get("reason")


@each_of(scenarios.BlockedDrain)
def test_a_blocked_drain_keeps_its_driver_its_taint_and_the_budget(swap, name, scenario):
    found = swap.while_blocked[name]
    assert found.journals == [UPGRADED, ["load v1"], ["load v1"]]
    assert (tainted(found.taints), found.ready) == ([False, True, False], [True] * 3)


@each_of(scenarios.BlockedDrain, scenarios.AwaitedJob)
def test_jobs_that_are_protected_or_waited_for_are_not_evicted(swap, name, scenario):
    assert ["deletionTimestamp" in job["metadata"] for job in swap.jobs_while_blocked[name]] == [False] * 2


@each_of(scenarios.FirstInstall)
def test_a_first_install_waits_for_its_canary_and_then_ends(swap, name, scenario):
    fleet = scenario.fleet
    assert sorted(swap.while_blocked[name].journals) == [[], ["load v1"]]
    fleet.wait_images("v1", "v1")
    fleet.wait_ready()
    assert (fleet.journals(), fleet.tainted_sets, fleet.dropped) == ([["load v1"]] * 2, [], [])
    assert driver_fields(picture(scenario)) == driver_fields(swap.before[name])


@each_of(scenarios.Stack)
def test_a_driver_that_had_stepped_aside_comes_back_on_the_new_one(swap, name, scenario):
    fleet, before = scenario.fleet, swap.before[name]
    journal = ["load v1", "load fs", "unload fs", *UPGRADED[1:], "load fs"]
    assert (phases(before), before.journals) == (["Unstacking"], [journal[:3]])
    fleet.wait(lambda: scenario.held.image("ofed") == image("v2") and scenario.held.image("lustre"), "both drivers")
    fleet.wait_ready(), scenario.upper.wait_ready()
    assert fleet.journals() == [journal]
    assert_each_node_was_out_once_and_alone(fleet)
    assert driver_fields(picture(scenario)) == driver_fields(before)


@each_of(scenarios.Handover)
def test_a_handover_to_another_policy_ends_with_one_reload_for_each_node(swap, name, scenario):
    fleet = scenario.fleet
    assert (swap.before[name].journals, tainted(swap.before[name].taints)) == ([["load v1"]], [True])
    fleet.wait_gone()
    fleet.wait_images("v2")
    assert scenario.successor.wait_ready()["kmmStatus"] == "1/1"
    assert [[entry for entry in journal if "load" in entry] for journal in fleet.journals()] == [UPGRADED]
    assert_each_node_was_out_once_and_alone(fleet)


@each_of(scenarios.FailedCanary)
def test_a_failed_canary_is_rolled_back_to_what_the_release_left_serving(swap, name, scenario):
    fleet = scenario.fleet
    assert_held(scenario, swap.before[name])
    fleet.wait_in_service(scenario.held, "v1")
    assert fleet.wait_stalled()["reason"] == swap.before[name].states[0]["change"]["failure"][0]
    assert fleet.journals() == [["load v1", "unload v1", "load v1"], ["load v1"]]
    assert (fleet.tainted_sets, fleet.dropped) == ([{scenario.held.name}], [scenario.held.name])


@each_of(scenarios.Stopped)
def test_a_rollout_that_a_failure_had_stopped_ends_once_the_image_is_mended(swap, name, scenario):
    fleet, found = scenario.fleet, swap.while_blocked[name]
    assert (phases(found), tainted(found.taints)) == (["Failed", None], [True, False])
    fleet.wait_images("v2", "v2")
    fleet.wait_ready()
    assert fleet.journals() == [UPGRADED] * 2
    assert_each_node_was_out_once_and_alone(fleet)


@each_of(scenarios.LostCanary)
def test_a_lost_canary_comes_back_on_the_last_good_build(swap, name, scenario):
    fleet = scenario.fleet
    fleet.wait_in_service(scenario.nodes[0], "v1")
    assert swap.while_blocked[name].journals == [["load v1", "unload v1", "load freezes"], ["load v1"]]
    assert fleet.journals() == [["load v1", "unload v1", "load freezes", "reboot", "load v1"], ["load v1"]]
    assert fleet.condition("Stalled")["reason"] == "NodeLost"


@each_of(scenarios.Deletion)
def test_a_deletion_ends_and_leaves_nothing(swap, name, scenario):
    fleet = scenario.fleet
    assert_held(scenario, swap.before[name])
    fleet.wait_gone()
    restored = ["restore xe", "restore drm_gpuvm"] if fleet.loader == "KMM" else []
    assert fleet.journals() == [["load v1", "unload v1", *restored]] * 3
    assert_each_node_was_out_once_and_alone(fleet)
    fleet.assert_no_trace()


@each_of(scenarios.Reboot)
def test_a_rebooted_node_is_ready_only_once_it_has_loaded_again(swap, name, scenario):
    fleet = scenario.fleet
    assert swap.before[name].states[0]["phase"] == "Loading"
    for found in (swap.before[name], swap.while_blocked[name]):
        assert (found.journals[0], found.ready) == (["load v1", "reboot"], [False, True])
    fleet.wait_images("v1", "v1")
    fleet.wait_ready()
    assert fleet.journals() == [["load v1", "reboot", "load v1"], ["load v1"]]
    assert (fleet.tainted_sets, fleet.dropped) == ([], [scenario.nodes[0].name])


@each_of(scenarios.RolledBack)
def test_a_failed_revision_stays_failed_and_is_not_tried_again(swap, name, scenario):
    before, after = swap.before[name], picture(scenario)
    assert before.journals[0][:2] == ["load v1", "unload v1"] and before.journals[0][-1] == "load v1"
    assert (after.journals, after.dropped) == (before.journals, before.dropped)
    assert (after.taints, after.ready) == ([[], []], [True, True])
    assert after.stalled["reason"] == before.stalled["reason"]
    assert after.stalled["lastTransitionTime"] == before.stalled["lastTransitionTime"]


@each_of(scenarios.Settled)
def test_a_settled_fleet_is_left_as_it_is(swap, commit, name, scenario):
    fleet, before, after = scenario.fleet, swap.before[name], picture(scenario)
    assert (after.journals, after.tainted_sets, after.dropped) == ([["load v1"]] * 2, [], [])
    assert phases(before) == phases(after) == [None] * 2
    assert "deletionTimestamp" not in fleet.client.get(scenario.job)["metadata"]
    assert fleet.condition("Ready")["status"] == "True"

    operands = 2 if {"resourceRegistration", "operands"} & fleet.client.get(fleet.path)["spec"].keys() else 0
    assert len(before.pods) == len(scenario.nodes) * (operands + resident_pods(commit, fleet.loader))
    assert before.pods.items() <= after.pods.items()
    if fleet.loader == "KMM":
        assert driver_fields(before) and driver_fields(after) == driver_fields(before)
    else:
        assert NEW_AGENT_IMAGE in str(fleet.objects(kinds.DAEMON_SET)), "the next loader pod gets the new agent"


@each_of(scenarios.OwnOperands)
def test_an_edit_to_a_config_map_that_the_release_mounted_rolls_out(name, scenario):
    fleet = scenario.fleet

    def mounted(node):
        volumes = (each for pod in fleet.pods(node, "-plugin-") for each in pod["spec"]["volumes"])
        return [fleet.get(kinds.CONFIG_MAP, each["configMap"]["name"]) for each in volumes]

    def has_a_copy(node):
        return [(each.get("immutable"), each["data"]) for each in mounted(node)] == [(True, {"slices": "2"})]

    fleet.client.patch(path_of(mounted(scenario.nodes[0])[0]), {"data": {"slices": "2"}})
    fleet.wait(lambda: all(map(has_a_copy, scenario.nodes)))
    fleet.wait_ready()
    assert (fleet.journals(), fleet.most_tainted) == ([["load v1"]] * 2, 1)


@each_of(scenarios.Defaults)
def test_what_the_release_left_serving_is_good_so_nodes_that_join_need_no_canary(name, scenario):
    fleet = scenario.fleet
    joiners = fleet.join(2)
    for node in joiners:
        fleet.wait_in_service(node, "v1")
    # A canary would have its change for a whole minute.
    assert ["change" in scenario.stored(node) for node in joiners] == [False] * 2
    fleet.wait_ready()
    assert (fleet.journals(), fleet.tainted_sets) == ([["load v1"]] * 4, [])


@pytest.mark.parametrize("commit", COMMITS)
def test_no_driver_was_unloaded_under_a_pod_and_nothing_crashed(swap):
    lab = swap.lab
    assert lab.kubelet.violations == []
    assert lab.kubelet.errors + getattr(lab.kmm, "errors", []) == []
    assert swap.new.child.poll() is None
    assert [line for line in swap.new.log.read_text().splitlines() if '"trace"' in line or "forbidden" in line] == []
