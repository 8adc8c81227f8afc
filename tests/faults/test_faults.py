"""An API server that misbehaves. No fault may unload a driver, drop a ready label or switch the loader."""

import itertools
import json
import re
import subprocess
import threading

import pytest

from api import kinds, labels
from controller.objects import manifest
from hack.lab.lab import NAMESPACE, Lab
from hack.lab.process import free_port
from hack.lab.proxy import Fault
from tests.fleet import Fleet, image, metric

GONE = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old resource version"}}


class Trial:
    """One fleet on each loader, and for each one that stays still and one that is in mid-rollout."""

    def __init__(self, lab, fleets):
        self.still = [fleets(lab, loader) for loader in ("DaemonSet", "Auto")]
        self.moving = [fleets(lab, loader) for loader in ("DaemonSet", "Auto")]
        for fleet in self.still + self.moving:
            fleet.add(2 if fleet in self.moving else 1)
            fleet.apply({})
        for fleet in self.still + self.moving:
            fleet.wait_ready()
        self.version = 1

    def begin(self):
        self.version += 1
        for fleet in self.moving:
            fleet.edit({"image": image(f"v{self.version}")})
        self.moving[0].wait(lambda: len(self.moving[0].dropped) > 2 * (self.version - 2), "the rollout to begin")

    def finish(self):
        for fleet in self.moving + self.still:
            assert fleet.wait_ready()["kernelModule"]["loader"] == fleet.loader.replace("Auto", "KMM")
        history = ["load v1", *(step for v in range(1, self.version) for step in (f"unload v{v}", f"load v{v + 1}"))]
        for fleet in self.moving:
            assert (fleet.journals(), fleet.most_tainted, len(fleet.dropped)) == (
                [history] * 2,
                1,
                2 * (self.version - 1),
            )
        for fleet in self.still:
            assert (fleet.journals(), fleet.dropped) == ([["load v1"]], [])


def every(n, fault, wanted=lambda request: True):
    turns = itertools.count()
    return lambda request: fault if wanted(request) and next(turns) % n == 0 else None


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


def test_a_rotated_token_hand_edits_and_garbled_reports(idle_lab, proxy, fleets):
    operator = idle_lab.start_operator(server=proxy.url)
    trial = Trial(idle_lab, fleets)
    trial.begin()
    old, new = proxy.requests[-1].token.split()[1], idle_lab.token(NAMESPACE, labels.OPERATOR)
    operator.kubeconfig.write_text(operator.kubeconfig.read_text().replace(old, new))
    proxy.rule = lambda request: Fault(401) if old in request.token else None
    trial.finish()

    for machine in (trial.still[0].machines[0], trial.moving[0].machines[1]):
        machine.garble = '{"bootID": "trunc'
    trial.begin()
    for fleet in trial.still + trial.moving:
        for kind in (kinds.DAEMON_SET, kinds.SERVICE_ACCOUNT, kinds.REVISION):
            for obj in fleet.objects(kind):
                fleet.client.delete(kind.path(NAMESPACE, obj["metadata"]["name"]))
        fleet.patch_node(fleet.machines[0], {fleet.names.load: None}, taints=None)
    trial.finish()


@pytest.mark.parametrize("label", ["kmm", "kmm_version"])
def test_kmm_unloads_a_node_whose_label_is_removed_and_we_report_it_and_recover(idle_lab, fleets, label):
    operator, fleet = idle_lab.start_operator(), fleets(idle_lab, "KMM")
    victim, _ = fleet.start(2)
    operator.stop()
    fleet.patch_node(victim, {getattr(fleet.names, label): None})
    fleet.wait_images(None, "v1")
    operator.start()
    assert fleet.events("DriftRepaired") == [f"Node {victim.name}: label {getattr(fleet.names, label)}"]
    fleet.wait_images("v1", "v1"), fleet.wait_ready()
    assert (fleet.journals(), fleet.dropped) == ([["load v1", "unload v1", "load v1"], ["load v1"]], [victim.name])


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
    fleet = fleets(lab)
    fleet.start(2)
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
    path = kinds.MODULE.path("kmod-operator", fleet.names.module)
    fleet.wait(lambda: lab.try_request("PUT", path, fleet.module(), dryRun="All"))
    fleet.edit({"image": image("v2")})
    assert ("KMM says no" if webhook == "refuses" else "vmodule.kb.io") in fleet.wait(lambda: fleet.status()["errors"])[
        0
    ]
    assert (fleet.status()["kmmStatus"], fleet.most_tainted) == ("2/2", 0)
    fleet.client.delete(fleet.cleanup[-1])
    assert fleet.wait_ready()["kernelModule"]["loader"] == "KMM"
    fleet.wait_images("v2", "v2")


