"""The operator's own plan of a whole cluster, for the commands that show every node."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from urllib3 import BaseHTTPResponse

from api import Json
from controller.cli import options
from controller.kube.client import Client
from controller.node.transitions import Permit
from controller.operands.own.settings import REFUSED, unwritten
from controller.planning.cluster import plan_cluster
from controller.planning.policy import PolicyPlan
from controller.planning.sources import SOURCES
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.snapshot import Snapshot
from controller.snapshot.watches import Cluster

_LIST_SECONDS = 60
_WATCH_SECONDS = 60
# A watch plans again no sooner than this after a change, and no later than this after none.
_LEAST_REST, _LONGEST_REST = 0.5, 15


class BulkClient(Client):
    """Lists in one request from the API server's cache, which is several times quicker than pages from etcd."""

    def pages(self, path: str, accept: str = "application/json", **query: str) -> Iterator[Json]:
        yield self.request("GET", path, query={**query, "resourceVersion": "0"}, accept=accept, timeout=_LIST_SECONDS)

    def _send(
        self, method: str, path: str, query: Json, body: object, headers: dict[str, str], timeout: float
    ) -> BaseHTTPResponse:
        """As kubectl does, since a large fleet's nodes and pods are over 100 MB."""
        return super()._send(method, path, query, body, headers | {"Accept-Encoding": "gzip"}, timeout)


def read_cluster(client: Client, namespace: str | None) -> Cluster:
    # Millions of objects are made and none is in a cycle, so the collector would only double the time.
    gc.disable()
    try:
        cluster = Cluster(client, options.find_settings(client, namespace), SOURCES)
        cluster.read_once()
        return cluster
    finally:
        gc.freeze()
        gc.enable()


def _refused_templates(snapshot: Snapshot) -> dict[str, str]:
    """As status has them, since these commands only read."""
    refused: dict[str, str] = {}
    for policy in snapshot.policies.values():
        for message in (each["message"] for each in policy.status.get("conditions", ()) if each["reason"] == REFUSED):
            refused |= {version: message.partition(": ")[2] for version, _ in unwritten(policy, snapshot)}
    return refused


def plan(cluster: Cluster) -> tuple[Snapshot, list[PolicyPlan]]:
    """Only the pods of nodes that are changing are read. If that is not allowed, what is stored on them must do."""
    snapshot, clock = cluster.snapshot(), replace(cluster.clock(), watching_since=0.0, last_break=0.0)
    snapshot.refused_templates = _refused_templates(snapshot)
    plans = plan_cluster(snapshot, clock).policies
    if changing := {name for each in plans for name in each.unread.changing}:
        snapshot.workloads = cluster.read_workloads(changing).workloads
        plans = plan_cluster(snapshot, clock).policies
    return snapshot, plans


def as_stored(managed: ManagedNode) -> ManagedNode:
    """The node as it is now. Our plan is a step ahead of that, which the operator may not have taken."""
    found, planned = managed.found, managed.state
    if planned is found:
        return managed
    state = found.no_better_than(planned)
    is_next = found.at_rest and (planned.change is not None or planned.driver.digest != found.driver.digest)
    return replace(managed, state=state, wants=Permit.START if is_next else managed.wants)


class Changes:
    """Yields at once, and then whenever what it watches may have changed."""

    def __init__(self) -> None:
        self._changed = threading.Event()
        self.notify: Callable[[], None] = self._changed.set

    def watch(self, cluster: Cluster) -> None:
        cluster.watch(self.notify, self.notify, _WATCH_SECONDS)

    def __iter__(self) -> Iterator[None]:
        while True:
            self._changed.clear()
            started = time.monotonic()
            yield
            time.sleep(max(_LEAST_REST, time.monotonic() - started))
            self._changed.wait(_LONGEST_REST)
