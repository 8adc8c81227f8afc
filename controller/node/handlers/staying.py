"""A consumer that is not evicted: it would come straight back, has no controller, or asks not to be disrupted.

Its node is passed over, with no taint, until the pod is gone.
"""

from dataclasses import replace

from controller.node import disruption
from controller.node.desired import Desired
from controller.node.facts import AWAITING_CONSUMER, CONSUMER_PROTECTED, CONSUMER_RETURNS, Facts, Usage
from controller.node.handlers import change
from controller.node.transitions import Action, Permit, Place, Transition
from controller.snapshot.problem import Problem
from controller.stored.state import NodeState, Returning

WAITS = "it waits until a workload pod that is not to be evicted has gone"
# Between a pod that comes back and its successor the node looks free.
_ABSENT_SECONDS = 10


def protected(why: str) -> Problem:
    return Problem(CONSUMER_PROTECTED, why)


def problem_in(usage: Usage, *, driver_goes: bool, reboots: bool) -> Problem | None:
    """Why a drain of the node could not end: a consumer would come back, or is protected. None if it could.

    No pod comes back in time to matter to a reboot, but a reboot ends every protected pod, and not only the consumers.
    """
    for each in () if reboots else usage.returning:
        if not (driver_goes and each.goes_by_a_label):
            return Problem(CONSUMER_RETURNS, each.message)
    why = usage.protected_from_a_reboot if reboots else usage.protected
    return protected(why) if why else None


def noted(state: NodeState, facts: Facts, *, driver_goes: bool, reboots: bool) -> NodeState:
    """Brings `state.returning` up to date, if the node's pods have been read."""
    usage, known = facts.pods.usage(facts.node), state.returning
    if usage is None:
        return state
    if problem := problem_in(usage, driver_goes=driver_goes, reboots=reboots):
        since = ((known and known.protected_since) or facts.now) if problem.reason == CONSUMER_PROTECTED else 0.0
        return state._replace(returning=Returning(problem.message, protected_since=since), refused_eviction=None)
    if known is None:
        return state
    absent_since = known.absent_since or facts.now
    is_gone = reboots or known.protected_since or facts.clock.passed(absent_since + _ABSENT_SECONDS)
    return state._replace(returning=None if is_gone else known._replace(absent_since=absent_since))


def _noted_ahead(state: NodeState, facts: Facts, desired: Desired) -> NodeState:
    """Updates `state.returning` for the change that the node has yet to begin."""
    reboots = disruption.needs_a_reboot(state, facts, desired)
    return noted(state, facts, driver_goes=desired.driver_differs, reboots=reboots)


def may_be_passed_over(state: NodeState, facts: Facts) -> bool:
    """Whether the node's turn may be put off.

    Not if it is out already, or another policy or the whole fleet waits for it.
    """
    is_out = state.is_disrupted and state.is_tainted
    return not (is_out or facts.is_claimed or facts.revision.all_at_once)


def held(taken: Transition, facts: Facts) -> Transition:
    """Keeps the node out of the queue, and reports the consumer that stays.

    A protected pod has drainTimeout to end by itself before it counts as a problem.
    """
    staying = taken.state.returning
    assert staying
    reason = CONSUMER_RETURNS
    if staying.protected_since:
        is_overdue = facts.clock.passed(staying.protected_since + facts.revision.drain_timeout)
        reason = CONSUMER_PROTECTED if is_overdue else AWAITING_CONSUMER
    actions = (*taken.actions, Action.REMEMBER_IN_USE)
    return replace(taken, needs=Permit.NONE, problem=Problem(reason, staying.message), actions=actions)


def start_unless_futile(state: NodeState, facts: Facts, desired: Desired, place: Place) -> Transition:
    """Begins the node's change, unless its drain could never end.

    Its pods are read before the taint is written, so that such a drain costs the node nothing.
    """
    started = change.start(state, facts, desired, place)
    if not (started.state.change and started.state.change.evicts and may_be_passed_over(state, facts)):
        return started
    if facts.pods.usage(facts.node) is None:
        return replace(started, actions=(*started.actions, Action.READ_PODS))
    state = _noted_ahead(state, facts, desired)
    return held(Transition(state, WAITS), facts) if state.returning else started


def out_of_the_queue(queued: Transition, facts: Facts, desired: Desired) -> Transition:
    """Takes a node that was passed over out of the queue while its consumer stays, so that others get their turns."""
    if not disruption.needs_a_drain(queued.state, facts, desired) or not may_be_passed_over(queued.state, facts):
        return queued
    queued = replace(queued, state=_noted_ahead(queued.state, facts, desired))
    return held(replace(queued, reason=WAITS), facts) if queued.state.returning else queued
