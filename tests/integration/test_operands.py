"""The device plugin, DRA and XPU Manager, run by us or by KMM."""

import json

import pytest
import yaml

from api import kinds, labels
from controller.kube.client import ApiError, Client
from controller.objects.manifests import manifest
from controller.operands.intel import images
from hack.lab.lab import NAMESPACE
from tests.fleet import image


@pytest.fixture
def gpus(lab, fleets):
    return fleets(lab)


def pod_spec(fleet, suffix):
    return fleet.get(kinds.DAEMON_SET, f"{fleet.name}-{suffix}")["spec"]["template"]["spec"]


def claiming_workload(fleet, node):
    """The real scheduler allocates its claim."""
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "gpu.intel.com"}}]
    fleet.create(manifest(kinds.CLAIM, node.name, "default", spec={"devices": {"requests": requests}}))
    claims = [{"name": "gpu", "resourceClaimName": node.name}]
    path = fleet.workload(
        node, resource=None, nodeName=None, nodeSelector={"kubernetes.io/hostname": node.name}, resourceClaims=claims
    )
    assert (
        fleet.get(kinds.CLAIM, node.name, "default")["status"]["allocation"]["devices"]["results"][0]["pool"]
        == node.name
    )
    return path


def test_the_device_plugin_has_every_setting_and_no_privilege(gpus):
    gpus.add(2), gpus.add(node_labels={"kubernetes.io/arch": "arm64"})
    dp = {"allowIDs": ["0xe20b", "0xe211"], "byPathMode": "all", "logLevel": 3, "levelzero": "old:1"}
    gpus.apply(resourceRegistration="dp", resourceMonitoring=True, dp=dp, xpu={"monitoringResource": "monitoring"})
    status = gpus.wait_ready()
    assert [status[c] for c in ("devicePluginStatus", "draStatus", "xpuManagerStatus", "kmmStatus")] == [
        "2/2",
        "N/A",
        "2/2",
        "N/A",
    ]
    (container,) = pod_spec(gpus, "device-plugin")["containers"]
    assert container["args"][2:] == ["-v=3", "-bypath=all", "-allow-ids=0xe20b,0xe211"]
    assert container["args"][0] == "-enable-monitoring"
    assert container["image"] == images.DEFAULTS[images.DEVICE_PLUGIN]
    assert (
        container["securityContext"].items()
        >= {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}.items()
    )
    assert pod_spec(gpus, "xpu-manager")["containers"][0]["resources"]["limits"]["gpu.intel.com/monitoring"] == "1"
    assert "levelzero" in gpus.events("NoEffect")[0]

    path = kinds.DAEMON_SET.path(NAMESPACE, f"{gpus.name}-device-plugin")
    gpus.client.patch(
        path,
        [{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "x"}],
        "application/json-patch+json",
    )
    assert "containers[0].image" in gpus.events("DriftRepaired")[0]
    gpus.apply()
    gpus.wait(lambda: not gpus.objects(kinds.DAEMON_SET) and not gpus.objects(kinds.CONFIG_MAP))


def test_the_dra_plugin_can_write_only_its_own_nodes_slices(gpus):
    own, other = gpus.add(2)
    gpus.apply(resourceRegistration="dra", health={})
    assert gpus.wait_ready()["draStatus"] == "2/2"
    (container,) = pod_spec(gpus, "gpu-dra")["containers"]
    assert container["args"] == [
        "-v=0",
        "--healthcheck-port=51516",
        "--manage-binding=false",
    ]
    assert (
        container["startupProbe"]["grpc"]
        == container["livenessProbe"]["grpc"]
        == {"port": 51516, "service": "liveness"}
    )
    assert len(gpus.get(kinds.DEVICE_CLASS, "gpu-vfio.intel.com")["spec"]["selectors"]) == 2

    bound = {"apiVersion": "v1", "kind": "Pod", "name": gpus.pods(own)[0]["metadata"]["name"]}
    token = gpus.lab.token(NAMESPACE, f"{gpus.name}-gpu-dra", boundObjectRef=bound)
    plugin = Client.from_kubeconfig(str(gpus.lab.write_kubeconfig("plugin", token)))

    def refused(method, path, body=None):
        try:
            plugin.request(method, path, body, query={"dryRun": "All"})
        except ApiError as error:
            return "only the ResourceSlices of the node" in str(error)

    gpus.wait(lambda: refused("POST", kinds.RESOURCE_SLICE.path(), gpus.gpu_slice(other)))
    plugin.create(gpus.gpu_slice(own))
    plugin.delete(kinds.RESOURCE_SLICE.path(name=own.name))
    theirs = gpus.create(gpus.gpu_slice(other))
    assert refused("PUT", gpus.cleanup[-1], theirs) and refused("DELETE", gpus.cleanup[-1])

    gpus.edit(dra={"manageBinding": True, "podHealthCheck": False})
    gpus.wait(lambda: len(gpus.get(kinds.DEVICE_CLASS, "gpu-vfio.intel.com")["spec"]["selectors"]) == 1)
    gpus.wait(lambda: "livenessProbe" not in pod_spec(gpus, "gpu-dra")["containers"][0])


