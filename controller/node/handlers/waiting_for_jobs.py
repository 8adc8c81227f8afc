"""WaitingForJobs: the node is tainted, so that no new work lands, and nothing on it is evicted until its jobs end."""

from dataclasses import replace

from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.handlers import change, draining, staying
from controller.node.transitions import Action, Move, Permit, Transition, move
from controller.snapshot.clock import format_time
from controller.stored.phases import Draining, WaitingForJobs
from controller.stored.state import NodeState


def waiting_for_jobs(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    assert isinstance(state.phase, WaitingForJobs)
    if draining.is_withdrawn(state, facts, desired):
        return change.give_back(state, facts, Move.WITHDRAWN)
    drain, timeout = Draining(desired.drain_target), facts.revision.job_timeout
    usage, has_waited = facts.pods.usage(facts.node), draining.has_waited_for_jobs(state, facts)
    # The watch saves reading the node for as long as it shows a job. Only a fresh reading can show that none is left.
    jobs = usage.jobs if usage else facts.pods.watched_jobs(facts.node)
    may_evict = not draining.is_out_of_its_window(state, facts, desired)
    if usage and not jobs and (may_evict or not usage.consumers):
        return replace(move(state, Move.JOBS_ENDED, drain, facts.now), continues=True)
    problem = staying.protected(usage.protected_job) if has_waited and usage and usage.protected_job else None
    if has_waited and may_evict and usage and not problem:
        return move(state.with_change(waited_out=True), Move.WAITED_OUT, drain, facts.now)
    job = jobs[0] if jobs and state.phase.job not in jobs else state.phase.job
    until = "" if timeout is None else f", or until {format_time(state.since + timeout)}"
    reason = f"it waits for pod {job} to end{until}" if jobs or may_evict else "it waits for the next window"
    actions = () if jobs and not (has_waited and may_evict) else (Action.READ_PODS,)
    return Transition(state._replace(phase=replace(state.phase, job=job)), reason, actions=actions, problem=problem)
