"""One policy's plan: find its nodes, decide the revision, roll it out, and build what the nodes then need."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from api.labels import Names
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.proposal import RevisionDecision
from controller.images.plan import Images
from controller.loaders.interface import Fleet
from controller.loaders.registry import Loaders
from controller.loaders.set_up import SetUps
from controller.node.disruption import needs_a_reboot
from controller.node.transitions import Action, Permit
from controller.objects import one_shot_pods, verify_pod
from controller.objects.accounts import loader_account_objects
from controller.objects.context import PlanContext
from controller.objects.effects import Child, CreatePod, DeletePod, Effect, Effects, Error
from controller.operands import warnings
from controller.operands.node_pods import PolicyPods
from controller.operands.observation import OperandObserver
from controller.operands.offers import Offers
from controller.operands.plan import plan_operands
from controller.operands.registry import Operands
from controller.planning import orphaning
from controller.planning.cohorts import represents_truly
from controller.planning.dead_nodes import stranded_pods
from controller.planning.decision import decide_revision
from controller.planning.neighbours import Neighbour
from controller.planning.node_edits import NodeEditor
from controller.planning.nodes import find_nodes, observe_nodes
from controller.planning.readying import Readying
from controller.planning.resting import RestingNodes
from controller.planning.revisions import revision_object
from controller.rollout.dependencies import ObservedNodes, Stacks
from controller.rollout.managed_node import ManagedNode, every_node
from controller.rollout.permits import Surroundings
from controller.rollout.plan import Rollout, plan_rollout
from controller.snapshot.node import Node, NodeEdit
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.workload import Busy, Unread, Workload
from controller.status.result import PolicyResult
from controller.stored.phases import WaitingForJobs
from controller.stored.state import EMPTY, AssignedDriver, NodeState
from controller.virtualization.plan import plan_virtualization


@dataclass(frozen=True)
class PolicyPlan:
    """What one pass is to do for one policy."""

    context: PlanContext
    effects: Effects
    # None for a policy that cannot be planned, all of whose objects and nodes are left as they are.
    result: PolicyResult | None = None
    edits: dict[str, NodeEdit] = field(default_factory=dict)
    evictions: list[Workload] = field(default_factory=list)
    unread: Unread = field(default_factory=Unread)
    # The queued nodes that are known not to be idle.
    busy: dict[str, Busy] = field(default_factory=dict)
    # The nodes whose Leases a decision waits on.
    to_hear: frozenset[str] = frozenset()
    # The label selector of the pods that some node waits for.
    awaited_jobs: str = ""
    # Nodes that a deleted policy gives up on.
    abandoned: list[str] = field(default_factory=list)
    # A deleted policy has done all that it will on its nodes.
    released: bool = False
    # It might have been another plan if it had been shown every node, and so is not to be carried out.
    misrepresents: bool = False

    @classmethod
    def on_hold(cls, context: PlanContext, causes: list[Problem]) -> "PolicyPlan":
        return cls(context, Effects.of(map(Error, causes)))

    @property
    def policy(self) -> Policy:
        return self.context.policy

    @property
    def nodes(self) -> list[ManagedNode]:
        return self.result.nodes if self.result else []

    @cached_property
    def taken_on(self) -> dict[str, ManagedNode]:
        nodes = () if self.policy.deleting else self.nodes
        return {managed.node.name: managed for managed in nodes if managed.selected and not managed.obstacle}


class Observed(NamedTuple):
    """A policy and its nodes as the pass finds them, before any has taken a step."""

    loaders: Loaders
    operands: Operands
    decision: RevisionDecision
    effects: list[Effect]
    pods: PolicyPods
    observer: OperandObserver
    set_ups: SetUps
    resting: RestingNodes
    nodes: list[ManagedNode]


def observe_policy(
    context: PlanContext, oldest_first: list[Policy], beneath: ObservedNodes, *, may_fold: bool
) -> Observed:
    """Finds the policy's nodes, decides its revision, and works out what each node should run.

    `beneath` has the nodes of at least the policies that it depends on.
    """
    loaders, operands = Loaders(context), Operands(context)
    stacks = Stacks(context.policy, context.snapshot, beneath)
    # These read each node in ways of their own.
    needs_every_node = bool(context.policy.spec.virtualization) or loaders.foreign.may_have_nodes
    resting = RestingNodes(context, may_fold=may_fold and not needs_every_node)
    find = partial(find_nodes, context, oldest_first, loaders, operands, stacks)
    decision, effects = decide_revision(context, found := find(resting.folding.hidden), loaders, operands)
    if not resting.hold_under(decision):
        decision, effects = decide_revision(context, found := find(()), loaders, operands)
        resting.hold_under(decision)
    decision = decision._replace(stalled=decision.stalled or stacks.fault)
    revision, operands = decision.desired, Operands(context, decision.operand_settings)
    pods = PolicyPods(context, operands, decision, loaders.delegation)
    observer = OperandObserver(operands.all, revision.revision.operands, decision.adopted_operands, loaders.delegation)
    offers, set_ups = Offers(context, operands, decision), SetUps(context, decision, pods)
    nodes = observe_nodes(context, found, decision, loaders, pods, offers, observer, set_ups, resting)
    return Observed(loaders, operands, decision, effects, pods, observer, set_ups, resting, nodes)


def plan_policy(context: PlanContext, seen: Observed, neighbours: list[Neighbour]) -> PolicyPlan:
    """Steps the policy's nodes through the rollout, and builds the objects and edits that their new states need."""
    loaders, operands, decision, decision_effects, pods, observer, set_ups, resting, observed = seen
    policy, revision = context.policy, decision.desired
    images = Images(context, revision, observed)
    rollout = _roll_out(context, seen, images, neighbours)
    nodes, asked = rollout.nodes, _nodes_by_action(rollout.nodes)
    changing, new, in_use = (frozenset(managed.node.name for managed in asked[action]) for action in _READING)
    unread = Unread(changing, new, in_use, rollout.to_read)

    operand_plan = plan_operands(context, operands, observer, decision, nodes, loaders.delegation)
    fleet = Fleet(decision, nodes, _drivers_in_use(context.names, nodes), operands.plugins, operand_plan.wanted)
    virtualization = plan_virtualization(context, nodes, revision)
    stranded = stranded_pods(context, operands, loaders.delegation)
    effects = [
        *decision_effects,
        *_own_objects(context, fleet, rollout),
        *(effect for managed in nodes for effect in managed.facts.observation.effects),
        *_set_up_pods(nodes, asked[Action.PREPARE_UNLOAD]),
        *set_ups.objects(fleet),
        *images.effects,
        *rollout.effects,
        *_verify_pods(context, revision, asked[Action.RUN_TEST]),
        *operand_plan.effects,
        *(effect for loader in loaders for effect in loader.objects(fleet)),
        *virtualization.effects,
        *_reading_errors(context, unread),
        *warnings.default_module(policy),
        *warnings.unpaused(context, every_node(nodes, context.snapshot.nodes)),
        *warnings.unproved(policy),
        *warnings.undrained(context, pods, _read_for_a_new_driver(context, nodes)),
        # Before its DaemonSet has gone, a pod would only be made again.
        *(DeletePod(pod) for pod in stranded if pod.terminating),
    ]
    if policy.orphaning and orphaning.may_end(nodes):
        effects = orphaning.without_one_shot_pods(effects)

    editor = NodeEditor(context, loaders, operands, keep_drivers=revision.keep_drivers)
    further = virtualization.passthrough.labels
    edits = {
        managed.node.name: edit
        for managed in nodes
        if not managed.is_kept or managed.state is not managed.found or managed.node.name in further
        if (edit := editor.edit(managed.node, managed.state, further.get(managed.node.name)))
    }
    asked_for = Effects.of([*effects, *one_shot_pods.sweep(context, effects)])
    chosen = rollout.chosen.union(edits, asked_for.nodes_of_pods)
    out_elsewhere = set[str]().union(*(neighbour.nodes_out for neighbour in neighbours))
    resting.leave(rollout, edits.keys(), chosen | out_elsewhere, operands.all)
    narrowing = loaders.foreign.narrowing
    for name, value in narrowing.label_changes(nodes).items():
        edits.setdefault(name, NodeEdit()).labels[context.names.old] = value
    unreadable = {loader.name for loader in loaders if not loader.is_readable()}
    is_clear = not edits and not stranded and (narrowing.is_undone or policy.orphaning)
    return PolicyPlan(
        context,
        asked_for,
        PolicyResult(decision, rollout, operand_plan, virtualization, unreadable, images.upcoming),
        edits=edits,
        evictions=[pod for each in asked[Action.EVICT_CONSUMERS] for pod in pods.to_evict(each.node)],
        unread=unread,
        busy=pods.busy_among(managed.node for managed in nodes if managed.wants is not Permit.NONE),
        to_hear=rollout.to_hear.union(managed.node.name for managed in asked[Action.READ_LEASE]),
        awaited_jobs=_awaited_jobs(revision, nodes),
        abandoned=[managed.node.name for managed in asked[Action.REPORT_ABANDONED]],
        released=is_clear and _is_released(context, decision, nodes, unreadable),
        misrepresents=not represents_truly(resting.folding, nodes, chosen, out_elsewhere),
    )