def test_xpu_manager_rolls_when_its_configuration_changes(gpus):
    (node,) = gpus.add()
    gpus.apply(resourceRegistration="dp", resourceMonitoring=True, health={"coreTemperatureThreshold": 88})
    gpus.wait_ready()
    config = yaml.safe_load(gpus.get(kinds.CONFIG_MAP, f"{gpus.name}-xpumanager-otel-config")["data"]["config.yaml"])
    assert [
        rule["states"][1]["conditions"][0]["value"] for rule in config["processors"]["intelxpustatus"]["rules"]
    ] == [88, 100]

    def rolls(change):
        before = gpus.pods(node, "xpu")[0]["metadata"]["uid"]
        change()
        gpus.wait(
            lambda: (
                (pod := gpus.pods(node, "xpu")[0])["metadata"]["uid"] != before and pod["status"]["phase"] == "Running"
            )
        )

    rolls(lambda: gpus.edit(health={"checkIntervalSeconds": 9}))
    gpus.edit(xpu={"configMapOverride": gpus.pool})
    gpus.wait_reason("Ready", "BadConfigMapOverride")
    assert gpus.get(kinds.CONFIG_MAP, f"{gpus.name}-xpumanager-otel-config"), "the running pods still mount it"
    rolls(lambda: gpus.create(manifest(kinds.CONFIG_MAP, gpus.pool, NAMESPACE, data={"config.yaml": "a: 1"})))
    rolls(lambda: gpus.client.patch(gpus.cleanup[-1], {"data": {"config.yaml": "a: 2"}}))

    def mounted():
        return pod_spec(gpus, "xpu-manager")["volumes"][1]["configMap"]["name"]

    # Until the last edit has its turn, the one before it mounts a copy.
    gpus.wait(lambda: mounted() == gpus.pool and gpus.condition("Ready")["status"] == "True")


def test_operands_start_only_once_the_driver_is_loaded(fleet):
    (node,) = fleet.add()
    held = image(f"missing-{fleet.pool}")
    fleet.apply({"image": held}, resourceRegistration="dp", resourceMonitoring=True)
    fleet.problem("ImagePullFailed")
    fleet.settle()
    assert fleet.status()["devicePluginStatus"] == "0/0" and not fleet.pods(node, "plugin")
    fleet.kubelet.push(held)
    assert fleet.wait_ready()["xpuManagerStatus"] == "1/1"


def test_an_upgrade_stops_claims_then_monitor_then_plugin(fleet):
    first, second = fleet.add_with_slices(2)
    fleet.apply({}, resourceRegistration="dra", resourceMonitoring=True)
    fleet.wait_ready()
    job, budget = claiming_workload(fleet, second), fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(second))
    assert first.image() == image("v2"), "neither our monitoring claim nor a claim elsewhere holds a node"
    fleet.client.delete(budget)
    fleet.wait_ready()
    assert second.image() == image("v2") and not fleet.client.get(job)


def test_a_node_that_reboots_with_claims_loads_with_no_eviction(fleet):
    (node,) = fleet.add_with_slices(1)
    fleet.apply({"image": image("${KERNEL_FULL_VERSION}")}, resourceRegistration="dra")
    fleet.wait_ready()
    job = claiming_workload(fleet, node)
    fleet.kubelet.reboot(node.name, "6.8.0-60-generic")
    fleet.wait(lambda: node.image() == image("6.8.0-60-generic") and fleet.wait_ready())
    assert "deletionTimestamp" not in fleet.client.get(job)["metadata"] and fleet.most_tainted == 0


def test_adding_and_removing_a_kernel_module_goes_node_by_node(fleet):
    fleet.add(3)
    fleet.apply(resourceRegistration="dp")
    fleet.wait_ready()
    last, template = fleet.machines[-1], pod_spec(fleet, "device-plugin")
    plugin = fleet.pods(last)[0]["metadata"]["uid"]
    fleet.workload(fleet.machines[1]), fleet.workload(last)
    budget = fleet.protect_workloads()
    fleet.apply({}, resourceRegistration="dp")
    fleet.wait(lambda: fleet.taints(fleet.machines[1]))
    assert fleet.pods(last, "plugin")[0]["metadata"]["uid"] == plugin
    fleet.client.delete(budget)
    fleet.wait_ready()
    fleet.apply(resourceRegistration="dp")
    assert fleet.wait_ready()["kmmStatus"] == "N/A"
    fleet.wait_images(None, None, None)
    assert (fleet.most_tainted, pod_spec(fleet, "device-plugin")) == (1, template)


