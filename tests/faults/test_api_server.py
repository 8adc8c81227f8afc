"""An API server that misbehaves."""

import itertools
import json
import re
import signal
import subprocess
import time

import pytest
from kubernetes.config.incluster_config import InClusterConfigLoader

from api import kinds, labels
from controller.kube.client import ApiError, Client
from controller.objects.manifests import manifest
from controller.reconcile.writer import NODE_WRITES_A_PASS
from hack.lab import crds
from hack.lab.lab import NAMESPACE, Lab
from hack.lab.process import free_port, wait_for
from hack.lab.proxy import Fault, Proxy
from tests.faults.trial import Trial
from tests.fleet import image, metric

GONE = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old resource version"}}


def every(n, fault, wanted=lambda request: True):
    turns = itertools.count()
    return lambda request: fault if wanted(request) and next(turns) % n == 0 else None


def first(n, fault, wanted):
    faults = iter([fault] * n)
    return lambda request: next(faults, None) if wanted(request) else None


def is_write(request):
    return request.method != "GET"


def test_broken_watches(idle_lab, proxy, fleets):
    idle_lab.start_operator("--watch-seconds=2", server=proxy.url)
    trial = Trial(idle_lab, fleets)
    for fault in (
        proxy.silence_watches,
        lambda: proxy.end_watches(b'{"type":"MODIFIED","object":{"kind":"No'),
        lambda: proxy.end_watches(json.dumps(GONE).encode() + b"\n"),
    ):
        trial.begin()
        fault()
        trial.finish()


def test_refusals_slow_and_lost_replies(idle_lab, proxy, fleets):
    operator = idle_lab.start_operator(server=proxy.url)
    trial = Trial(idle_lab, fleets)
    faults = itertools.cycle(
        [Fault(500), Fault(delay=0.2), Fault(503), Fault(lose_reply=True), Fault(429, retry_after=1)]
    )
    turns = itertools.count()
    for rule in (
        every(2, Fault(409), is_write),
        lambda request: next(faults) if not request.watch and next(turns) % 5 == 0 else None,
    ):
        proxy.rule = rule
        trial.begin()
        trial.finish()
    proxy.rule = lambda request: None
    assert all(metric(operator, "kmod_operator_api_requests_total", code=code) for code in ("0", "409", "429", "500"))


def test_a_write_that_arrives_after_its_timeout(idle_lab, proxy, fleets):
    operator = idle_lab.start_operator(server=proxy.url)
    trial = Trial(idle_lab, fleets)
    trial.begin()
    proxy.rule = first(1, Fault(delay=16), lambda request: is_write(request) and "/nodes/" in request.path)
    trial.finish()
    assert metric(operator, "kmod_operator_api_requests_total", method="PATCH", code="0") == 1


def test_retry_after_is_honoured_a_bounded_number_of_times(idle_lab, proxy):
    client, times = Client.from_kubeconfig(str(idle_lab.write_kubeconfig("throttled", "any", proxy.url))), []
    proxy.rule = lambda request: times.append(time.monotonic()) or Fault(429, retry_after=1)
    with pytest.raises(ApiError, match="injected 429"):
        client.get(kinds.NODE.path())
    assert [later - earlier >= 1 for earlier, later in itertools.pairwise(times)] == [True, True]


def test_a_module_that_is_refused_a_few_times_does_not_put_new_nodes_on_the_daemon_sets(idle_lab, proxy, fleets):
    proxy.rule = first(4, Fault(503), lambda request: is_write(request) and "/modules/" in request.path)
    idle_lab.start_operator(server=proxy.url)
    fleet = fleets(idle_lab)
    fleet.start(2)
    assert (fleet.status()["kernelModule"]["loader"], fleet.journals()) == ("KMM", [["load v1"]] * 2)


def test_a_node_whose_pods_cannot_be_read_waits_alone_and_status_says_why(idle_lab, proxy, fleets):
    idle_lab.start_operator(server=proxy.url)
    fleet = fleets(idle_lab, "DaemonSet")
    unreadable, _ = fleet.add(2)
    proxy.rule = lambda request: Fault(500) if f"nodeName%3D{unreadable.name}" in request.path else None
    fleet.apply({})
    why = f"Node {unreadable.name} waits, since its pods cannot be read: injected 500"
    fleet.wait_status(kmmStatus="1/2", errors=[why])
    proxy.rule = lambda request: None
    fleet.wait_ready()


