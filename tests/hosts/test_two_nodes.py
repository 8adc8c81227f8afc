"""Two ordinary hosts whose only link is an e1000e, under the real node lifecycle controller.

The operator runs on them, in its two pods, and the policies have the default settings. The tests are one story, and
run in order.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from api import kinds, labels
from hack.lab.lab import NAMESPACE, Lab
from hack.lab.process import wait_for
from hack.vm import images, nic
from hack.vm.guest import Rebooted
from hack.vm.kernels import kernel
from hack.vm.node import RealNode
from hack.vm.prepare import hosts_store
from tests.fleet import Fleet
from tests.kernel.real_node import CONTROLLERS, driver, install_operator

# As flannel would, once the link is there.
TUNNEL = """cat > /etc/systemd/system/tunnel.service <<END
[Unit]
After=lab-containerd.service
[Service]
ExecStart=ip link add flannel.1 type vxlan id 1 dev enp0s3 dstport 8472
END
systemctl add-wants multi-user.target tunnel.service; systemctl start tunnel"""
RESOURCE = "example.com/kt"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        lab = stack.enter_context(Lab(controllers=f"{CONTROLLERS},nodelifecycle,taint-eviction-controller"))
        store, folders = hosts_store(), {name: tmp_path_factory.mktemp(name) for name in ("one", "two")}

        def start(name):
            node = RealNode(folders[name], lab, kernel("6.12"), store, {}, name)
            stack.callback(node.stop)
            return node

        fleet = Fleet(lab, soak=None)
        with ThreadPoolExecutor() as pool:
            fleet.hosts = list(pool.map(start, folders))
        for host in fleet.hosts:
            pool_labels = {"pool": fleet.pool, "fleet": fleet.pool}
            until(fleet, lambda host=host, new=pool_labels: fleet.patch_node(host, new) or is_up(fleet, host), "a node")
        install_operator(lab, {"KMOD_LEASE_SECONDS": "60"})
        yield fleet


def until(fleet, condition, what):
    try:
        return wait_for(condition, what, 900, every=1)
    except TimeoutError:
        listing = fleet.lab.kubectl("get", "nodes,pods,events", "-A", "-o", "wide").stdout[-6000:]
        consoles = [host.console[-1500:] for host in fleet.hosts]
        policies = fleet.lab.kubectl("get", "clusterpolicy", "-o", "jsonpath={..status}").stdout
        pytest.exit("\n".join([f"the story cannot go on without {what}", policies, listing, *consoles]), 1)


def ask(host, script):
    """For a host that is up, and may have booted since it was last asked."""
    while True:
        with suppress(Rebooted):
            return host.run(script)


def builds(fleet):
    return [ask(host, "cat /sys/module/e1000e/parameters/build 2> /dev/null || echo intree") for host in fleet.hosts]


def boots(fleet):
    return [ask(host, "cat /proc/sys/kernel/random/boot_id") for host in fleet.hosts]


def loads(host):
    """Changes with each load of the NIC's driver."""
    return ask(host, "cat /proc/sys/kernel/random/boot_id; stat -c %i /sys/module/e1000e")


def is_up(fleet, host):
    return any(c["type"] == "Ready" and c["status"] == "True" for c in fleet.node(host)["status"]["conditions"])


def state(fleet, host):
    return json.loads(fleet.node(host)["metadata"]["annotations"][fleet.names.state])


def keeps_its_build(fleet, host):
    """Its state has a mark in "kept" as soon as the pod is made, and the build's digest once that has succeeded."""
    found = state(fleet, host)
    return found.get("kept") == found["driver"]


def roll_out(fleet, build, **settings):
    fleet.apply(driver(build) | {"moduleName": nic.MODULE} | settings)
    until(fleet, lambda: fleet.condition("Ready")["status"] == "True", f"build {build}")
    assert builds(fleet) == [build] * 2 and fleet.status()["kmmStatus"] == "2/2" and fleet.most_tainted == 1


def try_out(fleet, build):
    """Returns the canary and the other host, once the build has failed."""
    fleet.edit(driver(build))
    canary = until(fleet, lambda: next(filter(fleet.taints, fleet.hosts), None), "a canary")
    until(fleet, lambda: fleet.condition("Stalled"), f"build {build} to fail")
    return canary, next(host for host in fleet.hosts if host is not canary)


def is_rolled_back(fleet):
    is_at_rest = all(not fleet.taints(host) and "change" not in state(fleet, host) for host in fleet.hosts)
    return is_at_rest and fleet.status()["kmmStatus"] == "2/2" and not fleet.condition("Reconciling")


def test_debians_own_driver_is_installed_and_upgraded_one_node_at_a_time(fleet):
    assert builds(fleet) == ["intree"] * 2
    before = boots(fleet)
    roll_out(fleet, "nic1")
    roll_out(fleet, "nic2")
    assert boots(fleet) == before and len(fleet.tainted_sets) == 4


@pytest.mark.parametrize(("build", "panics"), [("drops", False), ("oopses", True)])
def test_a_bad_build_costs_one_node_which_comes_back_with_nobodys_help(fleet, build, panics):
    before = {host: (loads(host), host.console.count("Kernel panic")) for host in fleet.hosts}
    canary, other = try_out(fleet, build)
    until(fleet, lambda: is_rolled_back(fleet), "the node to come back")
    assert builds(fleet) == ["nic2"] * 2 and loads(other) == before[other][0] and fleet.most_tainted == 1
    assert canary.console.count("Kernel panic") - before[canary][1] in ((1, 2) if panics else (0,))


