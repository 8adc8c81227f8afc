"""The table of transitions: every way in which a node changes phase, and the reason for it in words."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from controller.snapshot.problem import Problem
from controller.stored.phases import (
    AtRest,
    AwaitingLoad,
    Draining,
    Failed,
    Inheriting,
    Loading,
    Phase,
    Preparing,
    Probing,
    Proving,
    Rebooting,
    Reloading,
    Restoring,
    Sealing,
    Serving,
    Soaking,
    Stopping,
    Suspended,
    Testing,
    Unloading,
    Unmanaged,
    Unstacking,
    Verifying,
    WaitingForJobs,
    members,
)
from controller.stored.state import Exemption, NodeState

_Phases = tuple[type[Phase], ...]


class Row(NamedTuple):
    """The phases that a move can leave, those that it can enter, and its reason as users read it."""

    sources: _Phases
    targets: _Phases
    reason: str


ANY_PHASE = members(Phase)
_RESTING, _PREPARING, _DRAINING = members(AtRest), members(Preparing), members(Draining)
_LOADING, _PROVING = members(AwaitingLoad), members(Proving)
_WORKING: _Phases = (Serving, *_DRAINING, Stopping)
_GIVEN_BACK: _Phases = (*_RESTING, *_LOADING, Verifying)


class Move(Enum):
    """Every change of phase. A node's state stores the name of its last move, so the names must not change."""

    # With no disruption.
    FIRST_LOAD = Row((Unmanaged,), (Loading,), "it needs a driver, and nothing on it uses the device")
    OPERANDS_STARTED = Row(_RESTING, (Serving,), "the policy has operands that it lacked")

    # A change.
    ADMITTED = Row(
        (*_RESTING, *_LOADING, *_PROVING), (Draining,), "it differs from what the policy wants, and its turn has come"
    )
    RESTARTED = Row((Serving, *_PROVING), (Stopping,), "only its operands differ, and its turn has come")
    CLAIMED = Row((Unmanaged,), (Inheriting,), "another policy is giving it up, and its turn has come")
    INHERITED = Row((Inheriting,), (Stopping,), "the other policy has left it")
    JOBS_ENDED = Row((WaitingForJobs,), (Draining,), "the pods that it waited for have ended")
    WAITED_OUT = Row((WaitingForJobs,), (Draining,), "it has waited for its pods as long as waitFor allows")
    JOB_FOUND = Row((Draining, Unstacking), (WaitingForJobs,), "it has a pod that is to be waited for")
    UNSTACK = Row((Draining,), (Unstacking,), "it is drained, and other policies' drivers depend on this one")
    DRAINED = Row((Draining, Unstacking), (Stopping,), "its workload pods are gone")
    OPERANDS_SWITCHED = Row((Stopping,), (*_RESTING, Verifying), "its old operands are gone, and its driver stays")
    SWAPPED = Row((Stopping,), (Loading,), "its operands are gone, and the new driver replaces whatever is loaded")
    PROBE = Row((Stopping,), (Probing,), "its operands are gone, and the loader cannot call off an unload")
    UNLOAD = Row((Stopping, Probing), (Unloading,), "nothing of ours uses the old driver, which must go first")
    SEAL = Row((Stopping,), (Sealing,), "it is to reboot, and its loader must not unload first")
    REBOOT = Row((Stopping, Sealing), (Rebooting,), "it is drained, and its old driver goes with a reboot")
    BOOTED = Row((Rebooting,), (Loading,), "it is back from its reboot")
    BOOTED_EMPTY = Row((Rebooting,), (Unloading,), "it is back from its reboot, and the loader has not released it yet")
    RESTORE = Row((Unloading,), (Restoring,), "the loader has released the node, and left it with no in-tree driver")
    UNLOADED = Row((Unloading, Restoring), (Loading,), "the old driver is out of the way")
    DISPLACE = Row(
        (Stopping, Rebooting, Unloading, Restoring, Suspended),
        (Unloading,),
        "someone else's loader has not released it yet",
    )
    SUSPENDED = Row(
        (Stopping, Unloading, Restoring), (Suspended,), "its driver is out of the way of one that it depends on"
    )
    RESUMED = Row((Suspended,), _LOADING, "the driver that it depends on is back")
    LEFT = Row((Stopping, Unloading, Restoring, Suspended), (*_RESTING, Verifying), "it is back on the in-tree driver")
    LOADED = Row(_LOADING, (Serving, Verifying), "the loader shows the driver loaded, in this boot")
    TEST = Row((Verifying, Soaking, Failed), (Testing,), "it is healthy, and the verify pod is to test it")
    SERVES = Row((Verifying, Testing, Failed), (Soaking,), "its driver is loaded, and any operands are ready")
    RESTACKED = Row((Soaking,), (Verifying,), "a driver that depends on this one has tainted it again")
    SOAKED = Row((Soaking,), _RESTING, "it has finished its soak")

    # A change that does not go as it began.
    WITHDRAWN = Row(_PREPARING, _GIVEN_BACK, "its change is paused, out of its window or not wanted")
    SKIPPED = Row(_PREPARING, _GIVEN_BACK, "it went down before anything on it was stopped")
    PASSED_OVER = Row((Draining, Unstacking), _GIVEN_BACK, "one of its workload pods is not to be evicted")
    DEPENDENT_BUSY = Row((Unstacking,), _GIVEN_BACK, "a driver that depends on this one is in use, and stays")
    PUT_BACK = Row((Stopping, Probing, Unloading), _LOADING, "it is to keep the driver that it has after all")
    OVERTAKEN = Row((Rebooting,), (Stopping,), "it has booted with a build that is no longer wanted")
    SET_ASIDE = Row((Loading,), (Reloading,), "its old driver is in use, and stays")
    REDIRECTED = Row((*_LOADING, Failed), (Stopping,), "another driver or attempt, or none, is now wanted")
    NOTHING_LOADED = Row(
        (*_LOADING, Failed), (Unloading,), "its driver is no longer wanted, and the loader holds nothing there"
    )
    FAILED = Row((Serving, *_LOADING, Verifying, Testing, Soaking), (Failed,), "its change has failed")

    # What happens to a node without our doing.
    REBOOTED = Row((*_WORKING, Verifying, Testing, Soaking), (*_LOADING, Verifying), "it has rebooted")
    MISSED_BOOT = Row(
        (Reloading,), (Reloading,), "it may not take the new driver at this boot, so it loads the old one"
    )
    LOST = Row(_WORKING, (Reloading,), "the loader shows that its driver is gone")
    RELABELLED = Row(
        (*_WORKING, Probing, Sealing, Unloading, *_LOADING, *_PROVING),
        (Loading,),
        "the admin changed its version label, and the loader follows",
    )
    FOLLOWED = Row(
        (*_LOADING, Stopping), (Loading,), "the loader has chosen the driver for its kernel and version by itself"
    )

    # The policy's deletion.
    ABANDONED = Row(ANY_PHASE, (Unmanaged,), "the policy is being deleted, and the node has been down for too long")
    RELEASED = Row(ANY_PHASE, (Unmanaged,), "the policy is being deleted, and its drivers are to stay loaded")


