"""No node is taken beyond the budget, even one that looks out of service already."""

from tests.fleet import image


def test_plugins_that_blip_during_a_revert_let_no_more_nodes_in(fleet):
    *changed, held = fleet.start(5, resourceRegistration="dp")
    fleet.workload(held)
    fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(held), "the rollout to reach the last node")
    assert fleet.reached("v2") == [node.name for node in changed]
    jobs = [fleet.workload(node, pod_labels={"uses": "gpu", "fleet": "unprotected"}) for node in changed]

    fleet.set_machines(changed, plugin_unready=True)
    fleet.wait_status(devicePluginStatus="1/5")
    fleet.upgrade("v1")
    fleet.wait_status()
    fleet.settle()
    assert fleet.most_tainted == 1 and len(fleet.evicted(*jobs)) <= 1

    fleet.set_machines(changed, plugin_unready=False)
    fleet.set_upgrade(soak="0s")
    fleet.wait_images(*["v1"] * 5)
    assert fleet.most_tainted == 1
    fleet.wait_ready()