def test_a_build_that_hangs_costs_one_node(fleet):
    before = {host: loads(host) for host in fleet.hosts}
    canary, other = try_out(fleet, "hangs")
    assert fleet.condition("Stalled")["reason"] == "NodeLost" and not is_up(fleet, canary)
    canary.cut_power()
    until(fleet, lambda: is_rolled_back(fleet), "the node to come back")
    assert builds(fleet) == ["nic2"] * 2 and loads(other) == before[other] and fleet.most_tainted == 1


def test_with_load_at_boot_a_node_that_boots_while_the_api_server_is_stopped_has_our_build(fleet):
    before, host = [loads(each) for each in fleet.hosts], fleet.hosts[0]
    roll_out(fleet, "nic2", loadAtBoot=True)
    until(fleet, lambda: all(keeps_its_build(fleet, each) for each in fleet.hosts), "the build to be kept")
    assert [loads(each) for each in fleet.hosts] == before

    (server := fleet.lab.processes["kube-apiserver"]).stop()
    host.boot_by("systemctl reboot")
    assert builds(fleet) == ["nic2"] * 2
    loaded, boot = loads(host), boots(fleet)[0]
    server.start()
    fleet.lab.wait_until_ready()
    until(fleet, lambda: state(fleet, host)["boot"] == boot and fleet.is_ready(host), "the agent to adopt it")
    assert loads(host) == loaded


def test_a_live_swap_under_a_tunnel_is_refused_and_reboots_then_run_to_their_end(fleet):
    for host in fleet.hosts:
        ask(host, TUNNEL)
    before, taints = boots(fleet), len(fleet.tainted_sets)
    fleet.edit(driver("nic1"))
    assert "flannel.1" in until(fleet, lambda: fleet.condition("Stalled"), "the refusal")["message"]
    assert len(fleet.tainted_sets) == taints

    roll_out(fleet, "nic1", loadAtBoot=True, upgradePolicy={"strategy": "Reboot"})
    assert set(boots(fleet)).isdisjoint(before)
    for host in fleet.hosts:
        assert "flannel.1" in host.run("ip link")
        assert "e1000e: loaded a new build" in host.run("journalctl -u kmod-operator-boot")


def test_a_deletion_leaves_the_hosts_as_they_were(fleet):
    for host in fleet.hosts:
        host.run("ip link delete flannel.1; rm /etc/systemd/system/*/tunnel.service")
    fleet.set_upgrade(strategy="Live")
    fleet.delete()
    until(fleet, lambda: not fleet.client.get(fleet.path), "the policy to go")
    assert builds(fleet) == ["intree"] * 2
    for host in fleet.hosts:
        assert host.run("ls -A /var/lib/kmod-operator; find /etc/systemd -name '*kmod-operator*'") == ""
        assert not any(labels.PREFIX in key for key in fleet.labels(host))


def test_a_pod_that_has_a_device_is_drained_for_a_new_driver_and_verify_gets_the_device(fleet):
    host, sockets = fleet.hosts[0], "/var/lib/kubelet/device-plugins"
    fleet.patch_node(fleet.hosts[1], {"pool": None})
    plugin = {"name": "plugin", "image": images.DEVICE_PLUGIN, "volumeMounts": [{"name": "s", "mountPath": sockets}]}
    template = {"spec": {"containers": [plugin], "volumes": [{"name": "s", "hostPath": {"path": sockets}}]}}
    operands = [{"name": "plugin", "resources": [RESOURCE], "template": template}]
    device = {"image": images.PAUSE, "resources": {"limits": {RESOURCE: "1"}}}
    fleet.apply(driver("v1") | {"moduleName": "kt_main"}, operands=operands)
    until(fleet, lambda: fleet.condition("Ready")["status"] == "True", "the driver and its plugin")

    job = device | {"name": "job", "command": ["/bin/sh", "-c", "exec 3<> /dev/kt; sleep 100000"]}
    pod = {"metadata": {"labels": {"app": "job"}}, "spec": {"containers": [job], "terminationGracePeriodSeconds": 1}}
    spec = {"selector": {"matchLabels": {"app": "job"}}, "template": pod}
    workload = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "job"}, "spec": spec}
    fleet.create(workload, "/apis/apps/v1/namespaces/default/replicasets")

    def holder():
        running = fleet.client.items(kinds.POD.path("default"), fieldSelector="status.phase=Running")
        return host.run("cat /sys/module/kt_main/refcnt") == "1" and [each["metadata"]["uid"] for each in running]

    first = until(fleet, holder, "a pod to hold the device")
    test = 'exec 3<> /dev/kt; read build < /sys/module/kt_main/parameters/build; [ "$build" = v2 ]'
    fleet.edit(driver("v2") | {"upgradePolicy": {"verify": device | {"command": ["/bin/sh", "-c", test]}}})
    until(fleet, lambda: fleet.condition("Ready")["status"] == "True", "the new driver")
    assert host.parameter("build") == "v2" and until(fleet, holder, "the pod's successor") != first
    started = fleet.client.items(kinds.EVENT.path(NAMESPACE), fieldSelector="reason=Started")
    assert any("-verify-" in each["involvedObject"]["name"] for each in started)
