"""The main job, on both loaders: a policy loads its driver, and its status is true."""

import json
import time

import pytest

from api import kinds, labels
from controller.kube.client import path_of
from hack.lab.lab import NAMESPACE
from tests.fleet import FLATCAR, RHEL, UBUNTU, image, metric

MAPPINGS = [{"regexp": "el9", "containerImage": image("el9")}, {"regexp": "-generic$"}]


def test_each_kernel_gets_its_own_image_and_kubectl_can_wait_for_it(fleet):
    fleet.add(2), fleet.add(1, RHEL)
    fleet.apply({"image": image("${KERNEL_FULL_VERSION}"), "kernelMappings": MAPPINGS})
    waited = fleet.lab.kubectl("wait", "--for=condition=Ready", f"kmodpolicy/{fleet.name}", "--timeout=60s")
    assert waited.returncode == 0, waited.stderr
    assert fleet.journals() == [[f"load {UBUNTU}"], [f"load {UBUNTU}"], ["load el9"]]
    assert all(map(fleet.is_ready, fleet.machines))
    assert fleet.most_tainted == 0
    heading, row = (line.split() for line in fleet.lab.kubectl("get", "clusterpolicy", fleet.name).stdout.splitlines())
    assert heading == ["NAME", "DP", "DRA", "XPU", "KMM", "LOADER", "READY", "AGE", "OPERANDS"]
    assert (row[:-2], row[-1]) == ([fleet.name, "N/A", "N/A", "N/A", "3/3", fleet.loader, "True"], "N/A")


def test_status_counts_every_selected_node_and_says_why(fleet):
    fleet.add(2)
    (unmapped,), (no_image,), (failing,) = fleet.add(1, FLATCAR), fleet.add(1, RHEL), fleet.add(1, "6.1.0-1-amd64")
    (tainted,) = fleet.add(taints=[{"key": "reserved", "effect": "NoSchedule"}])
    fleet.add(node_labels={"kubernetes.io/os": "windows"})
    mappings = [{"regexp": "el9", "containerImage": image(f"missing-{fleet.pool}")}, {"regexp": "-generic$"}]
    fleet.apply({"kernelMappings": [*mappings, {"regexp": "amd64", "containerImage": image("broken")}]})
    assert fleet.problem("NoKernelMapping") | {"message": ""} == {
        "reason": "NoKernelMapping",
        "message": "",
        "count": 1,
        "nodes": [unmapped.name],
    }
    assert FLATCAR in fleet.problem("NoKernelMapping")["message"]
    assert fleet.problem("TaintNotTolerated")["nodes"] == [tainted.name]
    assert f"missing-{fleet.pool}" in fleet.problem("ImagePullFailed")["message"]
    assert fleet.problem("LoadFailed" if fleet.loader == "KMM" else "UnknownSymbol")["nodes"] == [failing.name]
    fleet.wait_status(kmmStatus="2/6")
    assert fleet.condition("Ready")["status"] == "False"

    fleet.kubelet.push(image(f"missing-{fleet.pool}"))
    fleet.edit(tolerations=[{"key": "reserved", "operator": "Exists"}])
    fleet.wait_status(kmmStatus="4/6")
    assert fleet.is_ready(no_image) and fleet.is_ready(tainted)
    fleet.kubelet.set_up(tainted.name, False)
    assert fleet.problem("NodeDown")["nodes"] == [tainted.name]
    assert fleet.status()["kmmStatus"] == "3/6"
    assert fleet.dropped == []


def test_a_mended_image_reaches_nodes_that_never_loaded_at_once(fleet):
    fleet.add(3)
    fleet.apply({"image": image("broken")})
    fleet.wait(lambda: sum(p["count"] for p in fleet.status()["kernelModule"]["problems"]) == 3)
    fleet.edit({"image": image("v2")})
    fleet.wait_ready()
    assert (fleet.journals(), fleet.most_tainted) == ([["load v2"]] * 3, 0)


