"""The table of transitions: every way in which a node changes phase, and the reason for it in words."""

from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import NamedTuple

from controller.snapshot.problem import Problem
from controller.stored.phases import (
    Draining,
    Loading,
    Phase,
    Reloading,
    Restoring,
    Serving,
    Stopping,
    Unknown,
    Unloading,
    Unmanaged,
)
from controller.stored.state import NodeState


class Row(NamedTuple):
    sources: tuple[type[Phase], ...]
    targets: tuple[type[Phase], ...]
    reason: str


_RESTING = (Unmanaged, Serving)
_LOADING = (Loading, Reloading)
_WORKING = (Serving, Draining, Stopping)
ANY_PHASE = (*_RESTING, Draining, Stopping, Unloading, Restoring, *_LOADING, Unknown)


class Move(Enum):
    """A node's state stores the name of its last move."""

    # With no disruption.
    FIRST_LOAD = Row((Unmanaged,), (Loading,), "it needs a driver, and nothing on it uses the device")
    OPERANDS_STARTED = Row(_RESTING, (Serving,), "the policy has operands that it lacked")
    OPERANDS_DROPPED = Row((Serving,), _RESTING, "its operands are no longer wanted, and no pod needs them to end")
    LOADED = Row(_LOADING, (Serving,), "the loader shows the driver loaded, in this boot")

    # A change.
    ADMITTED = Row((*_RESTING, *_LOADING), (Draining,), "it differs from what the policy wants, and its turn has come")
    DRAINED = Row((Draining,), (Stopping,), "its consumers are gone")
    OPERANDS_SWITCHED = Row((Stopping,), _RESTING, "its old operands are gone, and its driver stays")
    SWAPPED = Row((Stopping,), (Loading,), "its operands are gone, and the new driver replaces whatever is loaded")
    UNLOAD = Row((Stopping,), (Unloading,), "its operands are gone, and the old driver must go first")
    RESTORE = Row((Unloading,), (Restoring,), "the loader has let go, and left the node with no in-tree driver")
    UNLOADED = Row((Unloading, Restoring), (Loading,), "the old driver is out of the way")
    LEFT = Row((Stopping, Unloading, Restoring), _RESTING, "it is back on the in-tree driver")

    # A change that does not go as it began.
    WITHDRAWN = Row((Draining,), (*_RESTING, *_LOADING), "the change that it was draining for is no longer wanted")
    SKIPPED = Row((Draining,), (*_RESTING, *_LOADING), "it went down before anything on it was stopped")
    PUT_BACK = Row((Stopping,), _LOADING, "the driver that it has is wanted after all")
    REDIRECTED = Row(_LOADING, (Stopping,), "another driver, or none, is wanted in place of the one being loaded")
    NOTHING_LOADED = Row(_LOADING, (Unloading,), "its driver is no longer wanted, and the loader holds nothing there")

    # What happens to a node without our doing.
    REBOOTED = Row(_WORKING, _LOADING, "it has rebooted")
    LOST = Row(_WORKING, (Reloading,), "the loader shows that its driver is gone")
    RELABELLED = Row((*_WORKING, *_LOADING), (Loading,), "the admin changed its version label, and the loader follows")
    FOLLOWED = Row(_LOADING, (Loading,), "the loader has chosen the driver for its kernel and version by itself")

    # The policy's deletion.
    ABANDONED = Row(ANY_PHASE, (Unmanaged,), "the policy is being deleted, and the node has been down for too long")
    RELEASED = Row(ANY_PHASE, (Unmanaged,), "the policy is being deleted, and its drivers are to stay loaded")


class Permit(Flag):
    """The steps that only the rollout may allow, since they concern the whole fleet."""

    NONE = 0
    # Take a place in the budget.
    START = auto()
    # End the drain and stop the operands.
    STOP = auto()
    # Give the node its new driver.
    LOAD = auto()


class Action(Enum):
    """What a step asks to have done besides storing its state."""

    EVICT_CONSUMERS = auto()
    # Read the node's pods, and plan again.
    READ_PODS = auto()
    # The same for a node that is yet to be taken on. Only so many of those are read in one pass.
    READ_NEW_NODE = auto()
    REMEMBER_IN_USE = auto()
    REPORT_ABANDONED = auto()


@dataclass(slots=True)
class Transition:
    """The outcome of one step. A node that stays in its phase has no move, and the reason says what it waits for."""

    state: NodeState
    reason: str
    move: Move | None = None
    actions: tuple[Action, ...] = ()
    # With this permit the node would go further.
    needs: Permit = Permit.NONE
    # Shown in status.
    problem: Problem | None = None
    # The node's new driver has failed on it.
    failure: Problem | None = None


def move(state: NodeState, why: Move, to: Phase, since: float) -> Transition:
    # An unmanaged node keeps no history, so that its annotation can go.
    last_move = "" if isinstance(to, Unmanaged) else why.name
    return Transition(state._replace(phase=to, since=since, last_move=last_move), why.value.reason, why)


def reason_for_phase(state: NodeState) -> str:
    """Why the node is in its stored phase. Empty if that was not recorded."""
    return Move[state.last_move].value.reason if state.last_move in Move.__members__ else ""
