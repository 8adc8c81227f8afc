"""The explain command: the controller's own reasoning about one node."""

from collections.abc import Iterator
from typing import NamedTuple

import click
from rich.text import Text

from api import Json
from api.reasons import CURES
from controller.cli import options
from controller.cli.files import BadInput
from controller.drivers.member import Member
from controller.drivers.resolve import find_mapping
from controller.planning.cluster import plan_cluster
from controller.planning.policy import PolicyPlan
from controller.snapshot import pod as pods
from controller.snapshot import watches as observe
from controller.snapshot.clock import Clock
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.snapshot.state import EMPTY, KMM, LOADING
from controller.status.policy import Findings, stalled_by


class Step(NamedTuple):
    step: str
    ok: bool
    detail: str


def _driver_steps(plan: PolicyPlan, findings: Findings, member: Member) -> Iterator[Step]:
    node, names, revision = member.node, plan.builder.names, findings.goal.revision
    state = node.states.get(names.state) or EMPTY
    if revision.spec:
        mapping, driver = find_mapping(revision.spec, node.kernel), revision.driver(node.kernel)
        if mapping and driver:
            yield Step("mapping", True, f"{node.kernel} matches {mapping.literal or mapping.regexp}")
            yield Step(
                "image",
                True,
                driver.image + " (the last good one)" * bool(findings.goal.failure and not findings.goal.halted),
            )
        else:
            yield Step("mapping", False, f"nothing matches {node.kernel}")
    owners = dict.fromkeys((pods.LOADER, pods.CHECK, pods.UNLOAD), names.id)
    for role, owner in (owners | dict.fromkeys((pods.KMM_LOAD, pods.KMM_UNLOAD), names.module)).items():
        for pod in plan.builder.snapshot.pods_by_node(role, owner).get(node.name, ()):
            trouble = pod.waiting.message if pod.waiting else pod.crash
            yield Step("pod", not trouble, f"{names.namespace}/{pod.name} {trouble}".strip())
            if (report := pod.report) and report.boot == node.boot:
                yield Step("agent", report.reason == pods.SUCCEEDED, f"{report.reason}: {report.message}")
    if state.phase and (state.slot or state.phase != LOADING):
        yield Step("rollout", True, f"{state.phase.lower()} now")
    elif member.differs and state.loader:
        yield Step("rollout", True, "waits for its turn")
    if revision.spec or state.loader:
        loaded = f"{state.module} is loaded by {KMM if state.loader == KMM else 'the DaemonSet loader'}, in this boot"
        yield Step("driver", state.ready, loaded if state.ready else "is not loaded")
    else:
        yield Step("driver", True, "the in-tree one; the policy has no kernelModule")


def _explain(plan: PolicyPlan, node: Node) -> tuple[list[Step], list[Problem]]:
    spec, findings = plan.builder.policy.spec, plan.findings
    if findings is None:
        return [Step("policy", False, "cannot be acted on")], plan.builder.errors
    lacking = [f"{key}={value}" for key, value in spec.selector.items() if node.labels.get(key) != value]
    steps = [Step("selected", not lacking, f"the node lacks {', '.join(lacking)}" if lacking else "yes")]
    member = next((member for member in plan.members if member.node.name == node.name), None)
    if member is None:
        return steps, []
    steps += _driver_steps(plan, findings, member) if spec.kernel_module or member.state != EMPTY else ()
    problems = [member.problem, *plan.builder.errors, stalled_by(findings)]
    virtualization = findings.virtualization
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
        for step in policy["steps"]:
            mark = Text("  ok ", "green") if step["ok"] else Text("  NO ", "red")
            console.print(mark + f"{step['step']:<15} {step['detail']}")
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
    snapshot = options.read_cluster(options.connect(kubeconfig, context), namespace).snapshot()
    if not (node := snapshot.nodes.get(node_name)):
        raise BadInput(f"there is no node {node_name}")
    explained: list[Json] = []
    wrong = False
    for plan in plan_cluster(snapshot, Clock(observe.now())).policies:
        steps, problems = _explain(plan, node)
        advice = [{**p._asdict(), "next": CURES.get(p.reason, "See docs/reasons.md.")} for p in problems]
        explained.append(
            {"policy": plan.builder.policy.name, "steps": [s._asdict() for s in steps], "problems": advice}
        )
        wrong |= bool(problems) or any(step.step == "driver" and not step.ok for step in steps)
    data = {"node": node.name, "kernel": node.kernel, "policies": explained}
    options.print_data(data, output) if output else _print(node, explained)
    return int(wrong)
