"""A PCI driver on the real node, through each loader. The guest's sysfs says which build has the device."""

import shutil

import pytest

from api import kinds
from hack.lab.lab import KMM_MANAGER
from hack.vm.guest import EDU_ADDRESS
from hack.vm.node import NAME
from tests.kernel.real_node import driver, fleet_on, until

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


def roll_out(fleet, build):
    """Returns when the policy says that it is done. By then the device must be bound, so nothing waits for that."""
    fleet.apply(driver(build) | {"moduleName": "kt_edu"})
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


def test_a_build_whose_probe_fails_is_inserted_and_leaves_the_device_unbound(cluster):
    """The kernel drops a probe's error, so a loaded module does not show that the device works."""
    guest = cluster.guest
    shutil.copy(guest.kernel.build("badprobe") / "kt_edu.ko", guest.shared)
    try:
        guest.run("rmmod kt_edu; insmod /shared/kt_edu.ko")
        assert "kt_edu" in guest.modules()
        assert (history(guest)[-1], binding(guest)) == ("probe badprobe", [])
    finally:
        guest.run("modprobe --remove kt_edu; modprobe kt_edu")