def test_more_nodes_than_a_pass_takes_refuse_writes_and_the_next_still_loads(idle_lab, proxy, fleets):
    fleet = fleets(idle_lab, "DaemonSet")
    idle_lab.start_operator(server=proxy.url)
    # With the driver proven, every node that joins is written at once.
    fleet.start(1)
    proxy.rule = lambda r: Fault(403) if is_write(r) and "/nodes/" in r.path else None
    last = fleet.add(NODE_WRITES_A_PASS + 1)[-1]
    proxy.rule = lambda r: Fault(403) if is_write(r) and "/nodes/" in r.path and last.name not in r.path else None
    assert "injected 403" in fleet.wait_status(kmmStatus=f"2/{len(fleet.machines)}")["errors"][0]
    assert last.image() == image("v1")


def test_a_node_that_cannot_be_untainted_holds_up_its_own_policy_alone(idle_lab, proxy, fleets):
    idle_lab.start_operator(server=proxy.url)
    stuck, other = fleets(idle_lab, "DaemonSet"), fleets(idle_lab, "DaemonSet")
    canary, _ = stuck.start(2)
    other.start(2)
    proxy.rule = lambda r: Fault(403) if canary.name in r.path and re.search(rb'"taints": ?\[\]', r.body) else None
    stuck.edit({"image": image("v2")})
    assert "injected 403" in stuck.wait(lambda: stuck.status()["errors"])[0]
    other.edit({"image": image("v2")})
    other.wait_images("v2", "v2")
    assert stuck.tainted_sets == [{canary.name}]
    proxy.rule = lambda request: None
    stuck.wait_images("v2", "v2")
    assert stuck.most_tainted == other.most_tainted == 1


def test_a_spell_of_404s_is_neither_an_empty_cluster_nor_kmms_absence(idle_lab, proxy, fleets):
    operator = idle_lab.start_operator(server=proxy.url)
    trial = Trial(idle_lab, fleets)
    trial.begin()
    proxy.rule = lambda request: Fault(404)
    proxy.end_watches()
    wait_for(lambda: not operator.is_ready())
    proxy.rule = lambda request: Fault(404) if request.path.startswith(("/apis/kmm", "/apis/apiextensions")) else None
    trial.still[1].wait_reason("Ready", "KMMUnavailable")
    proxy.rule = lambda request: None
    trial.finish()


def test_retries_are_bounded_and_status_turns_unknown_when_nodes_cannot_be_read(idle_lab, proxy, fleets):
    operator = idle_lab.start_operator(server=proxy.url)
    trial = Trial(idle_lab, fleets)
    trial.begin()
    proxy.rule = lambda request: Fault(500) if request.path.startswith("/api/v1/nodes?") else None
    seen = len(proxy.requests)
    proxy.end_watches()
    trial.still[0].wait_status(kmmStatus="Unknown")
    assert trial.still[0].condition("Ready")["status"] == "Unknown"
    assert sum(request.path.startswith("/api/v1/nodes?") for request in proxy.requests[seen:]) < 12
    proxy.rule = lambda request: None
    trial.finish()
    assert operator.child.poll() is None


def test_kmms_api_is_forbidden_unavailable_or_wrongly_absent(idle_lab, proxy, fleets):
    idle_lab.start_operator(server=proxy.url)
    trial = Trial(idle_lab, fleets)
    for status in (403, 503, 404):
        trial.begin()
        proxy.rule = lambda request, status=status: Fault(status) if request.path.startswith("/apis/kmm") else None
        proxy.end_watches()
        watched = trial.still[1]
        watched.wait(lambda: f"injected {status}" in watched.status()["errors"][0])  # noqa: B023
        assert watched.status()["kmmStatus"] == "Unknown"
        trial.moving[0].wait_ready()
        proxy.rule = lambda request: None
        trial.finish()


