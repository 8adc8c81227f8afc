"""Loading and Reloading: the node waits for proof that its driver is in the kernel.

Only a driver that the node has never run can be blamed for failing on it, and is dropped as soon as another is wanted.
"""

from dataclasses import replace

from controller.node.desired import Desired
from controller.node.facts import BUILD_PENDING, Facts, Stops
from controller.node.handlers import change
from controller.node.transitions import Action, Move, Permit, Transition, move
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.phases import Serving, Unloading
from controller.stored.state import NodeState

REBOOT_LIMIT = 3


def loading(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    if Permit.START in permit:
        return change.start_draining(state, facts, desired)
    return _await_load(state, facts, desired, worth_finishing=False)


def reloading(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    if Permit.START in permit:
        return change.start_draining(state, facts, desired)
    if facts.observation.empty and not state.holds_budget and not state.operands:
        state = state._replace(no_consumers=True)
    return _await_load(state, facts, desired, worth_finishing=not _reload_is_stuck(state, facts, desired))


def _reload_is_stuck(state: NodeState, facts: Facts, desired: Desired) -> bool:
    seen = facts.observation
    if seen.failure or state.driver.kernel != facts.node.kernel:
        return True
    return desired.target is None and (seen.waiting is not None or _is_overdue(state, facts))


def _await_load(state: NodeState, facts: Facts, desired: Desired, *, worth_finishing: bool) -> Transition:
    """With `worth_finishing`, a node whose driver is outdated loads it all the same, and then waits for its turn."""
    if facts.observation.loaded:
        if not _is_going_back(state, facts, desired):
            return _loaded(state, facts, desired)
        state = state._replace(no_consumers=False)
    if redirected := _redirect(state, facts, desired, worth_finishing=worth_finishing):
        return redirected
    waiting = _stop_plugin(judge(state, facts, desired), facts, desired)
    needs_drain = change.strands_consumers(state, facts, desired) or (desired.driver_differs and not state.no_consumers)
    return replace(waiting, needs=Permit.START) if needs_drain and not state.holds_budget else waiting


def _is_going_back(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """A node that is out already returns to a good driver at once, and does not serve in between."""
    revision = facts.revision
    return desired.driver_differs and state.holds_budget and not revision.on_trial and not revision.halted


def _loaded(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    state = state.with_driver(loaded=True, ever_loaded=True, reboots=0)._replace(
        operands=state.operands or desired.operands, holds_budget=False, no_consumers=False, quarantined=""
    )
    return move(state, Move.LOADED, Serving(), facts.now)


def _redirect(state: NodeState, facts: Facts, desired: Desired, *, worth_finishing: bool) -> Transition | None:
    """Turns the node to what is now wanted, if that needs no new place in the budget. None if it carries on."""
    if change.strands_consumers(state, facts, desired):
        may_stop = state.holds_budget
    elif not desired.driver_differs or not change.loader_can_follow(facts, desired):
        return None
    elif facts.observation.empty and (desired.target or not state.operands):
        return move(state, Move.NOTHING_LOADED, Unloading(), facts.now)
    else:
        may_stop = state.holds_budget or (state.no_consumers and not worth_finishing)
    return change.start_stopping(state, facts, desired, Move.REDIRECTED) if may_stop else None


def _stop_plugin(waiting: Transition, facts: Facts, desired: Desired) -> Transition:
    """With no driver the plugin stops too, but not before the pods that need it, unless a reboot has ended them."""
    state = waiting.state
    if not state.operands or facts.pods.running(facts.node, Stops.BEFORE_THE_PLUGIN):
        return waiting
    comes_back_for_them = state.no_consumers and desired.operands == state.operands
    if facts.pods.outlive_consumers(state.operands) and not comes_back_for_them:
        usage = facts.pods.usage(facts.node)
        if usage is None:
            return replace(waiting, actions=(Action.READ_PODS,))
        if usage.consumers:
            return waiting
    return replace(waiting, state=state._replace(operands=""))


def judge(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    """The node stays where it is, and says whether its load has failed."""
    driver, revision = state.driver, facts.revision
    failure = _failure(state, facts)
    if not failure:
        problem = desired.problem or facts.observation.waiting
        return Transition(state, f"it waits for {driver.module} to be loaded", problem=problem)
    reason = f"{driver.module} does not load"
    if driver.ever_loaded or desired.driver_differs or not desired.target:
        return Transition(state, reason, problem=failure)
    nothing_to_go_back_to = state.holds_budget and revision.halted and revision.upgrade.auto_rollback
    if is_in_reboot_loop(state) or nothing_to_go_back_to:
        state = state._replace(quarantined=digests.quarantine_key(driver.digest, revision.attempt))
    return Transition(state, reason, problem=failure, failure=failure)


def is_in_reboot_loop(state: NodeState) -> bool:
    return state.driver.reboots >= REBOOT_LIMIT and not state.driver.ever_loaded


def _failure(state: NodeState, facts: Facts) -> Problem | None:
    module, seen = state.driver.module, facts.observation
    if is_in_reboot_loop(state):
        return Problem("RebootLoop", f"The node rebooted {REBOOT_LIMIT} times while loading {module}.")
    if seen.failure or not _is_overdue(state, facts):
        return seen.failure
    timeout = facts.revision.upgrade.load_timeout
    return seen.waiting or Problem("LoadTimeout", f"{module} was not loaded within {timeout}.")


def _is_overdue(state: NodeState, facts: Facts) -> bool:
    """Time spent on a build, or with no loader, does not count."""
    waiting = facts.observation.waiting
    if (waiting and waiting.reason == BUILD_PENDING) or not facts.revision.loader_available:
        return False
    return facts.clock.overdue(state.since, facts.revision.load_timeout)
