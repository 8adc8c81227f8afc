"""Why a plan would leave nodes as they are, so that "no node would change" always comes with its cause."""

from collections.abc import Container

from api import Json
from controller.planning.policy import PolicyPlan
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem

_UP_TO_DATE = Problem("UpToDate", "They already have what the policy asks for.")
_NOTHING_TO_RUN = Problem("UpToDate", "The policy has no driver and no operand for them.")


def _why_none_is_selected(plan: PolicyPlan) -> Problem:
    """Names the labels that no node has, since one of those is the likely typo."""
    selector, nodes = plan.policy.spec.selector.items(), plan.context.snapshot.nodes.values()
    lacking = [(key, value) for key, value in selector if not any(node.labels.get(key) == value for node in nodes)]
    named = ", ".join(f"{key}={value}" for key, value in lacking or selector)
    if not nodes:
        return Problem("NoNodesSelected", "The cluster has no nodes.")
    which = "all of the labels" if not lacking else "any of the labels" if len(lacking) > 1 else "the label"
    return Problem("NoNodesSelected", f"No node has {which} {named}.")


def _why(plan: PolicyPlan, managed: ManagedNode) -> Problem:
    assert plan.result
    if cause := managed.obstacle or managed.desired.problem or managed.problem:
        return cause
    if plan.policy.deleting:
        return Problem("Deleting", "The policy has nothing left on them.")
    if stall := plan.result.decision.stalled or plan.result.revision.failure:
        return Problem(stall.reason, "The policy would be stalled.")
    return _UP_TO_DATE if managed.found.is_taken_on else _NOTHING_TO_RUN


def why_unchanged(plan: PolicyPlan, changed: Container[tuple[str, str]]) -> list[Json]:
    """The selected nodes that would not change, by cause. `changed` has the policy and node of each that would."""
    policy, selected = plan.policy.name, [managed for managed in plan.nodes if managed.selected]
    by_cause: dict[Problem, list[str]] = {} if selected else {_why_none_is_selected(plan): []}
    for managed in (each for each in selected if (policy, each.node.name) not in changed):
        by_cause.setdefault(_why(plan, managed), []).append(managed.node.name)
    return [{"policy": policy, **cause._asdict(), "nodes": sorted(nodes)} for cause, nodes in sorted(by_cause.items())]