def test_a_rebooted_node_is_not_ready_until_its_load_is_proven_again(fleet):
    node, _ = fleet.start(2)
    fleet.kubelet.reboot(node.name, start_pods=False)
    fleet.wait_status(kmmStatus="1/2")
    assert not fleet.is_ready(node)
    fleet.kubelet.set_up(node.name, True)
    fleet.wait_ready()
    assert fleet.journals() == [["load v1", "reboot", "load v1"], ["load v1"]]


def test_a_new_kernel_gets_its_own_image_with_no_unload(fleet):
    (node,) = fleet.start(1, {"kernelMappings": MAPPINGS})
    fleet.kubelet.reboot(node.name, RHEL)
    fleet.wait(lambda: fleet.wait_ready()["kernelModule"]["kernels"][0]["kernel"] == RHEL)
    assert fleet.journals() == [["load v1", "reboot", "load el9"]]
    fleet.wait(lambda: len(fleet.objects(kinds.DAEMON_SET)) == 1, "the old DaemonSet to go")


def test_cordons_and_taints_unload_nothing(fleet):
    (node,) = fleet.start(1)
    taints = [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}, {"key": "x", "effect": "NoExecute"}]
    fleet.patch_node(node, unschedulable=True, taints=taints)
    fleet.add()
    fleet.wait_status(kmmStatus="2/2")
    fleet.settle()
    assert (node.journal, fleet.dropped) == ([f"load {image('v1')}"], [])


def test_a_kernel_that_loses_its_mapping_keeps_its_driver(fleet):
    fleet.add(1, RHEL)
    fleet.start(1, {"kernelMappings": MAPPINGS})
    fleet.edit({"image": image("v2"), "kernelMappings": MAPPINGS[1:]})
    fleet.wait_images("el9", "v2")
    fleet.problem("NoKernelMapping")
    fleet.wait_status(kmmStatus="2/2")
    fleet.settle()
    assert fleet.journals()[0] == ["load el9"]


def test_a_settled_cluster_gets_no_writes(fleet):
    nodes = fleet.add_with_slices(2)
    fleet.start(0, resourceRegistration="dra", resourceMonitoring=True, prometheusIntegration=True)
    operator, since = fleet.lab.operators[0], time.time()
    for round_ in range(3):
        passes = metric(operator, "kmod_operator_reconciles_total")
        for node in nodes:
            fleet.kubelet.heartbeat(node.name)
        fleet.patch_node(nodes[0], {"unrelated": str(round_)})
        fleet.wait(lambda passes=passes: metric(operator, "kmod_operator_reconciles_total") > passes)
    writes = [w["requestURI"] for w in fleet.lab.writes(f":{labels.OPERATOR}", since)]
    assert [uri for uri in writes if "/events" not in uri] == []


def test_a_first_install_writes_each_node_only_for_its_steps(fleet):
    nodes = fleet.start(4)
    writes = [w["objectRef"] for w in fleet.lab.writes(f":{labels.OPERATOR}") if w["responseStatus"]["code"] == 200]
    counts = [sum((w["resource"], w.get("name")) == ("nodes", node.name) for w in writes) for node in nodes]
    # Under KMM, two more start its worker and our proof. The canary, and the node that would succeed it, are also
    # shown to KMM beforehand, so that it looks for the image.
    assert counts == ([5, 5, 4, 4] if fleet.loader == "KMM" else [2, 2, 2, 2])


def test_the_older_of_two_policies_keeps_a_module(fleet, fleets):
    fleet.start(1)
    newer = fleets(fleet.lab, fleet.loader)
    newer.apply({"image": image("other")}, nodeSelector={"pool": fleet.pool})
    assert fleet.name in newer.problem("Conflict")["message"]
    newer.settle()
    assert (newer.status()["kmmStatus"], fleet.journals()) == ("0/1", [["load v1"]])
    fleet.delete()
    newer.wait_ready()
    fleet.wait_images("other")


