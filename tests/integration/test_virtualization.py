"""KVM, passthrough and KubeVirt, with the agent's reports simulated."""

import json
import threading

import pytest

from api import kinds, labels
from controller.kube.client import ApiError
from controller.objects.manifests import manifest
from hack.lab import crds
from tests.fleet import cli, image

QAT = {"resourceName": "intel.com/qat", "physicalFunction": "8086:4940"}
OURS = {"pciVendorSelector": "8086:4941", "resourceName": "intel.com/qat"}


@pytest.fixture
def vms(lab, fleets):
    return fleets(lab, "DaemonSet")


def add_qat(fleet, count=1, advertised="16"):
    nodes = fleet.add(count, allocatable={"cpu": "8", "memory": "8Gi", "pods": "110", "intel.com/qat": advertised})
    for node in nodes:
        node.devices = {"8086:4940": 16}
    return nodes


def test_a_node_without_kvm_is_labelled_and_is_no_failure(vms):
    fast, slow = vms.add(2)
    slow.kvm = False
    vms.apply(virtualization={"kvm": True})
    status = vms.wait_ready()
    assert (status["kvmStatus"], status["kmmStatus"]) == ("1/2", "N/A")
    assert vms.problem("NoCPUSupport", "virtualization")["nodes"] == [slow.name]
    vms.wait(lambda: [vms.labels(node).get(labels.KVM) for node in (fast, slow)] == ["true", "false"])
    explained = cli("explain", slow.name, "--kubeconfig", vms.lab.kubeconfig).stdout
    assert all(text in explained for text in ("NO /dev/kvm", "ok /dev/vhost-net", "ok /dev/net/tun", "IOMMU", "nested"))

    vms.kubelet.reboot(fast.name, start_pods=False)
    vms.wait(lambda: labels.KVM not in vms.labels(fast))
    slow.kvm = True
    vms.kubelet.set_up(fast.name, True), vms.kubelet.reboot(slow.name), vms.add()
    vms.wait_status(kvmStatus="3/3")
    vms.delete()
    vms.wait_gone()
    vms.assert_no_trace()


def test_selector_and_tolerations_confine_it_to_the_control_plane(vms):
    role = "node-role.kubernetes.io/control-plane"
    (worker,), (master,) = vms.add(), vms.add(node_labels={role: ""}, taints=[{"key": role, "effect": "NoSchedule"}])
    vms.apply(virtualization={"kvm": True}, nodeSelector={role: ""}, tolerations=[{"key": role, "operator": "Exists"}])
    assert vms.wait_ready()["kvmStatus"] == "1/1"
    assert vms.pods(master) and not vms.pods(worker)


def test_functions_are_bound_after_the_driver_again_after_a_boot_and_undone_on_removal(vms):
    (node,), (plain,) = add_qat(vms), vms.add()
    held = image(f"missing-{vms.pool}")
    vms.apply(
        {"image": held, "moduleName": "qat_4xxx"}, virtualization={"passthrough": [QAT | {"virtualFunctions": 4}]}
    )
    vms.problem("DriverNotLoaded", "virtualization")
    vms.settle()
    assert node.bound == {}
    vms.kubelet.push(held)
    summary = vms.wait_ready()["virtualization"]
    assert summary["passthrough"] == [{"resourceName": "intel.com/qat", "nodes": 1, "functions": 4}]
    assert vms.problem("NoDevice", "virtualization")["nodes"] == [plain.name]
    assert json.dumps(OURS, separators=(",", ":")) in summary["kubeVirt"]

    vms.kubelet.reboot(node.name)
    vms.wait(lambda: node.bound and vms.wait_ready())
    machine = vms.workload(node, resource="intel.com/qat")
    vms.edit({"image": image("v2")})
    vms.wait_ready()
    assert not vms.client.get(machine), "a VM's pod is a consumer of the driver"

    node.busy = True
    vms.edit(virtualization=None)
    assert vms.problem("DeviceBusy", "virtualization")["nodes"] == [node.name]
    node.busy = False
    vms.client.delete(kinds.POD.path("kmod-operator", vms.pods(node, "undo")[0]["metadata"]["name"]))
    vms.wait(lambda: vms.names.passthrough not in vms.labels(node))
    assert node.bound == {}


def test_kubevirt_gets_our_entry_and_keeps_a_competing_writers(vms):
    add_qat(vms), add_qat(vms, advertised="3")
    vms.create(
        manifest(
            kinds.KUBEVIRT,
            "kubevirt",
            "default",
            spec={"configuration": {"developerConfiguration": {"featureGates": ["Snapshot"]}}},
        )
    )
    path, theirs, stop = vms.cleanup[-1], [], threading.Event()

    def configuration():
        return vms.client.get(path)["spec"]["configuration"]

    def compete():
        while not stop.is_set():
            live, entry = (
                vms.client.get(path),
                {"pciVendorSelector": f"10de:{len(theirs):04x}", "resourceName": "a.b/c"},
            )
            live["spec"]["configuration"].setdefault("permittedHostDevices", {}).setdefault(
                "pciHostDevices", []
            ).append(entry)
            try:
                vms.client.request("PUT", path, live)
                theirs.append(entry)
            except ApiError:
                continue
            stop.wait(0.05)

    vms.apply(virtualization={"passthrough": [QAT]})
    assert "Add to" in vms.wait_ready()["virtualization"]["kubeVirt"]
    assert "permittedHostDevices" not in configuration()
    (writer := threading.Thread(target=compete)).start()
    try:
        vms.edit(virtualization={"permitInKubeVirt": True})
        vms.wait(lambda: OURS in configuration()["permittedHostDevices"]["pciHostDevices"])
        assert vms.problem("NotAdvertised", "virtualization")["nodes"] == [vms.machines[1].name]
        assert configuration()["developerConfiguration"] == {"featureGates": ["Snapshot", "HostDevices"]}
        vms.delete()
        vms.wait_gone()
    finally:
        stop.set()
        writer.join()
    assert configuration()["permittedHostDevices"]["pciHostDevices"] == theirs != []


def test_where_hyperconverged_owns_kubevirt_that_is_edited_instead(vms):
    vms.lab.install([crds.stand_in(kinds.HYPERCONVERGED_BETA)])
    owned = manifest(kinds.KUBEVIRT, "kubevirt-kubevirt-hyperconverged", "default", spec={})
    owned["metadata"]["labels"] = {labels.MANAGED_BY: "hco-operator"}
    vms.create(owned), vms.create(manifest(kinds.HYPERCONVERGED_BETA, "kubevirt-hyperconverged", "default", spec={}))
    add_qat(vms)
    vms.apply(virtualization={"passthrough": [QAT], "permitInKubeVirt": True})
    assert vms.wait_ready()["virtualization"]["kubeVirt"] == "Permitted"
    entries = [{"pciDeviceSelector": "8086:4941", "resourceName": "intel.com/qat"}]
    assert [vms.client.get(path)["spec"] for path in vms.cleanup] == [
        {},
        {"permittedHostDevices": {"pciHostDevices": entries}},
    ]
    vms.edit(virtualization={"permitInKubeVirt": False})
    vms.wait(lambda: vms.client.get(vms.cleanup[-1])["spec"] == {})
