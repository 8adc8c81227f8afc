"""Unstacking and Suspended: a driver waits for its dependents to step aside, and they wait for it to come back."""

from dataclasses import replace

from controller.node.desired import Desired, Remove, Run
from controller.node.facts import MODULE_IN_USE, PRE_UNLOAD_FAILED, Facts
from controller.node.handlers import change, failing, next_boot
from controller.node.transitions import Action, Move, Permit, Transition, move
from controller.snapshot.clock import format_time
from controller.snapshot.problem import Problem
from controller.stored.phases import AwaitingLoad, Failed, Reloading, Suspended, Unstacking
from controller.stored.state import NodeState


def wait_for_dependents(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """For a node that is drained of the policy's own consumers. None once no dependent is in the way."""
    if not (dependent := facts.stack.in_the_way):
        return None
    if not isinstance(state.phase, Unstacking):
        return move(state, Move.UNSTACK, Unstacking(desired.drain_target), facts.now)
    if (busy := _busy_dependent(facts)) and failing.may_set_aside(state, facts):
        aside = failing.set_aside(state, facts, desired, busy)
        return replace(change.give_back(aside, facts, Move.DEPENDENT_BUSY), problem=busy)
    waiting = Transition(state, f"it waits for policy {dependent} to step aside", actions=(Action.READ_PODS,))
    if not facts.clock.overdue(state.since, facts.revision.drain_timeout):
        return waiting
    message = f"{facts.node.name} has waited since {format_time(state.since)} for policy {dependent} to step aside."
    return replace(waiting, problem=Problem("DrainBlocked", message))


def _busy_dependent(facts: Facts) -> Problem | None:
    for each in facts.stack.aside:
        failure = each.state.failure
        refusal = failure if failure and failure.reason in (MODULE_IN_USE, PRE_UNLOAD_FAILED) else None
        if cause := refusal or each.state.returning:
            reason = refusal.reason if refusal else MODULE_IN_USE
            return Problem(reason, f"Policy {each.policy} cannot step aside. {cause.message}")
    return None


def suspended(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    assert isinstance(state.phase, Suspended) and state.change
    # The reboot that was to take its driver out has not come, or not yet.
    is_still_loaded = state.phase.awaits_reboot and state.change.boot == facts.node.boot
    if not is_still_loaded and (facts.stack.absent or isinstance(desired, Remove)):
        return change.leave(state, facts, replace(desired, operands=""))
    if awaited := facts.stack.awaited:
        return Transition(state, f"it waits for the driver of policy {awaited}")
    if not is_still_loaded and _takes_its_new_driver(facts, desired):
        return change.load_or_leave(state, facts, desired, permit, Move.RESUMED)
    old = state.driver if state.driver.ever_loaded else state.change.previous
    if old.kernel != facts.node.kernel:
        return change.leave(state, facts, replace(desired, operands=""))
    state = state._replace(driver=old._replace(loaded=False, boot=facts.node.boot))
    return move(change.disrupted(state, facts), Move.RESUMED, Reloading(), facts.now)


def _takes_its_new_driver(facts: Facts, desired: Desired) -> bool:
    """In the same change, since a new driver beneath often needs a new build above; unless that takes too long."""
    revision = facts.revision
    if not isinstance(desired, Run) or not desired.driver_differs or change.is_held_up(facts, desired):
        return False
    ready_since = max((each.state.since for each in facts.stack.beneath), default=facts.now)
    return not facts.clock.overdue(ready_since, revision.load_timeout)


def with_ordered_standby(state: NodeState, facts: Facts, desired: Desired) -> NodeState:
    """A loader's pod would race the drivers beneath at the next boot, so it is there only while it loads."""
    driver, stack = state.driver, facts.stack
    if not driver or not facts.loader.can_stand_by:
        return state
    if driver.loaded or stack.unloaded:
        return state if driver.standby else state.with_driver(standby=True)
    is_to_load = isinstance(state.phase, AwaitingLoad | Failed) and not next_boot.has_come(state, facts, desired)
    if driver.standby and is_to_load and not stack.awaited:
        # Its time for the load starts now.
        return state.with_driver(standby=False)._replace(since=facts.now)
    return state
