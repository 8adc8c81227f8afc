"""How far a rollout has got, and what holds it up."""

from itertools import chain
from typing import NamedTuple

from controller.drivers.desired_revision import DesiredRevision
from controller.node.facts import AWAITING_CONSUMER
from controller.node.transitions import Permit
from controller.rollout.admission import Admission
from controller.rollout.gate import Gate
from controller.rollout.image_checks import ImageChecks
from controller.rollout.managed_node import ManagedNode, count
from controller.rollout.pulls import Pulls
from controller.rollout.terms import NO_CANARY
from controller.rollout.verdict import Verdict
from controller.snapshot.problem import Problem
from controller.stored.phases import Draining, Failed, Rebooting, WaitingForJobs

STOPPED = Problem("RolloutStopped", "The rollout has stopped, so it waits.")
_SPENT, _NAMED_NODES = "BudgetSpent", 5
# Waits that do not end by themselves.
_STALLING_WAITS = (NO_CANARY.reason, "NodeSilent", "LeaseUnreadable")


class Progress(NamedTuple):
    # Nodes that are on their way, and nodes that will start without anyone's help.
    changing: int = 0
    queued: int = 0
    # Stalls the policy for as long as it lasts.
    blocked: Problem | None = None
    # What the rollout waits for, if nothing else is going on.
    waits_for: Problem | None = None
    # What the node that has been changing longest is doing, or else the next to start.
    detail: str = ""


def report(
    revision: DesiredRevision,
    nodes: list[ManagedNode],
    verdict: Verdict,
    checks: ImageChecks,
    admission: Admission,
    gate: Gate,
    queue: list[ManagedNode],
    pulls: Pulls,
) -> Progress:
    """Sums up the rollout for status: how many nodes are moving or queued, and what blocks them.

    The kubelet tries a failed pull again, so that stalls the policy only while no other node is on its way.
    """
    changing = [managed for managed in nodes if managed.state.change]
    moving = [managed for managed in changing if _is_moving(managed)]
    stuck = {*admission.places, *pulls.failures}
    queued = count(each for each in queue if each.node.name not in stuck and each.key not in checks.failed_keys)
    judged = verdict.halt or verdict.stall or next(iter(verdict.failed_builds.values()), None) or verdict.alarm
    fault = _first_fault(changing, checks, goes_on=bool(moving))
    waits = [
        *admission.waits.values(),
        *(each.problem for each in nodes if each.state.returning and _awaits_a_pod(each)),
    ]
    if moving or admission.imminent:
        return Progress(len(moving), queued, judged or fault, _awaited_jobs(moving), _detail(moving, admission))
    spent = _why_no_room(gate, nodes) if gate.full else None
    if spent and spent.reason == _SPENT:
        # A failed revision is told in any case, and this is why its rollback waits.
        placed = [] if revision.failure else [each for each in changing if each.state.holds_a_place]
        if judged:
            # Nodes of other kernels wait for no verdict, but for the places that the failed nodes keep.
            return Progress(blocked=Problem(judged.reason, f"{judged.message} {spent.message}"))
        return Progress(blocked=_first_fault(placed, checks, goes_on=False) or spent)
    stalling = next((wait for wait in waits if wait and wait.reason in _STALLING_WAITS), None)
    checking = next((each for each in checks.checked if not each.result.passed and each.result.node), None)
    detail = f"The image is being checked on {checking.result.node}." if checking else ""
    return Progress(0, queued, judged or fault or _unpulled(pulls) or stalling, next(iter(waits), spent), detail)


