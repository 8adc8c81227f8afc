"""Ready, Reconciling, Stalled and UpcomingKernelsReady."""

from itertools import islice

from api import Json
from controller.images.plan import is_under_way
from controller.node.evidence import FEWER_DEVICES
from controller.node.facts import BUILD_PENDING
from controller.node.transitions import Permit
from controller.objects.effects import Effects
from controller.rollout.managed_node import ManagedNode, count
from controller.snapshot.clock import format_time
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.status.nodes import is_to_leave, reloads_with
from controller.status.problems import group
from controller.status.result import PolicyResult
from controller.stored.phases import Soaking
from controller.stored.state import EMPTY

UNKNOWN = "Unknown"
# Begins the last note in the message of a Ready policy.
LEAVING = "Nodes that are no longer selected, and will leave"
_NAMED_NODES = 3
_UPCOMING = "UpcomingKernelsReady"
_UNREADABLE = ("KMMUnavailable", "APIUnavailable")


def condition(policy: Policy, kind: str) -> Json:
    """The policy's stored condition of that type. Empty if there is none, or it is about an earlier spec."""
    found: Json = next((each for each in policy.status.get("conditions", ()) if each["type"] == kind), {})
    return found if found.get("observedGeneration") == policy.generation else {}


def conditions(policy: Policy, now: float, statuses: dict[str, str], found: dict[str, Problem | None]) -> list[Json]:
    """Each appears only if it has a cause, and is true unless `statuses` says otherwise."""
    before = {(c["type"], c["status"]): c["lastTransitionTime"] for c in policy.status.get("conditions", ())}
    return [
        {
            "type": kind,
            "status": (status := statuses.get(kind, "True")),
            "reason": problem.reason,
            "message": problem.message[:2000],
            "observedGeneration": policy.generation,
            "lastTransitionTime": before.get((kind, status)) or format_time(now),
        }
        for kind, problem in found.items()
        if problem
    ]


def judge(policy: Policy, result: PolicyResult, effects: Effects, errors: list[Problem], now: float) -> list[Json]:
    stalled, progress = result.stalled_by, _progress(policy, result)
    causes = (stalled, *errors, _commonest_fault(policy, result), *result.virtualization.failures, progress)
    cause = next(filter(None, causes), None)
    if cause is None and not any(managed.selected for managed in result.nodes):
        cause = Problem("NoNodesSelected", "No node matches.")
    ready = "True" if cause is None else UNKNOWN if cause.reason in _UNREADABLE else "False"
    short = (
        f"On {each.node.name}: {each.problem.message}"
        for each in result.nodes
        if each.problem and each.problem.reason == FEWER_DEVICES
    )
    # The choice of loader has a field of its own.
    notes = [*(note.message for note in effects.notes if note.reason != "BeyondKMM"), *islice(short, _NAMED_NODES)]
    if leaving := [each.node.name for each in result.nodes if is_to_leave(each)]:
        names = ", ".join(sorted(leaving)[:_NAMED_NODES])
        notes.append(f"{LEAVING}: {len(leaving)}. Among them: {names}.")
    fine = Problem("Ready", " ".join(["Every selected node is ready.", *notes]))
    found = {"Ready": cause or fine, "Reconciling": progress, "Stalled": stalled, _UPCOMING: _upcoming(result)}
    return conditions(policy, now, {"Ready": ready, _UPCOMING: str(not any(result.upcoming.values()))}, found)


def _upcoming(result: PolicyResult) -> Problem | None:
    unready = {kernel: problem for kernel, problem in result.upcoming.items() if problem}
    if not unready:
        which = " for the revision that was rolled back to" if result.decision.desired.direction == "back" else ""
        return Problem("Ready", f"Checked{which}: {', '.join(result.upcoming)}.") if result.upcoming else None
    kernels = sorted(unready, key=lambda kernel: is_under_way(unready[kernel]))
    return Problem(unready[kernels[0]].reason, " ".join(f"{kernel}: {unready[kernel].message}" for kernel in kernels))


