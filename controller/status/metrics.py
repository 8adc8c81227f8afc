"""Prometheus metrics. None has a label for each node."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from api import Json
from controller.node.transitions import ANY_PHASE
from controller.rollout.managed_node import ManagedNode, count_by
from controller.snapshot.clock import now
from controller.status.nodes import QUEUED, phase_of
from controller.status.result import PolicyResult
from controller.stored.phases import Draining, WaitingForJobs

_PREFIX = "kmod_operator"
_POLICY_GAUGES = {
    "nodes": ("Selected nodes, by state: ready, changing or not_ready.", "state"),
    "nodes_updated": ("Selected nodes that run the driver in the spec.",),
    "node_problems": ("Nodes with a problem, by its reason.", "reason"),
    "loader": ("1 for the loader in use.", "loader"),
    "condition": ("1 for each condition that is true.", "type", "reason"),
    "rollout_halted": ("1 while a new driver goes to no more nodes, since nodes failed or went down with it.",),
    "drain_started_timestamp_seconds": ("When the oldest unfinished drain began.",),
    "node_phases": ("Nodes, by their phase.", "phase"),
    "out_of_service_started_timestamp_seconds": ("When the node that has been out of service longest went out.",),
    "nodes_awaiting_operands": ("Nodes that are up and open to an operand whose pod is not ready.",),
    "operand_wait_started_timestamp_seconds": ("When the longest of those waits began.",),
}

_PHASES = (*(phase.__name__ for phase in ANY_PHASE), QUEUED)
_OUTAGE_BUCKETS = (30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 86400)

Sample = tuple[str, tuple[str, ...], float]


class Metrics(Collector):
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.leader = Gauge(f"{_PREFIX}_leader", "1 in the replica that leads.", registry=registry)
        self.rollbacks = Counter(
            f"{_PREFIX}_rollbacks", "Rollouts that failed and went back.", ["policy"], registry=registry
        )
        self.guard_refusals = Counter(
            f"{_PREFIX}_guard_refusals",
            "Unsafe writes that were planned and refused. Should stay 0.",
            registry=registry,
        )
        self.reconciles = Counter(f"{_PREFIX}_reconciles", "Passes, by result.", ["result"], registry=registry)
        self.reconcile_seconds = Histogram(f"{_PREFIX}_reconcile_seconds", "Duration of a pass.", registry=registry)
        self._requests = Counter(
            f"{_PREFIX}_api_requests", "API requests. Code 0 is no reply.", ["method", "code"], registry=registry
        )
        self._request_seconds = Histogram(
            f"{_PREFIX}_api_request_seconds", "API latency.", ["method"], registry=registry
        )
        self._outage_seconds = Histogram(
            f"{_PREFIX}_out_of_service_seconds",
            "How long each change kept its node out of service.",
            ["policy"],
            buckets=_OUTAGE_BUCKETS,
            registry=registry,
        )
        self._samples: list[Sample] = []
        # By policy and node, when each began.
        self._outages: dict[str, dict[str, float]] = {}
        self._operand_waits: dict[str, dict[str, float]] = {}
        for result in ("success", "error"):
            self.reconciles.labels(result)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_request(self, method: str, status: int, seconds: float) -> None:
        self._requests.labels(method, status).inc()
        self._request_seconds.labels(method).observe(seconds)

    def show(self, results: dict[str, PolicyResult | None], statuses: dict[str, Json]) -> None:
        found: list[Sample] = []
        for name, status in statuses.items():
            self.rollbacks.labels(name)
            found += samples(name, results[name], status)
            if result := results[name]:
                found += (*self._time_outages(name, result.nodes), *self._time_operands(name, result.nodes))
        for name in self._outages.keys() - statuses.keys():
            del self._outages[name], self._operand_waits[name]
            self._outage_seconds.remove(name)
        self._samples = found

    def _time_outages(self, policy: str, nodes: list[ManagedNode]) -> Iterator[Sample]:
        """One that began before this process did is counted from the start of the node's present phase."""
        before, histogram = self._outages.get(policy, {}), self._outage_seconds.labels(policy)
        out = (each for each in nodes if each.state.change and _is_out_of_service(each))
        self._outages[policy] = began = {
            each.node.name: before.get(each.node.name) or each.state.since or now() for each in out
        }
        for name in before.keys() - began.keys():
            histogram.observe(max(now() - before[name], 0))
        if began:
            yield "out_of_service_started_timestamp_seconds", (policy,), min(began.values())

    def _time_operands(self, policy: str, nodes: list[ManagedNode]) -> Iterator[Sample]:
        before = self._operand_waits.get(policy, {})
        waiting = (each.node.name for each in nodes if not each.facts.operands.ready and each.node.up)
        self._operand_waits[policy] = began = {name: before.get(name) or now() for name in waiting}
        yield "nodes_awaiting_operands", (policy,), len(began)
        if began:
            yield "operand_wait_started_timestamp_seconds", (policy,), min(began.values())

    def collect(self) -> Iterator[Metric]:
        for name, (description, *label_names) in _POLICY_GAUGES.items():
            family = GaugeMetricFamily(f"{_PREFIX}_{name}", description, labels=["policy", *label_names])
            for gauge, values, value in self._samples:
                if gauge == name:
                    family.add_metric(values, value)
            yield family


def _is_out_of_service(managed: ManagedNode) -> bool:
    """A node that waits for its jobs is tainted, but still does their work."""
    return managed.state.is_tainted and not isinstance(managed.state.phase, WaitingForJobs)


def _state(managed: ManagedNode) -> str:
    if managed.state.change:
        return "changing"
    return "ready" if managed.has_driver_ready else "not_ready"


def samples(policy: str, result: PolicyResult | None, status: Json) -> Iterator[Sample]:
    for condition in status["conditions"]:
        yield "condition", (policy, condition["type"], condition["reason"]), condition["status"] == "True"
    if result is None:
        return
    nodes, fate = result.nodes, result.rollout.fate
    yield "rollout_halted", (policy,), bool(fate.halt or fate.failed_builds)
    for reason, count in Tally(managed.problem.reason for managed in nodes if managed.problem).items():
        yield "node_problems", (policy, reason), count
    phases = count_by(phase_of, nodes)
    for phase in _PHASES:
        yield "node_phases", (policy, phase), phases[phase]
    # WaitingForJobs is a kind of Draining, but may rightly last for days.
    if drains := [managed.state.since for managed in nodes if type(managed.state.phase) is Draining]:
        yield "drain_started_timestamp_seconds", (policy,), min(drains)
    if summary := status.get("kernelModule"):
        states = count_by(_state, (managed for managed in nodes if managed.selected))
        for state in ("ready", "changing", "not_ready"):
            yield "nodes", (policy, state), states[state]
        yield "nodes_updated", (policy,), summary["updated"]
        yield "loader", (policy, summary["loader"]), 1
