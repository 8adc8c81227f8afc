"""The nodes that a policy concerns, each brought up to date and given what it should run."""

from controller.drivers.desired_revision import RevisionDecision
from controller.drivers.resolve import Driver
from controller.loaders.registry import Loaders
from controller.node import catch_up
from controller.node.desired import desired_for_node
from controller.node.facts import NOTHING_KNOWN, Facts, LoaderTraits, NodePods
from controller.node.transitions import Transition
from controller.objects.context import PlanContext
from controller.operands.registry import Operands
from controller.rollout.managed_node import FoundNode, ManagedNode
from controller.rollout.selection import Conflicts, untolerated
from controller.snapshot.node import Node
from controller.snapshot.policy import Policy
from controller.stored.phases import Unknown
from controller.stored.state import EMPTY, NodeState

_NO_LOADER = LoaderTraits()


def _recover(node: Node, loaders: Loaders, operands: Operands) -> NodeState:
    """For a node with no stored state: it is new, another operator set it up, or someone removed our annotation."""
    state = next(filter(None, (loader.recover(node) for loader in loaders)), EMPTY)
    if not (mode := operands.recover_mode(node)):
        return state
    state = state._replace(operands=mode)
    return state._replace(phase=state.resting_phase) if state.at_rest else state


def _is_taken_on(state: NodeState) -> bool:
    return bool(state.driver or state.operands or state.holds_budget)


def find_nodes(
    context: PlanContext, oldest_first: list[Policy], loaders: Loaders, operands: Operands
) -> list[FoundNode]:
    """Those that the policy selects, and those that still have something of its."""
    policy, names = context.policy, context.names
    conflicts = Conflicts(policy, oldest_first, names.namespace) if len(oldest_first) > 1 else None
    selector, annotation, found = policy.spec.selector.items(), names.state, []
    our_labels = {names.ready, names.load, names.kmm, names.plugin, names.monitor, names.passthrough}
    for node in context.snapshot.nodes.values():
        state = node.states.get(annotation) or _recover(node, loaders, operands)
        if selector <= node.labels.items():
            obstacle = untolerated(policy.spec, node) if node.taints and not _is_taken_on(state) else None
            found.append(FoundNode(node, state, True, obstacle or (conflicts.on(node, state) if conflicts else None)))
        elif state != EMPTY or annotation in node.states or not our_labels.isdisjoint(node.labels):
            found.append(FoundNode(node, state, False, None))
    return found


def observe_nodes(
    context: PlanContext, nodes: list[FoundNode], decision: RevisionDecision, loaders: Loaders, pods: NodePods
) -> list[ManagedNode]:
    revision, clock, now = decision.desired, context.clock, context.clock.now
    drivers: dict[tuple[str, str], Driver | None] = {}

    def driver_of(state: NodeState) -> Driver | None:
        key = state.driver.digest, state.driver.kernel
        if key not in drivers:
            drivers[key] = decision.history.driver_of(state.driver)
        return drivers[key]

    def observe(found: FoundNode) -> ManagedNode:
        node, state, selected = found.node, found.state, found.selected
        loader = loaders.by_name.get(state.driver.loader)
        happened: tuple[Transition, ...] = ()
        if loader is None or isinstance(state.phase, Unknown):
            facts = Facts(node, selected, NOTHING_KNOWN, _NO_LOADER, revision, pods, clock)
        else:
            if rebooted := catch_up.after_reboot(state, node, now):
                happened, state = (rebooted,), rebooted.state
            for followed in loader.catch_up(node, state, revision):
                happened, state = (*happened, followed), followed.state
            observation = loader.observe(node, state, driver_of(state))
            if lost := catch_up.after_loss(state, observation, now):
                happened, state = (*happened, lost), lost.state
            facts = Facts(node, selected, observation, loader.traits, revision, pods, clock)
        state = catch_up.with_selection(state, selected, now)
        desired = desired_for_node(state, facts, found.obstacle)
        state = catch_up.with_wanted_version(state, facts, desired)
        return ManagedNode(node, state, selected, found.obstacle, facts, desired, desired.problem, happened)

    return list(map(observe, nodes))
