"""The parts of a change that several phases share: how it starts, goes on and ends."""

from controller.drivers.desired_revision import Target
from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.transitions import Move, Permit, Transition, move
from controller.snapshot.problem import Problem
from controller.stored.phases import Draining, Loading, Stopping
from controller.stored.state import AssignedDriver, NodeState

WAITS_FOR_LOADER = "it waits for the loader to be available"


def loader_can_follow(facts: Facts, desired: Desired) -> bool:
    """A driver is not taken away while its successor could not be loaded."""
    return desired.new_driver is None or facts.revision.can_start_changes


def strands_consumers(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether operands are to go that the node's consumers need in order to end."""
    return state.operands != desired.operands and facts.pods.outlive_consumers(state.operands)


def start_draining(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    return move(state._replace(holds_budget=True), Move.ADMITTED, Draining(desired.drain_target), facts.now)


def start_stopping(state: NodeState, facts: Facts, desired: Desired, why: Move) -> Transition:
    # A driver that is not known to be loaded is given afresh, even if it is the wanted one.
    changes_driver = desired.driver_differs or (bool(state.driver) and not state.driver.loaded)
    if changes_driver:
        state = state.with_driver(loaded=False)
    return move(state, why, Stopping(changes_driver), facts.now)


def give_back(state: NodeState, facts: Facts, why: Move) -> Transition:
    """The node leaves the budget with the driver that it has."""
    awaits_load = state.driver and not state.driver.loaded
    phase = state.loading_phase if awaits_load else state.resting_phase
    return move(state._replace(holds_budget=False), why, phase, facts.now)


def wait_to_load(state: NodeState, facts: Facts, permit: Permit) -> Transition | None:
    """None if the node may be given its new driver now."""
    if not facts.revision.loader_available:
        return Transition(state, WAITS_FOR_LOADER)
    if Permit.LOAD not in permit:
        return Transition(state, "it waits until its new driver has loaded on another node", needs=Permit.LOAD)
    return None


def start_loading(state: NodeState, facts: Facts, target: Target, why: Move) -> Transition:
    driver = AssignedDriver(
        loader=target.loader,
        digest=target.driver.digest,
        module=target.driver.module,
        kernel=target.driver.kernel,
        version=target.version,
        manual=facts.revision.revision.manual,
        boot=facts.node.boot,
    )
    return move(state._replace(driver=driver, staged=False, unselected_since=0.0), why, Loading(), facts.now)


def load_or_leave(state: NodeState, facts: Facts, desired: Desired, permit: Permit, why: Move) -> Transition:
    """For a node on which nothing is in the way any more."""
    if desired.target is None:
        return leave(state, facts, desired)
    return wait_to_load(state, facts, permit) or start_loading(state, facts, desired.target, why)


def leave(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    """The node is left with the in-tree driver. One that was working before gets its operands back."""
    was_working = state.holds_budget and not state.no_consumers
    operands = desired.operands if was_working or not facts.revision.has_driver else ""
    if facts.awaits_a_driver:
        left = NodeState(
            operands=operands, quarantined=state.quarantined, no_consumers=state.no_consumers and not operands
        )
    else:
        left = NodeState(operands=operands, unselected_since=state.unselected_since if operands else 0.0)
    return move(left, Move.LEFT, left.resting_phase, 0.0)


def wait(state: NodeState, facts: Facts, reason: str, if_overdue: Problem) -> Transition:
    overdue = facts.clock.overdue(state.since, facts.revision.load_timeout)
    return Transition(state, reason, problem=if_overdue if overdue else None)
