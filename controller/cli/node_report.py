"""One node under one policy, as `nodes` and `explain` both report it. They share this so that they cannot disagree."""

from collections.abc import Iterator
from typing import NamedTuple

from api import Json
from controller.cli import live
from controller.cli.advice import next_step
from controller.planning.policy import PolicyPlan
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import format_time
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.status.nodes import QUEUED, phase_of, running_image, wanted_image, why
from controller.status.result import PolicyResult
from controller.stored.phases import Unmanaged


class NodeReport(NamedTuple):
    node: str
    # Empty for a node that no policy selects.
    policy: str
    kernel: str
    phase: str
    # Its problem, or else what it does or waits for.
    why: str
    running_image: str = ""
    wanted_image: str = ""
    since: float = 0.0
    problem: Problem | None = None

    @property
    def next_step(self) -> str | None:
        return next_step(self.problem.reason, self.policy, self.node) if self.problem else None

    def data(self) -> Json:
        return {
            "node": self.node,
            "policy": self.policy or None,
            "kernel": self.kernel,
            "runningImage": self.running_image or None,
            "wantedImage": self.wanted_image or None,
            "phase": self.phase,
            "since": format_time(self.since) if self.since else None,
            "why": self.why,
            "problem": self.problem and {**self.problem._asdict(), "next": self.next_step},
        }


def report_on(policy: str, result: PolicyResult, planned: ManagedNode) -> NodeReport:
    managed = live.as_stored(planned)
    node, phase, since = managed.node, phase_of(managed), managed.state.since
    if phase == QUEUED:
        # Nothing records when a node that the policy has never had came to be selected.
        since = max(since, result.revision.fate.since) if managed.found.is_taken_on else 0.0
    images = running_image(result, managed), wanted_image(result, managed)
    return NodeReport(node.name, policy, node.kernel, phase, why(result, planned), *images, since, managed.problem)


def _reports_of(plan: PolicyPlan, nodes: dict[str, Node]) -> Iterator[NodeReport]:
    if result := plan.result:
        yield from (report_on(plan.policy.name, result, managed) for managed in result.nodes)
        return
    # The policy cannot be planned, so its selector is not known. What it has stored on nodes is.
    cause, names = plan.effects.errors[0], plan.context.names
    for node in (node for node in nodes.values() if names.state in node.states):
        state, said = node.state(names), f"{cause.reason}: {cause.message}"
        yield NodeReport(node.name, plan.policy.name, node.kernel, state.phase.name, said, "?", "?", state.since, cause)


def reports(nodes: dict[str, Node], plans: list[PolicyPlan], policy: str | None = None) -> list[NodeReport]:
    """Those of one policy; or of every policy, and one for each node that has none. Sorted by node, then policy."""
    chosen = (plan for plan in plans if policy in (None, plan.policy.name))
    found = [report for plan in chosen for report in _reports_of(plan, nodes)]
    if policy is None:
        others = nodes.keys() - {report.node for report in found}
        phase, reason = Unmanaged().name, "no policy selects it"
        found += (NodeReport(name, "", nodes[name].kernel, phase, reason) for name in others)
    return sorted(found, key=lambda report: report[:2])
