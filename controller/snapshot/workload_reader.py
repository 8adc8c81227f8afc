"""Reads the pods of some nodes straight from the server, since no cache of ours holds the cluster's pods.

Every reading shows all that etcd held when it was asked for. There are three ways to such a reading:

    a list for each node              for a few nodes. Each waits up to 0.1 s for the API server's cache to catch up
    the same at one resourceVersion   for more. Only the request for that version waits
    one list of every pod             where there are hardly more pods than nodes to read

An etcd before 3.4.31 or 3.5.13 cannot tell the cache that it has caught up. In a quiet cluster the second way then
fails, and the first has the API server scan every pod for each node.
"""

import math
import threading
import time
from collections.abc import Iterable, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from api import Json, kinds
from controller.kube.backoff import Backoff
from controller.kube.client import ApiError, Client
from controller.snapshot.sources import Sources
from controller.snapshot.workload import Workload, claim_names, finished, trim_workload

_READERS = 4
_NO_SOURCES = Sources()
# A request takes about as long as listing this many pods, and a list of every pod as long as this many scans.
_PODS_A_REQUEST, _SCANS_A_LIST = 3, 16
# The API server's word for a cache that has not caught up. It takes three seconds to say so.
_CACHE_LAGS = "ResourceVersionTooLarge"
# How long the cache is then left alone: briefly after one lag, and ever longer while the next follows soon.
_LEAST_SECONDS, _MOST_SECONDS = 15, 600


class Reading(NamedTuple):
    """By node. Each node is in one of the two."""

    workloads: dict[str, list[Workload]]
    errors: dict[str, str]


def _all_on(node: str) -> Json:
    """The query for a node's pods. It has no limit, since some releases take a limit or a further page to etcd."""
    return {"fieldSelector": f"spec.nodeName={node}"}


class WorkloadReader:
    def __init__(self, client: Client, namespace: str, sources: Sources = _NO_SOURCES) -> None:
        self._client, self._namespace, self._sources = client, namespace, sources
        self._pool = ThreadPoolExecutor(_READERS, "read")
        self._cache_lags_until, self._backoff = -math.inf, Backoff(_LEAST_SECONDS, _MOST_SECONDS)

    @property
    def _cache_lags(self) -> bool:
        return time.monotonic() < self._cache_lags_until

    def read(self, nodes: Set[str]) -> Reading:
        """Takes the cheapest way. A node that it fails for is read by itself, and only that can give it an error."""
        reading = Reading({}, {})
        with suppress(ApiError):
            if len(nodes) > _READERS:
                self._read_together(nodes, reading.workloads)

        def read_alone(node: str) -> None:
            try:
                listed = self._client.request("GET", kinds.POD.path(), query=_all_on(node))
                reading.workloads.update(self._on({node}, listed["items"] or ()))
            except ApiError as error:
                reading.errors[node] = str(error)

        list(self._pool.map(read_alone, nodes - reading.workloads.keys()))
        return reading

    def _read_together(self, nodes: Set[str], into: dict[str, list[Workload]]) -> None:
        """Reads those of the nodes for which there is a cheaper way than one by one."""
        now = self._client.request("GET", kinds.POD.path(), query={"limit": 1})["metadata"]
        pods = now.get("remainingItemCount", math.inf if now.get("continue") else 0)
        has_few_pods = pods <= len(nodes) * _PODS_A_REQUEST
        if not has_few_pods and not self._cache_lags:
            self._read_from_the_cache(nodes, now["resourceVersion"], into)
        rest = nodes - into.keys()
        if has_few_pods or (self._cache_lags and len(rest) > _SCANS_A_LIST):
            into.update(self._on(rest, self._client.items(kinds.POD.path())))

    def _read_from_the_cache(self, nodes: Set[str], version: str, into: dict[str, list[Workload]]) -> None:
        """Reads those of the nodes for which the API server's cache answers, as of that version or later."""
        has_lagged = threading.Event()

        def read_one(node: str) -> None:
            query = _all_on(node) | {"resourceVersion": version, "resourceVersionMatch": "NotOlderThan"}
            try:
                if not has_lagged.is_set():
                    listed = self._client.request("GET", kinds.POD.path(), query=query, attempts=1)
                    into.update(self._on({node}, listed["items"] or ()))
            except ApiError as error:
                if _CACHE_LAGS in error.causes:
                    has_lagged.set()

        list(self._pool.map(read_one, nodes))
        if has_lagged.is_set():
            if time.monotonic() > self._cache_lags_until + _MOST_SECONDS:
                self._backoff.reset()
            self._cache_lags_until = time.monotonic() + self._backoff.next()

    def _on(self, nodes: Set[str], pods: Iterable[Json]) -> dict[str, list[Workload]]:
        """By node, those of the pods that are on one of the nodes and have not finished."""
        found: dict[str, list[Workload]] = {node: [] for node in nodes}
        for pod in pods:
            if (node := pod["spec"].get("nodeName")) in found and not finished(pod):
                paths = (kinds.CLAIM.path(pod["metadata"]["namespace"], name) for name in claim_names(pod))
                claims = list(filter(None, map(self._client.get, paths)))
                found[node].append(trim_workload(pod, claims, self._namespace, self._sources))
        return found
