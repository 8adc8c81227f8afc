"""A node's next step: the rules that hold in every phase, and then the phase's own handler."""

from collections.abc import Callable

from api import labels
from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.handlers import at_rest, down, draining, loading, stopping, unloading
from controller.node.transitions import Move, Permit, Transition, move
from controller.snapshot.problem import Problem
from controller.stored import phases
from controller.stored.state import EMPTY, NodeState

Handler = Callable[[NodeState, Facts, Desired, Permit], Transition]


def _unknown(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    assert isinstance(state.phase, phases.Unknown)
    message = (
        f"This release does not know the stored phase {state.phase.stored_as[:40]!r}, and leaves the node as it is."
    )
    return Transition(state, "its phase is not known", problem=Problem("UnknownPhase", message))


HANDLERS: dict[type[phases.Phase], Handler] = {
    phases.Unmanaged: at_rest.unmanaged,
    phases.Serving: at_rest.serving,
    phases.Draining: draining.draining,
    phases.Stopping: stopping.stopping,
    phases.Unloading: unloading.unloading,
    phases.Restoring: unloading.restoring,
    phases.Loading: loading.loading,
    phases.Reloading: loading.reloading,
    phases.Unknown: _unknown,
}
_DISRUPTIVE = (phases.Draining, phases.Stopping, phases.LettingGo)


def step(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Pure. A node that wants more than `permit` allows says so in `needs`, and may be stepped again with it."""
    if facts.revision.keep_drivers and not state.operands:
        return move(EMPTY, Move.RELEASED, EMPTY.phase, 0.0)
    if not facts.node.up:
        return down.while_down(state, facts, desired)
    if state.holds_budget and isinstance(state.phase, _DISRUPTIVE) and not facts.node.has_taint(labels.UPGRADING_TAINT):
        # Until then a pod that is evicted could be scheduled straight back.
        return Transition(state, "it waits for its taint")
    return HANDLERS[type(state.phase)](state, facts, desired, permit)
