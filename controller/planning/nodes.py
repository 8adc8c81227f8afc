"""The nodes that a policy concerns, each brought up to date and given what it should run."""

from collections.abc import Container
from dataclasses import replace
from itertools import filterfalse

from api import labels
from controller.drivers.proposal import RevisionDecision
from controller.drivers.resolve import Driver
from controller.loaders.registry import Loaders
from controller.loaders.set_up import SetUps
from controller.node import catch_up
from controller.node.desired import Desired, desired_for_node
from controller.node.facts import NO_HANDOVER, NOTHING_KNOWN, NOTHING_TO_SET_UP, Devices, Facts, LoaderTraits, NodePods
from controller.node.handlers import next_boot
from controller.node.stack import NO_STACK
from controller.node.transitions import Transition
from controller.objects.context import PlanContext
from controller.operands.observation import OperandObserver
from controller.operands.own.settings import asked_driver
from controller.operands.plugin import Delegation
from controller.operands.registry import Operands
from controller.planning.resting import RestingNodes
from controller.planning.verification import observe_test
from controller.rollout.dependencies import Stacks
from controller.rollout.managed_node import FoundNode, ManagedNode
from controller.rollout.selection import Conflicts, untolerated
from controller.snapshot.node import Node
from controller.snapshot.policy import Policy
from controller.stored.phases import Inheriting, Stopping, Testing
from controller.stored.state import EMPTY, NodeState

_NO_LOADER = LoaderTraits()


def _recover(node: Node, names: labels.Names, loaders: Loaders, operands: Operands) -> NodeState:
    """Rebuilds the state of a node that has none stored, from its labels and the loaders' objects.

    The node is new, another operator set it up, or someone removed our annotation.
    """
    digest = node.labels.get(names.driver_operands, "")
    state = next(filter(None, (loader.recover(node, digest) for loader in loaders)), EMPTY)
    if state.driver and digest:
        # A loader's own objects show the modules alone, and this names the whole driver.
        state = state.with_driver(digest=digest, runs_operands=True)
    if not (lineup := operands.recover_lineup(node)):
        return state
    state = state._replace(operands=lineup)
    return state._replace(phase=state.resting_phase) if state.at_rest else state


def _with_true_delegation(
    node: Node, state: NodeState, delegation: Delegation, label: str, operands: Operands
) -> NodeState:
    if state.delegated:
        has_gone = delegation.is_known and not delegation.is_set_up and node.name not in delegation.pods
        return state._replace(delegated=False) if has_gone else state
    if state.last_move or not state.is_taken_on:
        return state
    # The state was rebuilt, or is from release 0.1.0, which delegated the plugin of every node or of none.
    return state._replace(delegated=True) if label in node.labels or operands.run_no_plugin else state


def find_nodes(
    context: PlanContext,
    oldest_first: list[Policy],
    loaders: Loaders,
    operands: Operands,
    stacks: Stacks,
    hidden: Container[str],
) -> list[FoundNode]:
    """The nodes that the policy selects, and those that still have something of its, but for the `hidden`."""
    policy, names, delegation = context.policy, context.names, loaders.delegation
    conflicts = Conflicts(policy, oldest_first, context.snapshot, context.clock) if len(oldest_first) > 1 else None
    nodes, selector, annotation, found = context.snapshot.nodes, policy.spec.selector.items(), names.state, []
    our_labels = {names.ready, names.passthrough, names.driver_operands, *operands.labels}
    our_labels |= {label for loader in loaders for label in loader.own_labels if label.startswith(labels.PREFIX)}
    for node in map(nodes.__getitem__, filterfalse(hidden.__contains__, nodes)):
        state = node.states.get(annotation) or _recover(node, names, loaders, operands)
        selected = selector <= node.labels.items()
        if not selected and state == EMPTY and annotation not in node.states and our_labels.isdisjoint(node.labels):
            continue
        if state.delegated or delegation.is_set_up:
            state = _with_true_delegation(node, state, delegation, names.delegated, operands)
        obstacle, handover = None, NO_HANDOVER
        if selected and not policy.deleting:
            if conflicts:
                obstacle, handover = conflicts.on(node, state)
            if node.taints and not state.is_taken_on and (taint := untolerated(policy.spec, node)):
                obstacle, handover = taint, NO_HANDOVER
        elif conflicts and state.is_taken_on:
            handover = conflicts.successor(node, state)
        if conflicts and handover is NO_HANDOVER and isinstance(state.phase, Inheriting):
            handover = conflicts.still_under_way(node)
        found.append(_stacked(loaders.foreign.find(FoundNode(node, state, selected, obstacle, handover)), stacks))
    return found


