"""A load counts only when the devices are bound: the agent against QEMU's edu and NVMe devices, on Debian's 6.12."""

import pytest

from hack.vm.guest import EDU, EDU_ADDRESS, IOMMU, SRIOV
from hack.vm.kernels import kernel
from tests.kernel.agent_guest import AgentGuest

DEVICE = f"/sys/bus/pci/devices/{EDU_ADDRESS}"
UNBIND = f"echo {EDU_ADDRESS} > {DEVICE}/driver/unbind"
PROBE = f"echo {EDU_ADDRESS} > /sys/bus/pci/drivers_probe"
IMPATIENT = "from controller.agent import binding; binding.PROBE_SECONDS = 1"


class DeviceGuest(AgentGuest):
    def edu(self, build, prelude=IMPATIENT, **request):
        return self.load(build, prelude=prelude, **{"module": "kt_edu", "remove": ["kt_edu"]} | request)

    def prove(self, build, **request):
        return self.edu(build, action="prove", **request)

    def as_kmm_loads(self, build, parameters=""):
        self.give_image([self.kernel.build(build) / "kt_edu.ko"])
        self.run(f"rmmod kt_edu || true; insmod /work/modules/extra/kt_edu.ko {parameters}")

    def binding(self):
        return self.run(f"cd {DEVICE}; [ -e driver ] || exit 0; basename $(readlink driver); cat probed_by").split()


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    guest = DeviceGuest(tmp_path_factory.mktemp("guest"), kernel("6.12"), hardware=f"{IOMMU} {SRIOV} {EDU}")
    yield guest
    guest.stop()


@pytest.fixture
def guest(machine):
    """With the in-tree driver bound. Whatever the test did, unloading must leave no trace."""
    machine.run("rmmod kt_edu || true; modprobe kt_edu; dmesg --clear")
    assert machine.binding() == ["kt_edu", "intree"]
    yield machine
    assert machine.unload("kt_edu")["reason"] == "Succeeded"
    assert machine.run("ls -A /var/lib/kmod-operator") == ""


def test_a_failed_probe_puts_the_old_driver_back_and_a_rerun_leaves_it_alone(guest):
    report = guest.edu("badprobe", prelude="")
    assert (report["reason"], report["exit"], guest.binding()) == ("DevicesNotBound", 1, ["kt_edu", "intree"])
    assert all(words in report["message"] for words in (EDU_ADDRESS, "failed with error -5", "Put back: kt_edu"))
    guest.history()
    assert (guest.rerun(), guest.history("kt_edu: ")) == (report, [])

    assert guest.edu("v1")["reason"] == "Succeeded" and guest.is_ready()
    assert (guest.edu("othermodel")["reason"], guest.binding()) == ("DevicesNotBound", ["kt_edu", "v1"])


@pytest.mark.parametrize(
    ("parameters", "reason", "build"),
    [
        (["defer_ms=3000", "warn=1"], "Succeeded", "v1"),
        (["async_probe=1", "sleep_ms=3000", "refuse=5"], "DevicesNotBound", "intree"),
    ],
)
def test_a_slow_probe_is_judged_by_how_it_ends(guest, parameters, reason, build):
    assert (guest.edu("v1", prelude="", parameters=parameters)["reason"], guest.binding()) == (
        reason,
        ["kt_edu", build],
    )


def test_require_devices_overrides_the_default(guest):
    assert guest.edu("badprobe", requireDevices=False)["reason"] == "Succeeded"
    assert guest.binding() == [] and guest.is_ready()
    assert guest.edu("othermodel")["reason"] == "Succeeded"
    assert guest.edu("badprobe", requireDevices=True)["reason"] == "DevicesNotBound"
    assert guest.edu("v1", requireDevices=True)["reason"] == "Succeeded"


def test_a_rival_owes_the_displaced_drivers_devices_and_not_a_bystanders(guest):
    rival = {"module": "kt_rival", "remove": ["nvme", "kt_edu"]}
    guest.run("modprobe nvme")
    for build, parameters in (("v1", ["refuse=19"]), ("othermodel", [])):
        report = guest.edu(build, parameters=parameters, **rival)
        assert f"has not bound {EDU_ADDRESS}." in report["message"] and guest.binding() == ["kt_edu", "intree"]
    assert (guest.edu("v1", **rival)["reason"], guest.binding()) == ("Succeeded", ["kt_rival", "v1"])
    guest.unload("kt_rival")
    # Any module of the image may take the device.
    assert guest.edu("v1", module="kt_main", order=["kt_main", "kt_rival"])["reason"] == "Succeeded"
    assert guest.is_ready()
    guest.run(UNBIND)
    assert not guest.is_ready()
    guest.unload("kt_main")


def test_an_unbound_device_fails_the_probe_and_the_next_pod_unless_it_was_set_aside_or_has_gone(guest):
    guest.edu("v1")
    guest.run(f"{UNBIND}; dmesg --clear")
    assert not guest.is_ready()
    assert guest.edu("v1")["reason"] == "DevicesNotBound"
    assert "kt_edu" in guest.modules() and guest.history("kt_edu: ") == []

    guest.run(f"modprobe vfio-pci; echo vfio-pci > {DEVICE}/driver_override")
    assert guest.edu("v1")["reason"] == "Succeeded" and guest.is_ready()
    guest.run(f"{PROBE}; echo > {DEVICE}/driver_override")
    assert guest.edu("v2", requireDevices=True)["reason"] == "Succeeded" and guest.is_ready()
    guest.run(UNBIND)
    assert not guest.is_ready()
    guest.run(f"echo 1 > {DEVICE}/remove")
    assert guest.is_ready() and guest.edu("v2")["reason"] == "Succeeded"
    guest.run("echo 1 > /sys/bus/pci/rescan")


