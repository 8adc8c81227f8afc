"""A policy's status: bounded in size, stable in order, and never a zero for what could not be read."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from api import Json
from controller.drivers.goal import Goal
from controller.drivers.history import Revision
from controller.drivers.member import Member
from controller.drivers.rollout import Outcome
from controller.drivers.steps import BUILD_PENDING
from controller.objects.manifests import Builder
from controller.operands.plan import NOT_APPLICABLE, Operands
from controller.snapshot.clock import format_time
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.state import EMPTY, KMM, STEADY
from controller.virtualization.plan import VirtualizationPlan

UNKNOWN = "Unknown"
_COLUMNS = ("kmmStatus", "devicePluginStatus", "draStatus", "xpuManagerStatus", "kvmStatus")
_MOST_PROBLEMS, _MOST_KERNELS, _MOST_NODES, _MOST_ERRORS = 20, 50, 5, 20
_UNREADABLE = ("KMMUnavailable", "APIUnavailable")


@dataclass
class Findings:
    members: list[Member]
    goal: Goal
    wanted: Revision
    outcome: Outcome
    stalled: Problem | None
    operands: Operands
    virtualization: VirtualizationPlan

    def is_updated(self, member: Member) -> bool:
        state, driver = member.state, self.wanted.driver(member.node.kernel)
        same = driver is not None and (state.driver, state.loader) == (driver.digest, self.wanted.loader)
        return same and member.serving and (not self.wanted.manual or state.version == self.wanted.version)


def group(problems: Iterable[tuple[str, Problem]]) -> list[Json]:
    nodes = defaultdict(list)
    for node, problem in problems:
        nodes[problem].append(node)
    common = sorted(nodes.items(), key=lambda item: (-len(item[1]), item[0]))[:_MOST_PROBLEMS]
    return [
        {**problem._asdict(), "count": len(names), "nodes": sorted(names)[:_MOST_NODES]} for problem, names in common
    ]


def _kernel_module(findings: Findings, problems: list[Json]) -> Json:
    selected = [member for member in findings.members if member.selected]
    nodes, ready = Counter(m.node.kernel for m in selected), Counter(m.node.kernel for m in selected if m.serving)
    revision, kernels = findings.goal.revision, []
    for kernel in sorted(sorted(nodes, key=lambda kernel: (-nodes[kernel], kernel))[:_MOST_KERNELS]):
        image = {"image": driver.image} if (driver := revision.driver(kernel)) else {}
        kernels.append({"kernel": kernel, **image, "nodes": nodes[kernel], "ready": ready[kernel]})
    return {
        "loader": revision.loader or next((m.state.loader for m in findings.members if m.state.loader), ""),
        "selected": len(selected),
        "ready": ready.total(),
        "updated": sum(map(findings.is_updated, selected)),
        "revision": revision.hash if revision.spec else "",
        "kernels": kernels,
        "problems": problems,
    }


def _virtualization(plan: VirtualizationPlan) -> Json:
    problems = [(name, node.problem) for name, node in (plan.kvm or {}).items() if node.problem]
    return {
        "passthrough": plan.resources,
        "problems": group([*problems, *plan.passthrough.problems.items()]),
        **({"kubeVirt": plan.kubevirt} if plan.kubevirt else {}),
    }


def stalled_by(findings: Findings) -> Problem | None:
    goal = findings.goal
    if failure := goal.failure or findings.outcome.failure:
        going_back = goal.upgrade.auto_rollback and goal.last_good
        action = "Changed nodes return to the last good revision." if going_back else "The rollout is stopped."
        return Problem(failure.reason, f"{failure.message} {action} Edit the policy, or run kmod-operator retry.")
    quarantined = (m.problem for m in findings.members if m.problem and m.problem.reason == "Quarantined")
    return findings.stalled or findings.outcome.blocked or next(quarantined, None)


def _is_fault(member: Member, has_driver: bool) -> bool:
    """With no driver to load on it, a node that is down or tainted is no concern of ours, as with any DaemonSet."""
    excused = member.problem is not None and member.problem.reason in ("NodeDown", "TaintNotTolerated")
    return not excused or (has_driver and member.selected)


def _progress(policy: Policy, findings: Findings) -> Problem | None:
    members, outcome, goal = findings.members, findings.outcome, findings.goal
    if policy.deleting:
        left = sum(member.state != EMPTY for member in members) + findings.virtualization.pending
        return Problem("Deleting", f"Nodes left to release: {left}.")
    if outcome.queued and not outcome.busy and goal.upgrade.paused and not goal.failure:
        return Problem("Paused", f"The rollout is paused. Nodes waiting: {outcome.queued}.")
    if outcome.busy or (outcome.queued and not goal.halted):
        reason = "RollingBack" if goal.failure else "RollingOut"
        return Problem(reason, f"Nodes changing: {outcome.busy}. Nodes waiting: {outcome.queued}.")
    quiet = (m for m in members if not m.problem or m.problem.reason == BUILD_PENDING)
    if count := sum(member.state.phase != STEADY or member.differs for member in quiet):
        return Problem("Loading", f"Nodes waiting for their driver: {count}.")
    if findings.operands.pending:
        return Problem("OperandsStarting", f"Not every {findings.operands.pending[0]} pod is ready.")
    if findings.virtualization.pending:
        return Problem(
            "PreparingVirtualization", f"Nodes and KubeVirt entries to go: {findings.virtualization.pending}."
        )
    return None


def _conditions(policy: Policy, now: float, ready: str, found: dict[str, Problem | None]) -> list[Json]:
    before = {(c["type"], c["status"]): c["lastTransitionTime"] for c in policy.status.get("conditions", ())}
    return [
        {
            "type": kind,
            "status": (status := ready if kind == "Ready" else "True"),
            "reason": problem.reason,
            "message": problem.message[:2000],
            "observedGeneration": policy.generation,
            "lastTransitionTime": before.get((kind, status)) or format_time(now),
        }
        for kind, problem in found.items()
        if problem
    ]


def unknown_status(policy: Policy, causes: list[Problem], now: float, *, stalled: bool) -> Json:
    found = {"Ready": causes[0], "Stalled": causes[0] if stalled else None}
    return {
        "observedGeneration": policy.generation,
        **{column: NOT_APPLICABLE if policy.status.get(column) == NOT_APPLICABLE else UNKNOWN for column in _COLUMNS},
        "errors": [cause.message for cause in causes],
        "conditions": _conditions(policy, now, "False" if stalled else UNKNOWN, found),
    }


def build_status(builder: Builder, findings: Findings | None, now: float) -> Json:
    policy, spec = builder.policy, builder.policy.spec
    refused = builder.snapshot.refusals.get(policy.name, {})
    errors = builder.errors + [
        Problem("WriteRefused", f"{what}: {why.message}") for what, why in sorted(refused.items())
    ]
    if findings is None:
        return unknown_status(policy, errors, now, stalled=True)
    members, virtualization = findings.members, findings.virtualization
    problems = group((member.node.name, member.problem) for member in members if member.problem)
    status: Json = {"observedGeneration": policy.generation, **dict.fromkeys(_COLUMNS, NOT_APPLICABLE)}
    status |= findings.operands.columns
    blind = builder.snapshot.kmm is None and any(member.state.loader == KMM for member in members)
    if spec.kernel_module or any(member.state.loader for member in members):
        status["kernelModule"] = summary = _kernel_module(findings, problems)
        if spec.kernel_module:
            status["kmmStatus"] = UNKNOWN if blind else f"{summary['ready']}/{summary['selected']}"
    if virtualization.kvm is not None:
        status["kvmStatus"] = f"{sum(n.label == 'true' for n in virtualization.kvm.values())}/{len(virtualization.kvm)}"
    if spec.virtualization or virtualization.passthrough.labels:
        status["virtualization"] = _virtualization(virtualization)

    stalled, progress = stalled_by(findings), _progress(policy, findings)
    faults = group((m.node.name, m.problem) for m in members if m.problem and _is_fault(m, bool(spec.kernel_module)))
    fault = Problem(faults[0]["reason"], f"{faults[0]['message']} Nodes: {faults[0]['count']}.") if faults else None
    nobody = None if any(member.selected for member in members) else Problem("NoNodesSelected", "No node matches.")
    cause = (
        stalled or next(iter(errors), None) or fault or next(iter(virtualization.failures), None) or progress or nobody
    )
    ready = "True" if cause is None else UNKNOWN if cause.reason in _UNREADABLE else "False"
    fine = Problem("Ready", " ".join(["Every selected node is ready.", *(note.message for note in builder.notes)]))
    status["conditions"] = _conditions(
        policy, now, ready, {"Ready": cause or fine, "Reconciling": progress, "Stalled": stalled}
    )
    conflicts = [p["message"] for p in problems if p["reason"] == "Conflict"]
    said = [note.message for note in builder.notes if note.reason != "NoEffect"]
    if messages := [*(error.message[:1000] for error in errors), *conflicts, *said][:_MOST_ERRORS]:
        status["errors"] = messages
    return status
