"""Brings a stored state up to date with what has happened to the node since, before anything is decided."""

from controller.node import at_boot
from controller.node.desired import Desired
from controller.node.facts import Facts, LoaderObservation
from controller.node.handlers.failing import is_being_rebooted
from controller.node.transitions import Move, Transition, move
from controller.snapshot.node import Node
from controller.stored.phases import AwaitingLoad, Draining, Proving, Serving, Stopping, Unknown
from controller.stored.state import EMPTY, NodeState, SetUp

# A driver that has stayed this long has its earlier losses forgotten.
_SETTLED_SECONDS = 600


def after_reboot(state: NodeState, node: Node, now: float) -> Transition | None:
    """Updates the state for a reboot, which unloads the driver and ends every consumer. None if there was none."""
    if node.boot in (state.driver.boot, ""):
        return None
    state = state.with_driver(boot=node.boot, loaded=False, inserted=False)
    state = state.with_driver(runs="", ended_runs=state.driver.runs or state.driver.ended_runs)
    state = state.with_set_up(SetUp.UNLOADED)._replace(no_consumers=True)
    match state.phase:
        case Draining():
            # Its consumers come back with its old driver, so it must queue and drain again.
            return move(
                state if state.is_disrupted else state._replace(change=None), Move.REBOOTED, state.loading_phase, now
            )
        case Serving() | Stopping(changes_driver=False):
            return move(state, Move.REBOOTED, state.loading_phase, now)
        case Stopping() if digest := at_boot.build_for_one_boot(state.driver.kept):
            return Transition(state.with_driver(digest=digest), "it has booted early, with its new driver")
        case AwaitingLoad():
            return Transition(state.with_driver(reboots=state.driver.reboots + 1), "it rebooted while loading")
    return Transition(state, "it rebooted during its change")


def after_loss(state: NodeState, observation: LoaderObservation, now: float) -> Transition | None:
    """Updates the state for a driver that was loaded and is now known to be gone. None if that has not happened."""
    if not (state.driver.loaded and observation.lost):
        return None
    had_settled = now - state.since > _SETTLED_SECONDS
    state = state.with_driver(loaded=False, losses=1 if had_settled else state.driver.losses + 1)
    state = state.with_set_up(SetUp.POST_LOAD)
    if isinstance(state.phase, Proving | Unknown):
        return Transition(state, "the driver that it was given is gone")
    return move(state, Move.LOST, state.loading_phase, now)


def after_our_reboot(state: NodeState, node: Node) -> NodeState:
    """Carries the node's change or watch over into the new boot, if one of our policies rebooted the node.

    Such a reboot is no loss, for that policy or for any other.
    """
    if not (state.watch or state.change) or not is_being_rebooted(node):
        return state
    state = state._replace(watch=state.watch and state.watch._replace(boot=node.boot))
    # A phase that waits for this very reboot needs the old boot ID, to see that it has come.
    return state if state.phase.expects_reboot else state.with_change(boot=node.boot)


def with_selection(state: NodeState, selected: bool, now: float) -> NodeState:
    """Starts or ends the grace period of a node that the policy does not select."""
    if selected:
        return state._replace(unselected_since=0.0) if state.unselected_since else state
    return state if state.unselected_since or state == EMPTY else state._replace(unselected_since=now)


def with_wanted_version(state: NodeState, facts: Facts, desired: Desired) -> NodeState:
    """Notes the wanted version on a node that already runs the wanted driver.

    That needs no reload unless the loader loads by version.
    """
    target = desired.target
    if not target or desired.driver_differs or state.driver.version == target.version or facts.loader.loads_by_version:
        return state
    return state.with_driver(version=target.version, manual=facts.revision.revision.manual)