def _commonest_fault(policy: Policy, result: PolicyResult) -> Problem | None:
    runs_nowhere = policy.spec.runs_operands and not any(each.state.operands and each.node.up for each in result.nodes)

    def is_fault(managed: ManagedNode, problem: Problem) -> bool:
        """A node that is down or tainted, and needs no driver and has no change, is skipped as by any DaemonSet."""
        is_awaited = (policy.spec.has_driver and managed.selected) or managed.state.holds_a_place
        if problem.reason == FEWER_DEVICES:
            return False
        return is_awaited or runs_nowhere or problem.reason not in ("NodeDown", "TaintNotTolerated")

    faults = group(
        (each.node.name, each.problem) for each in result.nodes if each.problem and is_fault(each, each.problem)
    )
    if not faults:
        return None
    first, names = faults[0], ", ".join(faults[0]["nodes"][:_NAMED_NODES])
    return Problem(first["reason"], f"{first['message']} Nodes: {first['count']}. Among them: {names}.")


def _awaits_its_driver(managed: ManagedNode) -> bool:
    """And will get it with no one's help."""
    is_being_set_up = managed.state.driver.loaded and not managed.state.driver.is_ready
    if (
        managed.state.at_rest
        and not is_being_set_up
        and (not managed.desired.driver_differs or managed.wants is Permit.START)
    ):
        return False
    return not managed.problem or managed.problem.reason == BUILD_PENDING


def _count_waiting(result: PolicyResult) -> int:
    """The nodes that are queued, those that wait for a pod to end first, and those that another policy will reload."""
    unqueued = (each for each in result.nodes if not each.state.change and each.wants is Permit.NONE)
    return result.rollout.progress.queued + sum(bool(each.state.returning or reloads_with(each)) for each in unqueued)


def _progress(policy: Policy, result: PolicyResult) -> Problem | None:
    rollout, revision, virtualization = result.rollout, result.revision, result.virtualization
    progress = rollout.progress
    if policy.deleting:
        left = count(managed for managed in result.nodes if managed.state != EMPTY) + virtualization.pending
        return Problem(
            "Deleting",
            f"Nodes left to release: {left}. {progress.waits_for.message if progress.waits_for else ''}".strip(),
        )
    if progress.queued and not progress.changing and revision.is_paused:
        bare = progress.waits_for.message if progress.waits_for and progress.waits_for.reason == "Paused" else ""
        return Problem("Paused", f"The rollout is paused. Nodes waiting: {progress.queued}. {bare}".strip())
    if (wait := progress.waits_for) and not rollout.failure:
        counts = f"Nodes changing: {progress.changing}. Nodes waiting: {_count_waiting(result)}."
        return Problem(wait.reason, f"{wait.message} {counts}")
    if progress.changing or progress.queued or rollout.failure:
        reason = "RollingBack" if revision.failure or rollout.failure else "RollingOut"
        soaking = sum(isinstance(managed.state.phase, Soaking) for managed in result.nodes if managed.state.change)
        of_which = f", of which soaking: {soaking}" if soaking else ""
        counts = f"Nodes changing: {progress.changing}{of_which}. Nodes waiting: {_count_waiting(result)}."
        return Problem(reason, f"{counts} {progress.detail}".strip())
    if loading := count(filter(_awaits_its_driver, result.nodes)):
        return Problem("Loading", f"Nodes waiting for their driver: {loading}.")
    if result.operands.pending:
        return Problem("OperandsStarting", f"Not every {result.operands.pending[0]} pod is ready.")
    starting = (each for each in result.nodes if each.state.offered and each.selected and not each.problem)
    if name := next((each.node.name for each in starting if each.why_not_serving), None):
        return Problem("OperandsStarting", f"Node {name} does not offer its devices again yet.")
    if virtualization.pending:
        return Problem("PreparingVirtualization", f"Nodes and KubeVirt entries to go: {virtualization.pending}.")
    return None
