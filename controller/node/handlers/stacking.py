"""Suspended: a driver has stepped aside, and waits for the one that it depends on to come back."""

from dataclasses import replace

from controller.node.desired import Desired, Remove, Run
from controller.node.facts import Facts
from controller.node.handlers import change, next_boot
from controller.node.transitions import Move, Permit, Transition, move
from controller.stored.phases import Reloading, Suspended
from controller.stored.state import NodeState


def suspended(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Waits for the driver beneath to come back, and then loads the node's new driver, or else its old one."""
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
    """Whether a suspended dependent comes back with its new driver, and not its old one.

    A new driver beneath often needs a new build above, so it does, unless that build takes too long to be ready.
    """
    revision = facts.revision
    if not isinstance(desired, Run) or not desired.driver_differs or change.is_held_up(facts, desired):
        return False
    ready_since = max((each.state.since for each in facts.stack.beneath), default=facts.now)
    return not facts.clock.overdue(ready_since, revision.load_timeout)


def with_ordered_standby(state: NodeState, facts: Facts, desired: Desired) -> NodeState:
    """Keeps a dependent's driver on standby, except while it is its turn to load.

    Otherwise the loader's pod would race the drivers beneath at the next boot.
    """
    driver, stack = state.driver, facts.stack
    if not driver or not facts.loader.can_stand_by:
        return state
    if next_boot.is_left_to_itself(state, facts):
        return state.with_driver(standby=False) if driver.standby else state
    if stack.has_left_from_beneath(state):
        return state
    if (waits_for := "" if driver.loaded else " ".join(stack.all_unloaded)) != driver.waits_for:
        state = state.with_driver(waits_for=waits_for)
    if driver.loaded or stack.unloaded:
        return state if driver.standby else state.with_driver(standby=True)
    is_to_load = state.phase.allows_a_load and not next_boot.has_come(state, facts, desired)
    if driver.standby and is_to_load and not stack.awaited:
        # Its time for the load starts now.
        return state.with_driver(standby=False)._replace(since=facts.now)
    return state