@pytest.mark.parametrize(
    "name", ["gpu.example.com", "a" * 63 + "." + "b" * 63 + "." + "c" * 125], ids=["dots", "longest"]
)
def test_any_legal_name_and_real_kernel_work(lab, fleets, loader, name):
    fleet = fleets(lab, loader, name)
    fleet.add_with_slices(1, "6.12.55+")
    fleet.add_with_slices(1, "6.7.0-0.rc0.20231110git89cdf9d55601.13.fc40.x86_64+debug")
    fleet.apply({}, resourceRegistration="dra", resourceMonitoring=True)
    assert fleet.wait_ready()["kmmStatus"] == "2/2"


def test_deleting_a_policy_unloads_and_then_removes_everything(fleet):
    fleet.start(2)
    fleet.delete()
    fleet.wait_gone()
    assert fleet.journals() == [["load v1", "unload v1", *["restore xe"] * (fleet.loader == "KMM")]] * 2
    assert fleet.most_tainted == 1
    fleet.assert_no_trace()


def test_labels_and_state_that_are_removed_by_hand_come_back(fleet):
    (node,) = fleet.start(1)
    fleet.patch_node(node, {fleet.names.ready: None})
    assert fleet.events("DriftRepaired") == [f"Node {node.name}: label {fleet.names.ready}"] and fleet.is_ready(node)
    for damage in (None, '{"loader": 7'):
        fleet.patch_node(node, annotations={fleet.names.state: damage})
        fleet.wait(lambda: '"ready":true' in fleet.node(node)["metadata"]["annotations"][fleet.names.state])
    assert (fleet.journals(), fleet.dropped) == ([["load v1"]], [node.name])
    steering = fleet.names.kmm if fleet.loader == "KMM" else fleet.names.load
    fleet.patch_node(node, {steering: None})
    fleet.wait(lambda: steering in fleet.labels(node) and fleet.wait_ready() and node.image())
    assert fleet.loader == "KMM" or fleet.journals() == [["load v1"]]


class TestDaemonSetLoader:
    @pytest.fixture
    def loader(self):
        return "DaemonSet"

    def test_it_never_makes_a_module(self, fleet):
        fleet.start(1)
        assert fleet.module() is None

    def test_a_deleted_pod_or_daemon_set_is_replaced_and_nothing_reloads(self, fleet):
        (node,) = fleet.start(1)
        for victim in (lambda: fleet.pods(node)[0], lambda: fleet.objects(kinds.DAEMON_SET)[0]):
            old, obj = fleet.pods(node)[0]["metadata"]["uid"], victim()
            kind = kinds.POD if "nodeName" in obj["spec"] else kinds.DAEMON_SET
            fleet.client.delete(kind.path(NAMESPACE, obj["metadata"]["name"]))
            fleet.wait(
                lambda old=old: (
                    (pod := fleet.pods(node)[0])["metadata"]["uid"] != old and pod["status"]["phase"] == "Running"
                )
            )
        assert (fleet.journals(), fleet.dropped) == ([["load v1"]], [])

    def test_a_module_removed_on_the_host_drops_readiness_and_heals(self, fleet):
        (node,) = fleet.start(1)
        node.loaded.clear()
        fleet.kubelet.touch(node.name)
        assert "xe has left the kernel" in fleet.events("WrongModule")[0]
        fleet.wait(lambda: fleet.dropped and fleet.is_ready(node))
        assert fleet.journals() == [["load v1", "load v1"]]

    def test_an_unreadable_report_is_neither_proof_nor_evidence(self, fleet):
        (old,) = fleet.start(1)
        old.garble = '{"bootID": "'
        fleet.client.delete(kinds.POD.path(NAMESPACE, fleet.pods(old)[0]["metadata"]["name"]))
        with fleet.kubelet.lock:
            (new,) = fleet.add()
            new.garble = "Traceback (most recent call last)"
        fleet.wait(lambda: new.name in fleet.problem("UnreadableReport")["nodes"])
        assert not fleet.is_ready(new)
        fleet.wait_status(kmmStatus="2/2")
        assert (fleet.journals(), fleet.dropped) == ([["load v1"]] * 2, [])

    def test_a_pod_that_the_kubelet_restarts_without_its_agent_is_replaced(self, fleet):
        (node,) = fleet.start(1, virtualization={"kvm": True})
        node.skips_init = True
        fleet.kubelet.reboot(node.name)
        fleet.wait(lambda: node.image() and fleet.wait_ready()["kvmStatus"] == "1/1")
        assert fleet.journals() == [["load v1", "reboot", "load v1"]]

    def test_the_pod_has_no_token_and_is_privileged_only_while_loading(self, fleet):
        (node,) = fleet.start(1, {"parameters": ["a=1"], "firmwarePath": "/fw"}, pullSecret={"name": "regcred"})
        spec = fleet.pods(node)[0]["spec"]
        assert [c["securityContext"].get("privileged", False) for c in spec["initContainers"] + spec["containers"]] == [
            False,
            True,
            False,
        ]
        assert not any("projected" in volume for volume in spec["volumes"])
        assert spec["imagePullSecrets"] == [{"name": "regcred"}]
        assert (
            json.loads(spec["initContainers"][-1]["command"][2]).items()
            >= {"parameters": ["a=1"], "firmware": "/fw"}.items()
        )


