"""Our two taints. Each is one for the whole node, and so follows from every policy's state there."""

from api import labels
from controller.planning.policy import PolicyPlan
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.node import UPGRADING, Node, Taint
from controller.stored.phases import Soaking, Unknown
from controller.stored.state import NodeState


def _is_serving(managed: ManagedNode, plan: PolicyPlan) -> bool:
    state, spec = managed.node.state(plan.context.names), plan.policy.spec
    if not (state.at_rest or isinstance(state.phase, Soaking)) or (spec.kernel_module and not state.driver.loaded):
        return False
    return managed.facts.operands.ready and (bool(state.operands) or not spec.resource_registration)


def _has_started_up(node: Node, plans: list[PolicyPlan]) -> bool:
    """Whether every policy that takes the node on has its driver and operands running there."""
    taking_on = [(plan.taken_on[node.name], plan) for plan in plans if node.name in plan.taken_on]
    return bool(taking_on) and all(_is_serving(managed, plan) for managed, plan in taking_on)


def _wants_the_taint(node: Node, state: NodeState) -> bool:
    return node.has_taint(labels.UPGRADING_TAINT) if isinstance(state.phase, Unknown) else state.is_tainted


def _tainted_by(plan: PolicyPlan, nodes: list[Node]) -> set[str]:
    if plan.result:
        return {each.node.name for each in plan.nodes if each.state.change and _wants_the_taint(each.node, each.state)}
    return {node.name for node in nodes if _wants_the_taint(node, node.state(plan.context.names))}


def plan_taints(plans: list[PolicyPlan], nodes: list[Node]) -> dict[str, tuple[Taint, ...]]:
    """All the taints of each node whose taints must change."""
    changing = {name for plan in plans for name in _tainted_by(plan, nodes)}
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
