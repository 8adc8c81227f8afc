"""Drains that cannot simply evict: refusals, consumers that come back, and pods that a change depends on."""

import json

import pytest

from api import kinds, labels
from controller.install import manifests
from controller.objects.manifests import manifest
from hack.lab.devices import RESOURCE
from hack.lab.lab import NAMESPACE
from tests.fleet import cli, image

BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
EVERYTHING = [{"operator": "Exists"}]


def explain(fleet, node):
    return cli("explain", node.name, "--kubeconfig", fleet.lab.kubeconfig)


def writes(fleet, resource, name, subresource=None):
    references = (event["objectRef"] for event in fleet.lab.writes(labels.OPERATOR) if "objectRef" in event)
    on_it = (each for each in references if each["resource"] == resource and each.get("name", "").startswith(name))
    return sum(each.get("subresource") == subresource for each in on_it)


def evictions(fleet, name):
    return writes(fleet, "pods", name, "eviction")


def template(fleet, **spec):
    container = {"name": "job", "image": "job", "resources": {"limits": {RESOURCE: "1"}}}
    return {"metadata": {"labels": {"uses": "gpu", "of": fleet.pool}}, "spec": {"containers": [container], **spec}}


def pod_of_the_daemon_set(fleet):
    found = fleet.client.items(kinds.POD.path("default"), labelSelector=f"of={fleet.pool}")
    return next((pod for pod in found if pod["status"]["phase"] == "Running"), None)


def daemon_set(fleet, node_selector):
    pod = template(fleet, tolerations=EVERYTHING, nodeSelector=node_selector)
    spec = {"selector": {"matchLabels": {"of": fleet.pool}}, "template": pod}
    fleet.create(manifest(kinds.DAEMON_SET, f"{fleet.pool}-miner", "default", spec=spec))
    fleet.wait(lambda: pod_of_the_daemon_set(fleet))
    return fleet.cleanup[-1]


def test_a_refused_eviction_is_told_in_the_servers_words(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1)
    job, first = fleet.workload(node), fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: f"The disruption budget {fleet.pool} needs 100" in explain(fleet, node).stdout)
    assert not fleet.condition("Stalled"), "waiting may yet cure it"

    spec = {"maxUnavailable": 1, "selector": {"matchLabels": {"fleet": fleet.pool}}}
    fleet.create({"metadata": {"name": f"{fleet.pool}-second"}, "spec": spec}, BUDGETS)
    words = "more than one PodDisruptionBudget"
    assert words in fleet.wait_reason("Stalled", "DrainBlocked")["message"]
    explained = explain(fleet, node)
    assert explained.returncode == 1 and words in explained.stdout
    written, asked = writes(fleet, "nodes", node.name), evictions(fleet, node.name)
    fleet.wait(lambda: evictions(fleet, node.name) >= asked + 2)
    assert writes(fleet, "nodes", node.name) == written

    fleet.client.delete(fleet.cleanup[-1])
    fleet.set_upgrade(drainTimeout="1s")
    fleet.wait(lambda: f"budget {fleet.pool} needs" in fleet.condition("Stalled")["message"])
    fleet.client.delete(first)
    fleet.wait_ready()
    assert not fleet.client.get(job) and "refused" not in fleet.node(node)["metadata"]["annotations"][fleet.names.state]


def test_an_admission_denial_stalls_at_once(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1)
    job = fleet.workload(node)
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods/eviction"], "operations": ["CREATE"]}
    check = {"expression": f"!request.name.startsWith('{node.name}')", "message": "ask the owner first"}
    spec = {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}
    fleet.create(manifest(kinds.ADMISSION_POLICY, fleet.pool, spec=spec))
    spec = {"policyName": fleet.pool, "validationActions": ["Deny"]}
    fleet.create(manifest(kinds.ADMISSION_BINDING, fleet.pool, spec=spec))
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": f"{node.name}-job"}}
    fleet.wait(lambda: fleet.lab.try_request("POST", f"{job}/eviction", eviction, dryRun="All"))
    fleet.edit({"image": image("v2")})
    assert "ask the owner first" in fleet.wait_reason("Stalled", "DrainBlocked")["message"]
    fleet.client.delete(fleet.cleanup[-1])
    fleet.wait_ready()


def test_a_daemon_set_that_tolerates_everything_costs_its_node_nothing_and_is_named(fleet):
    held, _ = fleet.start(2)
    miner = daemon_set(fleet, {"kubernetes.io/hostname": held.name})
    job = fleet.workload(held)
    policy = fleet.client.get(fleet.path)
    policy["spec"]["kernelModule"]["image"] = image("v2")
    edited = json.dumps(manifest(kinds.POLICY, fleet.name, spec=policy["spec"]))
    planned = cli("plan", "-f", "-", "--kubeconfig", fleet.lab.kubeconfig, stdin=edited)
    named = f"DaemonSet default/{fleet.pool}-miner"
    assert planned.returncode == 1 and named in planned.stdout and "Narrow its tolerations" in planned.stdout
    assert "evict default" not in planned.stdout

    fleet.edit({"image": image("v2")})
    fleet.wait_images("v1", "v2")
    assert named in fleet.wait_stalled()["message"] and fleet.problem("ConsumerReturns")["nodes"] == [held.name]
    assert named in explain(fleet, held).stdout
    assert fleet.client.get(job) and not any(held.name in tainted for tainted in fleet.tainted_sets)
    assert evictions(fleet, f"{fleet.pool}-miner") == 0

    fleet.client.patch(miner, {"spec": {"template": {"spec": {"tolerations": None}}}})
    fleet.wait_images("v2", "v2")
    fleet.wait_ready()