def _why_no_room(gate: Gate, nodes: list[ManagedNode]) -> Problem:
    """Names the nodes that use up the budget. Places come first, since ailing nodes may only be waiting for them.

    The reason is AwaitingBudget if one of them will come back by itself, and otherwise BudgetSpent.
    """
    full, ours = next(iter(gate.full.values())), {each.node.name: each for each in nodes}
    out, passes = [], False
    for name in chain.from_iterable(map(sorted, gate.out_of(full))):
        holder = next((each for each in gate.accounts if name in each.places or name in each.ailing), gate.accounts[0])
        managed, is_ours = ours.get(name), holder is gate.accounts[0]
        cause = (managed.problem if managed and is_ours else None) or holder.ailing.get(name)
        notes = [*([] if is_ours else [f"policy {holder.policy}"]), *([cause.reason] if cause else [])]
        out.append(f"{name} ({', '.join(notes)})" if notes else name)
        passes |= name in holder.passing and not (managed and _has_long_been_down(managed))
    names = f" Out: {', '.join(out[:_NAMED_NODES])}." if out else ""
    gone = f" Changed, and then deleted: {full.vanished}. {full.last_vanished}" if full.vanished else ""
    message = f"No node can start, since maxUnavailable ({full.limit}) of policy {full.policy} is used up.{names}{gone}"
    return Problem("AwaitingBudget" if passes else _SPENT, message)


def _has_long_been_down(managed: ManagedNode) -> bool:
    """Whether the node has been down for loadTimeout, so that whoever marked it for removal may never remove it."""
    node, facts = managed.node, managed.facts
    return not node.up and facts.clock.passed(node.down_since + facts.revision.load_timeout)


def _awaits_a_pod(managed: ManagedNode) -> bool:
    return managed.problem is not None and managed.problem.reason == AWAITING_CONSUMER


def _detail(moving: list[ManagedNode], admission: Admission) -> str:
    if not moving:
        return "{}: {}.".format(*min(admission.imminent.items()))
    oldest = min(moving, key=lambda each: (each.state.since, each.node.name))
    return f"{oldest.node.name}: {oldest.transitions[-1].reason}."


def _unpulled(pulls: Pulls) -> Problem | None:
    if not pulls.failures:
        return None
    name, failure = min(pulls.failures.items())
    return Problem(failure.reason, f"On {name}: {failure.message} The node keeps what it has.")


def _awaited_jobs(moving: list[ManagedNode]) -> Problem | None:
    jobs = [(each.node.name, each.state.phase.job) for each in moving if isinstance(each.state.phase, WaitingForJobs)]
    is_all = jobs and len(jobs) == len(moving)
    return Problem("AwaitingJobs", "Node {} waits for pod {} to end.".format(*min(jobs))) if is_all else None


def _first_fault(changing: list[ManagedNode], checks: ImageChecks, *, goes_on: bool) -> Problem | None:
    # A node that has failed does not stall a rollout that goes on without it.
    stalling = (
        each for each in changing if not each.facts.is_held and not (goes_on and _has_failed_by_the_change(each))
    )
    return next(filter(None, (*(each.failure for each in checks.checked), *map(_stalling_problem, stalling))), None)


def _is_moving(changing: ManagedNode) -> bool:
    """Whether a node that is in a change will get further with nobody's help."""
    if changing.problem is STOPPED:
        return False
    if isinstance(changing.state.phase, Rebooting):
        return not changing.state.failure
    if changing.wants is not Permit.NONE and not changing.state.holds_a_place:
        # It is in the queue like any other.
        return False
    if not isinstance(changing.state.phase, Failed):
        return changing.node.up
    has_just_failed = changing.transitions[-1].move is not None
    is_to_be_mended = changing.desired.differs and not changing.facts.revision.is_paused
    return changing.node.up and (has_just_failed or is_to_be_mended)


def _has_failed_by_the_change(changing: ManagedNode) -> bool:
    """Whether the node's change has failed, and it is not being drained for a fix.

    Whatever blocks such a drain needs the admin.
    """
    state = changing.state
    has_counted = state.failure is not None and (state.failure.counts or not state.holds_a_place)
    return has_counted and not isinstance(state.phase, Draining)


def _stalling_problem(changing: ManagedNode) -> Problem | None:
    """The node's problem, if it stalls the policy. One that will end or time out by itself does not."""
    problem = changing.problem
    if problem and changing.state.failure:
        return Problem(problem.reason, f"On {changing.node.name}: {problem.message}")
    is_no_fault = problem is changing.desired.problem or _awaits_a_pod(changing)
    return None if changing.state.phase.times_out or is_no_fault or not changing.node.up else problem
