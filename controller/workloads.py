"""Reads the pods of some nodes straight from the server, since no cache holds the cluster's pods."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from api import kinds
from controller.kube.client import ApiError, Client
from controller.view.workload import Workload, claim_names, finished, trim_workload

_READERS = 4
_PODS_WORTH_A_REQUEST = 8


class Reading(NamedTuple):
    """By node. Each node is in one of the two."""

    workloads: dict[str, list[Workload]]
    errors: dict[str, str]


class WorkloadReader:
    def __init__(self, client: Client, namespace: str) -> None:
        self._client, self._namespace = client, namespace
        self._pool = ThreadPoolExecutor(_READERS, "read")

    def read(self, nodes: set[str]) -> Reading:
        """Node by node, unless the cluster has so few pods that one list costs less."""
        with suppress(ApiError):
            if len(nodes) > _READERS and self._count_pods() < _PODS_WORTH_A_REQUEST * len(nodes):
                return Reading(self._list(nodes), {})
        reading = Reading({}, {})

        def read_one(node: str) -> None:
            try:
                reading.workloads.update(self._list({node}, f"spec.nodeName={node}"))
            except ApiError as error:
                reading.errors[node] = str(error)

        list(self._pool.map(read_one, nodes))
        return reading

    def _count_pods(self) -> float:
        listed = self._client.request("GET", kinds.POD.path(), query={"limit": 1})["metadata"]
        return float(listed.get("remainingItemCount", math.inf if listed.get("continue") else 0))

    def _list(self, nodes: set[str], selector: str = "") -> dict[str, list[Workload]]:
        found: dict[str, list[Workload]] = {node: [] for node in nodes}
        for pod in self._client.items(kinds.POD.path(), fieldSelector=selector):
            if (node := pod["spec"].get("nodeName")) in found and not finished(pod):
                paths = (kinds.CLAIM.path(pod["metadata"]["namespace"], name) for name in claim_names(pod))
                found[node].append(
                    trim_workload(pod, list(filter(None, map(self._client.get, paths))), self._namespace)
                )
        return found