def test_a_node_is_not_taken_for_free_between_two_pods_of_a_daemon_set(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1)
    job, budget = fleet.workload(node), fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(node))
    fleet.patch_node(node, {"mine": fleet.pool})
    daemon_set(fleet, {"mine": fleet.pool})
    fleet.problem("ConsumerReturns")
    fleet.wait(lambda: not fleet.taints(node))
    fleet.client.delete(budget)

    def absent_since():
        return json.loads(fleet.node(node)["metadata"]["annotations"][fleet.names.state])["returning"][1]

    fleet.patch_node(node, {"mine": None})
    fleet.wait(absent_since)
    fleet.patch_node(node, {"mine": fleet.pool})
    fleet.wait(lambda: not absent_since())
    assert fleet.client.get(job) and fleet.journals() == [["load v1"]]


def test_a_daemon_set_that_selects_on_the_ready_label_leaves_by_itself(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(1)
    daemon_set(fleet, {fleet.names.ready: "true"})
    fleet.edit({"image": image("v2")})
    fleet.wait_images("v2")
    fleet.wait_ready()
    assert evictions(fleet, f"{fleet.pool}-miner") == 0


def test_static_and_pinned_pods_come_back_but_a_scheduled_one_does_not(daemon_set_fleet):
    fleet = daemon_set_fleet
    static, pinned, scheduled = fleet.start(3)
    owner = fleet.create(manifest(kinds.CONFIG_MAP, fleet.pool, "default"))["metadata"]
    # An owner that exists, since the lab runs the garbage collector and no ReplicaSet controller.
    owned = [{"apiVersion": "v1", "kind": "ConfigMap", "name": owner["name"], "uid": owner["uid"], "controller": True}]
    for node, metadata, placement in (
        (static, {"annotations": {"kubernetes.io/config.mirror": "hash"}}, {"nodeName": static.name}),
        (pinned, {"ownerReferences": owned}, {"nodeName": pinned.name}),
        (scheduled, {"ownerReferences": owned}, {"nodeSelector": {"kubernetes.io/hostname": scheduled.name}}),
    ):
        pod = manifest(kinds.POD, f"{node.name}-job", "default", spec=template(fleet, **placement)["spec"])
        pod["metadata"] |= metadata
        fleet.create(pod)
        fleet.wait(lambda: fleet.client.get(fleet.cleanup[-1])["status"]["phase"] == "Running")
    fleet.edit({"image": image("v2")})
    fleet.wait_images("v1", "v1", "v2")
    fleet.wait_stalled()
    told = {problem["nodes"][0]: problem["message"] for problem in fleet.status()["kernelModule"]["problems"]}
    assert "Static pod" in told[static.name] and "nodeName" in told[pinned.name]
    assert [evictions(fleet, node.name) for node in fleet.machines] == [0, 0, 1]


@pytest.mark.parametrize("upgrade", [{"podSelector": {"matchLabels": {"team": "a"}}}, {"resources": [RESOURCE]}])
def test_the_operator_and_kmm_are_spared(daemon_set_fleet, upgrade):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1, {"moduleName": "ice", "upgradePolicy": upgrade | {"evictUnmanaged": True}})
    kmm = {"app.kubernetes.io/name": "kmm"}
    for name, namespace, found in (
        ("leader", NAMESPACE, manifests.SELECTOR),
        ("standby", NAMESPACE, manifests.SELECTOR),
        ("kmm", "default", kmm | {"control-plane": "controller"}),
        ("webhook", "default", kmm | {"control-plane": "webhook-server"}),
        ("namesake", "default", manifests.SELECTOR),
    ):
        pod = manifest(kinds.POD, f"{node.name}-{name}", namespace, spec=template(fleet, nodeName=node.name)["spec"])
        pod["spec"]["containers"][0]["resources"] = {"limits": {RESOURCE: "1"}} if "resources" in upgrade else {}
        pod["metadata"]["labels"] = {"team": "a", **found}
        fleet.create(pod)
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: node.image("ice") == image("v2"))
    assert [bool(fleet.client.get(path)) for path in fleet.cleanup] == [True, True, True, True, False]


def test_a_right_to_evict_that_is_missing_stalls_at_once(daemon_set_fleet):
    fleet, role = daemon_set_fleet, kinds.CLUSTER_ROLE.path(name=labels.OPERATOR)
    fleet.workload(*fleet.start(1))
    rules = fleet.client.get(role)["rules"]
    fewer = [rule | {"resources": [each for each in rule["resources"] if each != "pods/eviction"]} for rule in rules]
    fleet.client.patch(role, {"rules": fewer})
    try:
        fleet.edit({"image": image("v2")})
        assert 'cannot create resource "pods/eviction"' in fleet.wait_reason("Stalled", "DrainBlocked")["message"]
    finally:
        fleet.client.patch(role, {"rules": rules})
    fleet.wait_ready()


def test_explain_names_a_pod_that_was_evicted_and_does_not_end(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1, {"upgradePolicy": {"drainTimeout": "1s"}})
    job = fleet.workload(node)
    fleet.client.patch(job, {"metadata": {"finalizers": ["example.com/slow"]}})
    fleet.edit({"image": image("v2")})
    fleet.wait_reason("Stalled", "DrainBlocked")
    explained = explain(fleet, node)
    fleet.client.patch(job, {"metadata": {"finalizers": None}})
    assert explained.returncode == 1 and f"for pod default/{node.name}-job" in explained.stdout
    fleet.wait_ready()