_READING = (Action.READ_PODS, Action.READ_NEW_NODE, Action.REMEMBER_IN_USE)


def _is_active(policy: Policy) -> bool:
    return not policy.deleting and (policy.spec.has_driver or policy.spec.runs_operands)


def _roll_out(context: PlanContext, seen: Observed, images: Images, neighbours: list[Neighbour]) -> Rollout:
    nodes, revision, loaders = seen.nodes, seen.decision.desired, seen.loaders
    if not _is_active(context.policy) and all(managed.state == EMPTY for managed in nodes):
        return Rollout([replace(managed, problem=None) for managed in nodes], revision.fate)

    readying = Readying(context, revision, loaders, seen.observer, images)
    around = Surroundings(
        readying.check,
        readying.pull,
        one_shot_pods.nodes_with_any(context),
        context.image_access,
        present=context.snapshot.nodes_by_uid,
        other_accounts=[neighbour.account for neighbour in neighbours],
        changing_elsewhere=_changing_elsewhere(nodes, neighbours),
        refused=context.snapshot.refused_nodes,
        guarded=context.snapshot.guarded_nodes,
        clock=context.clock,
        unready=images.unready,
    )
    rollout = plan_rollout(revision, nodes, around)
    nodes = rollout.nodes
    for loader in loaders:
        nodes = loader.prepare(nodes, revision)
    return rollout._replace(nodes=nodes)


