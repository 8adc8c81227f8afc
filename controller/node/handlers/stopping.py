"""Stopping: the policy's own pods stop, stage by stage, and then the node goes on to its new driver or operands."""

from dataclasses import replace

from controller.node import at_boot, disruption, lineups
from controller.node.desired import Desired, StepAside
from controller.node.facts import Facts, Stops
from controller.node.handlers import change, failing, removing
from controller.node.handlers.draining import evict_consumers
from controller.node.labels import others_are_paused
from controller.node.transitions import Action, Move, Permit, Transition, move
from controller.snapshot.problem import Problem
from controller.stored.phases import Stopping, Suspended
from controller.stored.state import NodeState

_AWAITS_A_DRAIN = "it waits for its turn to be drained"


def stopping(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Stops the policy's pods stage by stage, and then changes the driver or starts the new operands."""
    assert isinstance(state.phase, Stopping)
    if state.phase.changes_driver and state.change and not (state.is_tainted or state.no_consumers):
        # It began with nothing to lose, and its loader has loaded since.
        queued = Transition(state, _AWAITS_A_DRAIN, needs=Permit.START)
        return _put_back(state, facts) if _keeps_its_driver(state, facts, desired) else queued
    if _has_come_to_need_a_reboot(state, facts, desired):
        return Transition(change.with_reboot_decided(state, facts, desired), "it is to be drained for a reboot")
    if not lineups.unchanged_operands(state, facts, desired).issuperset(state.staying):
        return _after_another_edit(state, facts, desired)
    if state.operands:
        plugin_stopping = Transition(lineups.without_operands(state), "its plugin is stopping")
        return _wait_for_pods(state, facts, desired, Stops.BEFORE_THE_PLUGIN) or plugin_stopping
    if state.phase.changes_driver:
        waiting = _wait_for_pods(state, facts, desired, Stops.WITH_THE_DRIVER)
        return waiting or _stop_driver_operands(state, facts, desired) or _change_driver(state, facts, desired, permit)
    if waiting := _wait_for_pods(state, facts, desired, Stops.WITH_THE_PLUGIN):
        return waiting
    if _restart_has_become_a_switch(state, facts, desired):
        return _with_its_old_operands(state, facts, desired)
    return change.verify(state, facts, desired, Move.OPERANDS_SWITCHED)


def _has_come_to_need_a_reboot(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the driver must go with a reboot after all, as when it was only stepping aside and is now to change."""
    is_to_go_live = state.phase.removes_driver and state.change is not None and not state.change.reboots
    return is_to_go_live and state.driver.ever_loaded and disruption.needs_a_reboot(state, facts, desired)


def _after_another_edit(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    """Stops an operand that was to keep running, since a further edit has changed it too."""
    if _restart_has_become_a_switch(state, facts, desired):
        return _with_its_old_operands(state, facts, desired)
    unchanged = lineups.unchanged_operands(state, facts, desired)
    phase = Stopping(changes_driver=False, staying=tuple(role for role in state.staying if role in unchanged))
    return Transition(state._replace(phase=phase), "another of its operands is to restart")


def _with_its_old_operands(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    """Restarts the plugin that the node's consumers got their devices from. The node then queues for a drain."""
    state = state._replace(operands=state.operands or state.stopped_operands, stopped_operands="")
    return change.verify(state, facts, desired, Move.OPERANDS_SWITCHED)


def _stop_driver_operands(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Stops the Driver operands, after any dependent's driver that may use them. None once they are gone."""
    if not state.driver.runs_operands:
        return _wait_for_pods(state, facts, desired, Stops.LAST) if state.driver.set_up else None
    stopping = Transition(state.with_driver(runs_operands=False), "its Driver operands are stopping")
    return change.wait_for_loader(state, facts, desired) or _wait_for_dependents(state, facts) or stopping


def _wait_for_dependents(state: NodeState, facts: Facts) -> Transition | None:
    """Waits while another policy's driver depends on this one. None once no such driver is in the way."""
    dependent = facts.stack.in_the_way
    return Transition(state, f"it waits for policy {dependent} to unload") if dependent else None


def _restart_has_become_a_switch(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether an edit has turned a restart of the plugin into a switch that needs a drain.

    The plugin was stopped under its consumers only because it was to come straight back.
    """
    stopped = state.operands or state.stopped_operands
    if not state.change or state.change.evicts or not facts.is_in_use:
        return False
    return disruption.switch_needs_a_drain(facts, stopped, desired.operands)


def _wait_for_pods(state: NodeState, facts: Facts, desired: Desired, stage: Stops) -> Transition | None:
    """Waits for the policy's pods of this stage to go, and evicts any consumer that is back. None once all are gone."""
    if running := facts.pods.running(facts.node, stage):
        stuck = Problem("OperandStuck", f"The {running[0]} pod has not stopped.")
        return change.wait(state, facts, f"it waits for the {running[0]} pod to stop", stuck)
    if _must_be_free(state, facts, desired) and (evicting := evict_consumers(state, facts)):
        return evicting
    # The cache can trail the server, so a fresh reading has the last word.
    usage = facts.pods.usage(facts.node)
    if usage is None:
        return Transition(state, "it waits until its own pods are seen to be gone", actions=(Action.READ_PODS,))
    if any(stops <= stage for stops in usage.own_pods):
        return Transition(state, "it waits for its own pods to stop")
    if usage.to_pause and stage is Stops.WITH_THE_DRIVER and others_are_paused(state):
        stuck = Problem("OperandStuck", f"Pod {usage.to_pause[0]} has not left for pauseLabels.")
        waiting = change.wait(state, facts, f"it waits for pod {usage.to_pause[0]} to leave", stuck)
        return replace(waiting, actions=(Action.READ_PODS,))
    return None


def _must_be_free(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node must have no consumers before its operands stop."""
    if disruption.strands_consumers(state, facts, desired):
        return True
    return not state.no_consumers and (state.change is None or state.change.evicts)


def _change_driver(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Chooses how the old driver goes, now that the operands have stopped."""
    if _keeps_its_driver(state, facts, desired):
        return _put_back(state, facts)
    if waiting := _wait_until_it_may_go(state, facts, desired, permit):
        return waiting
    goes_with_a_reboot = facts.stack.is_to_be_rebooted or facts.revision.upgrade.strategy == "Reboot"
    if isinstance(desired, StepAside) and goes_with_a_reboot and state.change:
        return change.suspend(state, facts, desired, Suspended(awaits_reboot=True))
    if state.change and state.change.reboots:
        return removing.begin_reboot(state, facts)
    if not state.driver or _can_swap(state, facts, desired):
        return change.load_or_leave(state, facts, desired, permit, Move.SWAPPED)
    return removing.begin_unload(state, facts)


def _keeps_its_driver(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the driver that the node has is wanted after all, and can stay with no unload.

    Where the loader still holds a load that failed, only an unload makes it try again.
    """
    seen = facts.observation
    awaits_its_proof = state.driver.inserted and not (seen.failure or seen.waiting or seen.lost)
    can_stay = facts.loader.swaps_in_place or seen.loaded or awaits_its_proof or desired.target is None
    return bool(state.driver) and not desired.driver_differs and can_stay


def _wait_until_it_may_go(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition | None:
    """Waits for all that must come before the old driver's removal. None once nothing is left."""
    if waiting := change.wait_for_loader(state, facts, desired):
        return waiting
    if disruption.may_have_gained_consumers(state, facts) and facts.is_in_use:
        return Transition(state, _AWAITS_A_DRAIN, None, (Action.READ_PODS,), Permit.START)
    if waiting := _wait_for_dependents(state, facts):
        return waiting
    if desired.target and at_boot.awaits_permit(state, facts, desired):
        if permit is not Permit.LOAD:
            return Transition(state, "it waits for its turn to boot with its new driver", needs=Permit.LOAD)
        permitted = state.with_change(boots_with=desired.target.driver.digest)._replace(since=facts.now)
        return Transition(permitted, "it is to boot with its new driver")
    if state.driver.kept != at_boot.to_keep(state, facts, desired):
        reason = "it waits for the agent to set what it loads at boot"
        return change.wait(state, facts, reason, removing.not_ready_to_reboot(facts))
    return _prepare_the_unload(state, facts, desired)


def _put_back(state: NodeState, facts: Facts) -> Transition:
    kept = state.with_change(reboots=False, boots_with="").with_driver(standby=False)
    return move(kept, Move.PUT_BACK, state.loading_phase, facts.now)


def _prepare_the_unload(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Runs preUnload and stops hostServices.

    None once that is done. If it fails, that is a fault, and the node is given back with its driver.
    """
    seen = facts.set_up
    if not (seen.failure or seen.awaited):
        return None
    if seen.failure and not state.failure and (failing.may_set_aside(state, facts) or isinstance(desired, StepAside)):
        return failing.fail(state, facts, desired, seen.failure)
    if not seen.failure or not failing.may_set_aside(state, facts):
        reason = "it waits for its preUnload hook to succeed, and its host's services to stop"
        return Transition(state, reason, actions=(Action.PREPARE_UNLOAD,), problem=seen.failure or seen.hindrance)
    aside = change.disrupted(failing.set_aside(state, facts, desired, seen.failure), facts)
    return replace(_put_back(aside, facts), problem=seen.failure)


def _can_swap(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the loader can replace the old driver with the new one in one step, with no unload of its own."""
    old, new = state.driver, desired.target
    if not new or new.loader != old.loader or not facts.loader.swaps_in_place or facts.handover.foreign:
        return False
    if new.driver.digest == old.digest:
        # A reload. The agent would only adopt what is there.
        return False
    # Even where the old one is not loaded, only an unload takes away what it keeps on the node across boots.
    return old.module == new.driver.module
