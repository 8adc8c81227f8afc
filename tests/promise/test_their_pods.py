"""Other people's pods: none is ended to make room for a check, and none is evicted that could not come back."""

import pytest

from api import kinds, labels
from hack.lab.admission import demand, is_critical
from tests.fleet import image
from tests.promise.harsh_fleet import UNTOUCHED, UPGRADED

PROTECTED = {
    "bare": {"bare": True},
    "do-not-disrupt": {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}},
    "not-safe-to-evict": {"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}}},
}


def checks(fleet):
    """By UID, the policy's check pods that have reached a kubelet."""
    ours = {labels.POLICY: fleet.names.id, labels.COMPONENT: "check"}.items()
    arrivals = fleet.kubelet.arrivals.copy()
    return {uid: pod for uid, pod in arrivals.items() if ours <= pod["metadata"].get("labels", {}).items()}


def fill(fleet, node, resource):
    """Leaves the node no more of the resource than its pods have taken."""
    pods = fleet.client.items(kinds.POD.path(), fieldSelector=f"spec.nodeName={node.name},status.phase=Running")
    taken = str(sum(demand(pod, resource) for pod in pods))
    fleet.client.patch(kinds.NODE.path(name=node.name) + "/status", {"status": {"allocatable": {resource: taken}}})


@pytest.mark.parametrize("resource", ["pods", "cpu"])
def test_an_image_check_finds_a_node_with_room_and_ends_nobodys_pod(fleet, resource):
    full, *_ = fleet.start(4)
    containers = [{"name": "web", "image": "web", "resources": {"requests": {"cpu": "1"}}}]
    bystander = fleet.workload(full, pod_labels={}, containers=containers)
    fill(fleet, full, resource)
    earlier = checks(fleet)
    # The check refuses this image, so status shows that it ran, and no other pod follows it.
    fleet.upgrade("wrong-kernel")
    fleet.play_out("ImageCheckFailed", harm=lambda: fleet.evicted(bystander))
    pods = [pod for uid, pod in checks(fleet).items() if uid not in earlier]
    assert fleet.evicted(bystander) == []
    assert not any(map(is_critical, pods))
    assert {pod["spec"]["nodeName"] for pod in pods} - {full.name}
    fleet.assert_stalled("ImageCheckFailed")
    assert "another kernel" in fleet.condition("Stalled")["message"]


@pytest.mark.parametrize(("loader", "kind"), [("KMM", "bare"), *(("DaemonSet", kind) for kind in PROTECTED)])
def test_a_protected_consumer_is_not_evicted_and_its_node_goes_last(fleet, kind):
    protected, other = fleet.start(2)
    pod, job = fleet.workload(protected, **PROTECTED[kind]), fleet.workload(other)
    fleet.upgrade("v2", drainTimeout="3s")
    fleet.wait(lambda: fleet.reached("v2"), "a node to change")
    fleet.play_out("ConsumerProtected", harm=lambda: fleet.evicted(pod))
    assert fleet.evicted(pod, job) == [job]
    assert (fleet.journals(), fleet.ever_tainted()) == ([UNTOUCHED, UPGRADED], {other.name})
    fleet.assert_stalled("ConsumerProtected", f"{protected.name}-job")

    fleet.client.delete(pod)
    fleet.set_upgrade(soak="0s")
    fleet.wait_images("v2", "v2")
    fleet.wait_ready()


def test_evict_unmanaged_evicts_them(fleet):
    (node,) = fleet.start(1)
    pods = [fleet.workload(node, kind, **options) for kind, options in PROTECTED.items()]
    fleet.edit({"image": image("v2"), "upgradePolicy": {"evictUnmanaged": True}})
    fleet.wait_images("v2")
    assert fleet.evicted(*pods) == pods
    assert fleet.client.get(fleet.path)["spec"]["kernelModule"]["upgradePolicy"].get("evictUnmanaged")
    fleet.wait_ready()
