"""The controller as a process: election, probes, logs, signals, tokens and rights."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from api import kinds, labels
from controller.install import monitoring
from controller.kube.client import ApiError, Client, path_of
from controller.objects.manifests import manifest
from controller.operands.intel import images
from hack.generate.dashboard import dashboard
from hack.lab.lab import NAMESPACE
from hack.lab.process import wait_for
from hack.lab.proxy import Fault
from tests.fleet import FLATCAR, image, metric, metrics

LEASE = kinds.LEASE.path(NAMESPACE, labels.OPERATOR)
ELECT = ("--leader-elect", "--lease-seconds=6")


def leads(operator):
    return metric(operator, "kmod_operator_leader") == 1


def test_nothing_is_decided_before_the_caches_are_synced_and_sigterm_is_clean(idle_lab, proxy, fleets):
    fleet = fleets(idle_lab, "DaemonSet")
    fleet.add()
    fleet.apply({}, resourceRegistration="dp")
    proxy.rule = lambda request: Fault(503) if request.path.startswith("/api/v1/nodes?") else None
    operator = idle_lab.start_operator(*ELECT, server=proxy.url, environment={images.DEVICE_PLUGIN: "mirror/plugin:1"})
    wait_for(lambda: sum(request.path.startswith("/api/v1/nodes?") for request in proxy.requests) > 2)
    assert (operator.probe("/healthz"), operator.probe("/readyz")) == (200, 503)
    assert not fleet.objects(kinds.DAEMON_SET)
    proxy.rule = lambda request: None
    fleet.wait_ready()
    assert operator.probe("/readyz") == 200 and "mirror/plugin:1" in str(fleet.objects(kinds.DAEMON_SET))
    assert operator.stop(signal.SIGTERM) == 0
    assert not idle_lab.client.get(LEASE)["spec"]["holderIdentity"]
    lines = [json.loads(line) for line in operator.log.read_text().splitlines()]
    assert (lines[0]["message"], lines[-1]["message"]) == ("started", "stopped")


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_standby_takes_over_and_there_are_never_two_writers(idle_lab, proxy, fleets, fate):
    idle_lab.client.delete(LEASE)
    leader = idle_lab.start_operator(*ELECT, server=proxy.url)
    still, moving = fleets(idle_lab, "KMM"), fleets(idle_lab, "DaemonSet")
    still.start(1)
    standby = idle_lab.start_operator(*ELECT)
    moving.start(2)
    assert wait_for(lambda: standby.probe("/readyz")) == 200 and not leads(standby)
    moving.edit({"image": image("v2")})
    moving.wait(lambda: moving.dropped)
    leader.child.send_signal(fate)
    records = []
    wait_for(lambda: records.append(idle_lab.client.get(LEASE)["spec"]) or records[-1]["leaseTransitions"])
    held = datetime.fromisoformat(records[-1]["acquireTime"]) - datetime.fromisoformat(records[-2]["renewTime"])
    assert held.total_seconds() >= 6
    seen = len(proxy.requests)
    leader.child.send_signal(signal.SIGCONT)
    moving.wait_ready()
    assert leader.child.wait(30) != 0 and leads(standby)
    assert [
        request for request in proxy.requests[seen:] if request.method != "GET" and "/leases" not in request.path
    ] == []
    assert moving.journals() == [["load v1", "unload v1", "load v2"]] * 2
    assert (still.dropped, moving.most_tainted) == ([], 1)


def test_a_write_is_not_made_by_a_leader_that_loses_its_lease_while_it_connects(idle_lab):
    client, leads_now = idle_lab.client.sibling(), iter([True, False])
    client.may_write = leads_now.__next__
    late = manifest(kinds.CONFIG_MAP, "late", NAMESPACE)
    with pytest.raises(ApiError, match="not the leader"):
        client.create(late)
    # This would be refused if the first had been made.
    idle_lab.client.delete(path_of(late), idle_lab.client.create(late)["metadata"]["uid"])


def test_deleting_the_lease_does_not_make_a_second_leader(idle_lab, proxy):
    idle_lab.client.delete(LEASE)
    leader = idle_lab.start_operator(*ELECT)
    holder = wait_for(lambda: idle_lab.client.get(LEASE))["spec"]["holderIdentity"]
    standby = idle_lab.start_operator(*ELECT, server=proxy.url)
    wait_for(lambda: sum(request.path == LEASE for request in proxy.requests) > 1, "the standby to see the Lease")
    for _ in range(3):
        renewed = idle_lab.client.get(LEASE)["spec"]
        wait_for(lambda renewed=renewed: idle_lab.client.get(LEASE)["spec"] != renewed)
        idle_lab.client.delete(LEASE)
        assert wait_for(lambda: idle_lab.client.get(LEASE))["spec"]["holderIdentity"] == holder
    assert leads(leader) and not leads(standby)


@pytest.mark.parametrize("meanwhile", ["released", "deleted"])
def test_a_leader_that_cannot_renew_writes_nothing_and_exits_if_another_may_have_led(
    idle_lab, proxy, fleets, meanwhile
):
    idle_lab.client.delete(LEASE)
    leader, fleet = idle_lab.start_operator(*ELECT, server=proxy.url), fleets(idle_lab, "DaemonSet")
    fleet.start(1)
    proxy.rule = lambda request: Fault(503) if "/leases" in request.path else None
    wait_for(lambda: not leads(leader))
    seen, errors = len(proxy.requests), metric(leader, "kmod_operator_reconciles_total", result="error")
    fleet.edit({"image": image("v2")})
    wait_for(lambda: metric(leader, "kmod_operator_reconciles_total", result="error") > errors)
    if meanwhile == "deleted":
        idle_lab.client.delete(LEASE)
    else:
        idle_lab.client.patch(LEASE, {"spec": {"holderIdentity": ""}})
    proxy.rule = lambda request: None
    assert leader.child.wait(30) == 1
    assert {request.method for request in proxy.requests[seen:]} == {"GET"}


def test_deletes_that_race_give_nothing_that_a_cache_cannot_take(shared_lab):
    client, replies = shared_lab.client, []
    pod = manifest(
        kinds.POD, "raced", "default", spec={"schedulerName": "none", "containers": [{"name": "a", "image": "a"}]}
    )
    with ThreadPoolExecutor(4) as pool:
        for _ in range(30):
            replies += filter(None, pool.map(client.delete, [path_of(client.create(pod))] * 4))
    assert replies and all(reply["metadata"]["resourceVersion"] for reply in replies)


def test_the_operator_can_read_no_secret_and_change_no_workload(shared_lab):
    client = Client.from_kubeconfig(
        str(shared_lab.write_kubeconfig("operator", shared_lab.token(NAMESPACE, labels.OPERATOR)))
    )
    for method, path in (
        ("GET", f"/api/v1/namespaces/{NAMESPACE}/secrets"),
        ("GET", kinds.CONFIG_MAP.path("default")),
        ("DELETE", kinds.POD.path("default", "x")),
        ("DELETE", kinds.NODE.path(name="x")),
        ("DELETE", kinds.DAEMON_SET.path("kube-system", "x")),
    ):
        with pytest.raises(ApiError, match="forbidden"):
            client.request(method, path)


def test_alerts_and_dashboard_use_only_metrics_that_exist_and_none_names_a_node(daemon_set_fleet, fleets):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1, {"kernelMappings": [{"regexp": "generic"}]})
    fleet.add(1, FLATCAR), fleet.workload(node), fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    operator = fleet.lab.operators[0]
    wait_for(lambda: metric(operator, "kmod_operator_nodes", policy=fleet.name, state="changing"))
    assert metric(operator, "kmod_operator_node_problems", policy=fleet.name, reason="NoKernelMapping") == 1
    waiting = fleets(fleet.lab, "DaemonSet")
    waiting.add(1)
    waiting.apply(resourceRegistration="dp", dp={"plugin": image("missing")})
    wait_for(lambda: metric(operator, "kmod_operator_nodes_awaiting_operands", policy=waiting.name))
    samples = metrics(operator)
    queries = [alert.expression for alert in monitoring.ALERTS] + [
        p["targets"][0]["expr"] for p in dashboard()["panels"]
    ]
    assert set(re.findall(r"kmod_operator_\w+", " ".join(queries))) <= {sample.name for sample in samples}
    assert not any(node.name in sample.labels.values() for sample in samples)
