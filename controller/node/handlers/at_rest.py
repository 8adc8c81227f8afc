"""Unmanaged and Serving: nothing is being done to the node."""

from controller.drivers.desired_revision import Target
from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.handlers import change
from controller.node.transitions import Action, Move, Permit, Transition, move
from controller.stored.phases import Serving
from controller.stored.state import EMPTY, NodeState


def unmanaged(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    if desired.target:
        return _first_load(state, facts, desired, desired.target, permit)
    if desired.operands and not facts.revision.has_driver:
        return _start_operands(state, desired)
    # What is noted of a node, such as a quarantine, matters only while it is to get a driver.
    keeps_notes = facts.awaits_a_driver or desired.operands
    return Transition(state if keeps_notes else EMPTY, "the policy has nothing to give it")


def serving(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    if desired.driver_differs:
        return _queue(state, facts, desired, permit)
    if state.operands == desired.operands:
        return Transition(state, "nothing on it is to change")
    if not state.operands:
        return _start_operands(state, desired)
    if not desired.operands and not facts.pods.outlive_consumers(state.operands):
        state = state._replace(operands="")
        return move(state, Move.OPERANDS_DROPPED, state.resting_phase, state.since)
    return _queue(state, facts, desired, permit)


def _queue(state: NodeState, facts: Facts, desired: Desired, permit: Permit, *actions: Action) -> Transition:
    """A queued node works on as it is. Nothing is stored for that, so an edit writes only to the nodes that start."""
    if Permit.START in permit:
        return change.start_draining(state, facts, desired)
    return Transition(state, "it is queued, since it differs from what the policy wants", None, actions, Permit.START)


def _start_operands(state: NodeState, desired: Desired) -> Transition:
    started = state._replace(operands=desired.operands, no_consumers=False)
    return move(started, Move.OPERANDS_STARTED, Serving(), state.since)


def _first_load(state: NodeState, facts: Facts, desired: Desired, target: Target, permit: Permit) -> Transition:
    """A node on which nothing uses the device loses nothing by a load, so it needs no drain and no budget."""
    if Permit.START in permit:
        return change.start_draining(state, facts, desired)
    if waiting := change.wait_to_load(state, facts, permit):
        return waiting
    if not state.no_consumers:
        usage = facts.pods.usage(facts.node)
        # That a node was in use a while ago is safe to believe. That it was free is not.
        if usage is None and not facts.pods.was_in_use(facts.node):
            return Transition(state, "its pods have not been read yet", actions=(Action.READ_NEW_NODE,))
        if usage is None or usage.consumers:
            return _queue(state, facts, desired, permit, Action.REMEMBER_IN_USE)
    return change.start_loading(state._replace(no_consumers=True), facts, target, Move.FIRST_LOAD)
