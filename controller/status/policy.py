"""A policy's status: bounded in size, stable in order, and never a zero for what could not be read."""

from collections import Counter
from dataclasses import asdict

from api import Json, kinds
from controller.objects.context import PlanContext
from controller.objects.effects import Effects
from controller.operands.warnings import UNDRAINED
from controller.rollout.managed_node import ManagedNode, count, count_by
from controller.snapshot.clock import format_time
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Refusal
from controller.status import conditions
from controller.status.conditions import UNKNOWN
from controller.status.nodes import image_of
from controller.status.problems import group
from controller.status.result import PolicyResult
from controller.virtualization.plan import VirtualizationPlan

_NOT_APPLICABLE = "N/A"
_COLUMNS = ("kmmStatus", "devicePluginStatus", "draStatus", "xpuManagerStatus", "kvmStatus", "operandsStatus")
_MOST_KERNELS, _MOST_IMAGES, _MOST_ERRORS = 50, 3, 20


def _running(result: PolicyResult, loaded: list[ManagedNode]) -> list[Json]:
    examples, images = {each.state.driver.digest: each.state.driver for each in loaded}, Counter[str]()
    for digest, nodes in count_by(lambda each: each.state.driver.digest, loaded).items():
        images[image_of(result, examples[digest])] += nodes
    commonest = sorted(images, key=lambda image: (-images[image], image))[:_MOST_IMAGES]
    return [{"image": image, "nodes": images[image]} for image in commonest]


def _kernel_module(result: PolicyResult, problems: list[Json]) -> Json:
    selected = [managed for managed in result.nodes if managed.selected]
    nodes = count_by(lambda each: each.node.kernel, selected)
    loaded: dict[str, list[ManagedNode]] = {kernel: [] for kernel in nodes}
    for managed in selected:
        if managed.has_driver_ready:
            loaded[managed.node.kernel].append(managed)
    ready = Counter({kernel: count(on_it) for kernel, on_it in loaded.items()})
    revision, kernels = result.revision.revision, []
    for kernel in sorted(sorted(nodes, key=lambda kernel: (-nodes[kernel], kernel))[:_MOST_KERNELS]):
        image = {"image": driver.origin} if (driver := revision.driver(kernel)) else {}
        kernels.append({"kernel": kernel, **image, "nodes": nodes[kernel], "ready": ready[kernel]})
        if images := _running(result, loaded[kernel]):
            kernels[-1]["running"] = images
    return {
        "loader": revision.loader or next(filter(None, (managed.state.driver.loader for managed in result.nodes)), ""),
        "selected": nodes.total(),
        "ready": ready.total(),
        "updated": count(filter(result.is_updated, selected)),
        "revision": revision.hash if revision.has_driver else "",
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


def unknown_status(policy: Policy, causes: list[Problem], now: float, *, stalled: bool) -> Json:
    found = {"Ready": causes[0], "Stalled": causes[0] if stalled else None}
    return {
        "observedGeneration": policy.generation,
        **{name: _NOT_APPLICABLE if policy.status.get(name) == _NOT_APPLICABLE else UNKNOWN for name in _COLUMNS},
        "errors": [cause.message for cause in causes],
        "conditions": conditions.conditions(policy, now, {"Ready": "False" if stalled else UNKNOWN}, found),
    }


def refusals_in(policy: Policy) -> dict[str, Refusal]:
    """The writes that the running operator was refused, read back from the errors that `build_status` wrote."""
    names = {kind.name for kind in kinds.BY_NAME.values()}
    errors = (error.partition(": ") for error in policy.status.get("errors", ()))
    return {what: Refusal(why, 0.0) for what, _, why in errors if what.split(" ")[0] in names and what.count(" ") < 2}


def refused_writes(context: PlanContext) -> list[Problem]:
    refused = sorted(context.snapshot.refusals.get(context.policy.name, {}).items())
    return [Problem("WriteRefused", f"{what}: {why.message}") for what, why in refused]


def _warnings(policy: Policy, effects: Effects, status: Json) -> list[Json]:
    """A node's pods are read only for a moment, so what was said of them stands until the rollout ends."""
    found = {(each.reason, each.subject): asdict(each) for each in effects.warnings}
    goes_on = any(each["type"] == "Reconciling" for each in status["conditions"])
    if goes_on and policy.status.get("observedGeneration") == policy.generation:
        said = (each for each in policy.status.get("warnings", ()) if each["reason"] == UNDRAINED)
        found |= {(UNDRAINED, each["subject"]): each for each in said}
    return [found[key] for key in sorted(found)[:_MOST_ERRORS]]


def build_status(context: PlanContext, effects: Effects, result: PolicyResult | None) -> Json:
    policy, spec, now = context.policy, context.policy.spec, context.clock.now
    errors = effects.errors + refused_writes(context)
    if result is None:
        return unknown_status(policy, errors, now, stalled=True)

    status: Json = {"observedGeneration": policy.generation, **dict.fromkeys(_COLUMNS, _NOT_APPLICABLE)}
    status |= {column: f"{ready}/{desired}" for column, (ready, desired) in result.operands.counts.items()}
    if own := result.operands.own:
        status["operands"] = own
        status["operandsStatus"] = f"{sum(each['ready'] for each in own)}/{sum(each['desired'] for each in own)}"
    problems = group((managed.node.name, managed.problem) for managed in result.nodes if managed.problem)
    loaders = {managed.state.driver.loader for managed in result.nodes} - {""}
    if spec.has_driver or loaders:
        status["kernelModule"] = summary = _kernel_module(result, problems)
        if why := next((note for note in effects.notes if note.reason == "BeyondKMM"), None):
            summary["loaderReason"] = why.message
        if spec.kernel_module:
            is_known = loaders.isdisjoint(result.unreadable_loaders)
            status["kmmStatus"] = f"{summary['ready']}/{summary['selected']}" if is_known else UNKNOWN
    if not (window := result.revision.window).is_open and not window.fault:
        status["nextWindow"] = format_time(window.until)
    virtualization = result.virtualization
    if (kvm := virtualization.kvm) is not None:
        status["kvmStatus"] = f"{sum(node.label == 'true' for node in kvm.values())}/{len(kvm)}"
    if spec.virtualization or virtualization.passthrough.labels:
        status["virtualization"] = _virtualization(virtualization)
    status["conditions"] = conditions.judge(policy, result, effects, errors, now)

    conflicts = [problem["message"] for problem in problems if problem["reason"] == "Conflict"]
    notes = [note.message for note in effects.notes if note.reason not in ("NoEffect", "BeyondKMM")]
    if messages := [*(error.message[:1000] for error in errors), *conflicts, *notes][:_MOST_ERRORS]:
        status["errors"] = messages
    if warnings := _warnings(policy, effects, status):
        status["warnings"] = warnings
    return status
