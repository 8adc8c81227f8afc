"""All policies' plans, joined: what they share, what none of them wants any more, and one edit for each node."""

import logging
from dataclasses import dataclass, field

from api import Json, kinds, labels
from controller.install import monitoring
from controller.objects.manifests import SHARED, Builder, Child, identity
from controller.operands.plan import ROLES
from controller.planning.policy import PolicyPlan, plan_policy
from controller.snapshot import pod as pods
from controller.snapshot.clock import Clock, parse_time
from controller.snapshot.node import UPGRADING, Node, NodeEdit
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot
from controller.snapshot.state import EMPTY, STEADY, decode
from controller.virtualization import kubevirt

log = logging.getLogger(__name__)
# How long a deleted policy waits for another controller's finalizer on one of its objects.
_FINALIZER_SECONDS = 10


@dataclass
class Plan:
    policies: list[PolicyPlan]
    # Each with the policy that asked for it first.
    children: list[tuple[PolicyPlan, Child]] = field(default_factory=list)
    prune: list[Json] = field(default_factory=list)
    edits: dict[str, NodeEdit] = field(default_factory=dict)
    kubevirt_patch: tuple[kubevirt.Installation, Json] | None = None
    # Deleted policies of which nothing is left.
    finished: list[Policy] = field(default_factory=list)


def _plan_or_hold(policy: Policy, oldest_first: list[Policy], snapshot: Snapshot, clock: Clock) -> PolicyPlan:
    try:
        return plan_policy(policy, oldest_first, snapshot, clock)
    except Exception as error:
        log.exception("cannot plan", extra={"policy": policy.name})
        builder = Builder(policy, snapshot, labels.Names(policy.name, snapshot.settings.namespace))
        builder.errors.append(Problem("InternalError", f"The policy cannot be planned, so nothing changes: {error!r}"))
        return PolicyPlan(builder)


def _owner(obj: Json, plans: list[PolicyPlan]) -> str | None:
    """A policy's id, also for what Intel's operator made for a policy of that name."""
    metadata = obj["metadata"]
    found = metadata.get("labels", {})
    if found.get(labels.MANAGED_BY) == labels.OPERATOR:
        return str(found.get(labels.POLICY))
    for plan in plans:
        names = plan.builder.names
        owned = any(reference["uid"] == plan.builder.policy.uid for reference in metadata.get("ownerReferences", ()))
        if owned or (obj["kind"] == "DaemonSet" and found.get("owner") == names.policy):
            return names.id
    return None


def _collect_objects(plan: Plan, snapshot: Snapshot, clock: Clock) -> set[str]:
    """Returns the ids of the policies that still have objects."""
    wanted, remaining = set(), set()
    for each in plan.policies:
        for child in each.builder.children:
            if identity(child.obj) not in wanted:
                wanted.add(identity(child.obj))
                plan.children.append((each, child))
    planned = {each.builder.names.id for each in plan.policies if each.findings}
    orphans = {key for each in plan.policies for key in each.orphans}
    if len(planned) == len(plan.policies):
        planned.add(SHARED)
    for kind in kinds.CHILDREN:
        # An object of a kind that cannot be read may well be wanted.
        for key, obj in snapshot.objects.get(kind, {}).items() if snapshot.served.get(kind) else ():
            if (owner := _owner(obj, plan.policies)) not in planned:
                continue
            deleted = obj["metadata"].get("deletionTimestamp")
            if (kind, key) not in wanted and not deleted and not _needs_unreadable_api(obj, snapshot):
                plan.prune.append(obj)
                remaining.add(owner)
            elif deleted:
                remaining |= set() if clock.passed(parse_time(deleted) + _FINALIZER_SECONDS) else {owner}
            elif (kind, key) not in orphans or obj["metadata"].get("ownerReferences"):
                remaining |= {owner} - {SHARED}
    return remaining


def _needs_unreadable_api(obj: Json, snapshot: Snapshot) -> bool:
    if obj["kind"] == kinds.MODULE.name:
        return not snapshot.kmm
    return snapshot.served.get(kinds.SCC, False) is None and obj["metadata"]["name"].endswith(
        ("-scc-role", "-scc-binding")
    )


