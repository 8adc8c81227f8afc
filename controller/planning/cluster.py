"""All policies' plans, joined: the objects that they share, and one edit for each node."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from api import Json, kinds, labels
from controller.install import monitoring
from controller.objects.context import SHARED, PlanContext
from controller.objects.effects import Child
from controller.objects.manifests import identity
from controller.planning import orphaning
from controller.planning.neighbours import Neighbour
from controller.planning.pausing import plan_pauses
from controller.planning.policy import Observed, PolicyPlan, observe_policy, plan_policy
from controller.planning.pruning import find_unwanted
from controller.planning.revisions import written_by_a_newer_release
from controller.planning.taints import plan_pins, plan_taints
from controller.rollout.dependencies import lowest_first
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import Clock
from controller.snapshot.node import Node, NodeEdit
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot
from controller.virtualization import kubevirt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """All that one pass is to write."""

    policies: list[PolicyPlan]
    # Each with the policy that asked for it first.
    children: list[tuple[PolicyPlan, Child]]
    prune: list[Json]
    edits: dict[str, NodeEdit]
    kubevirt_patch: tuple[kubevirt.Installation, Json] | None
    # Deleted policies of which nothing is left.
    finished: list[Policy]


def plan_cluster(snapshot: Snapshot, clock: Clock, *, may_fold: bool = False) -> Plan:
    """Plans one pass for every policy. It does no I/O.

    With `may_fold` the writes and the status are the same, but one resting node may be listed for many.
    """
    plans = _plan_each(snapshot, clock, may_fold=may_fold)
    if any(plan.misrepresents for plan in plans):
        plans = _plan_each(snapshot, clock, may_fold=False)
    children = _children(plans)
    pruning = find_unwanted(plans, [child for _, child in children], snapshot, clock)
    kubevirt_patch = _kubevirt_patch(plans, snapshot)

    def is_finished(plan: PolicyPlan) -> bool:
        if plan.policy.orphaning:
            return plan.released or not plan.result
        awaits_kubevirt = plan.policy.spec.virtualization is not None and kubevirt_patch is not None
        return plan.released and pruning.remaining.isdisjoint((plan.context.names.id, SHARED)) and not awaits_kubevirt

    finished = [plan.policy for plan in plans if is_finished(plan)]
    return Plan(plans, children, pruning.unwanted, _node_edits(plans, snapshot), kubevirt_patch, finished)


def _plan_each(snapshot: Snapshot, clock: Clock, *, may_fold: bool) -> list[PolicyPlan]:
    """Plans each policy, oldest first but after those that it depends on.

    Each knows what those before it have just started.
    """
    policies = (orphaning.as_planned(policy, snapshot) for policy in snapshot.policies.values())
    oldest_first = sorted(policies, key=lambda policy: (policy.created, policy.name))
    contexts = {policy.name: PlanContext(policy, snapshot, clock) for policy in lowest_first(oldest_first)}
    plans, observed, by_node = dict[str, PolicyPlan](), dict[str, Observed](), dict[str, dict[str, ManagedNode]]()
    for name, context in contexts.items():
        # Also if it is being deleted: what this release cannot read may say how to unload.
        if newer := written_by_a_newer_release(context):
            plans[name] = PolicyPlan.on_hold(context, newer)
            continue
        if context.policy.faults and not context.policy.deleting:
            plans[name] = PolicyPlan.on_hold(
                context, [Problem("InvalidPolicy", each) for each in context.policy.faults]
            )
            continue
        with _on_hold_if_it_fails(context, plans):
            observed[name] = observe_policy(context, oldest_first, by_node, may_fold=may_fold)
            if any(name in policy.spec.depends_on for policy in oldest_first):
                by_node[name] = {each.node.name: each for each in observed[name].nodes}
    neighbours = {
        name: Neighbour.before_its_plan(context, observed[name].nodes if name in observed else None)
        for name, context in contexts.items()
        if len(contexts) > 1
    }
    for name in list(observed):
        with _on_hold_if_it_fails(contexts[name], plans):
            others = [neighbour for other, neighbour in neighbours.items() if other != name]
            plans[name] = plan = plan_policy(contexts[name], observed.pop(name), others)
            if plan.result and others:
                neighbours[name] = neighbours[name].after(plan.nodes, plan.result.rollout.account)
    return [plans[name] for name in contexts]


@contextmanager
def _on_hold_if_it_fails(context: PlanContext, plans: dict[str, PolicyPlan]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.exception("cannot plan", extra={"policy": context.policy.name})
        cause = Problem("InternalError", f"The policy cannot be planned, so nothing changes: {error!r}")
        plans[context.policy.name] = PolicyPlan.on_hold(context, [cause])


def _children(plans: list[PolicyPlan]) -> list[tuple[PolicyPlan, Child]]:
    """The objects that the policies ask for, each once. One that several ask for follows the oldest."""
    asked = [(plan, child) for plan in plans for child in plan.effects.children]
    if active := next((plan for plan in plans if plan.result and not plan.policy.deleting), None):
        asked += ((active, Child(obj)) for obj in monitoring.objects(active.context))
    first: dict[object, tuple[PolicyPlan, Child]] = {}
    for plan, child in asked:
        # Of one policy's two wishes for an object, leaving it behind is the later and the stronger.
        if first.setdefault(identity(child.obj), (plan, child))[0] is plan and child.outlives_policy:
            first[identity(child.obj)] = plan, child
    # Revisions go last, so that a loader hears of an edit without waiting for them.
    return sorted(first.values(), key=lambda each: each[1].obj["kind"] == kinds.REVISION.name)


def _node_edits(plans: list[PolicyPlan], snapshot: Snapshot) -> dict[str, NodeEdit]:
    edits: dict[str, NodeEdit] = {}
    for each in (*(plan.edits for plan in plans), _kvm_edits(plans, snapshot)):
        for name, edit in each.items():
            merged = edits.setdefault(name, NodeEdit())
            merged.labels |= edit.labels
            merged.annotations |= edit.annotations
            merged.takes_budget |= edit.takes_budget
            merged.frees_budget |= edit.frees_budget
    for name, taints in plan_taints(plans, snapshot).items():
        edits.setdefault(name, NodeEdit()).taints = taints
    for name, annotations in plan_pins(plans, snapshot).items():
        edits.setdefault(name, NodeEdit()).annotations |= annotations
    for name, paused in plan_pauses(plans, snapshot).items():
        edits.setdefault(name, NodeEdit()).labels |= paused
    return edits


def _has_a_kvm_answer(node: Node) -> bool:
    return bool(node.kvm_boot)


def _kvm_edits(plans: list[PolicyPlan], snapshot: Snapshot) -> dict[str, NodeEdit]:
    """The edits to the nodes' KVM label.

    That is the node's and not a policy's, so any policy that has an answer gives it.
    """
    answers: dict[str, str | None] = {}
    for result in (plan.result for plan in plans if plan.result):
        for name, found in (result.virtualization.kvm or {}).items():
            answers[name] = answers.get(name) or found.label
    all_planned, edits = all(plan.result for plan in plans), {}
    for node in snapshot.nodes_where(_has_a_kvm_answer, also=answers):
        if node.name in answers or (node.kvm_boot and all_planned):
            label = answers.get(node.name)
            if label != node.labels.get(labels.KVM) or node.kvm_boot != (node.boot if label else ""):
                edits[node.name] = NodeEdit({labels.KVM: label}, {labels.KVM_BOOT: label and node.boot})
    return edits


def _kubevirt_patch(plans: list[PolicyPlan], snapshot: Snapshot) -> tuple[kubevirt.Installation, Json] | None:
    installation = kubevirt.find(snapshot)
    if not installation or not snapshot.served.get(installation.kind):
        return None
    found = [plan.result.virtualization for plan in reversed(plans) if plan.result]
    wanted = {function: name for each in found for function, name in each.permit.items()}
    if len(found) < len(plans):
        # What is there may belong to the policy that cannot be read.
        wanted = kubevirt.recorded_resources(installation) | wanted
    # virt-handler reads a resource's devices once, so every node binds before any is permitted.
    bound = (each.passthrough for each in found if not each.passthrough.pending)
    patch = kubevirt.patch(installation, wanted, {pf: id_ for each in bound for pf, id_ in each.device_ids.items()})
    return (installation, patch) if patch else None