def _stacked(found: FoundNode, stacks: Stacks) -> FoundNode:
    stack = stacks.on(found.node, found.handover.successor)
    if stack is NO_STACK and not found.state.driver.lies_on:
        return found
    obstacle = found.obstacle or (stacks.obstacle(found.state, stack) if found.selected else None)
    return replace(found, state=stacks.noted(found.state), stack=stack, obstacle=obstacle)


def _asked_for(context: PlanContext, leaving: FoundNode) -> Driver | None:
    """The driver that a leaving node's next policy asks for, or else its own policy.

    An edit there can then fix a broken preUnload.
    """
    policy = context.snapshot.policies.get(leaving.handover.successor, context.policy)
    return asked_driver(replace(context, policy=policy), leaving.node.kernel)


def observe_nodes(
    context: PlanContext,
    nodes: list[FoundNode],
    decision: RevisionDecision,
    loaders: Loaders,
    pods: NodePods,
    devices: Devices,
    observer: OperandObserver,
    set_ups: SetUps,
    resting: RestingNodes,
) -> list[ManagedNode]:
    """Brings each node's state up to date, gathers its facts, and works out what it should run."""
    revision, clock, now = decision.desired, context.clock, context.clock.now
    drivers: dict[tuple[str, str], Driver | None] = {}

    def driver_of(state: NodeState) -> Driver | None:
        key = state.driver.digest, state.driver.kernel
        if key not in drivers:
            drivers[key] = decision.history.driver_of(state.driver)
        return drivers[key]

    wishes: dict[str | None, Desired] = {}

    def shared(desired: Desired) -> Desired:
        """The last node's wish for that build if it is the same, so that a fleet does not hold a copy for each."""
        if wishes.get(desired.build) != desired:
            wishes[desired.build] = desired
        return wishes[desired.build]

    def observe(found: FoundNode) -> ManagedNode:
        node, state, selected = found.node, found.state, found.selected
        loader = loaders.by_name.get(state.driver.loader)
        happened: tuple[Transition, ...] = ()
        observation, traits, set_up = NOTHING_KNOWN, _NO_LOADER, NOTHING_TO_SET_UP
        if loader is not None:
            if rebooted := catch_up.after_reboot(state, node, now):
                happened, state = (rebooted,), rebooted.state
            for followed in loader.catch_up(node, state, decision):
                happened, state = (*happened, followed), followed.state
            observation, traits = loader.observe(node, state, driver_of(state)), loader.traits
            if lost := catch_up.after_loss(state, observation, now):
                happened, state = (*happened, lost), lost.state
            observation = set_ups.with_services_started(node, state, traits, observation)
            advanced, set_up = set_ups.advance(node, state, driver_of(state))
            if advanced:
                happened, state = (*happened, advanced), advanced.state
        operands = observer.observe(node, state)
        heartbeat = context.snapshot.heartbeats.get(node.name)
        facts = Facts(
            node,
            selected,
            observation,
            traits,
            operands,
            found.handover,
            revision,
            pods,
            devices,
            clock,
            heartbeat,
            found.stack,
            set_up=set_up,
        )
        if isinstance(state.phase, Testing):
            facts.test = observe_test(context, revision, node, state)
        state = catch_up.with_selection(catch_up.after_our_reboot(state, node), selected, now)
        desired = shared(desired_for_node(state, facts, found.obstacle))
        state = catch_up.with_wanted_version(state, facts, desired)
        if state.driver and isinstance(state.phase, Stopping) and state.phase.changes_driver:
            successor = desired.target.driver if desired.target else _asked_for(context, found)
            facts.set_up = set_ups.hooks.before_unload(node, state, traits, driver_of(state), successor)
        may_stand_by = state.driver.standby or state.failure or revision.upgrade.strategy == "OnNextBoot"
        if may_stand_by and not found.stack.beneath:
            state = next_boot.with_standby(state, facts, desired)
        return ManagedNode(
            node, state, found.state, selected, found.obstacle, facts, desired, desired.problem, happened
        )

    return [resting.recall(found, revision, pods, devices) or observe(found) for found in nodes]