def _is_serving(node: Node, plans: list[PolicyPlan], snapshot: Snapshot) -> bool:
    """Whether every policy that takes the node on has its driver and plugin running there."""
    selecting = [plan.builder for plan in plans if node.name in plan.taken_on]
    for builder in selecting:
        spec, state = builder.policy.spec, node.states.get(builder.names.state) or EMPTY
        if state.phase != STEADY or (spec.kernel_module and not state.ready):
            return False
        if spec.resource_registration:
            role = ROLES[spec.resource_registration]
            owners = ((role, builder.names.child(role)), (pods.KMM_PLUGIN, builder.names.module))
            if not any(pod.ready for owner in owners for pod in snapshot.pods_by_node(*owner).get(node.name, ())):
                return False
    return bool(selecting)


def _edit_nodes(plan: Plan, snapshot: Snapshot) -> None:
    kvm: dict[str, str | None] = {}
    for each in plan.policies:
        for name, edit in each.edits.items():
            merged = plan.edits.setdefault(name, NodeEdit())
            merged.labels |= edit.labels
            merged.annotations |= edit.annotations
        for name, found in ((each.findings and each.findings.virtualization.kvm) or {}).items():
            kvm[name] = kvm.get(name) or found.label
    annotations = {each.builder.names.state for each in plan.policies}
    all_planned = all(each.findings for each in plan.policies)
    for node in snapshot.nodes.values():
        if node.name in kvm or (node.kvm_boot and all_planned):
            label = kvm.get(node.name)
            if label != node.labels.get(labels.KVM) or node.kvm_boot != (node.boot if label else ""):
                edit = plan.edits.setdefault(node.name, NodeEdit())
                edit.labels[labels.KVM], edit.annotations[labels.KVM_BOOT] = label, label and node.boot
        states = node.states
        if edit_ := plan.edits.get(node.name):
            states = states | {key: decode(text or "") for key, text in edit_.annotations.items() if key in annotations}
        upgrading = False
        for key, state in states.items():
            if state and state.slot and key in annotations:
                upgrading = True
        if not upgrading and not node.taints:
            continue
        taints = node.taints
        if upgrading != node.has_taint(labels.UPGRADING_TAINT):
            taints = (*taints, UPGRADING) if upgrading else tuple(t for t in taints if t.key != labels.UPGRADING_TAINT)
        if node.has_taint(labels.STARTUP_TAINT) and _is_serving(node, plan.policies, snapshot):
            taints = tuple(taint for taint in taints if taint.key != labels.STARTUP_TAINT)
        if taints != node.taints:
            plan.edits.setdefault(node.name, NodeEdit()).taints = taints


def _edit_kubevirt(plan: Plan, snapshot: Snapshot) -> None:
    installation = kubevirt.find(snapshot)
    found = [each.findings.virtualization for each in reversed(plan.policies) if each.findings]
    if installation and snapshot.served.get(installation.kind):
        wanted = {function: name for each in found for function, name in each.permit.items()}
        if len(found) < len(plan.policies):
            # What is there may belong to the policy that cannot be read.
            wanted = kubevirt.recorded_resources(installation) | wanted
        # virt-handler reads a resource's devices once, so every node binds before any is permitted.
        ids = {
            pf: id_ for each in found if not each.passthrough.pending for pf, id_ in each.passthrough.device_ids.items()
        }
        if patch := kubevirt.patch(installation, wanted, ids):
            plan.kubevirt_patch = installation, patch


def plan_cluster(snapshot: Snapshot, clock: Clock) -> Plan:
    oldest_first = sorted(snapshot.policies.values(), key=lambda policy: (policy.created, policy.name))
    plan = Plan([_plan_or_hold(policy, oldest_first, snapshot, clock) for policy in oldest_first])
    if active := next((each for each in plan.policies if each.findings and not each.builder.policy.deleting), None):
        monitoring.add_to(active.builder)
    remaining = _collect_objects(plan, snapshot, clock)
    _edit_nodes(plan, snapshot)
    _edit_kubevirt(plan, snapshot)
    for each in plan.policies:
        uses_kubevirt = each.builder.policy.spec.virtualization is not None
        tidy = not {each.builder.names.id, SHARED} & remaining and not (uses_kubevirt and plan.kubevirt_patch)
        if each.released and tidy:
            plan.finished.append(each.builder.policy)
    return plan
