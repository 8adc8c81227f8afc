"""pauseLabels: we change a label that other people's DaemonSets select on, so that they leave a changing node.

A paused label keeps its own value, with a suffix. So nothing has to remember that, and any later pass restores it. It
is changed and not removed, since the GPU operator puts back a label that is missing.
"""

from collections.abc import Iterator

from controller.node.labels import NodeLabels, others_are_paused
from controller.planning.policy import PolicyPlan
from controller.snapshot.node import Node
from controller.snapshot.snapshot import Snapshot


def _has_a_paused_label(node: Node) -> bool:
    return bool(node.paused)


def _asked_by(plan: PolicyPlan, snapshot: Snapshot) -> Iterator[tuple[str, frozenset[str]]]:
    """Each node on which the policy wants labels paused, with their keys.

    A policy that could not be planned keeps paused what is.
    """
    if plan.result:
        keys = plan.context.pausable(plan.result.revision.upgrade.pause_labels)
        yield from ((each.node.name, keys) for each in plan.nodes if keys and others_are_paused(each.state))
    else:
        nodes = snapshot.nodes.values()
        yield from ((node.name, node.paused) for node in nodes if others_are_paused(node.state(plan.context.names)))


def plan_pauses(plans: list[PolicyPlan], snapshot: Snapshot) -> dict[str, NodeLabels]:
    """By node, the labels to pause or restore.

    A label is the whole node's, so it follows from every policy's state there.
    """
    asked: dict[str, frozenset[str]] = {}
    for name, keys in (each for plan in plans for each in _asked_by(plan, snapshot)):
        asked[name] = keys | asked.get(name, keys)
    changed = {}
    for node in snapshot.nodes_where(_has_a_paused_label, also=asked):
        if node.has_an_unknown_phase:
            continue
        wanted = asked.get(node.name, frozenset())
        restored: NodeLabels = {key: node.labels[key] for key in node.paused - wanted}
        if changes := restored | node.as_paused(wanted - node.paused):
            changed[node.name] = changes
    return changed
