"""The operator's own plan of a whole cluster, for the commands that show every node."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from urllib3 import BaseHTTPResponse

from api import Json
from controller.cli import options
from controller.cli.liveness import Liveness
from controller.kube.client import Client
from controller.node.transitions import Permit
from controller.operands.own.settings import REFUSED, unwritten
from controller.planning.cluster import plan_cluster
from controller.planning.policy import PolicyPlan
from controller.planning.sources import SOURCES
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import Clock
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot
from controller.snapshot.watches import Cluster
from controller.snapshot.workload_reader import Reading
from controller.status.conditions import condition
from controller.status.policy import refusals_in

_SEEN_ONLY_OVER_TIME = ("NodeSilent", "LeaseUnreadable")
# A node that turns out to be busy makes the plan ask about others. These bound that in a large fleet.
_MOST_READINGS, _MOST_NEW_NODES = 3, 100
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


def _with_the_silent_nodes(plan: PolicyPlan) -> PolicyPlan:
    """Adds, from status, what only the operator can find: it takes reading a kubelet's Lease over time."""
    if not (result := plan.result):
        return plan
    rollout, stalled = result.rollout, condition(plan.policy, "Stalled")
    if stalled.get("reason") in _SEEN_ONLY_OVER_TIME and not result.stalled_by:
        blocked = Problem(stalled["reason"], stalled["message"])
        rollout = rollout._replace(progress=rollout.progress._replace(blocked=blocked))
    stored = plan.policy.status.get("kernelModule", {}).get("problems", ())
    silent = {
        node: Problem(each["reason"], each["message"])
        for each in stored
        if each["reason"] in _SEEN_ONLY_OVER_TIME
        for node in each["nodes"]
    }
    nodes = [
        replace(each, problem=silent[each.node.name]) if each.node.name in silent and not each.problem else each
        for each in rollout.nodes
    ]
    return replace(plan, result=replace(result, rollout=rollout._replace(nodes=nodes)))


def _unread(plans: list[PolicyPlan]) -> set[str]:
    """The nodes whose pods the operator would read next: those that are changing, and those next in line."""
    lists = ((*each.unread.changing, *each.unread.queued, *sorted(each.unread.new)[:_MOST_NEW_NODES]) for each in plans)
    return set().union(*lists)


def plan_snapshot(snapshot: Snapshot, clock: Clock, read_workloads: Callable[[set[str]], Reading]) -> list[PolicyPlan]:
    """Plans as the operator would. What it knows from its own writes is taken from the policies' status.

    Which pods are read depends on the cluster alone and not on the command, so that all commands get the same plan.
    If the user may not list pods, what the operator has stored on the nodes is used.
    """
    snapshot.refused_templates = _refused_templates(snapshot)
    snapshot.refusals = {name: refusals_in(policy) for name, policy in snapshot.policies.items()}
    plans, asked = plan_cluster(snapshot, clock).policies, set[str]()
    for _ in range(_MOST_READINGS):
        if not (nodes := _unread(plans) - asked):
            break
        asked |= nodes
        snapshot.workloads = snapshot.workloads | read_workloads(nodes).workloads
        plans = plan_cluster(snapshot, clock).policies
    return list(map(_with_the_silent_nodes, plans))


def plan(cluster: Cluster, operator: Liveness) -> tuple[Snapshot, list[PolicyPlan]]:
    snapshot = cluster.snapshot()
    return snapshot, plan_snapshot(snapshot, operator.clock(), cluster.read_workloads)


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
