"""Kueue queues that share the GPU nodes equally."""

from collections.abc import Iterator
from functools import lru_cache

from kubernetes.utils.quantity import parse_quantity

from api import kinds
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect, Error
from controller.operands.intel.gpus import GPU_DRIVER, PLUGIN_RESOURCES
from controller.operands.slices import devices_in_slices
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem

_FLAVOR = f"{GPU_DRIVER}-kueue-flavor"
_GPUS = {"dp": PLUGIN_RESOURCES, "dra": (f"dra.{GPU_DRIVER}",)}


@lru_cache(maxsize=4096)
def amount(quantity: str) -> float:
    return float(parse_quantity(quantity))


def _totals(context: PlanContext, mode: str, nodes: list[Node]) -> dict[str, int]:
    sliced = devices_in_slices(context.snapshot)
    totals = dict.fromkeys((*_GPUS[mode], "cpu", "memory"), 0.0)
    for node in nodes:
        offered = {name: amount(quantity) for name, quantity in node.allocatable if name in totals}
        if mode == "dra":
            offered[_GPUS[mode][0]] = sliced.get(node.name, {}).get(GPU_DRIVER, 0)
        if any(offered.get(name) for name in _GPUS[mode]):
            totals = {name: total + offered.get(name, 0) for name, total in totals.items()}
    return {name: int(total) for name, total in totals.items() if total or not any(totals.values())}


def share(total: int, queues: int, index: int) -> int:
    return total // queues + (index < total % queues)


def queues(context: PlanContext, mode: str, nodes: list[Node]) -> Iterator[Effect]:
    missing = Problem("KueueNotInstalled", "enableKueue is set, but the cluster has no kueue.x-k8s.io/v1beta2 API.")
    for kind in (kinds.FLAVOR, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE):
        if problem := context.lacks(kind, missing):
            yield Error(problem)
            return
    if not (kueue := context.policy.spec.kueue):
        return
    yield Child(context.make(kinds.FLAVOR, _FLAVOR, shared=True))
    totals, sharing = _totals(context, mode, nodes), kueue.equal_resources
    for index, queue in enumerate(sharing):
        quotas = [
            {"name": name, "nominalQuota": str(share(total, len(sharing), index))} for name, total in totals.items()
        ]
        group = {"coveredResources": list(totals), "flavors": [{"name": _FLAVOR, "resources": quotas}]}
        spec = {"namespaceSelector": {}, "resourceGroups": [group]}
        yield Child(context.make(kinds.CLUSTER_QUEUE, queue.name, shared=True, spec=spec))
        for local in queue.local_queues:
            obj = context.make(kinds.LOCAL_QUEUE, local.name, shared=True, spec={"clusterQueue": queue.name})
            obj["metadata"]["namespace"] = local.namespace
            yield Child(obj)