def _changing_elsewhere(nodes: list[ManagedNode], neighbours: list[Neighbour]) -> dict[str, dict[str, NodeState]]:
    """By node, and then by policy, the other policies' changes.

    A node that lacks a driver which a dependent relies on is left out, since the dependent may be waiting for that.
    """
    awaited = {each.node.name for each in nodes if each.facts.stack.is_relied_on and not each.state.driver.loaded}
    changing: dict[str, dict[str, NodeState]] = {}
    for neighbour in neighbours:
        for name in neighbour.changing.keys() - awaited:
            changing.setdefault(name, {})[neighbour.account.policy] = neighbour.changing[name]
    return changing


def _nodes_by_action(nodes: list[ManagedNode]) -> dict[Action, list[ManagedNode]]:
    asked: dict[Action, list[ManagedNode]] = {action: [] for action in Action}
    for managed in nodes:
        for transition in managed.transitions:
            for action in transition.actions:
                asked[action].append(managed)
    return asked


def _set_up_pods(nodes: list[ManagedNode], unloading: list[ManagedNode]) -> Iterator[Effect]:
    """The effects of the nodes' hooks and Driver operands.

    What comes before an unload is begun only on the `unloading` nodes, whose operands have all stopped.
    """
    due = {managed.node.name for managed in unloading}
    for managed in (each for each in nodes if each.facts.set_up.effects):
        may_begin = managed.node.name in due or (managed.state.driver.loaded and managed.found.driver.loaded)
        yield from (each for each in managed.facts.set_up.effects if may_begin or not isinstance(each, CreatePod))


