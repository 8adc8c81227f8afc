"""Prometheus metrics. None has a label for each node."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from api import Json
from controller.rollout.managed_node import ManagedNode
from controller.status.result import PolicyResult
from controller.stored.phases import Draining

_PREFIX = "kmod_operator"
_POLICY_GAUGES = {
    "nodes": ("Selected nodes, by state: ready, changing or not_ready.", "state"),
    "nodes_updated": ("Selected nodes that run the driver in the spec.",),
    "node_problems": ("Nodes with a problem, by its reason.", "reason"),
    "loader": ("1 for the loader in use.", "loader"),
    "condition": ("1 for each condition that is true.", "type", "reason"),
    "drain_started_timestamp_seconds": ("When the oldest unfinished drain began.",),
}

Sample = tuple[str, tuple[str, ...], float]


class Metrics(Collector):
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.leader = Gauge(f"{_PREFIX}_leader", "1 in the replica that leads.", registry=registry)
        self.rollbacks = Counter(
            f"{_PREFIX}_rollbacks", "Rollouts that failed and went back.", ["policy"], registry=registry
        )
        self.reconciles = Counter(f"{_PREFIX}_reconciles", "Passes, by result.", ["result"], registry=registry)
        self.reconcile_seconds = Histogram(f"{_PREFIX}_reconcile_seconds", "Duration of a pass.", registry=registry)
        self._requests = Counter(
            f"{_PREFIX}_api_requests", "API requests. Code 0 is no reply.", ["method", "code"], registry=registry
        )
        self._request_seconds = Histogram(
            f"{_PREFIX}_api_request_seconds", "API latency.", ["method"], registry=registry
        )
        self._samples: list[Sample] = []
        for result in ("success", "error"):
            self.reconciles.labels(result)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_request(self, method: str, status: int, seconds: float) -> None:
        self._requests.labels(method, status).inc()
        self._request_seconds.labels(method).observe(seconds)

    def show(self, results: dict[str, PolicyResult | None], statuses: dict[str, Json]) -> None:
        self._samples = [
            sample for name, status in statuses.items() for sample in _samples(name, results[name], status)
        ]
        for name in statuses:
            self.rollbacks.labels(name)

    def collect(self) -> Iterator[Metric]:
        for name, (description, *label_names) in _POLICY_GAUGES.items():
            family = GaugeMetricFamily(f"{_PREFIX}_{name}", description, labels=["policy", *label_names])
            for gauge, values, value in self._samples:
                if gauge == name:
                    family.add_metric(values, value)
            yield family


def _state(managed: ManagedNode) -> str:
    if managed.state.change:
        return "changing"
    return "ready" if managed.has_driver_loaded else "not_ready"


def _samples(policy: str, result: PolicyResult | None, status: Json) -> Iterator[Sample]:
    for condition in status["conditions"]:
        yield "condition", (policy, condition["type"], condition["reason"]), condition["status"] == "True"
    if result is None:
        return
    nodes = result.nodes
    for reason, count in Tally(managed.problem.reason for managed in nodes if managed.problem).items():
        yield "node_problems", (policy, reason), count
    if drains := [managed.state.since for managed in nodes if isinstance(managed.state.phase, Draining)]:
        yield "drain_started_timestamp_seconds", (policy,), min(drains)
    if summary := status.get("kernelModule"):
        states = Tally(_state(managed) for managed in nodes if managed.selected)
        for state in ("ready", "changing", "not_ready"):
            yield "nodes", (policy, state), states[state]
        yield "nodes_updated", (policy,), summary["updated"]
        yield "loader", (policy, summary["loader"]), 1