def test_a_first_driver_that_fails_gives_the_node_its_operands_back(fleet):
    fleet.add(2)
    fleet.apply(resourceRegistration="dp")
    fleet.wait_ready()
    fleet.apply({"image": image("broken")}, resourceRegistration="dp")
    fleet.wait_stalled()
    fleet.wait_status(devicePluginStatus="2/2")
    assert not any(map(fleet.taints, fleet.machines))


def test_switching_between_dra_and_dp_leaves_no_pod_stuck(gpus):
    nodes = gpus.add_with_slices(2)
    gpus.apply(resourceRegistration="dra", resourceMonitoring=True)
    gpus.wait_ready()
    job = claiming_workload(gpus, nodes[0])
    gpus.edit(resourceRegistration="dp")
    assert gpus.wait_ready()["devicePluginStatus"] == "2/2"
    gpus.wait(lambda: not gpus.client.get(job) and not gpus.get(kinds.DEVICE_CLASS, "gpu.intel.com"))
    gpus.edit(resourceRegistration="dra")
    assert gpus.wait_ready()["draStatus"] == "2/2"


@pytest.mark.parametrize("propagation", ["Background", "Foreground"])
def test_the_dra_plugin_outlives_its_consumers_when_the_policy_is_deleted(fleet, propagation):
    nodes = fleet.add_with_slices(2)
    fleet.apply({}, resourceRegistration="dra", resourceMonitoring=True)
    fleet.wait_ready()
    job = claiming_workload(fleet, nodes[1])
    fleet.delete(propagationPolicy=propagation)
    fleet.wait_gone()
    assert not fleet.client.get(job)
    fleet.wait_images(None, None)
    fleet.assert_no_trace()


def test_a_startup_taint_goes_once_driver_and_plugin_are_ready(daemon_set_fleet):
    fleet, held = daemon_set_fleet, "r.example.com/missing-plugin:1"
    (node,) = fleet.add(taints=[{"key": labels.STARTUP_TAINT, "effect": "NoSchedule"}])
    fleet.apply({}, resourceRegistration="dp", dp={"plugin": held})
    fleet.wait_status(kmmStatus="1/1", devicePluginStatus="0/1")
    assert fleet.taints(node) == [labels.STARTUP_TAINT]
    fleet.kubelet.push(held)
    fleet.wait(lambda: not fleet.taints(node))


@pytest.mark.parametrize(
    ("mode", "section", "column"), [("dp", "devicePlugin", "devicePluginStatus"), ("dra", "dra", "draStatus")]
)
class TestManagedByKMM:
    def test_with_the_in_tree_driver_and_back(self, gpus, mode, section, column):
        (node,) = gpus.add()
        gpus.apply(resourceRegistration=mode, operandsManagedBy="KMM")
        gpus.wait(lambda: section in (gpus.module() or {})["spec"] and gpus.wait_ready())
        assert gpus.wait_status(**{column: "1/1"})["kmmStatus"] == "N/A"
        spec = gpus.module()["spec"]
        assert "moduleLoader" not in spec and not gpus.objects(kinds.DAEMON_SET)
        paths = [volume["hostPath"]["path"] for volume in spec[section]["volumes"]]
        assert all(
            path.split("/")[1] in ("dev", "sys", "var", "opt", "run") and "kubelet" not in path for path in paths
        )
        if mode == "dra":
            gpus.wait(lambda: gpus.get(kinds.DEVICE_CLASS, "gpu-vfio.intel.com"))
        held = kinds.POD.path(NAMESPACE, gpus.pods(node, f"{gpus.name}-")[0]["metadata"]["name"])
        gpus.client.patch(held, {"metadata": {"finalizers": ["example.com/slow-to-stop"]}})
        gpus.edit(operandsManagedBy="Operator")
        gpus.wait(lambda: "deletionTimestamp" in gpus.client.get(held)["metadata"], "KMM's plugin to be stopped")
        gpus.settle()
        assert len(gpus.pods(node, f"{gpus.name}-")) == 1, "ours starts only once KMM's has gone"
        gpus.client.patch(held, {"metadata": {"finalizers": None}})
        gpus.wait(lambda: gpus.objects(kinds.DAEMON_SET) and not gpus.module() and gpus.wait_ready())

    def test_with_a_driver_every_node_moves_to_each_version(self, gpus, mode, section, column):
        gpus.start(2, resourceRegistration=mode)
        gpus.edit(operandsManagedBy="KMM")
        gpus.wait(lambda: section in gpus.module()["spec"] and gpus.wait_ready())
        gpus.wait(lambda: gpus.daemon_set_roles() == {"proof"}, "our plugin's DaemonSet to go")
        # KMM's plugin belongs to a version of the Module, so the handover is a reload too.
        reload = ["unload v1", "load v1"]
        assert gpus.journals() == [["load v1", *reload]] * 2
        gpus.edit({"kernelMappings": [{"literal": "1.2.3"}, {"regexp": "."}]})
        assert gpus.wait_ready()[column] == "2/2"
        assert gpus.journals() == [["load v1", *reload, *reload]] * 2
        gpus.delete()
        gpus.wait_gone()
        gpus.assert_no_trace()


