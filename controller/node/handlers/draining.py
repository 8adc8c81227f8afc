"""Evicting a node's consumers, and reporting the pods that hold that up."""

from dataclasses import replace

from controller.node.facts import Facts, Usage
from controller.node.handlers import staying
from controller.node.transitions import Action, Transition
from controller.snapshot.clock import format_time
from controller.snapshot.problem import Problem
from controller.stored.phases import Draining, WaitingForJobs
from controller.stored.state import NodeState, RefusedEviction

_NAMED_PODS = 3
_WATCHING = frozenset({Action.READ_PODS, Action.EVICT_CONSUMERS, Action.REMEMBER_IN_USE})


def with_staying_noted(state: NodeState, facts: Facts, *, driver_goes: bool) -> NodeState:
    """Updates the note on any consumer that will not be evicted, for a node whose change has begun."""
    return staying.noted(state, facts, driver_goes=driver_goes, reboots=bool(state.change and state.change.reboots))


def is_blocked(state: NodeState, facts: Facts) -> bool:
    """Whether the node's drain will not end soon: it waits for jobs, an eviction is refused, or it is overdue."""
    if not isinstance(state.phase, Draining) or state.is_disrupted:
        return False
    if isinstance(state.phase, WaitingForJobs) or state.refused_eviction:
        return True
    return facts.clock.overdue(state.since, facts.revision.drain_timeout)


def evict_consumers(state: NodeState, facts: Facts) -> Transition | None:
    """Evicts the consumers that have landed on a node since its drain. None once a fresh reading shows none."""
    state = with_staying_noted(state, facts, driver_goes=not state.driver.loaded)
    usage = facts.pods.usage(facts.node)
    jobs = [pod for pod in usage.jobs if pod in usage.consumers] if usage else []
    if not jobs:
        return evict(state, facts, usage)
    # They landed in a soak that has failed, or just as the taint did.
    has_waited = has_waited_for_jobs(state, facts)
    state = state.with_change(waited_out=has_waited)
    problem = staying.protected(usage.protected_job) if has_waited and usage and usage.protected_job else None
    return Transition(state, f"it waits for pod {jobs[0]} to end", actions=(Action.READ_PODS,), problem=problem)


def has_waited_for_jobs(state: NodeState, facts: Facts) -> bool:
    """Whether the timeout of waitFor has passed, if there is one."""
    timeout = facts.revision.job_timeout
    return timeout is not None and facts.clock.passed(state.since + timeout)


def evict(state: NodeState, facts: Facts, usage: Usage | None) -> Transition | None:
    """Asks for the node's pods to be read, and its consumers evicted. None once a fresh reading shows none."""
    if state.returning:
        # Evicting the others would gain nothing.
        return staying.held(Transition(state, staying.WAITS, actions=(Action.READ_PODS,)), facts)
    if usage is None and not state.refused_eviction:
        return Transition(state, "it waits until it is seen to have no workload pods", actions=(Action.READ_PODS,))
    if usage is None:
        return _wait_for(state, facts, (), Action.READ_PODS)
    if not usage.consumers:
        return None
    state = state._replace(refused_eviction=refusal_of(state, usage))
    return _wait_for(state, facts, usage.consumers, Action.EVICT_CONSUMERS)


def refusal_of(state: NodeState, usage: Usage) -> RefusedEviction | None:
    """The refused eviction that most needs an admin. An operator that has just started knows only the stored one."""
    stored = state.refused_eviction
    still_stands = stored if stored and stored.pod in usage.to_evict else None
    return min(usage.refusals, key=lambda each: (each.may_pass, each.pod), default=still_stands)


def in_words(refusal: RefusedEviction | None) -> str:
    """The refusal as text, to follow a sentence that has no full stop yet. Empty for None."""
    return f". The API server refuses to evict {refusal.pod}: {refusal.message.rstrip('.')}" if refusal else ""


def _wait_for(state: NodeState, facts: Facts, consumers: tuple[str, ...], action: Action) -> Transition:
    """Waits for those pods to end. Reports DrainBlocked after drainTimeout, or at once if waiting cannot help."""
    refusal = state.refused_eviction
    pods = ", ".join(consumers[:_NAMED_PODS] or ([refusal.pod] if refusal else []))
    words = in_words(refusal)
    waiting = Transition(state, f"it waits for pod {pods} to end{words}", actions=(action,))
    if (refusal and not refusal.may_pass) or facts.clock.overdue(state.since, facts.revision.drain_timeout):
        message = f"{facts.node.name} has waited since {format_time(state.since)} for pod {pods}{words}."
        return replace(waiting, problem=Problem("DrainBlocked", message))
    return waiting


def without_stale_notes(taken: Transition) -> Transition:
    """Drops the notes on a node's consumers once it no longer waits for them."""
    state = taken.state
    if not (state.returning or state.refused_eviction) or not _WATCHING.isdisjoint(taken.actions):
        return taken
    return replace(taken, state=state._replace(returning=None, refused_eviction=None))