def _verify_pods(context: PlanContext, revision: DesiredRevision, testing: list[ManagedNode]) -> Iterator[Effect]:
    for managed in testing:
        assert revision.verify
        yield from verify_pod.run(context, revision.verify, managed.node, managed.state)


def _read_for_a_new_driver(context: PlanContext, nodes: list[ManagedNode]) -> Iterator[Node]:
    read = context.snapshot.workloads
    for managed in (each for each in nodes if each.node.name in read) if read else ():
        is_given_one = managed.state.driver.digest != managed.found.driver.digest
        if is_given_one or (
            managed.desired.driver_differs and not needs_a_reboot(managed.state, managed.facts, managed.desired)
        ):
            yield managed.node


def _awaited_jobs(revision: DesiredRevision, nodes: list[ManagedNode]) -> str:
    wait_for = revision.upgrade.wait_for
    if wait_for and any(isinstance(managed.state.phase, WaitingForJobs) for managed in nodes):
        return str(wait_for.pod_selector)
    return ""


def _drivers_in_use(names: Names, nodes: list[ManagedNode]) -> list[AssignedDriver]:
    """The drivers that nodes have, before this pass's writes or after them.

    Until its write is made, a node needs the objects of its old state too.
    """
    drivers = [managed.state.driver for managed in nodes]
    drivers += [managed.node.state(names).driver for managed in nodes if managed.found is not managed.state]
    return list({(each.loader, each.digest, each.kernel): each for each in drivers if each.loader}.values())


def _own_objects(context: PlanContext, fleet: Fleet, rollout: Rollout) -> Iterator[Effect]:
    """The policy's objects that belong to no loader or operand: the agent's account, the witness and the revisions."""
    policy, decision = context.policy, fleet.decision
    runs_agent = not policy.deleting and (policy.spec.has_driver or policy.spec.virtualization)
    if runs_agent or fleet.drivers_in_use or any(context.names.passthrough in each.node.labels for each in fleet.nodes):
        specs = (revision.spec for revision in decision.revisions)
        has_hooks = any(spec and (spec.post_load or spec.pre_unload) for spec in specs)
        yield from map(Child, loader_account_objects(context, has_hooks=has_hooks))
    has_nodes = bool(fleet.drivers_in_use) or any(managed.state.is_taken_on for managed in fleet.nodes)
    if _is_active(policy) or has_nodes or (policy.spec.virtualization and not policy.deleting):
        yield from orphaning.witness(context)
    if _is_active(policy) or has_nodes:
        # A revision that is not being acted on in full cannot become good.
        before, history = decision.desired.fate, decision.history
        fate = (
            rollout.fate._replace(good=before.good, is_complete=before.is_complete)
            if decision.stalled
            else rollout.fate
        )
        if decision.records_its_fate:
            history = history.with_fate(fate).with_good_builds(rollout.good_builds).with_watches(rollout.watches)
        yield from (revision_object(context, record) for record in history.pruned(fleet.drivers_in_use).records)


def _reading_errors(context: PlanContext, unread: Unread) -> Iterator[Effect]:
    errors = context.snapshot.workload_errors
    if failed := errors.keys() & (unread.changing | unread.new | unread.queued):
        message = f"Node {min(failed)} waits, since its pods cannot be read: {errors[min(failed)]}"
        yield Error(Problem("APIUnavailable", message))


def _is_released(
    context: PlanContext, decision: RevisionDecision, nodes: list[ManagedNode], unreadable_loaders: set[str]
) -> bool:
    """Whether a deleted or orphaned policy has nothing left to do on any node."""
    names, policy = context.names, context.policy
    if not policy.deleting:
        return policy.orphaning and orphaning.may_end(nodes) and not one_shot_pods.present(context)
    for managed in nodes:
        if managed.state != EMPTY or names.state in managed.node.states or names.passthrough in managed.node.labels:
            return False
    may_hold_more = any(record.revision.loader in unreadable_loaders for record in decision.history.records)
    return not may_hold_more and not one_shot_pods.present(context)
