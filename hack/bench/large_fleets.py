"""What grows with the fleet: the CPU for changing one of its nodes, and the memory for many policies."""

import base64
import itertools
import time
import uuid
from collections.abc import Iterator
from functools import partial

import orjson
import urllib3

from api import Json, kinds
from hack.bench.baselines import Ratios, control_plane_cpu
from hack.bench.fleet import KERNELS, POLICY, Row, apply_and_wait, fleet, policy, start_operator, wait_ready
from hack.lab.lab import NAMESPACE, Lab, Operator
from hack.lab.process import wait_for

_FEW, _WAVES, _POLICIES = 10, 5, 10
# A turn uses up to this many nodes of the smaller fleet.
_NODES_A_TURN = 100
_PATIENCE = 1800
# A fleet is idle when its operator and control plane take less than this share of a core for that many seconds.
_IDLE_SHARE, _IDLE_SECONDS = 0.1, 3
# Within etcd's limit on a request's size.
_KEYS_A_TRANSACTION = 64


def _edit(lab: Lab, wanted: Json) -> None:
    generation = lab.client.apply(wanted, "bench")["metadata"]["generation"]
    wait_for(lambda: lab.client.request("GET", POLICY)["status"]["observedGeneration"] == generation, "the edit")


def _wait_until_idle(lab: Lab, operator: Operator) -> None:
    """Work left over in one fleet would share the cores with the other, and raise the CPU time measured there."""

    def is_idle() -> bool:
        before = control_plane_cpu(lab) + operator.cpu_seconds()
        time.sleep(_IDLE_SECONDS)
        return control_plane_cpu(lab) + operator.cpu_seconds() - before < _IDLE_SHARE * _IDLE_SECONDS

    wait_for(is_idle, "the fleet to be idle", _PATIENCE)


def _cpu_for_each_node(lab: Lab, operator: Operator, budget: int) -> float:
    """In milliseconds, over a few further waves of the rollout, which is then paused."""

    def updated(at_least: int) -> int:
        def count() -> int:
            found = int(lab.client.request("GET", POLICY)["status"]["kernelModule"]["updated"])
            return found if found >= at_least else 0

        return wait_for(count, f"{at_least} nodes", _PATIENCE, every=0.1)

    _edit(lab, policy("v2", maxUnavailable=budget))
    first = updated(updated(len(KERNELS)) + budget)
    cpu = operator.cpu_seconds()
    last = updated(first + _WAVES * budget)
    cpu = operator.cpu_seconds() - cpu
    _edit(lab, policy("v2", maxUnavailable=budget, paused=True))
    _wait_until_idle(lab, operator)
    return cpu * 1000 / (last - first)


def _installed(lab: Lab) -> tuple[Lab, Operator]:
    operator = start_operator(lab)
    apply_and_wait(lab, policy())
    _wait_until_idle(lab, operator)
    return lab, operator


def changes(size: int) -> Iterator[Row]:
    with fleet(size // 2) as small_lab, fleet(size * 5) as large_lab:
        small, large = (partial(_cpu_for_each_node, *_installed(lab)) for lab in (small_lab, large_lab))
        turns = [(small(_FEW), large(_FEW)) for _ in range(size // 2 // _NODES_A_TURN)]
        many = large(_FEW * 10)
    few = Ratios((ours, baseline) for baseline, ours in turns)
    measure = f"CPU for each node changed, {size * 5} nodes"
    baseline = f"{size // 2} nodes, {_FEW} at a time: {few.baseline:.0f} ms"
    yield f"{measure}, {_FEW} at a time", f"{few.figure:.0f} ms, {few}", baseline, "1.5 x"
    yield f"{measure}, {_FEW * 10} at a time", f"{many:.0f} ms, {many / few.baseline:.2f} x", baseline, "1.5 x"


def _with_its_pods(lab: Lab, node: str) -> list[Json]:
    found = lab.client.items(kinds.POD.path(), fieldSelector=f"spec.nodeName={node}")
    pods = (pod | {"apiVersion": kinds.POD.api_version, "kind": kinds.POD.name} for pod in found)
    return [lab.client.request("GET", kinds.NODE.path(name=node)), *pods]


def _copies(objects: list[Json], numbers: range) -> Iterator[Json]:
    """Of one node and its pods."""
    text, (node, *_) = orjson.dumps(objects).decode(), objects
    name, boot = node["metadata"]["name"], node["status"]["nodeInfo"]["bootID"]
    for number in numbers:
        for obj in orjson.loads(text.replace(name, f"copy-{number:05}").replace(boot, str(uuid.uuid4()))):
            metadata = obj["metadata"]
            suffix = f"-{number}" if obj["kind"] == kinds.POD.name else ""
            yield obj | {
                "metadata": metadata
                | {"name": metadata["name"] + suffix, "uid": str(uuid.uuid4()), "resourceVersion": ""}
            }


def _restore(lab: Lab, objects: Iterator[Json]) -> None:
    """Straight into etcd, as from a backup. Two cores would need most of an hour to start that many pods."""

    def put(obj: Json) -> Json:
        folder = f"pods/{NAMESPACE}" if obj["kind"] == kinds.POD.name else "minions"
        key, value = f"/registry/{folder}/{obj['metadata']['name']}".encode(), orjson.dumps(obj)
        return {"requestPut": {"key": base64.b64encode(key).decode(), "value": base64.b64encode(value).decode()}}

    while puts := list(map(put, itertools.islice(objects, _KEYS_A_TRANSACTION))):
        reply = urllib3.request("POST", f"http://127.0.0.1:{lab.etcd_port}/v3/kv/txn", json={"success": puts})
        assert reply.status == 200, reply.data


def _numbered_policy(number: int, **upgrade: object) -> Json:
    wanted = policy("v1", "DaemonSet", **upgrade)
    wanted["metadata"]["name"] += f"-{number}" if number else ""
    wanted["spec"]["kernelModule"]["moduleName"] = f"module{number}"
    return wanted


def policies(size: int) -> Iterator[Row]:
    size *= 5
    with fleet(len(KERNELS)) as lab:
        first = start_operator(lab)
        for number in range(_POLICIES):
            apply_and_wait(lab, _numbered_policy(number))
        wait_for(lambda: len(list(lab.client.items(kinds.POD.path()))) == _POLICIES * len(KERNELS), "checks to end")
        originals = [_with_its_pods(lab, name) for name in lab.kubelet.machines]
        first.stop()
        lab.kubelet.stop()
        for name in ("kube-controller-manager", "kube-scheduler", "kube-apiserver"):
            lab.processes[name].stop()
        for at, objects in enumerate(originals, len(KERNELS)):
            _restore(lab, _copies(objects, range(at, size, len(KERNELS))))
        lab.processes["kube-apiserver"].start()
        lab.wait_until_ready()

        operator = start_operator(lab)
        for number in range(_POLICIES):
            wait_ready(lab, 1, size, _numbered_policy(number)["metadata"]["name"])
        apply_and_wait(lab, _numbered_policy(0, loadTimeout="11m"))
        measure = f"Peak memory, {size} nodes with {_POLICIES} policies each"
        yield measure, f"{operator.status('VmHWM') / 1024:.0f} MiB", "", "200 MiB"
