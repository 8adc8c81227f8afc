"""Probing, Unloading and Restoring: the old driver leaves the kernel, and the in-tree one returns."""

from dataclasses import replace

from controller.node.desired import Desired
from controller.node.facts import MODULE_IN_USE, Facts
from controller.node.handlers import change, failing
from controller.node.transitions import Move, Permit, Transition, move
from controller.snapshot.problem import Problem
from controller.stored.phases import Restoring, Unloading
from controller.stored.state import NodeState


def probing(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    seen = facts.observation
    if not desired.driver_differs:
        return _put_back(state, facts)
    if seen.failure and seen.failure.reason == MODULE_IN_USE and failing.may_set_aside(state, facts):
        return replace(_put_back(failing.set_aside(state, facts, desired, seen.failure), facts), problem=seen.failure)
    if not change.loader_can_follow(facts, desired):
        return Transition(state, change.WAITS_FOR_LOADER)
    if seen.idle or state.no_consumers:
        return move(state, Move.UNLOAD, Unloading(), facts.now)
    stuck = Problem("UnloadStuck", f"The agent has not said whether {state.driver.module} is in use.")
    return _wait_for_pod(state, facts, "it waits for the agent's answer", seen.failure or stuck)


def unloading(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    seen = facts.observation
    if seen.failure and facts.loader.cancels_unloads:
        if not desired.driver_differs:
            return _put_back(state, facts)
        if seen.failure.reason == MODULE_IN_USE and state.driver.ever_loaded and failing.may_set_aside(state, facts):
            aside = failing.set_aside(state, facts, desired, seen.failure)
            return replace(_put_back(aside, facts), problem=seen.failure)
    if not seen.released:
        return _wait_for_release(state, facts)
    stays_with_loader = desired.target is not None and desired.target.loader == state.driver.loader
    if not facts.loader.restores_in_tree_driver and not stays_with_loader:
        return move(state, Move.RESTORE, Restoring(), facts.now)
    return change.load_or_leave(state, facts, desired, permit, Move.UNLOADED)


def restoring(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    if not facts.observation.released:
        return _wait_for_release(state, facts)
    return change.load_or_leave(state, facts, desired, permit, Move.UNLOADED)


def _put_back(state: NodeState, facts: Facts) -> Transition:
    return move(change.disrupted(state, facts), Move.PUT_BACK, state.loading_phase, facts.now)


def _wait_for_release(state: NodeState, facts: Facts) -> Transition:
    driver, seen = state.driver, facts.observation
    # What failed before our reboot is over, and the loader has only to notice that.
    if seen.failure and not (state.last_move == Move.BOOTED_EMPTY.name and facts.loader.unloads_when_released):
        # The old driver's fault, and so is a reboot that an admin now makes to be rid of it.
        noted = state if state.failure else failing.note_failure(state, facts, seen.failure, counts=False)
        return Transition(noted, f"{driver.module} does not unload", problem=seen.failure)
    stuck = Problem("UnloadStuck", f"The {driver.loader} loader has not finished unloading {driver.module}.")
    return _wait_for_pod(state, facts, f"it waits for {driver.module} to be unloaded", stuck)


def _wait_for_pod(state: NodeState, facts: Facts, reason: str, if_overdue: Problem) -> Transition:
    """The node is out of service meanwhile, so what keeps the pod from running is told at once."""
    waiting = change.wait(state, facts, reason, if_overdue)
    return replace(waiting, problem=facts.observation.waiting or waiting.problem)
