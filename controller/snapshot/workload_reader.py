"""Reads the pods of some nodes straight from the server, since no cache holds the cluster's pods."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from api import kinds
from controller.kube.client import ApiError, Client
from controller.snapshot.sources import Sources
from controller.snapshot.workload import Workload, claim_names, finished, trim_workload

_READERS = 4
_NO_SOURCES = Sources()
_SECONDS_A_LISTED_POD = 0.0004
_SECONDS_A_TIMING = 60


class Reading(NamedTuple):
    """By node. Each node is in one of the two."""

    workloads: dict[str, list[Workload]]
    errors: dict[str, str]


class WorkloadReader:
    def __init__(self, client: Client, namespace: str, sources: Sources = _NO_SOURCES) -> None:
        self._client, self._namespace, self._sources = client, namespace, sources
        self._pool = ThreadPoolExecutor(_READERS, "read")
        # For more nodes than this one list is quicker, by a timing that holds until then.
        self._most_one_by_one, self._timed_until = math.inf, -math.inf

    def read(self, nodes: set[str]) -> Reading:
        """Node by node, unless one list of every pod would be quicker.

        An API server with an old etcd scans every pod to answer for one node, which timing the first few shows.
        """
        reading, rest = Reading({}, {}), nodes

        def read_one(node: str) -> float:
            started = time.monotonic()
            try:
                reading.workloads.update(self._list({node}, f"spec.nodeName={node}"))
            except ApiError as error:
                reading.errors[node] = str(error)
                return math.inf
            return time.monotonic() - started

        with suppress(ApiError):
            if len(nodes) > _READERS and time.monotonic() > self._timed_until:
                first = sorted(nodes)[:_READERS]
                rest, seconds_a_node = nodes.difference(first), min(self._pool.map(read_one, first)) / _READERS
                self._most_one_by_one = self._count_pods() * _SECONDS_A_LISTED_POD / seconds_a_node
                self._timed_until = time.monotonic() + _SECONDS_A_TIMING
            if len(rest) > max(self._most_one_by_one, _READERS):
                reading.workloads.update(self._list(rest))
                return reading
        list(self._pool.map(read_one, rest))
        return reading

    def _count_pods(self) -> float:
        listed = self._client.request("GET", kinds.POD.path(), query={"limit": 1})["metadata"]
        return float(listed.get("remainingItemCount", math.inf if listed.get("continue") else 0))

    def _list(self, nodes: set[str], selector: str = "") -> dict[str, list[Workload]]:
        found: dict[str, list[Workload]] = {node: [] for node in nodes}
        for pod in self._client.items(kinds.POD.path(), fieldSelector=selector):
            if (node := pod["spec"].get("nodeName")) in found and not finished(pod):
                paths = (kinds.CLAIM.path(pod["metadata"]["namespace"], name) for name in claim_names(pod))
                claims = list(filter(None, map(self._client.get, paths)))
                found[node].append(trim_workload(pod, claims, self._namespace, self._sources))
        return found
