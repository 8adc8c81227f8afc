"""The whole path: the operator runs from its image and shipped manifests, on a guest with containerd and a kubelet.

The tests are one story, and run in order.
"""

import json

import pytest

from api import kinds, labels
from controller.objects.manifests import manifest
from hack.lab.lab import NAMESPACE
from hack.vm.kernels import kernel
from tests.kernel.real_node import NODE, driver, fleet_on, until


@pytest.fixture(scope="module")
def fleet(cluster):
    return fleet_on(cluster, "DaemonSet")


def runs(fleet, build):
    boot = fleet.guest.run("cat /proc/sys/kernel/random/boot_id")

    def proven():
        state = json.loads(fleet.node(NODE)["metadata"]["annotations"][fleet.names.state])
        return state["boot"] == boot and fleet.condition("Ready")["status"] == "True"

    until(fleet, lambda: proven() and fleet.guest.parameter("build") == build, f"build {build}")
    assert (fleet.status()["kmmStatus"], fleet.guest.parameter("content")) == ("1/1", build)


def history(fleet):
    lines = fleet.guest.run("dmesg --read-clear --notime").splitlines()
    return [line.removeprefix("kt: ") for line in lines if line.startswith("kt: ") and " main " in line]


def loader_pod(fleet):
    """The node's one loader pod, if it is ready. An old one and its successor are there together for a moment."""
    found = fleet.pods(NODE, "-driver-")
    return found[0] if len(found) == 1 and found[0]["status"]["containerStatuses"][0]["ready"] else None


def is_watched(fleet):
    return any(pod["status"]["containerStatuses"][0]["ready"] for pod in fleet.pods(NODE, "-proof-"))


def test_a_policy_loads_the_module_and_kvm(fleet):
    settings = {"moduleName": "kt_main", "firmwarePath": "/firmware", "parameters": ["firmware=kt/a.bin"]}
    assert history(fleet)[-1] == "load main intree"
    fleet.apply(driver("v1") | settings, virtualization={"kvm": True})
    runs(fleet, "v1")
    assert history(fleet) == ["unload main intree", "load main v1"]
    assert (fleet.status()["kvmStatus"], fleet.labels(NODE)[labels.KVM]) == ("1/1", "true")
    fleet.edit(virtualization=None)
    users = fleet.guest.run("for p in $(grep -ls leader-elec[t] /proc/[0-9]*/cmdline); do stat -c %u ${p%/*}; done")
    assert users == "65532"


def test_the_idle_pod_is_small_and_holds_no_privilege(fleet):
    uid = until(fleet, lambda: loader_pod(fleet), "a ready pod")["metadata"]["uid"]
    group = f"/sys/fs/cgroup/kubepods/burstable/pod{uid}"
    memory = dict(line.split() for line in fleet.guest.run(f"cat {group}/memory.stat").splitlines())
    held = int(memory["anon"]) + int(memory["shmem"]) + int(memory["kernel"]) - int(memory["slab_reclaimable"])
    print(f"the idle pod holds {held / 2**20:.1f} MiB")
    assert held < 5 * 2**20
    sleeper = fleet.guest.run(
        f"for p in $(cat {group}/*/cgroup.procs); "
        "do grep -qs infinity /proc/$p/cmdline && grep CapEff /proc/$p/status; done; true"
    )
    assert set(sleeper.split()) == {"CapEff:", "0" * 16}


def test_killing_the_loader_pod_reloads_nothing(fleet):
    old = loader_pod(fleet)["metadata"]
    fleet.client.delete(kinds.POD.path(NAMESPACE, old["name"]))
    pod = until(fleet, lambda: (p := loader_pod(fleet)) and p["metadata"]["uid"] != old["uid"] and p, "a new pod")
    assert "Adopted" in pod["status"]["initContainerStatuses"][-1]["state"]["terminated"]["message"]
    assert (history(fleet), fleet.dropped) == ([], [])


def test_rmmod_by_hand_drops_readiness_and_heals(fleet):
    fleet.guest.run("rmmod kt_main")
    until(fleet, lambda: fleet.dropped, "readiness to drop")
    runs(fleet, "v1")
    assert history(fleet) == ["unload main v1", "load main v1"]


def test_an_upgrade_and_then_a_bad_one_that_rolls_back(fleet):
    fleet.edit(driver("v2"))
    runs(fleet, "v2")
    assert history(fleet) == ["unload main v1", "load main v2"]
    fleet.edit(driver("nosymbol"))
    stalled = until(fleet, lambda: not fleet.condition("Reconciling") and fleet.condition("Stalled"), "a rollback")
    assert "Unknown symbol kt_missing_value" in stalled["message"]
    assert (fleet.status()["kmmStatus"], fleet.guest.parameter("build"), fleet.taints(NODE)) == ("1/1", "v2", [])
    fleet.edit(driver("v2"))


