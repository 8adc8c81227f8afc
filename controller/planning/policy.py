"""One policy's plan."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from api import kinds, labels
from controller.drivers.member import Member
from controller.drivers.rollout import Outcome, plan_rollout
from controller.loaders.observer import ClusterObserver
from controller.objects.manifests import Builder
from controller.operands.access import add_loader_account
from controller.operands.plan import plan_operands, usable_mode
from controller.planning import kmm_module, revisions
from controller.planning.course import KMM_MISSING, Course, set_course
from controller.planning.members import find_members
from controller.planning.node_edits import node_edits
from controller.snapshot import pod as pods
from controller.snapshot.clock import Clock
from controller.snapshot.node import NodeEdit
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot
from controller.snapshot.state import DAEMON_SET, EMPTY, KMM, State
from controller.snapshot.workload import Unread, Workload
from controller.status.policy import Findings
from controller.virtualization.plan import plan_virtualization

_ERRANDS = (pods.CHECK, pods.UNLOAD, pods.UNDO_PASSTHROUGH)


@dataclass
class PolicyPlan:
    builder: Builder
    # None for a policy that cannot be planned, all of whose objects and nodes are left as they are.
    findings: Findings | None = None
    edits: dict[str, NodeEdit] = field(default_factory=dict)
    evictions: list[Workload] = field(default_factory=list)
    unread: Unread = field(default_factory=Unread)
    # Nothing of a deleted policy is left on any node.
    released: bool = False
    # Objects that outlive the policy, by kind and name.
    orphans: set[tuple[kinds.Kind, str]] = field(default_factory=set)

    @property
    def members(self) -> list[Member]:
        return self.findings.members if self.findings else []

    @cached_property
    def taken_on(self) -> set[str]:
        members = () if self.builder.policy.deleting else self.members
        return {member.node.name for member in members if member.selected and not member.obstacle}

    def forget_moves(self, unwritten: set[str]) -> None:
        """Status tells what the nodes show, and not what was only planned for them."""
        for member in self.members if unwritten else ():
            stored = member.node.states.get(self.builder.names.state) or EMPTY
            if member.node.name in unwritten and member.state != stored:
                member.state, member.differs = stored._replace(ready=stored.ready and member.state.ready), True


def _store_history(builder: Builder, course: Course, outcome: Outcome, held: list[State]) -> None:
    history = course.history.judge(good=outcome.good and not course.stalled, failure=outcome.failure)
    revisions.store(builder, history.pruned({(state.driver, state.kernel) for state in held}))


def _is_released(plan: PolicyPlan, course: Course) -> bool:
    snapshot, names = plan.builder.snapshot, plan.builder.names
    errands = (pod for role in _ERRANDS for pod in snapshot.pods_of(role, names.id) if not pod.terminating)
    marked = (
        m.state != EMPTY or names.state in m.node.states or names.passthrough in m.node.labels for m in plan.members
    )
    unknown = snapshot.kmm is None and any(record.revision.loader == KMM for record in course.history.records)
    return not (any(marked) or plan.edits or unknown or any(errands))


def plan_policy(policy: Policy, oldest_first: list[Policy], snapshot: Snapshot, clock: Clock) -> PolicyPlan:
    builder = Builder(policy, snapshot, labels.Names(policy.name, snapshot.settings.namespace))
    if policy.faults and not policy.deleting:
        builder.errors += [Problem("InvalidPolicy", fault) for fault in policy.faults]
        return PolicyPlan(builder)
    names, spec = builder.names, policy.spec

    members = find_members(builder, oldest_first, clock)
    mode = "" if policy.deleting else usable_mode(builder, members)
    course = set_course(builder, members, clock)
    asked = kmm_module.asks_for_kmm_plugin(builder, mode)
    course.goal = goal = replace(course.goal, plugin=mode, pinned=course.goal.pinned or asked)
    observer = ClusterObserver(builder, goal, course.history, clock)
    active = not policy.deleting and bool(spec.kernel_module or spec.resource_registration)
    outcome = (
        plan_rollout(goal, members, observer, clock) if active or any(m.state != EMPTY for m in members) else Outcome()
    )

    # Until a node's write is made, it needs the objects of its old state as well as its new.
    old = [state for m in members if (state := m.node.states.get(names.state)) and state is not m.state]
    held = list({state[:4]: state for state in [m.state for m in members] + old if state.loader}.values())
    runs_agent = not policy.deleting and (spec.kernel_module or spec.virtualization)
    if runs_agent or held or any(names.passthrough in member.node.labels for member in members):
        add_loader_account(builder)
    if active or held:
        _store_history(builder, course, outcome, held)
    kmm_mode = kmm_module.plugin_for_kmm(builder, course, members, clock, asked=asked)
    operands = plan_operands(builder, members, kmm_mode or mode, by_kmm=bool(kmm_mode))
    orphans = kmm_module.leave_drivers(builder, members) if goal.keep_drivers else set()
    if not goal.keep_drivers:
        kmm_module.add_module(builder, course, members, observer, operands.section, probe=asked)
    observer.daemon_sets.build({state.driver: observer.driver(state) for state in held if state.loader == DAEMON_SET})
    observer.kmm.free_stuck_pods()
    virtualization = plan_virtualization(builder, members, clock, needs_driver=bool(goal.revision.spec))

    if failed := snapshot.workload_errors.keys() & (observer.unread.changing | observer.unread.new):
        message = f"Node {min(failed)} waits, since its pods cannot be read: {snapshot.workload_errors[min(failed)]}"
        builder.errors.append(Problem("APIUnavailable", message))
    stalled = course.stalled or (KMM_MISSING if KMM_MISSING in builder.errors else None)
    rivals = {labels.Names(other.name, names.namespace).state for other in oldest_first if other is not policy}
    plan = PolicyPlan(
        builder,
        Findings(members, goal, course.wanted, outcome, stalled, operands, virtualization),
        edits=node_edits(names, members, virtualization.passthrough.labels, rivals, keep_drivers=goal.keep_drivers),
        evictions=[pod for m in outcome.evict for pod in observer.consumers(m.node) if not pod.terminating],
        unread=observer.unread,
        orphans=orphans,
    )
    plan.released = policy.deleting and _is_released(plan, course)
    return plan
