"""A whole driver on a real node: soft-RoCE, with Debian's rdma-core as its userspace and a daemon that holds it.

The tests are one story, and run in order.
"""

import json

import pytest

from api import kinds, labels
from controller.objects.manifests import manifest
from hack.lab.lab import NAMESPACE
from hack.vm import images
from hack.vm.kernels import IMAGE_BUILD_ID, kernel
from hack.vm.prepare import roce_store
from tests.kernel.real_node import NODE, driver, fleet_on, start_cluster, until

# It waits for the device, as a fabric's monitor does, and then keeps it open.
DAEMON = """[Service]
ExecStart=/bin/sh -c 'until [ -e /dev/infiniband/uverbs0 ]; do sleep 2; done; exec sleep 1d < /dev/infiniband/uverbs0'
"""
ADD_LINK = "[ -e /sys/class/infiniband/rxe0 ] || rdma link add rxe0 type rxe netdev enp0s3"
SETTINGS = {
    "moduleName": images.RXE,
    "postLoad": {"command": ["sh", "-c", ADD_LINK]},
    "preUnload": {"command": ["sh", "-c", "ls /sys/class/infiniband > /run/seen-by-pre-unload"]},
    "hostServices": ["monitor.service"],
}
PING_PONG = "ibv_rc_pingpong -d rxe0 -g 1 -n 20 -e"
TRAFFIC = f"{PING_PONG} & until {PING_PONG} 10.0.2.15 > /dev/termination-log; do sleep 1; done; wait $!"


def container(*command, **fields):
    privileged = {"securityContext": {"privileged": True}}
    return {"name": "c", "image": images.RDMA_CORE, "command": [*command], **privileged, **fields}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("node"), roce_store()) as cluster:
        (cluster.guest.shared / "monitor.service").write_text(DAEMON)
        cluster.guest.run("cp /shared/monitor.service /etc/systemd/system")
        cluster.guest.run("systemctl add-wants multi-user.target monitor.service; systemctl start monitor; sync")
        yield fleet_on(cluster, "DaemonSet")


def serves(fleet, *, from_the_image):
    boot = fleet.guest.run("cat /proc/sys/kernel/random/boot_id")

    def is_ready():
        state = json.loads(fleet.node(NODE)["metadata"].get("annotations", {}).get(fleet.names.state, "{}"))
        return state.get("boot") == boot and fleet.condition("Ready").get("status") == "True"

    until(fleet, is_ready, "the node to serve")
    build_id = fleet.guest.run(f"tail -c 20 /sys/module/{images.RXE}/notes/.note.gnu.build-id | tr -cd '[:print:]'")
    assert (build_id == IMAGE_BUILD_ID) == from_the_image
    until(fleet, lambda: fleet.guest.run(f"cat /sys/module/{images.RXE}/refcnt") != "0", "the daemon to hold it")


def passes_traffic(fleet, name):
    spec = {"nodeName": NODE.name, "hostNetwork": True, "restartPolicy": "Never", "automountServiceAccountToken": False}
    pod = manifest(kinds.POD, name, "default", spec=spec | {"containers": [container("sh", "-c", TRAFFIC)]})
    fleet.client.create(pod)

    def ended():
        statuses = fleet.get(kinds.POD, name, "default")["status"].get("containerStatuses", ())
        return statuses and statuses[0]["state"].get("terminated")

    end = until(fleet, ended, "the traffic")
    assert end["exitCode"] == 0 and "163840 bytes in" in end["message"], end


def daemon_pid(fleet):
    return int(fleet.guest.run("systemctl show --value --property=MainPID monitor"))


def test_post_load_adds_the_link_and_a_pod_passes_traffic(fleet):
    probe = {"exec": {"command": ["ibv_devinfo", "-d", "rxe0"]}, "timeoutSeconds": 60}
    libraries = container("sleep", "infinity", readinessProbe=probe)
    pod = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "containers": [libraries]}
    userspace = {"name": "rdma-core", "role": "Driver", "template": {"spec": pod}}
    fleet.apply(SETTINGS | {"source": "Host", "image": ""}, operands=[userspace])
    serves(fleet, from_the_image=False)
    passes_traffic(fleet, "installed")


def test_an_upgrade_stops_the_daemon_and_starts_it_again(fleet):
    before = daemon_pid(fleet)
    fleet.edit({"source": "Image"} | driver(images.RXE))
    serves(fleet, from_the_image=True)
    assert daemon_pid(fleet) not in (0, before) and fleet.guest.run("cat /run/seen-by-pre-unload") == "rxe0"
    passes_traffic(fleet, "upgraded")


def test_after_a_reboot_post_load_runs_again(fleet):
    fleet.guest.reboot(kernel("6.12"))
    # The operator's only replica went down with the node.
    fleet.client.delete(kinds.LEASE.path(NAMESPACE, labels.OPERATOR))
    serves(fleet, from_the_image=True)
    passes_traffic(fleet, "rebooted")
