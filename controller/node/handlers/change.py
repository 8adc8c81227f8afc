"""The parts of a change that several phases share: how it starts, goes on and ends."""

from dataclasses import replace

from controller.drivers.desired_revision import DesiredRevision, Target
from controller.node import at_boot, disruption, lineups
from controller.node.desired import Desired, StepAside
from controller.node.evidence import with_devices_noted
from controller.node.facts import Facts
from controller.node.transitions import Action, Move, Permit, Place, Transition, move
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.phases import Draining, Inheriting, Loading, Restoring, Stopping, Suspended, Unloading, Verifying
from controller.stored.state import NO_DRIVER, AssignedDriver, Change, Exemption, NodeState, Offered, Watch

_WAITS_FOR_LOADER = "it waits for the loader to be available"
IS_BEING_SET_UP = "it waits for its postLoad hook to succeed, and its Driver operands to be ready"
_SOAKS_A_WATCH = 10


def loader_can_follow(facts: Facts, desired: Desired) -> bool:
    """Whether the loader could load the node's new driver, or there is none to load."""
    return desired.new_driver is None or facts.revision.can_start_changes


def wait_for_loader(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Keeps the old driver on the node while the new one could not be loaded. None once it could."""
    return None if loader_can_follow(facts, desired) else Transition(state, _WAITS_FOR_LOADER)


def admins_exemption(state: NodeState, facts: Facts, desired: Desired) -> Exemption:
    """Why the budget and the terms do not apply to the node's change, if they do not.

    The admin has then moved it by its version label, or has agreed to reload all nodes at once.
    """
    revision, driver = facts.revision, state.driver
    if desired.new_driver is None:
        return Exemption.NONE
    if revision.revision.manual and driver.manual and driver.version != revision.version:
        return Exemption.VERSION_LABEL
    return Exemption.RECREATE if revision.all_at_once else Exemption.NONE


def is_withheld(revision: DesiredRevision, desired: Desired) -> bool:
    """Whether a failure or a halt keeps the node from its change. A halt still allows the way to a good build."""
    return revision.withholds(desired.build) if desired.build is not None else revision.halted and not desired.is_safe


def is_held_up(facts: Facts, desired: Desired) -> bool:
    """Whether a pause, a failure or a halt keeps the node's change from going ahead."""
    return facts.revision.is_paused or is_withheld(facts.revision, desired)


def with_reboot_decided(state: NodeState, facts: Facts, desired: Desired) -> NodeState:
    """Notes whether the change reboots the node. If so it is drained in full, even with no consumers."""
    if not disruption.needs_a_reboot(state, facts, desired):
        return state.with_change(reboots=False)
    if not state.change or state.change.reboots:
        return state
    return state.with_change(reboots=True, began=facts.now)._replace(no_consumers=False)


def _with_purpose(state: NodeState, desired: Desired) -> NodeState:
    """Notes on the change that it only makes way for a driver beneath, if so."""
    return state.with_change(stepped_aside=True) if isinstance(desired, StepAside) else state


def _offered_now(state: NodeState, facts: Facts, lineup: str) -> Offered:
    """The devices that the node must offer again after its change.

    A node that has just booted offers nothing yet, so what it had before counts. A dependent's devices are left to that
    policy.
    """
    node, devices = facts.node, facts.devices
    if state.lacks_its_driver:
        is_withdrawn = state.offered_by_another and not (facts.plugin_of_another_policy or _stopped_plugin(node))
        return () if is_withdrawn else state.offered
    dependents = {name for each in facts.stack.above for name in devices.names(node, each.state.operands)}
    return tuple((name, count) for name, count in devices.of_anyone(node, lineup) if name not in dependents)


def _stopped_plugin(node: Node) -> str:
    """The lineup that any policy has stopped on the node for now, as after a reboot. Empty if there is none."""
    return next((state.stopped_operands for state in node.states.values() if state and state.stopped_operands), "")


def with_place(state: NodeState, facts: Facts, desired: Desired, place: Place) -> Change:
    """The change that a place begins, or carries on. It notes what the node has, and must have again to serve."""
    # A reload of a node that has failed is the admin's word that what it offers now is all that it has.
    is_counted_afresh = facts.reload_is_asked and state.failure is not None and state.driver.loaded
    if state.change and state.change.exemption is not Exemption.FREED and not is_counted_afresh:
        return state.change._replace(exemption=place.exemption)
    lineup = state.operands or state.stopped_operands or facts.plugin_of_any_policy or _stopped_plugin(facts.node)
    # A foreign loader's own plugin offers what ours will have to.
    lineup = lineup or (desired.operands if facts.loader.is_foreign else "")
    offered = _offered_now(state, facts, lineup)
    if (begun := facts.handover.predecessor_state.change) and begun.offered:
        # The policy that it is leaving may have stopped its plugin already.
        lineup, offered = begun.offered_by, begun.offered
    previous = state.driver if state.driver.ever_loaded else NO_DRIVER
    change = state.change or Change(takes_node_out=False, previous=previous, inherited=bool(facts.handover.predecessor))
    return change._replace(
        exemption=place.exemption,
        boot=facts.node.boot,
        offered=offered,
        offered_by=lineup,
        offered_under=facts.operands.plugin_config,
    )


def start(state: NodeState, facts: Facts, desired: Desired, place: Place) -> Transition:
    """Taints the node and begins its change. A node that is already in one begins again, in the same place."""
    evicts = disruption.needs_a_drain(state, facts, desired)
    change = with_place(state, facts, desired, place)._replace(takes_node_out=True, evicts=evicts, waited_out=False)
    # A reload is the admin's word that the devices which the node has lost are gone for good.
    state = state._replace(change=change, offered=() if facts.reload_is_asked else state.offered)
    state = with_reboot_decided(_with_purpose(state, desired), facts, desired)
    if isinstance(state.phase, Stopping):
        return Transition(disrupted(state, facts)._replace(no_consumers=False), "it is to be drained after all")
    if facts.handover.predecessor:
        return move(state.with_change(evicts=desired.driver_differs), Move.CLAIMED, Inheriting(), facts.now)
    if evicts:
        return move(state, Move.ADMITTED, Draining(desired.drain_target), facts.now)
    return start_stopping(state, facts, desired, Move.RESTARTED)


def start_stopping(state: NodeState, facts: Facts, desired: Desired, why: Move) -> Transition:
    """Moves the node to Stopping, and decides whether its driver goes too and which operands keep running."""
    changes_driver = disruption.reaches_the_driver(state, desired)
    state = with_reboot_decided(_with_purpose(state, desired), facts, desired)
    if changes_driver:
        state = state.with_driver(loaded=False)
    if changes_driver and not state.no_consumers:
        state = state.with_change(takes_node_out=True, evicts=True)
    is_drained = changes_driver or state.change is None or state.change.evicts
    staying = () if is_drained else tuple(sorted(lineups.unchanged_operands(state, facts, desired)))
    return move(disrupted(state, facts), why, Stopping(changes_driver, staying), facts.now)


def disrupted(state: NodeState, facts: Facts) -> NodeState:
    """Marks the change as one that has touched the node.

    From here any failure of the node counts against it, and no earlier one does.
    """
    return state.with_change(disrupted=True, boot=facts.node.boot, failure=None)


def give_back(state: NodeState, facts: Facts, why: Move) -> Transition:
    """Calls a change off, so that the node keeps what it has.

    It leaves the budget, unless it has yet to prove an earlier change.
    """
    state = state.with_change(reboots=False) if state.is_disrupted else state._replace(change=None)
    if state.lacks_its_driver:
        return move(state.with_driver(standby=False), why, state.loading_phase, facts.now)
    return move(state, why, Verifying() if state.change else state.resting_phase, facts.now)


def watch(revision: DesiredRevision, node: Node, since: float) -> Watch | None:
    """A watch that begins at `since`, as for a node that got its first driver with no change. None with no soak."""
    return Watch(since + _SOAKS_A_WATCH * revision.soak, node.boot, False, True) if revision.soak else None


def wait_to_load(state: NodeState, facts: Facts, permit: Permit) -> Transition | None:
    """Waits for the loader, the drivers beneath and the rollout's permit. None once the node may load."""
    if not facts.revision.loader_available:
        return Transition(state, _WAITS_FOR_LOADER)
    if awaited := facts.stack.awaited:
        return Transition(state, f"it waits for the driver of policy {awaited}")
    if permit is not Permit.LOAD:
        return Transition(state, "it waits for its turn to load its new driver", needs=Permit.LOAD)
    return None


def start_loading(state: NodeState, facts: Facts, target: Target, why: Move) -> Transition:
    """Assigns the target to the node, which tells its loader to load it."""
    driver = AssignedDriver(
        loader=target.loader,
        digest=target.driver.digest,
        module=target.driver.module,
        kernel=target.driver.kernel,
        version=target.version,
        manual=facts.revision.revision.manual,
        boot=facts.node.boot,
        kept=at_boot.outdated(state.driver.kept) if target.loader == state.driver.loader else "",
        has_firmware=bool(target.driver.firmware),
    )
    state = state._replace(watch=None if state.change else watch(facts.revision, facts.node, facts.now))
    # A loader that has versions runs the plugin if the version says so.
    delegated = facts.revision.revision.operands.delegated and target.loader == facts.revision.revision.loader
    if state.change and state.change.previous and state.driver.ever_loaded:
        # One that was given earlier in this change is what the kernel keeps if this load is refused.
        state = state.with_change(previous=state.driver)
    state = state.with_change(reboots=False, boots_with="")
    state = disrupted(state, facts)._replace(driver=driver, delegated=delegated, staged=False, unselected_since=0.0)
    return move(state, why, Loading(), facts.now)


def load_or_leave(state: NodeState, facts: Facts, desired: Desired, permit: Permit, why: Move) -> Transition:
    """Ends the removal of the old driver: the node loads its new one, is suspended, or is left with none."""
    if _is_to_be_suspended(state, facts, desired):
        return suspend(state, facts, desired, Suspended())
    if desired.target is None:
        return leave(state, facts, desired)
    if (foreign := facts.handover.foreign) and state.change:
        theirs = foreign._replace(loaded=False)
        return move(state._replace(driver=theirs), Move.DISPLACE, Unloading(), facts.now)
    if waiting := wait_to_load(state, facts, permit):
        return waiting
    if isinstance(state.phase, Unloading | Restoring) and disruption.may_have_gained_consumers(state, facts):
        if facts.pods.usage(facts.node) is None:
            return Transition(state, "its pods have not been read yet", actions=(Action.READ_PODS,))
        if facts.is_in_use:
            # It then queues for a drain, like any node that works on the in-tree driver.
            return leave(state, facts, desired)
    return start_loading(state, facts, desired.target, why)


def _is_to_be_suspended(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the driver has been removed only to make way for one beneath it.

    That holds also where the change beneath has been called off, and this policy may start none of its own.
    """
    if not state.change or not state.change.previous or not isinstance(state.phase, Stopping | Unloading | Restoring):
        return False
    return isinstance(desired, StepAside) or (state.change.stepped_aside and is_held_up(facts, desired))


def suspend(state: NodeState, facts: Facts, desired: Desired, phase: Suspended) -> Transition:
    state = state.with_driver(kept=at_boot.outdated(state.driver.kept))
    return move(disrupted(_with_purpose(state, desired), facts), Move.SUSPENDED, phase, facts.now)


def verify(state: NodeState, facts: Facts, desired: Desired, why: Move) -> Transition:
    """Starts the node's operands and moves it to Verifying. With no change, or nothing to prove, it comes to rest."""
    state = lineups.with_operands(state, facts, desired)
    if not state.change or not (state.driver or state.operands):
        # With neither a driver nor operands of ours, the node has no devices for us to miss.
        state = state._replace(change=None, offered=state.offered if state.driver or state.operands else ())
        state = with_devices_noted(state, facts) if state.driver else state
        return move(state, why, state.resting_phase, facts.now if state.driver else 0.0)
    return replace(move(state, why, Verifying(), facts.now), continues=not state.operands)


def leave(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    """Leaves the node with the in-tree driver.

    It gets operands if it had them before, or if the policy has only those.
    """
    had_operands = state.change is not None and bool(state.change.offered_by) and not state.change.operands_need_driver
    gets_operands = bool(desired.operands) and (had_operands or not facts.revision.has_driver)
    left = NodeState(change=state.change, unselected_since=state.unselected_since if gets_operands else 0.0)
    if gets_operands and desired.operands == (state.operands or state.stopped_operands):
        # The same plugins are to offer the same devices, also where no change is there to check that.
        left = left._replace(offered=state.offered, offered_by_another=state.offered_by_another)
    if facts.awaits_a_driver:
        left = left._replace(quarantined=state.quarantined, set_aside=state.set_aside)
    return verify(disrupted(left, facts), facts, desired if gets_operands else replace(desired, operands=""), Move.LEFT)


def wait(state: NodeState, facts: Facts, reason: str, if_overdue: Problem) -> Transition:
    """Stays in the phase for that reason, and reports `if_overdue` once loadTimeout has passed."""
    overdue = facts.clock.overdue(state.since, facts.revision.load_timeout)
    return Transition(state, reason, problem=if_overdue if overdue else None)
