"""The explain command: the controller's own reasoning about one node."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import click
from rich.text import Text

from api import Json
from api.reasons import CURES
from controller.cli import live, options
from controller.cli.files import BadInput
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.resolve import find_mapping
from controller.loaders.kmm.reading import KMM
from controller.loaders.registry import Loaders
from controller.node.transitions import Permit, reason_for_phase
from controller.planning.cluster import plan_cluster
from controller.planning.policy import PolicyPlan
from controller.rollout.managed_node import ManagedNode
from controller.snapshot import pod as pods
from controller.snapshot.clock import Clock, format_time, now
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.status.nodes import QUEUED, phase_of, running_image, wanted_image, why
from controller.status.policy import refusals_in, refused_writes
from controller.status.result import PolicyResult
from controller.stored.phases import Failed, Unknown
from controller.stored.state import EMPTY

_SET_UP_ROLES = (pods.POST_LOAD, pods.DRIVER_OPERAND, pods.PRE_UNLOAD)
_CAPTIONS = {"image": "wanted image"}


class Step(NamedTuple):
    step: str
    ok: bool
    detail: str


def _image_steps(revision: DesiredRevision, node: Node) -> Iterator[Step]:
    if not (spec := revision.revision.spec):
        if container := revision.revision.driver(node.kernel):
            yield Step("image", True, container.origin)
        return
    mapping, driver = find_mapping(spec, node.kernel), revision.revision.driver(node.kernel)
    if not mapping or not driver:
        yield Step("mapping", False, f"nothing matches {node.kernel}")
        return
    if driver.image:
        yield Step("mapping", True, f"{node.kernel} matches {mapping.literal or mapping.regexp}")
    rolled_back = revision.failure and not revision.halted
    yield Step("image", True, f"{driver.origin} (the last good one)" if rolled_back else driver.origin)


def _driver_steps(plan: PolicyPlan, managed: ManagedNode) -> Iterator[Step]:
    node, names, revision = managed.node, plan.context.names, managed.facts.revision
    state = node.state(names)
    yield from _image_steps(revision, node)
    of_the_set_up = (plan.context.snapshot.pods_by_node(role, names.id).get(node.name, []) for role in _SET_UP_ROLES)
    for pod in chain(*(loader.pods_on(node) for loader in Loaders(plan.context)), *of_the_set_up):
        trouble = pod.trouble.message if pod.trouble else pod.crash
        yield Step("pod", not trouble, f"{names.namespace}/{pod.name} {trouble}".strip())
        if (report := pod.report) and report.boot == node.boot:
            yield Step("agent", report.reason == pods.SUCCEEDED, f"{report.reason}: {report.message}")
    is_first_load = state.phase.allows_a_load and not state.is_tainted
    if isinstance(state.phase, Unknown) or (isinstance(state.phase, Failed) and state.is_tainted):
        yield Step("rollout", False, f"its phase is {state.phase.name}")
    elif not state.at_rest and not is_first_load:
        yield Step("rollout", True, f"{state.phase.name.lower()} now")
    elif managed.desired.differs and state.is_taken_on:
        turn = f"waits for its turn. {managed.waits_for.message}" if managed.waits_for else "waits for its turn"
        yield Step("rollout", True, "waits, since the rollout is paused" if revision.is_paused else turn)
    if state.driver.loaded and not state.driver.is_ready:
        yield Step("driver", False, "its postLoad hook has yet to succeed, or a Driver operand to be ready")
    elif state.driver.loaded:
        loader = KMM if state.driver.loader == KMM else f"the {state.driver.loader} loader"
        yield Step("driver", True, f"{state.driver.module} is loaded by {loader}, in this boot")
    elif revision.has_driver or state.driver:
        yield Step("driver", False, "is not loaded")
    else:
        yield Step("driver", True, "the in-tree one; the policy has no kernelModule")


def _phase(plan: PolicyPlan, managed: ManagedNode | None) -> Json | None:
    """The stored phase and the transition that led to it, and what the operator's next step would be."""
    if managed is None or not managed.transitions:
        return None
    stored, following = managed.node.state(plan.context.names), managed.transitions[-1]
    waits = why(plan.result, managed) if plan.result and managed.wants is Permit.START and not managed.problem else ""
    return {
        "name": stored.phase.name,
        "queued": phase_of(live.as_stored(managed)) == QUEUED,
        "since": format_time(stored.since) if stored.since else None,
        "reason": reason_for_phase(stored),
        "next": f"to {managed.state.phase.name}, since {following.reason}"
        if following.move
        else waits or following.reason,
    }


def _images(plan: PolicyPlan, planned: ManagedNode | None) -> Json:
    if plan.result is None or planned is None:
        return {"runningImage": None, "wantedImage": None}
    running, wanted = (image(plan.result, live.as_stored(planned)) for image in (running_image, wanted_image))
    return {"runningImage": running or None, "wantedImage": wanted or None}


