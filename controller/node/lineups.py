"""Which operands a node is open to: when they are due, and how starting or stopping them shows in its state."""

from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.transitions import Move
from controller.stored.state import FOREIGN, NodeState


def unchanged_operands(state: NodeState, facts: Facts, desired: Desired) -> frozenset[str]:
    """The roles of the node's operands that need not restart for what it is to have."""
    is_the_revisions = desired.operands == facts.revision.operands and desired.delegated == state.delegated
    return facts.operands.unchanged if is_the_revisions else frozenset()


def lacks_operands(state: NodeState, desired: Desired) -> bool:
    """Whether the node should have operands by now, and has not started them."""
    is_due = bool(desired.operands or state.stopped_operands) and state.driver.is_set_up
    return is_due and not state.operands and not _has_foreign_operands(state)


def has_just_been_set_up(state: NodeState) -> bool:
    """Whether the node's last move started the operands that had waited for its driver to be set up."""
    return state.last_move == Move.OPERANDS_STARTED.name and bool(state.driver.set_up)


def _has_foreign_operands(state: NodeState) -> bool:
    """Whether someone else's Module runs the node's operands. It does for its own driver, unless ours ran on that."""
    return state.driver.loader == FOREIGN and not state.stopped_operands


def with_operands(state: NodeState, facts: Facts, desired: Desired) -> NodeState:
    """Opens the node to the operands that it should have, unless some are running or its driver is not set up."""
    if state.operands or _has_foreign_operands(state):
        return state
    # A node that has only rebooted gets back the mode that it had, and switches when its turn comes.
    keeps_mode = desired.operands and state.stopped_operands and not state.change
    delegated = state.delegated if state.driver and facts.loader.loads_by_version else desired.delegated
    mode = state.stopped_operands if keeps_mode else desired.operands
    if not keeps_mode and not state.change and mode == facts.revision.operands:
        mode = facts.revision.proven_operands
    if state.stopped_operands not in ("", mode) and not state.change:
        # What those offered is not missed. A change counts the devices afresh as it ends.
        state = state._replace(offered=(), offered_by_another=not mode)
    state = _with_removed_plugins_noted(state, facts, mode)
    if not state.driver.is_set_up:
        return state._replace(stopped_operands=mode)
    state = state._replace(operands=mode, stopped_operands="", delegated=delegated)
    return state.with_change(operand_config=facts.revision.revision.operands.config)


def _with_removed_plugins_noted(state: NodeState, facts: Facts, lineup: str) -> NodeState:
    """Notes what the stopped operands offered and that lineup does not, if the pods that got those devices stay.

    The driver's next change must still evict them, though nothing in the policy names their devices any more.
    """
    if not (state.driver and state.stopped_operands and state.change) or state.change.evicts:
        return state
    removed = facts.devices.names(facts.node, state.stopped_operands) - facts.devices.names(facts.node, lineup)
    return state.with_driver(once_offered=" ".join(sorted(removed.union(state.driver.once_offered.split()))))


def without_operands(state: NodeState) -> NodeState:
    return state._replace(operands="", stopped_operands=state.operands)
