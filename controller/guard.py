"""The guard stands between a plan and its writes. It uses none of the planner's rules, and knows no phases.

From stored places and exemptions alone it refuses a taint beyond the limit, an eviction from a node that is neither
tainted nor down, and the removal of a loader's object that a node still selects. The planner should ask for none of
these, so each refusal is a bug in it. Where the two could count differently, the guard takes the more lenient count.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from api import Json, kinds, labels
from controller.snapshot.node import Node, NodeEdit
from controller.snapshot.pod import LOADER
from controller.snapshot.policy import Policy, names_of
from controller.snapshot.snapshot import Snapshot
from controller.snapshot.workload import Workload
from controller.stored import revisions, state_format
from controller.stored.state import EMPTY, Exemption, NodeState

TAINT, EVICTION, REMOVAL = "taint", "eviction", "removal"
_MAY_TAINT = (Exemption.VERSION_LABEL, Exemption.RECREATE, Exemption.NEXT_BOOT)


class Refused(NamedTuple):
    write: str
    # The node, the pod's UID or the object's UID.
    subject: str
    why: str


def refusals(
    snapshot: Snapshot, edits: Mapping[str, NodeEdit], evictions: Iterable[Workload], removals: Iterable[Json]
) -> list[Refused]:
    return [*_taints(snapshot, edits), *_evictions(snapshot, edits, evictions), *_removals(snapshot, edits, removals)]


def _after(node: Node, edit: NodeEdit | None, annotation: str) -> NodeState:
    if edit is None or annotation not in edit.annotations:
        return node.states.get(annotation) or EMPTY
    return (state_format.decode(text) if (text := edit.annotations[annotation]) else None) or EMPTY


def _is_tainted_after(node: Node, edit: NodeEdit | None) -> bool:
    taints = node.taints if edit is None or edit.taints is None else edit.taints
    return any(taint.key == labels.UPGRADING_TAINT for taint in taints)


def _limit(snapshot: Snapshot, policy: Policy, names: labels.Names) -> int:
    """A policy that has lost its kernelModule goes by the upgradePolicy that its revisions remember."""
    selector, upgrades = policy.spec.selector.items(), [policy.spec.upgrade]
    nodes = sum(names.state in node.states or selector <= node.labels.items() for node in snapshot.nodes.values())
    for obj in () if policy.spec.kernel_module else snapshot.objects.get(kinds.REVISION, {}).values():
        if obj["metadata"]["labels"].get(labels.POLICY) == names.id:
            with suppress(*revisions.DAMAGED):
                upgrades.append(revisions.decode_fate(obj["metadata"]["annotations"]).upgrade)
    return max(upgrade.budget(nodes) for upgrade in upgrades)


def _taints(snapshot: Snapshot, edits: Mapping[str, NodeEdit]) -> Iterator[Refused]:
    policies = {names_of(name, snapshot.settings.namespace): each for name, each in snapshot.policies.items()}

    def needs_room(node: Node) -> bool:
        if node.has_taint(labels.UPGRADING_TAINT) or not _is_tainted_after(node, edits[node.name]):
            return False
        changes = (_after(node, edits[node.name], names.state).change for names in policies)
        is_exempt = any(change and change.exemption in _MAY_TAINT for change in changes)
        return not is_exempt and not any(node.state(names).holds_a_place for names in policies)

    def keeps_a_place(node: Node, names: labels.Names) -> bool:
        holds_one = node.state(names).holds_a_place and _after(node, edits.get(node.name), names.state).holds_a_place
        return holds_one and not any(node.is_held(each) for each in policies)

    def stays_with(node: Node, names: labels.Names) -> bool:
        return node.state(names).is_taken_on and _after(node, edits.get(node.name), names.state).is_taken_on

    if not (tainting := [snapshot.nodes[name] for name in sorted(edits) if needs_room(snapshot.nodes[name])]):
        return
    nodes = snapshot.nodes.values()
    changing = {node.name: node for node in nodes for state in node.states.values() if state and state.change}
    places = [node for node in changing.values() if any(keeps_a_place(node, names) for names in policies)]
    limits = {names: _limit(snapshot, policy, names) for names, policy in policies.items()}
    taken = {names: sum(stays_with(node, names) for node in places) for names in policies}
    for node in tainting:
        serving = [
            each
            for each in policies
            if _after(node, edits[node.name], each.state).change or node.state(each).is_taken_on
        ]
        if full := next((names for names in serving if taken[names] >= limits[names]), None):
            why = f"Policy {full.policy} has {taken[full]} nodes out already, and allows {limits[full]}."
            yield Refused(TAINT, node.name, why)
            continue
        for names in serving:
            taken[names] += 1


def _evictions(snapshot: Snapshot, edits: Mapping[str, NodeEdit], evictions: Iterable[Workload]) -> Iterator[Refused]:
    for pod in evictions:
        node = snapshot.nodes[pod.node]
        if node.up and not (node.has_taint(labels.UPGRADING_TAINT) and _is_tainted_after(node, edits.get(node.name))):
            yield Refused(EVICTION, pod.uid, f"Pod {pod.key} is on {node.name}, which is neither tainted nor down.")


def _removals(snapshot: Snapshot, edits: Mapping[str, NodeEdit], removals: Iterable[Json]) -> Iterator[Refused]:
    for obj in removals:
        metadata = obj["metadata"]
        for node in snapshot.nodes.values() if (selector := _loader_selector(obj)) else ():
            changed = edits[node.name].labels if node.name in edits else {}
            if selector.items() <= node.labels.items() and changed.keys().isdisjoint(selector):
                yield Refused(REMOVAL, metadata["uid"], f"{obj['kind']} {metadata['name']} still selects {node.name}.")
                break


def _loader_selector(obj: Json) -> dict[str, str]:
    """Empty for an object that loads no driver."""
    if obj["kind"] == kinds.MODULE.name:
        return dict(obj["spec"].get("selector", {})) if "moduleLoader" in obj["spec"] else {}
    template = obj["spec"]["template"] if obj["kind"] == kinds.DAEMON_SET.name else {}
    found = template.get("metadata", {}).get("labels", {})
    is_a_driver_operand = labels.OPERAND in found and labels.DRIVER in found
    is_a_loader = found.get(labels.COMPONENT) == LOADER or is_a_driver_operand
    return dict(template["spec"].get("nodeSelector", {})) if is_a_loader else {}