def _stall(result: PolicyResult, managed: ManagedNode) -> Problem | None:
    """What stalls the policy is nothing against a node that serves as the spec asks."""
    has_driver = result.is_updated(managed) or not result.decision.wanted.has_driver
    is_done = has_driver and managed.state.at_rest and not managed.why_not_serving and not managed.desired.differs
    return None if is_done and not result.revision.failure and not result.decision.stalled else result.stalled_by


def _explain(plan: PolicyPlan, node: Node, managed: ManagedNode | None) -> tuple[list[Step], list[Problem]]:
    spec, result = plan.policy.spec, plan.result
    if result is None:
        return [Step("policy", False, "cannot be acted on")], plan.effects.errors
    lacking = [f"{key}={value}" for key, value in spec.selector.items() if node.labels.get(key) != value]
    steps = [Step("selected", not lacking, f"the node lacks {', '.join(lacking)}" if lacking else "yes")]
    if managed is None:
        return steps, []
    steps += _driver_steps(plan, managed) if spec.has_driver or managed.state != EMPTY else ()
    problems = [managed.problem, *plan.effects.errors, *refused_writes(plan.context), _stall(result, managed)]
    virtualization = result.virtualization
    if kvm := (virtualization.kvm or {}).get(node.name):
        found = (kvm.report and kvm.report.details) or {"/dev/kvm": kvm.label == "true"}
        steps += [Step(need, bool(present), "yes" if present else "no") for need, present in found.items()]
        problems.append(kvm.problem)
    if node.name in virtualization.passthrough.labels:
        count = sum(virtualization.passthrough.bound.get(node.name, {}).values())
        steps.append(Step("passthrough", count > 0, f"{count} virtual functions are bound"))
    return steps, [p for p in dict.fromkeys([*problems, virtualization.passthrough.problems.get(node.name)]) if p]


def _print(node: Node, explained: list[Json]) -> None:
    console = options.console()
    console.print(f"{node.name}: kernel {node.kernel or 'unknown'}, {'Ready' if node.up else 'not Ready'}")
    for policy in explained:
        console.print(f"\nPolicy {policy['policy']}", style="bold")
        if policy["runningImage"] or policy["wantedImage"]:
            console.print(
                f"  Running: {policy['runningImage'] or 'none'}\n  Wanted:  {policy['wantedImage'] or 'none'}"
            )
        for step in policy["steps"]:
            mark = Text("  ok ", "green") if step["ok"] else Text("  NO ", "red")
            console.print(mark + f"{_CAPTIONS.get(step['step'], step['step']):<15} {step['detail']}")
        if phase := policy["phase"]:
            since, reason = phase["since"] and f" since {phase['since']}", phase["reason"] and f": {phase['reason']}"
            console.print(f"  {phase['name']}{since or ''}{reason}.")
            console.print(f"    Now{', Queued' * phase['queued']}: {phase['next'].removesuffix('.')}.")
        for problem in policy["problems"]:
            console.print(f"  {problem['reason']}: {problem['message']}\n    Next: {problem['next']}")
    if not explained:
        console.print("There is no ClusterPolicy.")


@click.command()
@click.argument("node_name", metavar="NODE")
@options.namespace
@options.kubeconfig
@options.context
@options.output
def explain(
    node_name: str, namespace: str | None, kubeconfig: str | None, context: str | None, output: str | None
) -> int:
    """Say why a node has or lacks its driver, and what to do next. Exits 1 if something is wrong."""
    cluster = options.read_cluster(options.connect(kubeconfig, context), namespace)
    snapshot = cluster.snapshot()
    if not (node := snapshot.nodes.get(node_name)):
        raise BadInput(f"there is no node {node_name}")
    # For a user who may not list every pod, what the operator has stored on the node must do.
    snapshot.workloads = cluster.read_workloads({node_name}).workloads
    snapshot.refusals = {name: refusals_in(policy) for name, policy in snapshot.policies.items()}
    explained: list[Json] = []
    wrong = False
    for plan in plan_cluster(snapshot, Clock(now())).policies:
        managed = next((managed for managed in plan.nodes if managed.node.name == node.name), None)
        steps, problems = _explain(plan, node, managed)
        advice = [{**p._asdict(), "next": CURES.get(p.reason, "See docs/reasons.md.")} for p in problems]
        explained.append(
            {
                "policy": plan.policy.name,
                **_images(plan, managed),
                "phase": _phase(plan, managed),
                "steps": [s._asdict() for s in steps],
                "problems": advice,
            }
        )
        wrong |= bool(problems) or any(step.step == "driver" and not step.ok for step in steps)
    data = {"node": node.name, "kernel": node.kernel, "policies": explained}
    options.print_data(data, output) if output else _print(node, explained)
    return int(wrong)
