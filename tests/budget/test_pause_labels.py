"""pauseLabels, with DaemonSets that select on a label as the GPU operator's do."""

import pytest

from api import kinds
from controller.objects.manifests import manifest
from tests.fleet import RESOURCE, image

PLUGIN, EXPORTER, UNSET = (f"nvidia.com/gpu.deploy.{name}" for name in ("device-plugin", "dcgm-exporter", "gfd"))
THEIRS = {PLUGIN: "true", EXPORTER: ""}
PAUSED = {PLUGIN: "true_paused-by-kmod", EXPORTER: "paused-by-kmod"}
HELD = "example.com/held"


def start(fleet, count=1, **pod):
    nodes = fleet.start(count, {"upgradePolicy": {"pauseLabels": [*THEIRS, UNSET]}})
    for node in nodes:
        fleet.patch_node(node, THEIRS)
    spec = {"nodeSelector": {"pool": fleet.pool, PLUGIN: "true"}, "containers": [{"name": "c", "image": "theirs"}]}
    template = {"metadata": {"labels": {"of": fleet.pool}}, "spec": spec | pod}
    spec = {"selector": {"matchLabels": {"of": fleet.pool}}, "template": template}
    fleet.create(manifest(kinds.DAEMON_SET, fleet.pool, "default", spec=spec))
    fleet.wait(lambda: all(pod_on(fleet, node) for node in nodes), "their pods")
    return nodes


def pod_on(fleet, node):
    query = {"fieldSelector": f"spec.nodeName={node.name}", "labelSelector": f"of={fleet.pool}"}
    return next((pod["metadata"] for pod in fleet.client.items(kinds.POD.path("default"), **query)), None)


def hold(fleet, pod, *finalizers):
    """As a pod that is slow to end."""
    fleet.client.patch(kinds.POD.path("default", pod["name"]), {"metadata": {"finalizers": list(finalizers)}})


def shown(fleet, node):
    return {key: value for key, value in fleet.labels(node).items() if key.startswith("nvidia.com/")}


def paused_and_held(fleet, node, tag="v2"):
    hold(fleet, pod := pod_on(fleet, node), HELD)
    fleet.edit({"image": image(tag)})
    fleet.wait(lambda: "deletionTimestamp" in pod_on(fleet, node), "their pod to be told to go")
    fleet.settle()
    assert shown(fleet, node) == PAUSED and node.image() == image("v1")
    return pod


def test_their_pods_are_gone_for_the_change_of_each_node_alone_and_come_back_across_a_restart(fleet):
    first, second = start(fleet, 2)
    untouched, pod = pod_on(fleet, second)["uid"], paused_and_held(fleet, first)
    assert (shown(fleet, second), pod_on(fleet, second)["uid"]) == (THEIRS, untouched)
    (operator,) = fleet.lab.operators
    operator.stop()
    hold(fleet, pod)
    operator.start()
    fleet.wait_images("v2", "v2")
    fleet.wait_ready()
    assert [shown(fleet, node) for node in (first, second)] == [THEIRS] * 2
    fleet.wait(lambda: (pod_on(fleet, second) or {}).get("uid") not in (None, untouched) and pod_on(fleet, first))


@pytest.mark.parametrize("end", ["rollback", "deletion"])
def test_the_labels_come_back_however_the_change_ends_with_what_the_admin_has_set_meanwhile(fleet, end):
    (node,) = start(fleet)
    pod = paused_and_held(fleet, node, "broken")
    fleet.patch_node(node, {EXPORTER: "false"})
    fleet.wait(lambda: shown(fleet, node)[EXPORTER] == "false_paused-by-kmod")
    if end == "deletion":
        fleet.delete()
    hold(fleet, pod)
    if end == "deletion":
        fleet.wait_gone()
    else:
        fleet.wait_stalled()
        fleet.wait_in_service(node, "v1")
    assert shown(fleet, node) == THEIRS | {EXPORTER: "false"}


def test_a_consumer_that_tolerates_the_taint_holds_up_no_node(fleet):
    container = {"name": "c", "image": "theirs", "resources": {"limits": {RESOURCE: "1"}}}
    (node,) = start(fleet, tolerations=[{"operator": "Exists"}], containers=[container])
    fleet.set_upgrade(resources=[RESOURCE])
    hold(fleet, paused_and_held(fleet, node))
    fleet.wait_in_service(node, "v2")


def test_a_pod_that_does_not_leave_is_named(fleet):
    (node,) = start(fleet)
    pod = paused_and_held(fleet, node)
    fleet.set_upgrade(loadTimeout="1s")
    assert pod["name"] in fleet.wait_reason("Stalled", "OperandStuck")["message"]
    hold(fleet, pod)


def test_a_label_that_chooses_a_policys_nodes_or_has_no_room_is_not_paused_and_is_named(fleet):
    (node,) = fleet.start(1)
    fleet.patch_node(node, {"long": "x" * 49})
    keys = ["pool", fleet.names.ready, "long"]
    fleet.edit({"image": image("v2"), "upgradePolicy": {"pauseLabels": keys}})
    fleet.wait_in_service(node, "v2")
    warnings = fleet.wait_ready()["warnings"]
    assert {each["subject"] for each in warnings if each["reason"] == "LabelNotPaused"} == set(keys)
    assert fleet.journals() == [["load v1", "unload v1", "load v2"]]


def test_a_value_with_no_room_for_the_suffix_leaves_no_node_waiting(fleet):
    (node,) = start(fleet, nodeSelector={"pool": fleet.pool})
    fleet.patch_node(node, {UNSET: "x" * 49})
    selector = {"spec": {"template": {"spec": {"nodeSelector": {UNSET: "x" * 49}}}}}
    before = pod_on(fleet, node)["uid"]
    fleet.client.patch(kinds.DAEMON_SET.path("default", fleet.pool), selector)
    fleet.wait(lambda: pod_on(fleet, node)["uid"] != before)
    fleet.edit({"image": image("v2")})
    fleet.wait_in_service(node, "v2")
