"""Debian's NVIDIA open modules, as the recipe has them, as far as a machine with no GPU can take them."""

from contextlib import ExitStack
from copy import deepcopy

import pytest
import yaml

from api import kinds
from api.labels import Names
from api.v1alpha1.kernel_module import KernelModule
from controller.drivers.resolve import resolve
from controller.loaders.dkms import build_key
from controller.objects.manifests import EVERY_TAINT, manifest
from hack.lab.lab import NAMESPACE, Lab
from hack.lab.process import wait_for
from hack.lab.tools import ROOT
from hack.vm import images, kernels, nvidia
from hack.vm.debian import run
from hack.vm.node import RealNode
from tests.kernel.agent_guest import AgentGuest
from tests.kernel.real_node import CONTROLLERS

RECIPE = yaml.safe_load((ROOT / "config/samples/nvidia.yaml").read_text())["spec"]
# In the place of the programs that need a GPU.
STAND_INS = {"nvidia-modprobe": "", "nvidia-persistenced": "mknod /dev/nvidia0 c 195 0", "nvidia-smi": ""}


@pytest.fixture(scope="module")
def kernel():
    return nvidia.kernel()


@pytest.fixture(scope="module")
def driver(kernel):
    return resolve(KernelModule.model_validate(RECIPE["kernelModule"]), kernel.release, Names("nvidia", "test"))


@pytest.fixture(scope="module")
def asked(driver):
    """What the driver's pod asks of the agent."""
    fields = ("digest", "kernel", "module", "order", "remove", "parameters", "firmware")
    further = {"build": build_key(driver), "requireDevices": driver.require_devices, **driver.further_settings}
    return {name: getattr(driver, name) for name in fields} | further


@pytest.fixture(scope="module")
def work(kernel, driver):
    return nvidia.compiled(kernel, driver)


@pytest.fixture(scope="module")
def module(work):
    (path,) = (path for path in (work / "modules").iterdir() if field(path, "name") == ["nvidia"])
    return path


@pytest.fixture(scope="module")
def guest(tmp_path_factory, kernel, work):
    guest = AgentGuest(tmp_path_factory.mktemp("nvidia"), kernel)
    try:
        run("cp", "-a", work, guest.shared / "work")
        # The guests' disk has other kernels' modules.
        run("cp", "-a", kernel.modules, guest.shared / "modules")
        guest.run("cp -r /shared/work /work && mount --bind /shared/modules /lib/modules")
        yield guest
    finally:
        guest.stop()


def field(module, name):
    return run("modinfo", "--field", name, module).split()


def test_the_modules_are_stripped_and_come_with_the_firmware_that_they_name(work, module):
    sections = run("readelf", "--section-headers", "--wide", *(work / "modules").iterdir())
    assert ".modinfo" in sections and ".debug_info" not in sections
    firmware = {str(path.relative_to(work / "firmware")) for path in (work / "firmware").rglob("*.bin")}
    assert firmware and firmware == set(field(module, "firmware"))


def test_the_check_passes_them_and_warns_only_without_the_firmware(guest, asked):
    report = guest.agent("check", asked)
    assert report["reason"] == "Succeeded" and "warnings" not in report.get("details", {}), report
    assert report["message"].endswith("with nvidia, nvidia_uvm, nvidia_modeset.")
    assert "/gsp_" in guest.agent("check", asked | {"firmware": ""})["details"]["warnings"]["FirmwareNotFound"]


def test_they_load_as_far_as_finding_no_gpu_and_the_node_gets_nouveau_back(guest, asked):
    guest.run("modprobe nouveau")
    before = sorted(guest.modules())
    report = guest.agent("load", asked)
    assert report["reason"] == "LoadFailed" and "No NVIDIA GPU found" in report["message"], report
    assert sorted(guest.modules()) == before
    assert guest.run("cat /sys/module/firmware_class/parameters/path; find /etc/modprobe.d -name 'kmod-*'") == ""


def test_the_userspace_image_has_libraries_of_the_modules_version_where_the_toolkit_looks(module):
    (version,) = field(module, "version")
    script = """
        cd /usr/lib/x86_64-linux-gnu
        readlink libcuda.so.1 libnvidia-ml.so.1
        ldd libcuda.so.1 libnvidia-*.so.* /usr/bin/nvidia-smi /usr/bin/nvidia-persistenced /usr/bin/nvidia-modprobe
    """
    output = images.run_in(nvidia.userspace_image(), ["sh", "-ec", script], [])
    assert output.split()[:2] == [f"libcuda.so.{version}", f"libnvidia-ml.so.{version}"]
    assert "not found" not in output


def userspace_pod(node):
    for name, script in STAND_INS.items():
        node.run(f"mkdir -p /opt/bin; printf '#!/bin/sh\\n{script}\\n' > /opt/bin/{name}; chmod +x /opt/bin/{name}")
    spec = deepcopy(RECIPE["operands"][0]["template"]["spec"])
    (container,) = spec["containers"]
    container["image"] = images.dkms_name("nvidia-userspace")
    container["env"] = [{"name": "PATH", "value": "/opt/bin:/usr/sbin:/usr/bin"}]
    container["volumeMounts"].append({"name": "bin", "mountPath": "/opt/bin"})
    spec["volumes"].append({"name": "bin", "hostPath": {"path": "/opt/bin"}})
    spec |= {"nodeName": node.name, "tolerations": EVERY_TAINT, "automountServiceAccountToken": False}
    return manifest(kinds.POD, "userspace", NAMESPACE, spec=spec)


def test_the_userspace_pod_shows_its_files_to_the_node_also_after_a_kill_and_takes_them_away(tmp_path):
    store = images.containerd_disk([images.bases(), nvidia.userspace_image()], "containerd-nvidia")
    with ExitStack() as stack:
        lab = stack.enter_context(Lab(controllers=CONTROLLERS))
        node = RealNode(tmp_path, lab, kernels.kernel("6.12"), store, {})
        stack.callback(node.stop)
        path = kinds.POD.path(NAMESPACE, "userspace")

        def is_ready(restarts):
            statuses = lab.client.get(path)["status"].get("containerStatuses", [])
            return [(each["ready"], each["restartCount"]) for each in statuses] == [(True, restarts)]

        def mounts():
            return [
                line for line in node.run("findmnt --raw --output TARGET").split() if line.startswith("/run/nvidia")
            ]

        wait_for(lambda: lab.client.get(kinds.NODE.path(name=node.name)), "the node", 300)
        lab.client.request("POST", kinds.POD.path(NAMESPACE), userspace_pod(node))
        wait_for(lambda: is_ready(0), "the pod", 300, every=0.5)
        assert mounts() == ["/run/nvidia/driver", "/run/nvidia/driver/dev"]

        container = lab.client.get(path)["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        node.run(f"ctr --namespace k8s.io tasks kill --signal KILL {container}")
        wait_for(lambda: is_ready(1), "the pod's restart", 300, every=0.5)
        assert mounts() == ["/run/nvidia/driver", "/run/nvidia/driver/dev"]
        wanted = "driver/dev/nvidia0 driver/usr/bin/nvidia-smi validations/.driver-ctr-ready"
        assert node.attempt(f"cd /run/nvidia; ls {wanted}")[0] == 0

        lab.client.delete(path)
        wait_for(lambda: not lab.client.get(path), "the pod to go", 300, every=0.5)
        assert (mounts(), node.run("find /run/nvidia -type f")) == ([], "")