def test_the_api_server_restarts_after_etcd_is_compacted():
    with Lab() as lab:
        operator, still, moving = lab.start_operator(), Fleet(lab), Fleet(lab)
        still.start(1), moving.start(2)
        moving.edit({"image": image("v2")})
        moving.wait(lambda: moving.dropped)
        revision = lab.client.request("GET", kinds.NODE.path())["metadata"]["resourceVersion"]
        lab.processes["kube-apiserver"].stop()
        subprocess.run([lab.bin / "etcdctl", f"--endpoints=127.0.0.1:{lab.etcd_port}", "compact", revision], check=True)
        lab.processes["kube-apiserver"].start()
        lab.wait_until_ready()
        moving.wait_images("v2", "v2")
        moving.wait_ready(), still.wait_ready()
        assert (still.journals(), still.dropped, moving.most_tainted) == ([["load v1"]], [], 1)
        assert moving.journals() == [["load v1", "unload v1", "load v2"]] * 2 and operator.child.poll() is None


def test_the_operator_is_killed_after_each_write_of_a_rollout(idle_lab, proxy, fleets):
    operator = idle_lab.start_operator(server=proxy.url)
    pair = [fleets(idle_lab, loader) for loader in ("DaemonSet", "KMM")]
    for fleet in pair:
        fleet.workload(*fleet.start(1, resourceRegistration="dp"))
    stepped, done = threading.Event(), set()

    def one_step_for_each_node(request):
        if node := is_write(request) and re.search(r"/nodes/(.+)", request.path):
            if node[1] in done:
                stepped.set()
                return Fault(503)
            done.add(node[1])
        return None

    proxy.rule = one_step_for_each_node
    for fleet in pair:
        fleet.edit({"image": image("v2")})
    kills = 0
    while (
        pair[0].wait(
            lambda: "step" if stepped.is_set() else all(f.condition("Ready")["status"] == "True" for f in pair)
        )
        == "step"
    ):
        operator.stop()
        kills += 1
        done.clear(), stepped.clear()
        operator.start()
    proxy.rule = lambda request: None
    assert kills >= 5
    assert [(fleet.journals(), len(fleet.dropped)) for fleet in pair] == [
        ([["load v1", "unload v1", "load v2"]], 1)
    ] * 2


def test_upgrading_the_operator_reloads_no_driver(idle_lab, fleets):
    operator = idle_lab.start_operator()
    trial = Trial(idle_lab, fleets)
    own, by_kmm = trial.still
    module, pod = by_kmm.module()["spec"], own.pods(own.machines[0])[0]["metadata"]
    trial.begin()
    operator.stop()
    idle_lab.start_operator("--agent-image=localhost/kmod-operator:next")
    trial.finish()
    assert "kmod-operator:next" in str(own.objects(kinds.DAEMON_SET)[0]["spec"])
    assert (by_kmm.module()["spec"], own.pods(own.machines[0])[0]["metadata"]["uid"]) == (module, pod["uid"])


def test_nodes_join_and_leave_by_the_hundred(daemon_set_fleet):
    fleet = daemon_set_fleet
    stayers = fleet.start(2)
    fleet.workload(stayers[1])
    budget = fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(stayers[1]))
    visitors = fleet.add(100)
    fleet.wait_status(kmmStatus="102/102")
    fleet.client.delete(budget)
    for node in visitors:
        fleet.kubelet.remove(node.name)
    fleet.wait_status(kmmStatus="2/2"), fleet.wait_ready()
    assert fleet.journals() == [["load v1", "unload v1", "load v2"]] * 2 + [["load v2"]] * 100
    assert fleet.dropped == [node.name for node in stayers]