def boot_again(fleet, series="6.12"):
    """The operator's only replica goes down with the node."""
    fleet.guest.reboot(kernel(series))
    fleet.client.delete(kinds.LEASE.path(NAMESPACE, labels.OPERATOR))


def test_on_next_boot_the_old_driver_is_never_loaded_again(fleet):
    runs(fleet, "v2")
    history(fleet)
    fleet.edit(driver("v1") | {"upgradePolicy": {"strategy": "OnNextBoot"}})
    until(fleet, lambda: fleet.condition("Reconciling").get("reason") == "AwaitingReboot", "the wait")
    until(fleet, lambda: not fleet.pods(NODE, "-driver-") and is_watched(fleet), "a pod that only looks")
    assert (fleet.is_ready(NODE), history(fleet)) == (True, [])
    boot_again(fleet)
    runs(fleet, "v1")
    assert history(fleet) == ["load main intree", "unload main intree", "load main v1"]


def test_after_a_reboot_that_kernels_own_image_loads(fleet):
    fleet.edit(driver("v2"))
    boot_again(fleet, "6.1")
    runs(fleet, "v2")
    assert history(fleet) == ["load main intree", "unload main intree", "load main v2"]
    assert fleet.status()["kernelModule"]["kernels"][0]["kernel"] == kernel("6.1").release


def test_deleting_the_policy_leaves_the_host_as_it_was(fleet):
    fleet.delete()
    until(fleet, lambda: not fleet.client.get(fleet.path), "the policy to go")
    assert history(fleet) == ["unload main v2", "load main intree"]
    assert fleet.guest.run("ls -A /var/lib/kmod-operator; cat /sys/module/firmware_class/parameters/path") == ""
    assert not any(labels.PREFIX in key for key in fleet.labels(NODE))


def test_the_nodes_own_modules_get_their_text_and_a_blacklist_with_no_image(fleet):
    text, file = "$(PATH) $$ o2ib0(ib0)", "/etc/modprobe.d/kmod-operator-kt_main.conf"
    own = {"source": "Host", "image": "", "moduleName": "kt_main", "inTreeModulesToRemove": ["kt_main"]}
    settings = {"parameters": [f"content={text}"], "modules": [{"name": "kt-dash"}], "blacklist": ["kt_rival"]}
    fleet.apply(own | settings | {"hostNetwork": True})
    until(fleet, lambda: fleet.condition("Ready")["status"] == "True", "the node's own modules")
    assert fleet.guest.parameter("content") == text and "kt_dash" in fleet.guest.modules()
    assert fleet.guest.run(f"tail -1 {file}") == "blacklist kt_rival"
    fleet.delete()
    until(fleet, lambda: not fleet.client.get(fleet.path), "the policy to go")
    assert fleet.guest.parameter("content") == "" and "kt_dash" not in fleet.guest.modules()
    assert fleet.guest.attempt(f"ls {file}")[0] != 0


def test_a_driver_that_pins_the_one_beneath_steps_aside_while_that_changes(fleet):
    """The kernel refuses to unload nvme_core under nvme_tcp."""

    def both_run(timeout):
        conditions = fleet.client.get(upper).get("status", {}).get("conditions", ())
        is_ready = fleet.condition("Ready")["status"] == "True" and [each["status"] for each in conditions] == ["True"]
        return is_ready and fleet.guest.parameter("io_timeout", "nvme_core") == timeout

    own = {"source": "Host", "upgradePolicy": {"soak": "0s"}}
    tcp = own | {"moduleName": "nvme-tcp", "parameters": ["so_priority=1"]}
    fleet.client.create(manifest(kinds.POLICY, "tcp", spec={"dependsOn": [fleet.name], "kernelModule": tcp}))
    upper = kinds.POLICY.path(name="tcp")
    fleet.apply(own | {"image": "", "moduleName": "nvme-core", "parameters": ["io_timeout=77"]})
    until(fleet, lambda: both_run("77"), "both drivers")
    fleet.edit({"parameters": ["io_timeout=88"]})
    until(fleet, lambda: both_run("88"), "the new parameter")
    assert fleet.guest.parameter("so_priority", "nvme_tcp") == "1" and fleet.taints(NODE) == []
    fleet.delete()
    fleet.client.delete(upper)
    until(fleet, lambda: not fleet.client.get(fleet.path) and not fleet.client.get(upper), "both policies to go")
    assert [name for name in fleet.guest.modules() if name.startswith("nvme")] == []
