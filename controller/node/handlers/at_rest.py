"""Unmanaged and Serving: nothing is being done to the node."""

from controller.drivers.desired_revision import Target
from controller.node import evidence, lineups
from controller.node.desired import Desired
from controller.node.facts import REPORT_SECONDS, Facts
from controller.node.handlers import change
from controller.node.transitions import Action, Move, Permit, Transition, move
from controller.snapshot.problem import Problem
from controller.stored.phases import Serving
from controller.stored.state import EMPTY, NodeState


def unmanaged(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Gives a node its first driver or operands, or queues it if that would disturb anything."""
    runs_in_tree = bool(desired.operands) and not facts.revision.has_driver
    if (facts.handover.predecessor or facts.handover.foreign) and (desired.target or runs_in_tree):
        return _queue(state)
    if desired.target:
        return _first_load(state, facts, desired.target, permit)
    if runs_in_tree:
        return _start_operands(state, facts, desired)
    # What is noted of a node, such as a quarantine, matters only while it is to get a driver.
    return Transition(state if facts.awaits_a_driver else EMPTY, "the policy has nothing to give it")


def serving(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Leaves a working node as it is, and queues it once it differs from what the policy wants."""
    problem = facts.set_up.failure or facts.set_up.hindrance or facts.operands.failure or facts.operands.hindrance
    problem = problem or facts.observation.waiting or _shortfall(state, facts, desired)
    if desired.driver_differs or desired.operands_differ:
        return _queue(state, problem=problem)
    if lineups.lacks_operands(state, desired):
        return _start_operands(state, facts, desired)
    if not state.driver.is_set_up:
        return Transition(state, change.IS_BEING_SET_UP, problem=problem)
    return Transition(evidence.with_devices_noted(state, facts), "nothing on it is to change", problem=problem)


def _shortfall(state: NodeState, facts: Facts, desired: Desired) -> Problem | None:
    """The devices that the node has lost. A plugin that has just started is given time to report them.

    Where the node is kept from its driver, that is the cause to tell.
    """
    if desired.problem and not state.driver:
        return None
    shortfall = evidence.shortfall_at_rest(state, facts) if facts.operands.ready and state.driver.is_set_up else None
    is_starting = state.last_move == Move.LOADED.name or lineups.has_just_been_set_up(state)
    return None if shortfall and is_starting and not facts.clock.passed(state.since + REPORT_SECONDS) else shortfall


def _queue(state: NodeState, *actions: Action, problem: Problem | None = None) -> Transition:
    """Asks for a turn, while the node works on.

    Nothing is stored for that, so an edit writes only to the nodes that start.
    """
    reason = "it is queued, since it differs from what the policy wants"
    return Transition(state, reason, None, actions, Permit.START, problem)


def _start_operands(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    started = lineups.with_operands(state, facts, desired)._replace(no_consumers=False)
    return move(started, Move.OPERANDS_STARTED, Serving(), state.since)


def _first_load(state: NodeState, facts: Facts, target: Target, permit: Permit) -> Transition:
    """Loads a first driver with no taint and no drain, if the node loses nothing by that. Otherwise it queues."""
    if facts.would_lose_a_module:
        return _queue(state)
    if not state.no_consumers and facts.is_in_use:
        return _queue(state, Action.REMEMBER_IN_USE)
    if waiting := change.wait_to_load(state, facts, permit):
        return waiting
    if not state.no_consumers and facts.pods.usage(facts.node) is None:
        return Transition(state, "its pods have not been read yet", actions=(Action.READ_NEW_NODE,))
    return change.start_loading(state._replace(no_consumers=True), facts, target, Move.FIRST_LOAD)
