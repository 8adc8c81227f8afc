"""The command that `make release` printed, on a real node that has never had the operator's image."""

import json
import shlex
import shutil
from contextlib import closing
from types import SimpleNamespace

from api import kinds, labels
from controller.snapshot.pod import AGENT_CONTAINER
from hack.lab import tools
from hack.lab.control_plane import ControlPlane
from hack.lab.lab import NAMESPACE
from hack.vm import images
from hack.vm.kernels import kernel
from hack.vm.node import RealNode
from hack.vm.registry import ADDRESS, PASSWORD, USER
from tests.kernel.real_node import CONTROLLERS, driver, fleet_on, until
from tests.release.conftest import login


def test_the_node_pulls_the_pushed_image_and_loads_a_driver(pushed, registry, request, tmp_path):
    (tmp_path / "plane").mkdir()
    (tmp_path / "node").mkdir()
    plane = ControlPlane(tmp_path / "plane")
    request.addfinalizer(plane.stop)
    plane.start_api()
    plane.start_controllers(CONTROLLERS)
    # Nothing of ours is in this cluster, and no simulated kubelet.
    plane.kubelet = None
    store = images.containerd_disk([images.bases()], "containerd-release")
    tag = f"v1-{kernel('6.12').release.replace('+', '_')}"
    images.push(images.driver(kernel("6.12"), "v1"), f"{registry.host}/kt:{tag}", f"{USER}:{PASSWORD}")
    guest = RealNode(tmp_path / "node", plane, kernel("6.12"), store, {ADDRESS: registry.port})
    request.addfinalizer(guest.stop)
    shutil.copy(registry.certificate, guest.shared / "registry.crt")
    guest.run("cp /shared/registry.crt /etc/ssl/certs")

    # The guest knows the registry by another address. Under emulation the operator needs longer to renew its Lease.
    values = {
        "mirror": ADDRESS,
        "replicas": 0,
        "imagePullSecrets": [{"name": "pull"}],
        "env": [{"name": "KMOD_LEASE_SECONDS", "value": "120"}],
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    program, *arguments = shlex.split(pushed.command)
    options = (f"--kubeconfig={plane.kubeconfig}", f"--values={tmp_path}/values.json")
    pushed.run(tools.programs(tools.PACKAGING) / program, *arguments, *options)
    secret = ("pull", "--type=kubernetes.io/dockerconfigjson", f"--from-literal=.dockerconfigjson={login(ADDRESS)}")
    assert plane.kubectl("create", "secret", "generic", "-n", NAMESPACE, *secret).returncode == 0
    # And longer to start.
    patient = {"name": "manager", "livenessProbe": {"timeoutSeconds": 30, "failureThreshold": 30}}
    patch = json.dumps({"spec": {"replicas": 1, "template": {"spec": {"containers": [patient]}}}})
    assert plane.kubectl("patch", "-n", NAMESPACE, "deployment", labels.OPERATOR, "-p", patch).returncode == 0

    with closing(fleet_on(SimpleNamespace(lab=plane, guest=guest), "DaemonSet")) as fleet:
        fleet.apply({"moduleName": "kt_main", **driver("v1")}, pullSecret={"name": "pull"})
        until(fleet, lambda: fleet.status(), "the operator")
        until(fleet, lambda: fleet.condition("Ready")["status"] == "True", "Ready")
        assert guest.parameter("build") == "v1"
        pods = list(plane.client.items(kinds.POD.path(NAMESPACE)))
        image = pushed.parts["image"].replace(registry.host, ADDRESS)
        ran = {
            each["name"]
            for pod in pods
            for each in (*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ()))
            if each["imageID"] == image
        }
        assert {"manager", AGENT_CONTAINER} <= ran
