"""A changed node holds its place in the budget until it has served through its soak, whatever becomes of it."""

import time

import pytest

from api import labels
from tests.fleet import LONG_SOAK, image

UNTOUCHED, UPGRADED = ["load v1"], ["load v1", "unload v1", "load v2"]


def down(fleet):
    return [machine for machine in fleet.machines if not machine.up]


def hold_in_drain(fleet, node):
    """Returns the disruption budget that holds it."""
    fleet.workload(node)
    return fleet.protect_workloads()


def test_a_node_soaks_untainted_while_the_next_waits_and_ready_waits_for_the_last(fleet):
    first, last = fleet.start(2)
    budget = hold_in_drain(fleet, last)
    fleet.edit({"image": image("v2"), "upgradePolicy": LONG_SOAK})
    fleet.wait_in_service(first, "v2")
    fleet.workload(first, nodeName=None, nodeSelector={"kubernetes.io/hostname": first.name})
    fleet.settle()
    assert fleet.tainted_sets == [{first.name}]

    fleet.set_upgrade(soak="0s")
    fleet.wait(lambda: fleet.taints(last))
    fleet.set_upgrade(**LONG_SOAK)
    fleet.wait_status()
    fleet.client.delete(budget)
    fleet.wait_in_service(last, "v2")
    fleet.settle()
    assert fleet.condition("Ready")["status"] == "False" and fleet.condition("Reconciling")
    fleet.set_upgrade(soak="0s")
    fleet.wait_ready()
    assert fleet.journals() == [UPGRADED] * 2


def test_a_soak_ends_by_itself_and_not_early(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(2)
    started = time.monotonic()
    fleet.edit({"image": image("v2"), "upgradePolicy": {"soak": "3s"}})
    fleet.wait_ready()
    # Times are stored to the second, which can take up to one off each soak.
    assert time.monotonic() - started > 2 * 2
    assert fleet.journals() == [UPGRADED] * 2


def test_a_driver_that_hangs_its_node_after_loading_takes_only_the_canary(fleet):
    canary, *_ = fleet.start(3)
    good = fleet.status()["kernelModule"]["revision"]
    fleet.edit({"image": image("freezes"), "upgradePolicy": {**LONG_SOAK, "maxUnavailable": 2, "maxFailures": 2}})
    assert canary.name in fleet.wait_reason("Stalled", "NodeLost")["message"]
    fleet.set_upgrade(soak="0s")
    fleet.settle()
    assert (down(fleet), fleet.journals()[1:]) == ([canary], [UNTOUCHED] * 2)

    fleet.kubelet.reboot(canary.name)
    fleet.wait_in_service(canary, "v1")
    assert fleet.wait_stalled() and fleet.status()["kernelModule"]["revision"] == good
    assert fleet.most_out == 1


def test_an_unload_that_hangs_its_node_takes_no_second_node(fleet):
    canary, *_ = fleet.start(3, {"image": image("wedges")})
    fleet.edit({"image": image("v2")})
    # The agent unloads and loads in one go, so there the new build may have been the cause.
    fleet.wait_reason("Stalled", "RolloutHalted" if fleet.loader == "KMM" else "NodeLost")
    fleet.set_upgrade(loadTimeout="1s")
    fleet.settle(soak="2s")
    assert (down(fleet), fleet.most_out) == ([canary], 1)


def test_deleting_a_hung_canary_does_not_make_another(fleet):
    canary, *_ = fleet.start(3)
    fleet.edit({"image": image("freezes"), "upgradePolicy": LONG_SOAK})
    fleet.wait(lambda: down(fleet), "the canary to hang")
    fleet.kubelet.remove(canary.name)
    (replacement,) = fleet.add()
    fleet.wait_in_service(replacement, "v1")
    fleet.settle()
    assert fleet.journals()[1:] == [UNTOUCHED] * 3
    assert canary.name in fleet.condition("Stalled")["message"]


@pytest.mark.parametrize(("fate", "reason"), [("reboot", "NodeRebooted"), ("remove", "NodeVanished")])
def test_a_canary_that_reboots_or_vanishes_in_its_soak_has_failed_even_unseen(fleet, fate, reason):
    canary, other = fleet.start(2)
    fleet.edit({"image": image("v2"), "upgradePolicy": LONG_SOAK})
    fleet.wait_in_service(canary, "v2")
    (operator,) = fleet.lab.operators
    operator.stop()
    getattr(fleet.kubelet, fate)(canary.name)
    operator.start()
    assert canary.name in fleet.wait_reason("Stalled", reason)["message"]
    fleet.set_upgrade(soak="0s")
    if fate == "reboot":
        fleet.wait_in_service(canary, "v1")
    fleet.settle()
    assert other.journal == [f"load {image('v1')}"]


def test_a_failure_within_max_failures_stays_out_and_the_others_go_on(fleet):
    _, odd, *rest = fleet.start(4, {"upgradePolicy": {"maxUnavailable": 2, "maxFailures": 1}})
    odd.cannot_load = {image("v2")}
    fleet.edit({"image": image("v2")})
    for node in rest:
        fleet.wait_in_service(node, "v2")
    fleet.settle()
    assert [journal == UPGRADED for journal in fleet.journals()] == [True, False, True, True]
    assert (fleet.taints(odd), fleet.most_out) == ([labels.UPGRADING_TAINT], 2)
    assert [problem["nodes"] for problem in fleet.status()["kernelModule"]["problems"]] == [[odd.name]]


def test_more_than_max_failures_rolls_back(fleet):
    _, *odd, _ = fleet.start(4, {"upgradePolicy": {"maxUnavailable": 2, "maxFailures": 1}})
    for node in odd:
        node.cannot_load = {image("v2")}
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.journals()[0] == [*UPGRADED, "unload v2", "load v1"], "the canary to go back")
    for node in fleet.machines:
        fleet.wait_in_service(node, "v1")
    assert fleet.wait_stalled()
    assert (fleet.journals()[3], fleet.most_out) == (UNTOUCHED, 2)


