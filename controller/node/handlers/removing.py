"""The phases that take the old driver out of the kernel, once the operands have stopped. There are two ways:

    an unload:  [Probing] -> Unloading -> [Restoring]
    a reboot:   [Sealing] -> Rebooting -> [Unloading]

The loader's traits decide which of the steps in brackets a node needs.
"""

from dataclasses import replace

from controller.node import at_boot
from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.handlers import change, failing
from controller.node.transitions import Move, Permit, Transition, move
from controller.snapshot.problem import Problem
from controller.stored.phases import Probing, Rebooting, Restoring, Sealing, Stopping, Unloading
from controller.stored.state import NodeState


def begin_unload(state: NodeState, facts: Facts) -> Transition:
    """Starts the unload, with a probe first if the loader could not call it off."""
    if _must_probe(state, facts):
        return move(state, Move.PROBE, Probing(), facts.now)
    return move(state, Move.UNLOAD, Unloading(), facts.now)


def _must_probe(state: NodeState, facts: Facts) -> bool:
    """Whether to ask the agent if the driver is in use, while the node can still be given back.

    A delegated plugin is still running, and would always make the driver look busy.
    """
    if facts.loader.cancels_unloads or not facts.observation.loaded or state.no_consumers or state.delegated:
        return False
    return state.driver.ever_loaded and failing.may_set_aside(state, facts)


def probing(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Goes on to the unload once the agent says that nothing uses the driver."""
    seen = facts.observation
    if called_off := _call_off(state, facts, desired, may_keep_driver=True):
        return called_off
    if waiting := change.wait_for_loader(state, facts, desired):
        return waiting
    if seen.idle or state.no_consumers:
        return move(state, Move.UNLOAD, Unloading(), facts.now)
    stuck = Problem("UnloadStuck", f"The agent has not said whether {state.driver.module} is in use.")
    return _wait_for_pod(state, facts, "it waits for the agent's answer", seen.failure or stuck)


def unloading(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Waits for the loader's unload, and then has the in-tree driver restored if the node would be left with none."""
    seen = facts.observation
    can_be_called_off = seen.failure and facts.loader.cancels_unloads
    if can_be_called_off and (back := _call_off(state, facts, desired, may_keep_driver=state.driver.ever_loaded)):
        return back
    stays_with_loader = desired.target is not None and desired.target.loader == state.driver.loader
    if seen.released and not facts.loader.restores_in_tree_driver and not stays_with_loader:
        return move(state, Move.RESTORE, Restoring(), facts.now)
    return go_on_once_released(state, facts, desired, permit)


def go_on_once_released(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Waits for the unload or the restore to end, and then gives the node its next driver or leaves it."""
    driver, seen = state.driver, facts.observation
    if seen.released:
        return change.load_or_leave(state, facts, desired, permit, Move.UNLOADED)
    # What failed before our reboot is over, and the loader has only to notice that.
    is_stale = state.last_move == Move.BOOTED_EMPTY.name and facts.loader.unloads_when_released
    if seen.failure and not is_stale:
        # The old driver is to blame for this, and for any reboot that an admin now makes to be rid of it.
        noted = state if state.failure else failing.note_failure(state, facts, seen.failure, counts=False)
        return Transition(noted, f"{driver.module} does not unload", problem=seen.failure)
    stuck = Problem("UnloadStuck", f"The {driver.loader} loader has not finished unloading {driver.module}.")
    return _wait_for_pod(state, facts, f"it waits for {driver.module} to be unloaded", stuck)


def _call_off(state: NodeState, facts: Facts, desired: Desired, *, may_keep_driver: bool) -> Transition | None:
    """Gives the node its old driver back, if that is wanted after all or is in use. None if the removal goes on."""
    if not desired.driver_differs:
        return _put_back(state, facts)
    busy = facts.observation.in_use
    if busy and may_keep_driver and failing.may_set_aside(state, facts):
        return replace(_put_back(failing.set_aside(state, facts, desired, busy), facts), problem=busy)
    return None


def _put_back(state: NodeState, facts: Facts) -> Transition:
    return move(change.disrupted(state, facts), Move.PUT_BACK, state.loading_phase, facts.now)


def _wait_for_pod(state: NodeState, facts: Facts, reason: str, if_overdue: Problem) -> Transition:
    """Waits for the loader's or the agent's pod. The node is out of service, so any obstacle is reported at once."""
    waiting = change.wait(state, facts, reason, if_overdue)
    return replace(waiting, problem=facts.observation.waiting or waiting.problem)


def begin_reboot(state: NodeState, facts: Facts) -> Transition:
    """Starts the reboot, with a seal first if the loader would unload the driver as it lets go of the node."""
    if facts.loader.unloads_when_released:
        return move(state, Move.SEAL, Sealing(), facts.now)
    return _reboot(state, facts)


def not_ready_to_reboot(facts: Facts) -> Problem:
    return Problem("RebootStuck", f"The agent has not prepared {facts.node.name} for its reboot.")


def _reboot(state: NodeState, facts: Facts) -> Transition:
    return move(state.with_change(boot=facts.node.boot), Move.REBOOT, Rebooting(), facts.now)


def sealing(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Waits for the agent to forbid unloads. Only a reboot undoes that, so the node goes on whatever is now wanted."""
    seen = facts.observation
    if seen.sealed:
        return _reboot(state, facts)
    stuck = seen.failure or seen.waiting or not_ready_to_reboot(facts)
    return change.wait(state, facts, "it waits for the agent to block module unloads until the reboot", stuck)


def rebooting(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Waits for the node to come back in another boot, also while it is down.

    The agent reboots only out of the boot that is stored, so the node is never rebooted twice.
    """
    node, seen = facts.node, facts.observation
    if node.up and state.change and node.boot != state.change.boot:
        return _after_the_reboot(state, facts, desired, permit)
    if state.failure:
        return Transition(state, "it has not come back", problem=failing.stored_problem(state))
    if facts.clock.overdue(state.since, facts.revision.load_timeout):
        return failing.fail(state, facts, desired, _stuck(facts))
    return Transition(state, "it waits for its reboot", problem=seen.failure if node.up else None)


def _stuck(facts: Facts) -> Problem:
    what, cause = "rebooted" if facts.node.up else "come back", facts.observation.failure or facts.observation.waiting
    late = f"The node has not {what} within {facts.revision.upgrade.load_timeout}."
    return Problem("RebootStuck", f"{late} {cause.message}" if cause else late)


def _after_the_reboot(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Gives a rebooted node its next driver, or first has the loader forget the old one.

    Only what the host loads by itself is in the kernel now.
    """
    if unwanted := at_boot.unwanted_build(state, desired):
        # That is now the node's driver, so the way to any other, also the old one, is another reboot.
        state = state.with_driver(digest=unwanted)
        return move(change.disrupted(state, facts), Move.OVERTAKEN, Stopping(changes_driver=True), facts.now)
    target, old = desired.target, state.driver
    booted = change.disrupted(state.with_change(reboots=False), facts)
    if target and (target.loader, target.driver.module) == (old.loader, old.module) and facts.loader.swaps_in_place:
        loading = change.load_or_leave(booted, facts, replace(desired, driver_differs=True), permit, Move.BOOTED)
        if loading.move or loading.needs is Permit.LOAD:
            return loading if loading.move else replace(loading, state=state)
    return move(booted, Move.BOOTED_EMPTY, Unloading(), facts.now)
