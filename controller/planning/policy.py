"""One policy's plan."""

from dataclasses import dataclass, field, replace

from api import Json, kinds, labels
from controller.driver.marks import label_changes, labels_for
from controller.driver.member import Member
from controller.driver.rollout import Outcome, plan_rollout
from controller.loaders.observer import ClusterObserver
from controller.objects import Builder
from controller.operands.access import add_loader_account
from controller.operands.plan import kmm_has_plugin, plan_operands, usable_mode
from controller.planning import kmm_module, revisions
from controller.planning.course import KMM_MISSING, set_course
from controller.planning.members import find_members
from controller.status import Findings
from controller.view import pod as pods
from controller.view.clock import Clock
from controller.view.node import NodeEdit
from controller.view.policy import Policy
from controller.view.problem import Problem
from controller.view.snapshot import Snapshot
from controller.view.state import DAEMON_SET, EMPTY, KMM
from controller.view.workload import Workload
from controller.virtualization.plan import plan_virtualization


@dataclass
class PolicyPlan:
    builder: Builder
    # None for a policy that cannot be planned, all of whose objects and nodes are left as they are.
    findings: Findings | None = None
    edits: dict[str, NodeEdit] = field(default_factory=dict)
    evictions: list[Workload] = field(default_factory=list)
    unread: set[str] = field(default_factory=set)
    occupied: set[str] = field(default_factory=set)
    # Nothing of a deleted policy is left on any node.
    released: bool = False
    # Objects that outlive the policy, by kind and name.
    orphans: set[tuple[kinds.Kind, str]] = field(default_factory=set)

    @property
    def members(self) -> list[Member]:
        return self.findings.members if self.findings else []

    def forget_moves(self, unwritten: set[str]) -> None:
        """Status tells what the nodes show, and not what was only planned for them."""
        for member in self.members if unwritten else ():
            stored = member.node.states.get(self.builder.names.state) or EMPTY
            if member.node.name in unwritten and member.state != stored:
                member.state, member.differs = stored._replace(ready=stored.ready and member.state.ready), True


def _node_edits(
    builder: Builder, members: list[Member], passthrough: dict[str, str | None], keep: bool
) -> dict[str, NodeEdit]:
    names, edits = builder.names, {}
    wanted_by_state: dict[object, dict[str, str | None]] = {}
    for member in members:
        node, state = member.node, member.state
        stored = node.states.get(names.state, EMPTY)
        before = stored or EMPTY
        # Most nodes differ only in fields that no label shows.
        key = (
            state[:6],
            state.ready,
            state.phase,
            state.detached,
            state.staged,
            state.plugin,
            before.loader,
            before.manual,
        )
        if key not in wanted_by_state:
            wanted_by_state[key] = labels_for(state, before, names)
        changes = label_changes(node, wanted_by_state[key])
        if keep and state == EMPTY:
            changes = {label: value for label, value in changes.items() if label not in (names.kmm, names.kmm_version)}
        if node.name in passthrough:
            changes |= label_changes(node, {names.passthrough: passthrough[node.name]})
        if changes or state != stored:
            annotations = {names.state: None if state == EMPTY else state.encode()} if state != stored else {}
            edits[node.name] = NodeEdit(changes, annotations)
    return edits


def _leave_drivers_with_kmm(plan: PolicyPlan) -> None:
    """The Module stays, with no owner, and so does the account that its worker pods run as."""
    builder, names = plan.builder, plan.builder.names
    live = builder.snapshot.get(kinds.MODULE, names.module)
    if live and "moduleLoader" in live["spec"] and any(names.kmm in m.node.labels for m in plan.members):
        spec: Json = {key: value for key, value in live["spec"].items() if key not in ("devicePlugin", "dra")}
        builder.add(builder.make(kinds.MODULE, names.module, spec=spec))
        add_loader_account(builder)
        plan.orphans = {
            (kinds.BY_NAME[c.obj["apiVersion"], c.obj["kind"]], c.obj["metadata"]["name"]) for c in builder.children
        }


