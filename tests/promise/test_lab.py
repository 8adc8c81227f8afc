"""The harsh lab itself. If it were kinder than a real cluster, the other tests here would prove nothing."""

import time

import pytest

from api import kinds
from controller.objects.manifests import manifest
from hack.lab.harsh import GRACE, RENEWAL
from hack.lab.harsh_kubelet import LEASE_NAMESPACE, readiness


def test_a_hung_node_stays_ready_until_its_lease_is_missed_and_recovers_with_its_pods(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.add()
    job = fleet.workload(node)

    def renewed():
        return fleet.get(kinds.LEASE, node.name, LEASE_NAMESPACE)["spec"]["renewTime"]

    first = renewed()
    fleet.wait(lambda: renewed() != first, "a renewal")
    hung = time.monotonic()
    fleet.kubelet.set_up(node.name, False)
    fleet.wait_noticed(node)
    assert time.monotonic() - hung > GRACE - 2 * RENEWAL
    fleet.wait(lambda: "node.kubernetes.io/unreachable" in fleet.taints(node), "Kubernetes' taint")
    fleet.wait(lambda: readiness(fleet.client.get(job)) == "False", "the pod to be marked")

    fleet.kubelet.set_up(node.name, True)
    fleet.wait(lambda: not fleet.taints(node) and readiness(fleet.client.get(job)) == "True", "the node to recover")


@pytest.mark.parametrize("resource", ["pods", "cpu"])
def test_a_full_node_refuses_a_pod_and_ends_another_for_a_critical_one(daemon_set_fleet, resource):
    fleet = daemon_set_fleet
    (node,) = fleet.add(allocatable={"cpu": "8", "memory": "8Gi", "pods": "110", resource: "1"})
    containers = [{"name": "job", "image": "job", "resources": {"requests": {"cpu": "1"}}}]
    first = fleet.workload(node, containers=containers)
    fleet.create(manifest(kinds.POD, node.name, "default", spec={"nodeName": node.name, "containers": containers}))
    assert fleet.wait(lambda: fleet.get(kinds.POD, node.name, "default")["status"]["reason"]) == f"OutOf{resource}"
    assert fleet.evicted(first) == []

    fleet.workload(node, "critical", containers=containers, priorityClassName="system-node-critical")
    assert fleet.client.get(first)["status"]["reason"] == "Preempting"