# After one of these, the node has the driver that it was to be given.
GIVING_MOVES = (Move.FIRST_LOAD, Move.SWAPPED, Move.UNLOADED, Move.BOOTED, Move.LEFT, Move.RESUMED)


class Permit(Enum):
    """The rollout's permission for a step that a node cannot decide alone, since it concerns the whole fleet."""

    NONE = auto()
    # Begin a change. Only a Place allows that.
    START = auto()
    # End the drain and stop the operands.
    STOP = auto()
    # Give the node its new driver.
    LOAD = auto()
    # The answer to a node that has just booted under OnNextBoot and cannot wait: it loads its old driver again.
    REFUSED = auto()


class Place(NamedTuple):
    """One unit of the budget, with which a node may begin a change. Only the gate makes one."""

    exemption: Exemption = Exemption.NONE


class Action(Enum):
    """What a step asks to have done besides storing its state."""

    EVICT_CONSUMERS = auto()
    # Read the node's pods, and plan again.
    READ_PODS = auto()
    # The same for a node that the policy has given nothing yet. Only so many of those are read in one pass.
    READ_NEW_NODE = auto()
    # Remember that the node has consumers, and read it again now and then.
    REMEMBER_IN_USE = auto()
    # Keep reading the kubelet's Lease.
    READ_LEASE = auto()
    REPORT_ABANDONED = auto()
    # Make or keep the admin's verify pod.
    RUN_TEST = auto()
    # Run preUnload, and stop the host's services for a loader that does not.
    PREPARE_UNLOAD = auto()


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
    # The next phase has nothing to wait for, so the node steps again in this pass and saves a write.
    continues: bool = False


def move(state: NodeState, why: Move, to: Phase, since: float) -> Transition:
    """The transition that puts the node in phase `to`, with that phase's timeouts running from `since`."""
    # An unmanaged node keeps no history, so that its annotation can go.
    last_move = "" if isinstance(to, Unmanaged) else why.name
    return Transition(state._replace(phase=to, since=since, last_move=last_move), why.value.reason, why)


def reason_for_phase(state: NodeState) -> str:
    """Why the node is in its stored phase. Empty if that was not recorded."""
    return Move[state.last_move].value.reason if state.last_move in Move.__members__ else ""