def test_integrations_and_shared_objects_go_with_the_last_policy(gpus, fleets):
    other = fleets(gpus.lab)
    asked = {"resourceRegistration": "dp", "useNFDLabeling": True}
    asked |= {"resourceMonitoring": True, "prometheusIntegration": True}
    gpus.add(3, node_labels={labels.NFD_GPU: "true"}), gpus.add()
    queues = [
        {"name": f"{gpus.pool}-{i}", "localQueues": [{"name": f"{gpus.pool}-{i}", "namespace": "default"}]}
        for i in range(5)
    ]
    gpus.apply(**asked, enableKueue=True, kueue={"equalResources": queues})
    other.apply(**asked)
    assert gpus.wait_ready()["devicePluginStatus"] == "3/3"
    other.wait_reason("Ready", "NoNodesSelected")
    rule = gpus.get(kinds.NFD_RULE, "intel-gpu-devices")
    assert "kernel." not in json.dumps(rule["spec"]) and rule["spec"]["rules"][0]["labels"] == {labels.NFD_GPU: "true"}
    quotas = [
        gpus.get(kinds.CLUSTER_QUEUE, q["name"])["spec"]["resourceGroups"][0]["flavors"][0]["resources"][0]
        for q in queues
    ]
    assert [(quota["name"], quota["nominalQuota"]) for quota in quotas] == [("gpu.intel.com/xe", n) for n in "33222"]
    assert gpus.get(kinds.LOCAL_QUEUE, queues[0]["name"], "default")["spec"]["clusterQueue"] == queues[0]["name"]
    shared = [
        (kinds.NFD_RULE, "intel-gpu-devices"),
        (kinds.SERVICE, "intel-xpumanager"),
        (kinds.SERVICE_MONITOR, "intel-xpumanager"),
    ]
    shared += [(kinds.SERVICE_MONITOR, "kmod-operator"), (kinds.PROMETHEUS_RULE, "kmod-operator")]
    uids = [gpus.get(*key)["metadata"]["uid"] for key in shared]
    gpus.delete()
    gpus.wait_gone()
    assert [gpus.get(*key)["metadata"]["uid"] for key in shared] == uids
    assert not gpus.get(kinds.CLUSTER_QUEUE, queues[0]["name"])
    other.delete()
    other.wait_gone()
    assert not any(gpus.get(*key) for key in shared)


def test_kueue_counts_dra_devices_from_their_slices(gpus):
    gpus.add_with_slices(2)
    gpus.apply(
        resourceRegistration="dra", enableKueue=True, kueue={"equalResources": [{"name": gpus.pool, "localQueues": []}]}
    )
    gpus.wait_ready()
    quotas = gpus.get(kinds.CLUSTER_QUEUE, gpus.pool)["spec"]["resourceGroups"][0]["flavors"][0]["resources"]
    assert {quota["name"]: quota["nominalQuota"] for quota in quotas} == {
        "dra.gpu.intel.com": "4",
        "cpu": "128",
        "memory": str(2**39),
    }


def test_each_account_may_use_its_own_scc_and_no_other(fleet):
    fleet.start(1, resourceRegistration="dp", resourceMonitoring=True)
    accounts = {"module-loader": "module-loader", "gpu-dp": "gpu-dp-sa", "xpu-manager": "xpu-manager-sa"}

    def may_use(account, component):
        attributes = {
            "group": kinds.SCC.group,
            "resource": kinds.SCC.plural,
            "verb": "use",
            "name": f"{fleet.name}-{component}-scc",
        }
        spec = {"user": f"system:serviceaccount:{NAMESPACE}:{fleet.name}-{account}", "resourceAttributes": attributes}
        return fleet.client.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})[
            "status"
        ]["allowed"]

    for component, account in accounts.items():
        assert [may_use(account, other) for other in accounts] == [other == component for other in accounts]
        assert fleet.get(kinds.SCC, f"{fleet.name}-{component}-scc")["allowPrivilegedContainer"] == (
            component == "module-loader"
        )
