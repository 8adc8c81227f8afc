"""Our two taints. Each is one for the whole node, and so follows from every policy's state there."""

from api import labels
from controller.planning.policy import PolicyPlan
from controller.snapshot.node import UPGRADING, Node, Taint


def _is_serving(node: Node, plan: PolicyPlan) -> bool:
    state, spec = node.state(plan.context.names), plan.policy.spec
    if not plan.result or not state.at_rest or (spec.kernel_module and not state.driver.loaded):
        return False
    return not spec.resource_registration or plan.result.operands.plugin_is_serving(node, spec.resource_registration)


def _has_started_up(node: Node, plans: list[PolicyPlan]) -> bool:
    """Whether every policy that takes the node on has its driver and plugin running there."""
    taking_on = [plan for plan in plans if node.name in plan.taken_on]
    return bool(taking_on) and all(_is_serving(node, plan) for plan in taking_on)


def _holding_budget(plan: PolicyPlan, nodes: list[Node]) -> set[str]:
    if plan.result:
        return {managed.node.name for managed in plan.nodes if managed.state.holds_budget}
    return {node.name for node in nodes if node.state(plan.context.names).holds_budget}


def plan_taints(plans: list[PolicyPlan], nodes: list[Node]) -> dict[str, tuple[Taint, ...]]:
    """All the taints of each node whose taints must change."""
    changing = {name for plan in plans for name in _holding_budget(plan, nodes)}
    changed = {}
    for node in nodes:
        taints = node.taints
        if node.name in changing:
            taints += () if node.has_taint(labels.UPGRADING_TAINT) else (UPGRADING,)
        elif taints:
            taints = _without(taints, labels.UPGRADING_TAINT)
        if taints and node.has_taint(labels.STARTUP_TAINT) and _has_started_up(node, plans):
            taints = _without(taints, labels.STARTUP_TAINT)
        if taints != node.taints:
            changed[node.name] = taints
    return changed


def _without(taints: tuple[Taint, ...], key: str) -> tuple[Taint, ...]:
    return tuple(taint for taint in taints if taint.key != key)
