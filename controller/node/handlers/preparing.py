"""The phases in which a tainted node waits for what is in the way of its change to go.

    Inheriting       for the policy that had the node, which drains it and takes its own driver off
    WaitingForJobs   for the pods of waitFor
    Draining         for its consumers, which are evicted
    Unstacking       for the drivers that depend on this one

Nothing on the node has been stopped yet, so each of them gives it back if the change is paused or no longer wanted.
"""

from dataclasses import replace

from controller.node import disruption
from controller.node.desired import Desired
from controller.node.facts import MODULE_IN_USE, PRE_UNLOAD_FAILED, Facts
from controller.node.handlers import change, draining, failing, staying, windows
from controller.node.transitions import Action, Move, Permit, Transition, move
from controller.snapshot.clock import format_time
from controller.snapshot.problem import Problem
from controller.stored.phases import Draining, Unstacking, WaitingForJobs
from controller.stored.state import NodeState


def inheriting(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Waits for the policy that had the node to leave it. Once that has stopped anything, there is no way back."""
    other, theirs = facts.handover.predecessor, facts.handover.predecessor_state
    is_wanted = desired.target is not None or (bool(desired.operands) and not facts.revision.has_driver)
    if not other and (is_wanted or state.is_disrupted or not desired.problem):
        return change.start_stopping(state, facts, desired, Move.INHERITED)
    if other and theirs.is_disrupted:
        noted = state if state.is_disrupted else change.disrupted(state, facts)
        is_late = facts.clock.overdue(theirs.since, facts.revision.load_timeout)
        late = Problem("AwaitingHandover", f"Policy {other} has not been able to leave {facts.node.name}.")
        reason = f"it waits for policy {other} to take its driver and operands off"
        return Transition(noted, reason, problem=late if is_late else None)
    if not is_wanted or facts.revision.is_paused:
        return change.give_back(state.with_change(disrupted=False), facts, Move.WITHDRAWN)
    return Transition(state, f"it waits for policy {other} to drain it")


def waiting_for_jobs(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Waits for the pods of waitFor to end, or for its timeout, and then goes on to the drain."""
    assert isinstance(state.phase, WaitingForJobs)
    if _is_withdrawn(state, facts, desired):
        return change.give_back(state, facts, Move.WITHDRAWN)
    next_phase, timeout = Draining(desired.drain_target), facts.revision.job_timeout
    usage, has_waited = facts.pods.usage(facts.node), draining.has_waited_for_jobs(state, facts)
    # The watch saves reading the node for as long as it shows a job. Only a fresh reading can show that none is left.
    jobs = usage.jobs if usage else facts.pods.watched_jobs(facts.node)
    may_evict = not windows.is_out_of_its_window(state, facts, desired)
    if usage and not jobs and (may_evict or not usage.consumers):
        return replace(move(state, Move.JOBS_ENDED, next_phase, facts.now), continues=True)
    problem = staying.protected(usage.protected_job) if has_waited and usage and usage.protected_job else None
    if has_waited and may_evict and usage and not problem:
        return move(state.with_change(waited_out=True), Move.WAITED_OUT, next_phase, facts.now)
    job = jobs[0] if jobs and state.phase.job not in jobs else state.phase.job
    until = "" if timeout is None else f", or until {format_time(state.since + timeout)}"
    reason = f"it waits for pod {job} to end{until}" if jobs or may_evict else "it waits for the next window"
    actions = () if jobs and not (has_waited and may_evict) else (Action.READ_PODS,)
    return Transition(state._replace(phase=replace(state.phase, job=job)), reason, actions=actions, problem=problem)


def drain(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Evicts the node's consumers, waits for its dependents, and then goes on to stop its operands.

    Unstacking has this handler too, since a consumer or a job can still land while the dependents step aside.
    """
    if _is_withdrawn(state, facts, desired):
        return change.give_back(state, facts, Move.WITHDRAWN)
    if waiting := change.wait_for_loader(state, facts, desired):
        return waiting
    state = draining.with_staying_noted(state, facts, driver_goes=desired.driver_differs)
    if state.returning and staying.may_be_passed_over(state, facts):
        return staying.held(change.give_back(state, facts, Move.PASSED_OVER), facts)
    usage = facts.pods.usage(facts.node)
    if usage and usage.jobs:
        return move(state, Move.JOB_FOUND, WaitingForJobs(desired.drain_target, usage.jobs[0]), facts.now)
    if usage and desired.driver_differs:
        # These go with the ready label or a paused one, and Stopping waits for them.
        leaving = {each.pod for each in usage.returning if each.goes_by_a_label}
        usage = usage._replace(consumers=tuple(pod for pod in usage.consumers if pod not in leaving))
    # Pods that are ending already are waited for. One that never ends would else use up every window, unnamed.
    if usage and usage.to_evict and windows.is_out_of_its_window(state, facts, desired):
        return change.give_back(state.with_change(evicts=False), facts, Move.WITHDRAWN)
    if evicting := draining.evict(state, facts, usage):
        return evicting
    if disruption.reaches_the_driver(state, desired) and (unstacking := _wait_for_dependents(state, facts, desired)):
        return unstacking
    if permit is not Permit.STOP:
        return Transition(state, "it is drained, and waits for the other nodes", needs=Permit.STOP)
    return change.start_stopping(state, facts, desired, Move.DRAINED)


def _is_withdrawn(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the drain is called off, since its change is held up or another one is now wanted.

    That other change has not been through the image check or a canary, so the node queues for it again.
    """
    assert isinstance(state.phase, Draining)
    # A node that has failed is mended in any case, and one that another policy has claimed goes on its terms.
    is_held_up = not state.failure and not facts.is_claimed and change.is_held_up(facts, desired)
    return is_held_up or state.phase.drain_target != desired.drain_target


def _wait_for_dependents(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Has the drivers above this one step aside, on a drained node. None once none is in the way."""
    if not (dependent := facts.stack.in_the_way):
        return None
    if not isinstance(state.phase, Unstacking):
        return move(state, Move.UNSTACK, Unstacking(desired.drain_target), facts.now)
    if (busy := _busy_dependent(facts)) and failing.may_set_aside(state, facts):
        aside = failing.set_aside(state, facts, desired, busy)
        return replace(change.give_back(aside, facts, Move.DEPENDENT_BUSY), problem=busy)
    waiting = Transition(state, f"it waits for policy {dependent} to unload", actions=(Action.READ_PODS,))
    if not facts.clock.overdue(state.since, facts.revision.drain_timeout):
        return waiting
    message = f"{facts.node.name} has waited since {format_time(state.since)} for policy {dependent} to unload."
    return replace(waiting, problem=Problem("DrainBlocked", message))


def _busy_dependent(facts: Facts) -> Problem | None:
    """Why a dependent cannot step aside, if one cannot: its driver is in use, or its preUnload has failed."""
    for each in facts.stack.aside:
        failure = each.state.failure
        refusal = failure if failure and failure.reason in (MODULE_IN_USE, PRE_UNLOAD_FAILED) else None
        if cause := refusal or each.state.returning:
            reason = refusal.reason if refusal else MODULE_IN_USE
            return Problem(reason, f"Policy {each.policy} cannot unload its driver. {cause.message}")
    return None
