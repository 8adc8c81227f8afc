"""Kueue queues that share the GPU nodes equally."""

from collections import Counter
from functools import lru_cache

from kubernetes.utils.quantity import parse_quantity

from api import kinds
from controller.objects.manifests import Builder
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.snapshot.workload import GPU_DRIVER

_FLAVOR = f"{GPU_DRIVER}-kueue-flavor"
_GPUS = {"dp": (f"{GPU_DRIVER}/i915", f"{GPU_DRIVER}/xe"), "dra": (f"dra.{GPU_DRIVER}",)}


@lru_cache(maxsize=4096)
def amount(quantity: str) -> float:
    return float(parse_quantity(quantity))


def _totals(builder: Builder, mode: str, nodes: list[Node]) -> dict[str, int]:
    sliced: Counter[str] = Counter()
    for found in builder.snapshot.slices.values():
        sliced[found.node] += found.gpus
    totals = dict.fromkeys((*_GPUS[mode], "cpu", "memory"), 0.0)
    for node in nodes:
        offered = {name: amount(quantity) for name, quantity in node.allocatable if name in totals}
        if mode == "dra":
            offered[_GPUS[mode][0]] = sliced[node.name]
        if any(offered.get(name) for name in _GPUS[mode]):
            totals = {name: total + offered.get(name, 0) for name, total in totals.items()}
    return {name: int(total) for name, total in totals.items() if total or not any(totals.values())}


def share(total: int, queues: int, index: int) -> int:
    return total // queues + (index < total % queues)


def add(builder: Builder, mode: str, nodes: list[Node]) -> None:
    missing = Problem("KueueNotInstalled", "enableKueue is set, but the cluster has no kueue.x-k8s.io/v1beta2 API.")
    kueue = builder.policy.spec.kueue
    if (
        not all(builder.served(kind, missing) for kind in (kinds.FLAVOR, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE))
        or not kueue
    ):
        return
    builder.add(builder.make(kinds.FLAVOR, _FLAVOR, shared=True))
    totals, queues = _totals(builder, mode, nodes), kueue.equal_resources
    for index, queue in enumerate(queues):
        quotas = [
            {"name": name, "nominalQuota": str(share(total, len(queues), index))} for name, total in totals.items()
        ]
        group = {"coveredResources": list(totals), "flavors": [{"name": _FLAVOR, "resources": quotas}]}
        spec = {"namespaceSelector": {}, "resourceGroups": [group]}
        builder.add(builder.make(kinds.CLUSTER_QUEUE, queue.name, shared=True, spec=spec))
        for local in queue.local_queues:
            obj = builder.make(kinds.LOCAL_QUEUE, local.name, shared=True, spec={"clusterQueue": queue.name})
            obj["metadata"]["namespace"] = local.namespace
            builder.add(obj)
