"""A PCI driver on the real node, through each loader. The guest's sysfs says which build has the device."""

import pytest

from api import kinds
from hack.lab.lab import KMM_MANAGER
from hack.vm.guest import EDU_ADDRESS, NVME_ADDRESS
from hack.vm.images import NVME
from hack.vm.kernels import IMAGE_BUILD_ID
from hack.vm.node import NAME
from tests.kernel.real_node import NODE, driver, fleet_on, until

DEVICE = f"/sys/bus/pci/devices/{EDU_ADDRESS}"
# The stand-in for KMM cannot serve a real node.
LOADERS = ["DaemonSet", "KMM"] if KMM_MANAGER else ["DaemonSet"]


def binding(guest):
    """The device's driver and the build that probed it, or nothing if it is unbound."""
    return guest.run(f"cd {DEVICE}; [ -e driver ] || exit 0; basename $(readlink driver); cat probed_by").split()


def history(guest):
    """Every probe and removal since boot."""
    lines = guest.run("dmesg --notime").splitlines()
    return [line.removeprefix("kt_edu: ") for line in lines if line.startswith("kt_edu: ")]


def images_loaded_by_kmm(fleet):
    config = fleet.get(kinds.NODE_MODULES, NAME, namespace="") or {}
    return [module["config"]["containerImage"] for module in config.get("status", {}).get("modules", [])]


def roll_out(fleet, build, **settings):
    """Returns when the policy says that it is done. By then the device must be bound, so nothing waits for that."""
    fleet.apply(driver(build) | {"moduleName": "kt_edu"} | settings)
    until(
        fleet,
        lambda: fleet.status()["kmmStatus"] == "1/1" and fleet.condition("Ready")["status"] == "True",
        f"build {build}",
    )
    by_kmm = [f"localhost/kt:{build}-{fleet.guest.kernel.release.replace('+', '_')}"]
    assert images_loaded_by_kmm(fleet) == (by_kmm if fleet.loader == "KMM" else [])


@pytest.fixture(params=LOADERS)
def fleet(cluster, request):
    fleet = fleet_on(cluster, request.param)
    yield fleet
    # So that a failure leaves no policy on the node for the next test.
    fleet.close()
    until(fleet, lambda: not fleet.client.get(fleet.path), "the policy to go")


def test_the_device_follows_a_replacement_an_upgrade_and_a_deletion(fleet):
    guest = fleet.guest
    assert binding(guest) == ["kt_edu", "intree"]
    earlier = len(history(guest))

    roll_out(fleet, "v1")
    assert binding(guest) == ["kt_edu", "v1"]

    roll_out(fleet, "v2")
    assert binding(guest) == ["kt_edu", "v2"]

    fleet.delete()
    until(fleet, lambda: not fleet.client.get(fleet.path), "the policy to go")
    assert binding(guest) == ["kt_edu", "intree"]

    # Each step took the device from its driver once, and no other build had it in between.
    assert history(guest)[earlier:] == [
        *("remove intree", "probe v1"),
        *("remove v1", "probe v2"),
        *("remove v2", "probe intree"),
    ]


def problems(fleet):
    return {problem["reason"]: problem["message"] for problem in fleet.status()["kernelModule"].get("problems", [])}


def test_a_node_is_ready_only_while_its_device_is_bound(fleet):
    guest = fleet.guest
    fleet.apply(driver("badprobe") | {"moduleName": "kt_edu"})
    message = until(fleet, lambda: problems(fleet).get("DevicesNotBound"), "DevicesNotBound")
    assert EDU_ADDRESS in message and "failed with error -5" in message
    until(fleet, lambda: binding(guest) == ["kt_edu", "intree"], "the old driver")
    assert (fleet.is_ready(NODE), fleet.dropped, fleet.condition("Ready")["status"]) == (False, [], "False")

    roll_out(fleet, "v1")
    assert binding(guest) == ["kt_edu", "v1"]

    guest.run(f"echo {EDU_ADDRESS} > {DEVICE}/driver/unbind")
    until(fleet, lambda: fleet.dropped, "readiness to drop")
    guest.run(f"echo {EDU_ADDRESS} > /sys/bus/pci/drivers_probe")
    until(fleet, lambda: fleet.is_ready(NODE), "readiness to return")
    assert binding(guest) == ["kt_edu", "v1"]


def test_an_in_tree_file_with_a_dash_is_replaced(fleet):
    guest = fleet.guest
    guest.run("modprobe kt-dash")
    roll_out(fleet, "v1", moduleName="kt_dash")
    assert guest.parameter("build", "kt_dash") == "v1"


if KMM_MANAGER:

    @pytest.mark.parametrize("fleet", ["KMM"], indirect=True)
    def test_firmware_is_found_rmmod_is_mended_and_the_hosts_own_firmware_comes_back(fleet):
        guest, settings = fleet.guest, {"firmwarePath": "/firmware", "parameters": ["firmware=kt/a.bin"]}
        guest.run("mkdir /lib/firmware/kt; printf host > /lib/firmware/kt/a.bin")
        for build in ("v2", "v1"):
            roll_out(fleet, build, moduleName="kt_main", **settings)
            assert guest.parameter("content") == guest.run("cat /lib/firmware/kt/a.bin") == build
        fleet.dropped.clear()
        guest.run("rmmod kt_main")
        until(fleet, lambda: fleet.dropped, "readiness to drop")
        until(fleet, lambda: fleet.is_ready(NODE), "readiness to return")
        assert guest.parameter("build") == "v1"
        fleet.delete()
        until(fleet, lambda: not fleet.client.get(fleet.path), "the policy to go")
        assert guest.run("cat /lib/firmware/kt/a.bin; ls -A /var/lib/kmod-operator") == "host"
        # KMM never resets this.
        guest.run("printf '\\0' > /sys/module/firmware_class/parameters/path")

    @pytest.mark.parametrize("fleet", ["KMM"], indirect=True)
    def test_the_sample_image_serves_a_driver_that_needs_the_nodes_own_modules(fleet):
        guest = fleet.guest
        guest.run("modprobe nvme")
        roll_out(fleet, NVME, moduleName="nvme")
        assert guest.run("tail -c 20 /sys/module/nvme/notes/.note.gnu.build-id") == IMAGE_BUILD_ID
        assert guest.run("ls /sys/module/nvme_core/holders") == "nvme"
        assert NVME_ADDRESS in guest.run("ls /sys/bus/pci/drivers/nvme")
