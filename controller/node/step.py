"""A node's next step: the rules that hold in every phase, and then the phase's own handler."""

from collections.abc import Callable
from dataclasses import replace

from api import labels
from controller.node.desired import Desired
from controller.node.facts import Facts, Stops
from controller.node.handlers import (
    at_rest,
    change,
    down,
    draining,
    failing,
    inheriting,
    loading,
    proving,
    rebooting,
    stacking,
    staying,
    stopping,
    testing,
    unloading,
    waiting_for_jobs,
    watching,
)
from controller.node.transitions import Move, Permit, Place, Transition, move
from controller.snapshot.problem import Problem
from controller.stored import phases
from controller.stored.state import EMPTY, NodeState

Handler = Callable[[NodeState, Facts, Desired, Permit], Transition]


def _unknown(state: NodeState, phase: phases.Unknown) -> Transition:
    name = (phase.stored_step or phase.stored_phase)[:40]
    problem = Problem("UnknownPhase", f"This release does not know the phase {name!r}, and leaves the node as it is.")
    return Transition(state, "its phase is not known", problem=problem)


HANDLERS: dict[type[phases.Phase], Handler] = {
    phases.Unmanaged: at_rest.unmanaged,
    phases.Serving: at_rest.serving,
    phases.Inheriting: inheriting.inheriting,
    phases.WaitingForJobs: waiting_for_jobs.waiting_for_jobs,
    phases.Draining: draining.draining,
    phases.Unstacking: draining.draining,
    phases.Stopping: stopping.stopping,
    phases.Probing: unloading.probing,
    phases.Sealing: rebooting.sealing,
    phases.Rebooting: rebooting.rebooting,
    phases.Unloading: unloading.unloading,
    phases.Restoring: unloading.restoring,
    phases.Suspended: stacking.suspended,
    phases.Loading: loading.loading,
    phases.Reloading: loading.reloading,
    phases.Verifying: proving.verifying,
    phases.Testing: testing.testing,
    phases.Soaking: proving.soaking,
    phases.Failed: proving.failed,
}
_NEED_THE_TAINT = (phases.Draining, phases.Stopping, phases.LettingGo)
_ASKED_OF_THE_HOST = (phases.Sealing, phases.Rebooting, phases.Unloading, phases.Restoring)


def _has_operands_to_stop(state: NodeState, facts: Facts) -> bool:
    """Consumers cannot end without a DRA plugin, so the taint outlasts that, and a node that is down waits."""
    if state.staying and facts.node.up:
        return True
    if isinstance(state.phase, phases.Stopping) and facts.node.up and not state.operands and not state.delegated:
        has_one = change.loses_a_dra_plugin(facts, state.stopped_operands, "")
        return has_one and bool(facts.pods.running(facts.node, Stops.WITH_THE_PLUGIN))
    if not state.operands or isinstance(state.phase, phases.Unknown):
        return False
    return facts.node.up or (change.loses_a_dra_plugin(facts, state.operands, "") and not down.is_given_up(facts))


def _cannot_be_called_off(state: NodeState, facts: Facts) -> bool:
    """A reboot or an unload that has been asked for, and is not stuck. The node stays tainted until it is over."""
    if not isinstance(state.phase, _ASKED_OF_THE_HOST) or facts.observation.failure:
        return False
    if not facts.node.up:
        return not down.is_given_up(facts)
    return not facts.clock.overdue(state.since, facts.revision.load_timeout)


def _is_being_set_up_again(state: NodeState, facts: Facts) -> bool:
    """A change has taken down what makes its driver whole, and that is put back before the policy lets go."""
    driver = state.driver
    if not (driver.set_up and state.is_disrupted and facts.node.up) or driver.is_up or state.failure:
        return False
    return not facts.clock.overdue(state.since, facts.revision.load_timeout)


def _may_be_released(state: NodeState, facts: Facts) -> bool:
    checks = (_has_operands_to_stop, _cannot_be_called_off, _is_being_set_up_again)
    return not any(check(state, facts) for check in checks)


def step(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Pure. A node that wants more than `permit` allows says so in `needs`, and may be stepped again with it."""
    taken = _step(state, facts, desired, permit)
    if taken.needs is Permit.START and taken.state.returning:
        taken = staying.out_of_the_queue(taken, facts, desired)
    return _tidied(taken, facts, desired)


def take_place(state: NodeState, facts: Facts, desired: Desired, wants: Permit, place: Place) -> Transition:
    """The only way into a change: with a taint for a node that wants to start, and with none for a first load."""
    if wants is Permit.START:
        return _tidied(staying.start_unless_futile(state, facts, desired, place), facts, desired)
    taken = step(state, facts, desired, Permit.LOAD)
    if not isinstance(taken.state.phase, phases.Loading):
        return taken
    placed = taken.state._replace(change=change.with_place(state, facts, desired, place), watch=None)
    return replace(taken, state=change.disrupted(placed, facts))


def _tidied(taken: Transition, facts: Facts, desired: Desired) -> Transition:
    if facts.stack.beneath:
        taken = replace(taken, state=stacking.with_ordered_standby(taken.state, facts, desired))
    return draining.without_stale_notes(taken)


def _step(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    node, revision = facts.node, facts.revision
    if revision.keep_drivers and _may_be_released(state, facts):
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
    if isinstance(state.phase, _NEED_THE_TAINT) and state.is_tainted and not node.has_taint(labels.UPGRADING_TAINT):
        # Until then a pod that is evicted could be scheduled straight back.
        return Transition(state, "it waits for its taint")
    return HANDLERS[type(state.phase)](state, facts, desired, permit)