def plan_policy(policy: Policy, oldest_first: list[Policy], snapshot: Snapshot, clock: Clock) -> PolicyPlan:
    builder = Builder(policy, snapshot, labels.Names(policy.name, snapshot.settings.namespace))
    if policy.faults and not policy.deleting:
        builder.errors += [Problem("InvalidPolicy", fault) for fault in policy.faults]
        return PolicyPlan(builder)
    names, spec = builder.names, policy.spec
    members = find_members(builder, oldest_first, clock)
    mode = "" if policy.deleting else usable_mode(builder)
    course = set_course(builder, members, clock)
    asked = kmm_module.asks_for_kmm_plugin(builder, mode)
    course.goal = goal = replace(course.goal, plugin=mode, pinned=course.goal.pinned or asked)
    observer = ClusterObserver(builder, goal, course.history, clock)
    takes_part = bool(spec.kernel_module or spec.resource_registration) or any(m.state != EMPTY for m in members)
    outcome = plan_rollout(goal, members, observer, clock) if takes_part else Outcome(good=True)
    if not takes_part:
        for member in members:
            member.problem = None

    live_module = snapshot.get(kinds.MODULE, names.module)
    open_mode = next((m.state.plugin for m in members if m.state.plugin), "")
    # While KMM cannot be read, and while the policy is on its way out, the plugin stays with whoever has it.
    stays = kmm_has_plugin(live_module) and (snapshot.kmm is None or (policy.deleting and not goal.keep_drivers))
    if stays:
        by_kmm = open_mode == (spec.resource_registration or "") != "" or snapshot.kmm is None
    else:
        by_kmm = asked and kmm_module.kmm_takes_plugin(builder, course, members, mode, clock)
    operands = plan_operands(
        builder, members, mode or (open_mode if by_kmm else ""), by_kmm=by_kmm and bool(mode or open_mode)
    )
    virtualization = plan_virtualization(builder, members, clock, needs_driver=bool(goal.revision.spec))

    states = [*(m.state for m in members), *filter(None, (m.node.states.get(names.state) for m in members))]
    held = {state[:4]: state for state in states if state.loader}.values()
    history = course.history.judge(good=outcome.good and not course.stalled, failure=outcome.failure)
    if held or (not policy.deleting and takes_part):
        revisions.store(builder, history.pruned({(state.driver, state.kernel) for state in held}))
    if (
        held
        or virtualization.passthrough.labels
        or (not policy.deleting and (spec.kernel_module or spec.virtualization))
    ):
        builder.children, later = [], builder.children
        add_loader_account(builder)
        builder.children += later
    observer.daemon_sets.build({s.driver: observer.driver(s) for s in held if s.loader == DAEMON_SET})
    observer.kmm.free_stuck_pods()

    errors = [error for error in builder.errors if error == KMM_MISSING]
    findings = Findings(
        members, goal, course.wanted, outcome, course.stalled or next(iter(errors), None), operands, virtualization
    )
    plan = PolicyPlan(builder, findings, unread=observer.unread, occupied=observer.occupied)
    if goal.keep_drivers:
        _leave_drivers_with_kmm(plan)
    else:
        kmm_module.add_module(builder, course, members, observer, operands.section, probe=asked)
    plan.edits = _node_edits(builder, members, virtualization.passthrough.labels, goal.keep_drivers)
    plan.evictions = [w for m in outcome.evict for w in observer.consumers(m.node) if not w.terminating]
    if policy.deleting:
        errands = [
            pod for role in (pods.CHECK, pods.UNLOAD, pods.UNDO_PASSTHROUGH) for pod in snapshot.pods_of(role, names.id)
        ]
        on_nodes = any(m.node.states.get(names.state) or names.passthrough in m.node.labels for m in members)
        on_nodes = on_nodes or any(m.state != EMPTY for m in members)
        unknown = snapshot.kmm is None and any(record.revision.loader == KMM for record in history.records)
        plan.released = not (on_nodes or plan.edits or unknown or any(not pod.terminating for pod in errands))
    return plan
