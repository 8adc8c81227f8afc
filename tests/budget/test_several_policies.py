"""Policies that share nodes share their budgets: one node, one change at a time."""

from tests.fleet import LONG_SOAK, image


def beside(fleet, fleets, module, **selector):
    """Another policy, for another module, on the fleet's nodes."""
    other = fleets(fleet.lab, fleet.loader)
    other.apply({"moduleName": module}, nodeSelector={"pool": fleet.pool, **selector})
    other.wait_ready()
    return other


def test_three_policies_that_change_at_once_take_one_node_between_them(fleet, fleets):
    nodes = fleet.start(3)
    policies = [fleet, beside(fleet, fleets, "ice"), beside(fleet, fleets, "qat")]
    for policy in policies:
        policy.edit({"image": image("v2")})
    for policy in policies:
        policy.wait_ready()
    assert {node.image(module) for node in nodes for module in ("xe", "ice", "qat")} == {image("v2")}
    assert [journal[3:] for journal in fleet.journals()] == [["unload v1", "load v2"] * 3] * 3
    assert fleet.most_out == 1


def test_a_node_that_soaks_or_is_lost_for_one_policy_counts_against_the_other(fleet, fleets):
    canary, _ = nodes = fleet.start(2)
    other = beside(fleet, fleets, "ice")
    fleet.edit({"image": image("v2"), "upgradePolicy": LONG_SOAK})
    fleet.wait_in_service(canary, "v2")
    other.edit({"image": image("v2")})
    fleet.settle()
    assert [node.image("ice") for node in nodes] == [image("v1")] * 2

    fleet.kubelet.set_up(canary.name, False)
    fleet.wait_reason("Stalled", "NodeLost")
    fleet.set_upgrade(soak="0s")
    fleet.settle()
    assert [node.image("ice") for node in nodes] == [image("v1")] * 2

    fleet.kubelet.set_up(canary.name, True)
    other.wait_ready()
    assert ([node.image("ice") for node in nodes], fleet.most_out) == ([image("v2")] * 2, 1)


def test_a_policy_takes_no_node_that_would_overspend_anothers_budget(fleet, fleets):
    (canary,), (shared,) = fleet.add(), fleet.add(node_labels={"nic": "true"})
    fleet.start(0)
    other = beside(fleet, fleets, "ice", nic="true")
    fleet.edit({"image": image("v2"), "upgradePolicy": LONG_SOAK})
    fleet.wait_in_service(canary, "v2")
    other.edit({"image": image("v2")})
    fleet.settle()
    assert fleet.tainted_sets == [{canary.name}]
    fleet.set_upgrade(soak="0s")
    fleet.wait_ready(), other.wait_ready()
    assert (shared.image(), shared.image("ice"), fleet.most_out) == (image("v2"), image("v2"), 1)