@pytest.mark.parametrize("webhook", ["refuses", "is down"])
def test_the_words_of_kmms_webhook_reach_status(lab, fleets, webhook):
    fleet, settled = fleets(lab), fleets(lab)
    settled.start(1)
    fleet.workload(fleet.start(2)[1])
    budget = fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(fleet.machines[1]))
    rule = {"apiGroups": [kinds.MODULE.group], "apiVersions": ["*"], "resources": ["modules"], "operations": ["UPDATE"]}
    if webhook == "refuses":
        spec = {
            "matchConstraints": {"resourceRules": [rule]},
            "validations": [{"expression": "false", "message": "KMM says no"}],
        }
        fleet.create(manifest(kinds.ADMISSION_POLICY, fleet.pool, spec=spec))
        fleet.create(
            manifest(
                kinds.ADMISSION_BINDING, fleet.pool, spec={"policyName": fleet.pool, "validationActions": ["Deny"]}
            )
        )
    else:
        hook = {"name": "vmodule.kb.io", "rules": [rule], "sideEffects": "None", "admissionReviewVersions": ["v1"]}
        hook["clientConfig"] = {"url": f"https://127.0.0.1:{free_port()}/"}
        fleet.create(
            {"metadata": {"name": fleet.pool}, "webhooks": [hook]},
            "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations",
        )
    path = kinds.MODULE.path(NAMESPACE, fleet.names.module)
    words = "KMM says no" if webhook == "refuses" else "vmodule.kb.io"
    fleet.wait(lambda: words in lab.try_request("PUT", path, fleet.module(), dryRun="All"))
    fleet.edit({"image": image("v3")})
    fleet.client.delete(budget)
    assert words in fleet.wait(lambda: fleet.status()["errors"])[0]
    fleet.wait(lambda: not fleet.taints(fleet.machines[1]))
    assert (fleet.status()["kmmStatus"], [machine.image() for machine in fleet.machines]) == (
        "2/2",
        [image("v2"), image("v1")],
    )
    settled.edit({"image": image("v2")})
    assert words in settled.wait(lambda: settled.status()["errors"])[0]
    assert (settled.journals(), settled.dropped) == ([["load v1"]], [])
    fleet.client.delete(fleet.cleanup[-1])
    assert [each.wait_ready()["kernelModule"]["loader"] for each in (fleet, settled)] == ["KMM", "KMM"]
    fleet.wait_images("v3", "v3"), settled.wait_images("v2")


def test_the_token_rotates(idle_lab, proxy, fleets):
    operator = idle_lab.start_operator("--leader-elect", server=proxy.url)
    trial = Trial(idle_lab, fleets)
    trial.begin()
    old, new = proxy.requests[-1].token.split()[1], idle_lab.token(NAMESPACE, labels.OPERATOR)
    operator.kubeconfig.write_text(operator.kubeconfig.read_text().replace(old, new))
    proxy.rule = lambda request: Fault(401) if old in request.token else None
    trial.finish()
    wait_for(lambda: any("/leases" in r.path and r.method == "PUT" and new in r.token for r in proxy.requests))
    assert operator.stop(signal.SIGTERM) == 0


def test_a_pods_token_file_is_read_again_once_the_server_refuses_it(shared_lab, tmp_path):
    (token := tmp_path / "token").write_text("expired")
    service = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(shared_lab.port)}
    client = Client(InClusterConfigLoader(token, str(shared_lab.certificate), environ=service).load_and_set)
    token.write_text(shared_lab.token(NAMESPACE, labels.OPERATOR))
    with pytest.raises(ApiError, match="Unauthorized"):
        client.get(kinds.NODE.path())
    assert client.get(kinds.NODE.path())["kind"] == "NodeList"


@pytest.fixture
def own_lab():
    """With no watch cache, so that a compaction of etcd reaches the watches."""
    with Lab(crds.kmm(), api_flags=("--watch-cache=false",)) as lab:
        lab.start_kmm()
        lab.proxy = Proxy(lab)
        yield lab
        lab.proxy.close()


def test_etcd_is_compacted_and_the_api_server_restarts(own_lab, fleets):
    lab, proxy = own_lab, own_lab.proxy
    operator = lab.start_operator(
        "--watch-seconds=2", "--leader-elect", "--lease-seconds=6", "--log-level=debug", server=proxy.url
    )
    trial = Trial(lab, fleets)

    def compact_before_the_watch_of_nodes_resumes(request):
        if request.watch and request.path.startswith("/api/v1/nodes?"):
            for _ in range(2):
                lab.kubelet.heartbeat(trial.still[0].machines[0].name)
            revision = lab.client.request("GET", kinds.NODE.path())["metadata"]["resourceVersion"]
            subprocess.run(
                [lab.bin / "etcdctl", f"--endpoints=127.0.0.1:{lab.etcd_port}", "compact", revision], check=True
            )

    trial.begin()
    proxy.rule = compact_before_the_watch_of_nodes_resumes
    wait_for(lambda: re.search('"watch expired".*"Node"', operator.log.read_text()), "a 410")
    proxy.rule = lambda request: None
    trial.finish()

    trial.begin()
    lab.processes["kube-apiserver"].stop()
    wait_for(lambda: not metric(operator, "kmod_operator_leader"), "the Lease to lapse")
    lab.processes["kube-apiserver"].start()
    lab.wait_until_ready()
    trial.finish()
    assert operator.child.poll() is None
