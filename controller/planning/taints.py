"""Our two taints, and the annotations that keep autoscalers off a changing node.

Each is one for the whole node, and so follows from every policy's state there.
"""

from api import labels
from controller.planning.policy import PolicyPlan
from controller.planning.startup import has_started_up
from controller.snapshot.node import UPGRADING, Node, Taint
from controller.snapshot.snapshot import Snapshot
from controller.stored import pins
from controller.stored.phases import Unknown
from controller.stored.state import NodeState


def _has_a_taint_of_ours(node: Node) -> bool:
    return node.has_taint(labels.UPGRADING_TAINT) or node.is_starting


def _is_pinned(node: Node) -> bool:
    return bool(node.pins)


def _wants_the_taint(node: Node, state: NodeState) -> bool:
    return node.has_taint(labels.UPGRADING_TAINT) if isinstance(state.phase, Unknown) else state.is_tainted


def _tainted_by(plan: PolicyPlan, snapshot: Snapshot) -> set[str]:
    if plan.result:
        return {each.node.name for each in plan.nodes if each.state.change and _wants_the_taint(each.node, each.state)}
    return {node.name for node in snapshot.nodes.values() if _wants_the_taint(node, node.state(plan.context.names))}


def plan_taints(plans: list[PolicyPlan], snapshot: Snapshot) -> dict[str, tuple[Taint, ...]]:
    """All the taints of each node whose taints must change."""
    changing = {name for plan in plans for name in _tainted_by(plan, snapshot)}
    changed = {}
    for node in snapshot.nodes_where(_has_a_taint_of_ours, also=changing):
        taints = node.taints
        if node.name in changing:
            taints += () if node.has_taint(labels.UPGRADING_TAINT) else (UPGRADING,)
        else:
            taints = _without(taints, labels.UPGRADING_TAINT)
        if node.is_starting and has_started_up(node, plans):
            taints = _without(taints, *labels.STARTUP_TAINTS)
        if taints != node.taints:
            changed[node.name] = taints
    return changed


def _without(taints: tuple[Taint, ...], *keys: str) -> tuple[Taint, ...]:
    return tuple(taint for taint in taints if taint.key not in keys)


def plan_pins(plans: list[PolicyPlan], snapshot: Snapshot) -> dict[str, dict[str, str | None]]:
    """By node, the annotations to change. A node that is down is not pinned, so that it can be replaced."""
    placed = {each.node.name for plan in plans for each in plan.nodes if each.state.change and each.state.holds_a_place}
    for plan in (plan for plan in plans if not plan.result):
        placed.update(node.name for node in snapshot.nodes.values() if node.state(plan.context.names).holds_a_place)
    changed = {}
    for node in snapshot.nodes_where(_is_pinned, also=placed):
        if node.has_an_unknown_phase:
            continue
        found = dict(node.pins)
        ours = pins.decode(found.get(labels.PINNED, "{}"))
        if node.name in placed and node.up:
            ours = {
                key: found.get(key) for key, value in labels.DO_NOT_REMOVE.items() if found.get(key) != value
            } | ours
            wanted = {**labels.DO_NOT_REMOVE, labels.PINNED: pins.encode(ours)}
        else:
            wanted = {
                key: ours[key] for key, value in labels.DO_NOT_REMOVE.items() if key in ours and found.get(key) == value
            }
            wanted[labels.PINNED] = None
        if changes := {key: value for key, value in wanted.items() if found.get(key) != value}:
            changed[node.name] = changes
    return changed