class TestKMMLoader:
    @pytest.fixture
    def loader(self):
        return "KMM"

    def test_drift_is_repaired_with_an_event_that_says_what_differed(self, fleet):
        fleet.start(1)
        module = fleet.module()
        assert module["metadata"]["ownerReferences"][0]["name"] == fleet.name
        assert ("kmod-operator", "Apply") in [
            (e["manager"], e["operation"]) for e in module["metadata"]["managedFields"]
        ]
        for change in ({"moduleLoader": {"serviceAccountName": "other"}}, {"imageRepoSecret": {"name": "added"}}):
            fleet.client.patch(path_of(module), {"spec": change})
            fleet.wait(lambda: fleet.module()["spec"] == module["spec"])
        assert 'serviceAccountName: "other" ->' in fleet.events("DriftRepaired")[0]

    def test_a_build_shows_as_pending_until_it_is_pushed(self, fleet):
        fleet.add()
        fleet.create(
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": fleet.pool, "namespace": NAMESPACE},
                "data": {"dockerfile": "FROM x"},
            }
        )
        built = image(f"missing-{fleet.pool}")
        fleet.apply(
            {
                "image": built,
                "kernelMappings": [{"regexp": ".", "build": {"dockerfileConfigMap": {"name": fleet.pool}}}],
            }
        )
        fleet.problem("BuildPending")
        fleet.kubelet.push(built)
        fleet.wait_ready()

    def test_a_pull_pod_on_a_dead_node_is_deleted(self, fleet):
        fleet.add()
        fleet.apply({"image": image("missing")})
        fleet.problem("ImagePullFailed")
        (pod,) = fleet.client.items(
            kinds.POD.path(NAMESPACE), labelSelector=f"{labels.KMM_PREFIX}image-owner={fleet.names.module}"
        )
        fleet.kubelet.set_up(pod["spec"]["nodeName"], False)
        path = kinds.POD.path(NAMESPACE, pod["metadata"]["name"])
        fleet.wait(
            lambda: (fleet.client.get(path) or pod | {"metadata": {}})["metadata"].get("uid") != pod["metadata"]["uid"]
        )

    @pytest.mark.parametrize("found", ["going", "gone"])
    def test_a_deleted_module_is_reported_and_the_fleet_recovers(self, fleet, found):
        fleet.start(2)
        (operator,) = fleet.lab.operators
        if found == "gone":
            operator.stop()
        fleet.client.delete(path_of(fleet.module()))
        if found == "gone":
            fleet.wait(lambda: not fleet.module())
            operator.start()
        assert fleet.events("ModuleRemoved")
        fleet.wait(lambda: len(fleet.dropped) == 2 and fleet.wait_ready())
        assert fleet.journals() == [["load v1", "unload v1", "load v1"]] * 2