def test_the_released_agents_record_is_held_to_what_is_bound_now(guest):
    guest.edu("v1")
    as_released = "r = json.load(open(p)); del r['swap'], r['host_options']; json.dump(r, open(p, 'w'))"
    guest.run(
        "cd /var/lib/kmod-operator; rm -r devices; dmesg --clear; "
        f"python3 -c \"import json; p = 'modules/kt_edu/record.json'; {as_released}\""
    )
    assert guest.edu("v1")["message"].startswith("Adopted") and guest.history("kt_edu: ") == []
    guest.run(UNBIND)
    assert not guest.is_ready()


@pytest.mark.parametrize("moment", ["insertion.insert", "binding.confirm", "record.Record.save"])
def test_an_agent_that_is_killed_forgets_neither_the_devices_nor_the_old_driver(guest, moment):
    """The third is between insmod and the record of it."""
    guest.edu("v1")
    kill = f"""import os; from controller.agent import binding, insertion, record
real = {moment}
def die(first, *rest):
    if real.__name__ == 'save' and not first.loaded: return real(first)
    print('{{}}', flush=True); os._exit(137)
{moment} = die"""
    assert (guest.edu("badprobe", prelude=kill)["exit"], guest.binding()) == (137, [])
    assert (guest.edu("badprobe")["reason"], guest.binding()) == ("DevicesNotBound", ["kt_edu", "v1"])


def test_virtual_functions_go_with_the_old_driver(guest):
    (nvme,) = (guest.kernel.modules / guest.kernel.release).rglob("nvme.ko*")
    guest.run(
        'modprobe nvme; until [ "$(cat /sys/class/nvme/nvme*/state)" = live ]; do :; done; '
        "cd /sys/class/nvme/nvme*/device; echo 0 > sriov_drivers_autoprobe; echo 2 > sriov_numvfs"
    )
    report = guest.edu("v1", files=[nvme], module="nvme", remove=["nvme"])
    assert report["message"] == "Loaded nvme. It answers for 1 device(s)." and guest.is_ready()
    guest.unload("nvme")


def test_a_load_by_kmm_is_proved_only_for_the_images_build_with_its_devices(guest):
    assert EDU_ADDRESS in guest.agent("check", {"note": "kt-edu", "remove": []})["message"]
    report = guest.prove("v1")
    assert report["reason"] == "WrongModule" and "host's own" in report["message"]
    guest.run("rmmod kt_edu")
    report = guest.prove("v1")
    assert report["reason"] == "WrongModule" and "not loaded" in report["message"]
    guest.as_kmm_loads("badprobe")
    assert [guest.prove(build)["reason"] for build in ("v1", "badprobe")] == ["UnknownBuild", "DevicesNotBound"]

    guest.as_kmm_loads("v1")
    guest.history()
    assert guest.prove("v1", digest="same", parameters=["unknown=1"])["reason"] == "Succeeded"
    assert guest.prove("v2", digest="same")["reason"] == "Succeeded" and guest.is_ready()
    assert guest.unload("kt_edu")["message"] == "Unloaded nothing."
    assert (guest.history("kt_edu: "), guest.binding()) == ([], ["kt_edu", "v1"])

    # A load that was never proved still hands on its devices, when the operator asks whether it may go.
    guest.agent("check", {"unload": "kt_edu"})
    guest.as_kmm_loads("badprobe")
    assert guest.prove("badprobe")["reason"] == "DevicesNotBound"


def test_devices_are_remembered_across_a_reboot_and_an_oops_is_a_failure(guest):
    guest.prove("intree")
    guest.reboot()
    assert guest.edu("badprobe")["reason"] == "DevicesNotBound" and "kt_edu" not in guest.modules()

    guest.run("modprobe kt_edu")
    report = guest.edu("v1", parameters=["crash=1"])
    assert report["reason"] == "KernelOops" and "kernel BUG at" in report["message"] and "NOT" in report["message"]
    assert [guest.rerun()["reason"], guest.edu("v2")["reason"], guest.prove("v1")["reason"]] == ["KernelOops"] * 3


def test_an_oops_in_a_probe_that_the_agent_waits_for_is_reported_and_nothing_hangs_on_it(machine):
    machine.reboot()
    machine.run("modprobe kt_edu")
    report = machine.edu("v1", prelude="", parameters=["defer_ms=500", "sleep_ms=5000", "crash=1"])
    assert report["reason"] == "KernelOops" and "kernel BUG at" in report["message"] and "NOT" in report["message"]
    later = [machine.rerun(), machine.edu("v2"), machine.unload("kt_edu")]
    assert [each["reason"] for each in later] == ["KernelOops"] * 3
    machine.reboot()
    assert (machine.edu("v2")["reason"], machine.binding()) == ("Succeeded", ["kt_edu", "v2"])
