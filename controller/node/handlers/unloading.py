"""Unloading and Restoring: the old driver leaves the kernel, and the in-tree one returns."""

from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.handlers import change
from controller.node.transitions import Move, Permit, Transition, move
from controller.snapshot.problem import Problem
from controller.stored.phases import Restoring
from controller.stored.state import NodeState


def unloading(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    if not facts.observation.released and not _is_called_off(facts, desired):
        return _wait_for_release(state, facts)
    stays_with_loader = desired.target is not None and desired.target.loader == state.driver.loader
    if not facts.loader.restores_in_tree_driver and not stays_with_loader:
        return move(state, Move.RESTORE, Restoring(), facts.now)
    return change.load_or_leave(state, facts, desired, permit, Move.UNLOADED)


def restoring(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    if not facts.observation.released:
        return _wait_for_release(state, facts)
    return change.load_or_leave(state, facts, desired, permit, Move.UNLOADED)


def _is_called_off(facts: Facts, desired: Desired) -> bool:
    """An unload that keeps failing need not end if its driver is wanted again."""
    wanted_again = desired.target is not None and not desired.driver_differs
    return wanted_again and facts.loader.cancels_unloads and facts.observation.failure is not None


def _wait_for_release(state: NodeState, facts: Facts) -> Transition:
    driver, seen = state.driver, facts.observation
    if seen.failure:
        return Transition(state, f"{driver.module} does not unload", problem=seen.failure)
    stuck = Problem("UnloadStuck", f"The {driver.loader} loader has not finished unloading {driver.module}.")
    return change.wait(state, facts, f"it waits for {driver.module} to be unloaded", seen.waiting or stuck)
