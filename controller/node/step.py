"""A node's next step: the rules that hold in every phase, and then the phase's own handler."""

from collections.abc import Callable
from dataclasses import replace

from api import labels
from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.handlers import (
    at_rest,
    change,
    down,
    draining,
    failing,
    loading,
    preparing,
    proving,
    releasing,
    removing,
    stacking,
    staying,
    stopping,
    testing,
    watching,
)
from controller.node.transitions import Move, Permit, Place, Transition, move
from controller.snapshot.problem import Problem
from controller.stored import phases
from controller.stored.state import EMPTY, NodeState

Handler = Callable[[NodeState, Facts, Desired, Permit], Transition]


def _unknown(state: NodeState, phase: phases.Unknown) -> Transition:
    """Leaves a node whose phase this release does not know exactly as it is, and reports that."""
    name = (phase.stored_step or phase.stored_phase)[:40]
    problem = Problem("UnknownPhase", f"This release does not know the phase {name!r}, and leaves the node as it is.")
    return Transition(state, "its phase is not known", problem=problem)


HANDLERS: dict[type[phases.Phase], Handler] = {
    phases.Unmanaged: at_rest.unmanaged,
    phases.Serving: at_rest.serving,
    phases.Inheriting: preparing.inheriting,
    phases.WaitingForJobs: preparing.waiting_for_jobs,
    phases.Draining: preparing.drain,
    phases.Unstacking: preparing.drain,
    phases.Stopping: stopping.stopping,
    phases.Probing: removing.probing,
    phases.Sealing: removing.sealing,
    phases.Rebooting: removing.rebooting,
    phases.Unloading: removing.unloading,
    phases.Restoring: removing.go_on_once_released,
    phases.Suspended: stacking.suspended,
    phases.Loading: loading.loading,
    phases.Reloading: loading.reloading,
    phases.Verifying: proving.verifying,
    phases.Testing: testing.testing,
    phases.Soaking: proving.soaking,
    phases.Failed: proving.failed,
}


def step(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Works out the node's next state. It does no I/O.

    A node that could go further than `permit` allows says so in `needs`. The rollout may then step it again with that
    permit.
    """
    taken = _step(state, facts, desired, permit)
    if taken.needs is Permit.START and taken.state.returning:
        taken = staying.out_of_the_queue(taken, facts, desired)
    return _tidied(taken, facts, desired)


def take_place(state: NodeState, facts: Facts, desired: Desired, wants: Permit, place: Place) -> Transition:
    """Begins the node's change, in the place that the gate has granted. Nothing else begins one.

    A node that wants START is tainted. One that wants LOAD is getting a first driver that disturbs nothing, and is not.
    """
    if wants is Permit.START:
        return _tidied(staying.start_unless_futile(state, facts, desired, place), facts, desired)
    taken = step(state, facts, desired, Permit.LOAD)
    if not isinstance(taken.state.phase, phases.Loading):
        return taken
    placed = taken.state._replace(change=change.with_place(state, facts, desired, place), watch=None)
    return replace(taken, state=change.disrupted(placed, facts))


def _tidied(taken: Transition, facts: Facts, desired: Desired) -> Transition:
    """Updates what follows from any step: whether the driver stands by, and the notes on the node's consumers."""
    if facts.stack.beneath:
        taken = replace(taken, state=stacking.with_ordered_standby(taken.state, facts, desired))
    return draining.without_stale_notes(taken)


def _step(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    node, revision = facts.node, facts.revision
    if revision.keep_drivers and releasing.may_release(state, facts):
        return move(EMPTY, Move.RELEASED, EMPTY.phase, 0.0)
    if isinstance(state.phase, phases.Unknown):
        return _unknown(state, state.phase)
    if state.change and (lost := failing.lose(state, facts, desired)):
        return lost
    if state.watch and not state.change:
        state = watching.brought_up_to_date(state, facts, desired)
        if failed := watching.failure(state, facts, desired):
            return failed
    if not node.up and not down.is_expected(state, facts):
        return down.while_down(state, facts, desired)
    if state.phase.waits_for_taint and state.is_tainted and not node.has_taint(labels.UPGRADING_TAINT):
        return Transition(state, "it waits for its taint")
    return HANDLERS[type(state.phase)](state, facts, desired, permit)