def test_a_node_that_a_rollback_loses_keeps_its_place(fleet):
    *_, odd = fleet.start(3)
    odd.cannot_load = {image("wedges")}
    fleet.edit({"image": image("wedges")})
    (lost,) = fleet.wait(lambda: down(fleet), "the rollback to hang a node")
    fleet.wait(lambda: lost.name in fleet.condition("Stalled")["message"])
    fleet.settle()
    assert down(fleet) == [lost]
    assert "The rollback cannot go on" in fleet.condition("Stalled")["message"]


def test_a_changed_node_that_is_lost_later_costs_budget_until_it_is_deleted(fleet):
    changed, draining, waiting = fleet.start(3)
    fleet.workload(waiting)
    budget = hold_in_drain(fleet, draining)
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(draining))
    fleet.kubelet.set_up(changed.name, False)
    fleet.problem("NodeDown")
    fleet.client.delete(budget)
    assert changed.name in fleet.wait_reason("Stalled", "BudgetSpent")["message"]
    fleet.settle()
    assert not any(waiting.name in tainted for tainted in fleet.tainted_sets)
    fleet.kubelet.remove(changed.name)
    fleet.wait_ready()
    assert fleet.journals() == [UPGRADED] * 3


@pytest.mark.parametrize("mark", ["ToBeDeletedByClusterAutoscaler", "aws-node-termination-handler/spot-itn"])
def test_a_canary_that_was_marked_for_removal_is_not_the_drivers_fault(fleet, mark):
    canary, successor = fleet.start(2)
    fleet.edit({"image": image("v2"), "upgradePolicy": LONG_SOAK})
    fleet.wait_in_service(canary, "v2")
    fleet.patch_node(canary, taints=[{"key": mark, "effect": "NoSchedule"}])
    fleet.kubelet.set_up(canary.name, False)
    assert canary.name in fleet.wait_reason("Reconciling", "AwaitingBudget")["message"]
    fleet.kubelet.remove(canary.name)
    fleet.wait_in_service(successor, "v2")
    fleet.set_upgrade(soak="0s")
    fleet.wait_ready()
    assert fleet.journals() == [UPGRADED] * 2


def test_a_node_whose_old_module_is_busy_is_given_back_and_named(fleet):
    busy, *rest = fleet.start(3, resourceRegistration="dp")
    busy.busy = True
    fleet.edit({"image": image("v2")})
    for node in rest:
        fleet.wait_in_service(node, "v2")
    assert fleet.problem("ModuleInUse")["nodes"] == [busy.name]
    fleet.settle()
    assert (fleet.is_ready(busy), fleet.taints(busy), bool(fleet.plugin(busy))) == (True, [], True)
    assert fleet.journals() == [UNTOUCHED, UPGRADED, UPGRADED]
    assert fleet.tainted_sets == [{node.name} for node in fleet.machines]

    busy.busy = False
    fleet.retry()
    fleet.wait_ready()
    assert (fleet.journals(), fleet.most_out) == ([UPGRADED] * 3, 1)


def test_a_percentage_is_of_the_nodes_that_the_policy_serves(fleet):
    fleet.start(3, {"upgradePolicy": {"maxUnavailable": "50%"}})
    fleet.add(3, taints=[{"key": "reserved", "effect": "NoSchedule"}])
    assert fleet.wait_status(kmmStatus="3/6")
    fleet.edit({"image": image("v2")})
    fleet.wait_images("v2", "v2", "v2", None, None, None)
    assert fleet.most_out == 1
