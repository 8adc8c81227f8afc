"""Draining: the node is tainted and its consumers are evicted. Nothing else on it has been touched yet."""

from dataclasses import replace

from controller.node.desired import Desired
from controller.node.facts import Facts, Usage
from controller.node.handlers import change, stacking, staying
from controller.node.transitions import Action, Move, Permit, Transition, move
from controller.snapshot.clock import format_time
from controller.snapshot.problem import Problem
from controller.stored.phases import Draining, WaitingForJobs
from controller.stored.state import NodeState, RefusedEviction

_NAMED_PODS = 3
_WATCHING = frozenset({Action.READ_PODS, Action.EVICT_CONSUMERS, Action.REMEMBER_IN_USE})


def draining(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    if is_withdrawn(state, facts, desired):
        return change.give_back(state, facts, Move.WITHDRAWN)
    if not change.loader_can_follow(facts, desired):
        return Transition(state, change.WAITS_FOR_LOADER)
    state = _with_staying_noted(state, facts, driver_goes=desired.driver_differs)
    if state.returning and staying.may_be_passed_over(state, facts):
        return staying.held(change.give_back(state, facts, Move.PASSED_OVER), facts)
    usage = facts.pods.usage(facts.node)
    if usage and usage.jobs:
        return move(state, Move.JOB_FOUND, WaitingForJobs(desired.drain_target, usage.jobs[0]), facts.now)
    if usage and desired.driver_differs:
        # These go with the ready label or a paused one, and Stopping waits for them.
        leaving = {each.pod for each in usage.returning if each.goes_by_a_label}
        usage = usage._replace(consumers=tuple(pod for pod in usage.consumers if pod not in leaving))
    if usage and usage.consumers and is_out_of_its_window(state, facts, desired):
        return change.give_back(state, facts, Move.WITHDRAWN)
    if evicting := _evict(state, facts, usage):
        return evicting
    changes_driver = desired.driver_differs or change.lacks_its_driver(state)
    if changes_driver and (unstacking := stacking.wait_for_dependents(state, facts, desired)):
        return unstacking
    if permit is not Permit.STOP:
        return Transition(state, "it is drained, and waits for the other nodes", needs=Permit.STOP)
    return change.start_stopping(state, facts, desired, Move.DRAINED)


def is_withdrawn(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Another change has not been through the image check or a canary, so the node queues for it afresh."""
    assert isinstance(state.phase, Draining)
    # A node that has failed is mended in any case, and one that another policy has claimed goes on its terms.
    is_held_up = not state.failure and not facts.is_claimed and change.is_held_up(facts, desired)
    return is_held_up or state.phase.drain_target != desired.drain_target


def has_something_to_lose(state: NodeState, facts: Facts) -> bool:
    """Not a node that has failed, has no driver after a reboot or a loss, or has just joined."""
    if state.failure or change.lacks_its_driver(state):
        return False
    return bool(state.driver or state.operands or facts.handover.predecessor) or not facts.is_newcomer


def _has_its_driver(state: NodeState, desired: Desired) -> bool:
    return desired.target is not None and desired.target.driver.digest == state.driver.digest


def is_rolled_back(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """A policy faces back while its failure stands, and meanwhile nodes also leave, reload or get added operands."""
    if facts.revision.direction != "back" or desired.build is None:
        return False
    has_operands_to_undo = desired.operands_differ and bool(state.operands or state.stopped_operands)
    is_asked_anew = facts.reload_is_asked or desired.operands_differ
    return not (is_asked_anew and _has_its_driver(state, desired) and not has_operands_to_undo)


def _is_undone_at_once(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Only for the revision's own change. A node that leaves, is newly selected or is only reloaded still waits."""
    is_only_reloaded = facts.reload_is_asked and _has_its_driver(state, desired) and not desired.operands_differ
    return facts.revision.is_urgent and facts.selected and bool(state.driver or state.operands) and not is_only_reloaded


def is_out_of_its_window(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether no pod may be evicted from the node until the next window opens."""
    if facts.revision.window.is_open or facts.is_claimed or change.admins_exemption(state, facts, desired):
        return False
    is_exempt = is_rolled_back(state, facts, desired) or _is_undone_at_once(state, facts, desired)
    return has_something_to_lose(state, facts) and not is_exempt


def _with_staying_noted(state: NodeState, facts: Facts, *, driver_goes: bool) -> NodeState:
    return staying.noted(state, facts, driver_goes=driver_goes, reboots=bool(state.change and state.change.reboots))


def is_blocked(state: NodeState, facts: Facts) -> bool:
    """Whether the node's drain will not end soon."""
    if not isinstance(state.phase, Draining) or state.is_disrupted:
        return False
    if isinstance(state.phase, WaitingForJobs) or state.refused_eviction:
        return True
    return facts.clock.overdue(state.since, facts.revision.drain_timeout)


def evict_consumers(state: NodeState, facts: Facts) -> Transition | None:
    """For a node that is past Draining. None once a fresh reading of it shows no consumer."""
    state = _with_staying_noted(state, facts, driver_goes=not state.driver.loaded)
    usage = facts.pods.usage(facts.node)
    jobs = [pod for pod in usage.jobs if pod in usage.consumers] if usage else []
    if not jobs:
        return _evict(state, facts, usage)
    # They landed in a soak that has failed, or just as the taint did.
    has_waited = has_waited_for_jobs(state, facts)
    state = state.with_change(waited_out=has_waited)
    problem = staying.protected(usage.protected_job) if has_waited and usage and usage.protected_job else None
    return Transition(state, f"it waits for pod {jobs[0]} to end", actions=(Action.READ_PODS,), problem=problem)


def has_waited_for_jobs(state: NodeState, facts: Facts) -> bool:
    timeout = facts.revision.job_timeout
    return timeout is not None and facts.clock.passed(state.since + timeout)


def _evict(state: NodeState, facts: Facts, usage: Usage | None) -> Transition | None:
    if state.returning:
        # Evicting the others would gain nothing.
        return staying.held(Transition(state, staying.WAITS, actions=(Action.READ_PODS,)), facts)
    if usage is None and not state.refused_eviction:
        return Transition(state, "it waits until it is seen to have no consumers", actions=(Action.READ_PODS,))
    if usage is None:
        return _wait_for(state, facts, (), Action.READ_PODS)
    if not usage.consumers:
        return None
    state = state._replace(refused_eviction=refusal_of(state, usage))
    return _wait_for(state, facts, usage.consumers, Action.EVICT_CONSUMERS)


def refusal_of(state: NodeState, usage: Usage) -> RefusedEviction | None:
    """The one that most needs an admin. An operator that has just started knows only the stored one."""
    stored = state.refused_eviction
    still_stands = stored if stored and stored.pod in usage.to_evict else None
    return min(usage.refusals, key=lambda each: (each.may_pass, each.pod), default=still_stands)


def in_words(refusal: RefusedEviction | None) -> str:
    """To follow a sentence that has no full stop yet."""
    return f". The API server refuses to evict {refusal.pod}: {refusal.message.rstrip('.')}" if refusal else ""


def _wait_for(state: NodeState, facts: Facts, consumers: tuple[str, ...], action: Action) -> Transition:
    refusal = state.refused_eviction
    pods = ", ".join(consumers[:_NAMED_PODS] or ([refusal.pod] if refusal else []))
    words = in_words(refusal)
    waiting = Transition(state, f"it waits for pod {pods} to end{words}", actions=(action,))
    if (refusal and not refusal.may_pass) or facts.clock.overdue(state.since, facts.revision.drain_timeout):
        message = f"{facts.node.name} has waited since {format_time(state.since)} for pod {pods}{words}."
        return replace(waiting, problem=Problem("DrainBlocked", message))
    return waiting


def without_stale_notes(taken: Transition) -> Transition:
    """What is noted of a node's consumers is kept only while the node waits for them."""
    state = taken.state
    if not (state.returning or state.refused_eviction) or not _WATCHING.isdisjoint(taken.actions):
        return taken
    return replace(taken, state=state._replace(returning=None, refused_eviction=None))
