"""What Intel's operator leaves behind is adopted in place."""

import pytest

from api import kinds, labels
from controller.objects.manifests import manifest
from hack.lab.lab import NAMESPACE
from tests.fleet import image


@pytest.fixture
def left_behind(idle_lab, fleets):
    fleet = fleets(idle_lab)
    fleet.add(3)
    mappings = [{"regexp": "generic", "containerImage": image("v1")}]
    spec = {
        "resourceRegistration": "dp",
        "nodeSelector": {"pool": fleet.pool},
        "kernelModule": {"kernelMappings": mappings},
    }
    policy = manifest(kinds.POLICY, fleet.name, spec=spec)
    policy["metadata"]["finalizers"] = [labels.INTEL_FINALIZER]
    owner = {"uid": fleet.client.create(policy)["metadata"]["uid"], "name": fleet.name, "controller": True}
    selector = {"pool": fleet.pool, "kubernetes.io/arch": "amd64"}
    container = {
        "modprobe": {"moduleName": "xe"},
        "inTreeModulesToRemove": ["xe"],
        "imagePullPolicy": "IfNotPresent",
        "kernelMappings": mappings,
    }
    module = manifest(
        kinds.MODULE,
        f"{fleet.name}-gpu",
        NAMESPACE,
        spec={"selector": selector, "moduleLoader": {"container": container}},
    )
    module["metadata"]["ownerReferences"] = [
        owner | {"apiVersion": kinds.POLICY.api_version, "kind": kinds.POLICY.name}
    ]
    fleet.client.create(module)
    app = {"app": "intel-gpu-plugin"}
    mounts = [{"name": "devfs", "mountPath": "/dev/dri", "readOnly": True}]
    pod = {
        "nodeSelector": selector | {f"{labels.KMM_PREFIX}{NAMESPACE}.{fleet.name}-gpu.ready": ""},
        "containers": [{"name": "intel-gpu-plugin", "image": "intel/plugin:1", "volumeMounts": mounts}],
        "volumes": [{"name": "devfs", "hostPath": {"path": "/dev/dri"}}],
    }
    template = {"metadata": {"labels": app}, "spec": pod}
    plugin = manifest(
        kinds.DAEMON_SET,
        f"{fleet.name}-device-plugin",
        NAMESPACE,
        spec={"selector": {"matchLabels": app}, "template": template},
    )
    plugin["metadata"]["labels"] = app | {"owner": fleet.name}
    fleet.client.create(plugin)
    fleet.wait(lambda: fleet.get(kinds.DAEMON_SET, f"{fleet.name}-device-plugin")["status"]["numberReady"] == 3)
    return fleet


def test_its_module_and_daemon_set_are_adopted_and_a_change_needs_consent(left_behind):
    fleet = left_behind

    def uids():
        return [
            obj["metadata"]["uid"]
            for obj in (fleet.module(), fleet.get(kinds.DAEMON_SET, f"{fleet.name}-device-plugin"))
        ]

    before, job = uids(), fleet.workload(fleet.machines[1])
    fleet.lab.start_operator()
    fleet.wait(lambda: fleet.module()["spec"]["selector"] == {fleet.names.kmm: "true"})
    assert fleet.wait_ready()["kmmStatus"] == "3/3"
    assert uids() == before and fleet.client.get(job)
    assert fleet.client.get(fleet.path)["metadata"]["finalizers"] == [labels.FINALIZER]
    plugin = fleet.get(kinds.DAEMON_SET, f"{fleet.name}-device-plugin")["spec"]["template"]["spec"]
    assert "devfs" not in [volume["name"] for volume in plugin["volumes"]]

    fleet.set_upgrade(soak="0s")
    fleet.edit({"kernelMappings": [{"regexp": "generic", "containerImage": image("v2")}]})
    assert labels.ALLOW_RECREATE in fleet.wait_stalled()["message"]
    fleet.annotate(labels.ALLOW_RECREATE, "False")
    fleet.add()
    fleet.wait_status(kmmStatus="4/4")
    fleet.annotate(labels.ALLOW_RECREATE, "ture")
    fleet.wait(lambda: any("ture" in error for error in fleet.status()["errors"]), "the unclear value to be reported")
    fleet.settle()
    assert (fleet.journals(), fleet.most_tainted) == ([["load v1"]] * 4, 0)

    budget = fleet.protect_workloads()
    fleet.annotate(labels.ALLOW_RECREATE)
    fleet.wait(lambda: fleet.most_tainted == 4)
    fleet.settle()
    assert fleet.dropped == [], "no node stops while one cannot drain"
    fleet.client.delete(budget)
    fleet.wait_ready()
    assert fleet.journals() == [["load v1", "unload v1", "load v2"]] * 4
    assert fleet.module()["spec"]["moduleLoader"]["container"]["version"]


def test_a_policy_that_is_stuck_on_its_finalizer_is_taken_down_in_order(left_behind):
    fleet = left_behind
    fleet.workload(fleet.machines[0])
    fleet.delete()
    fleet.lab.start_operator()
    fleet.wait_gone()
    fleet.wait_images(None, None, None)
    assert fleet.most_tainted == 1
    assert not fleet.module() and not fleet.get(kinds.DAEMON_SET, f"{fleet.name}-device-plugin")
