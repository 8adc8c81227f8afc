"""The explain command: one account of a node, from the controller's own plan."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import click
from rich.text import Text

from api import Json
from controller.cli import live, liveness, options
from controller.cli.advice import next_step
from controller.cli.files import BadInput
from controller.cli.node_report import report_on
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.resolve import find_mapping
from controller.loaders.kmm.reading import KMM
from controller.loaders.registry import Loaders
from controller.node.transitions import reason_for_phase
from controller.planning.policy import PolicyPlan
from controller.rollout.managed_node import ManagedNode
from controller.snapshot import pod as pods
from controller.snapshot.clock import format_time
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.status.nodes import QUEUED
from controller.status.policy import refused_writes
from controller.status.result import PolicyResult
from controller.stored.phases import Failed, Unknown
from controller.stored.state import BY_OPERAND, EMPTY

_SET_UP_ROLES = (pods.POST_LOAD, pods.DRIVER_OPERAND, pods.PRE_UNLOAD)
# In text, the lines above the steps say the same.
_STEPS_ONLY_IN_DATA = ("image", "rollout")


class Step(NamedTuple):
    """One thing that a node needs in order to have its driver, and whether it has that."""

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


def _pod_steps(plan: PolicyPlan, node: Node) -> Iterator[Step]:
    """Each of the policy's driver pods on the node, with its agent's report from this boot."""
    names, snapshot = plan.context.names, plan.context.snapshot
    of_the_set_up = (snapshot.pods_by_node(role, names.id).get(node.name, []) for role in _SET_UP_ROLES)
    found = chain(*(loader.pods_on(node) for loader in Loaders(plan.context)), *of_the_set_up)
    # Loaders share some kinds of pod, and each lists them.
    for pod in {pod.name: pod for pod in found}.values():
        trouble = pod.trouble.message if pod.trouble else pod.crash
        yield Step("pod", not trouble, f"{names.namespace}/{pod.name} {trouble}".strip())
        if (report := pod.report) and report.boot == node.boot:
            said = ": ".join(filter(None, (f"in its {pod.role} pod", report.reason, report.message)))
            yield Step("agent", report.reason == pods.SUCCEEDED, said)


def _rollout_step(managed: ManagedNode, phase: Json) -> Iterator[Step]:
    state = managed.state
    is_first_load = state.phase.allows_a_load and not state.is_tainted
    if isinstance(state.phase, Unknown) or (isinstance(state.phase, Failed) and state.is_tainted):
        yield Step("rollout", False, f"its phase is {state.phase.name}")
    elif (not state.at_rest and not is_first_load) or (managed.desired.differs and state.is_taken_on):
        yield Step("rollout", True, phase["next"])


def _driver_step(managed: ManagedNode) -> Step:
    driver = managed.state.driver
    if managed.has_driver_ready:
        loader = KMM if driver.loader == KMM else f"the {driver.loader} loader"
        return Step("driver", True, f"{driver.module} is loaded by {loader}, in this boot")
    if managed.has_driver_loaded and driver.loader == BY_OPERAND:
        return Step("driver", False, "waits for its Driver operands to be ready")
    if managed.has_driver_loaded:
        return Step("driver", False, "is loaded, but its postLoad hook or a Driver operand is not done yet")
    if not (managed.facts.revision.has_driver or driver):
        return Step("driver", True, "the in-tree one; the policy has no kernelModule")
    if not managed.node.up:
        return Step("driver", False, "cannot be confirmed while the node is down")
    return Step("driver", False, "is being taken off" if managed.found.driver.loaded else "is not loaded")


def _driver_steps(plan: PolicyPlan, managed: ManagedNode, phase: Json) -> Iterator[Step]:
    yield from _image_steps(managed.facts.revision, managed.node)
    # The pods of a node that is down show how it was, not how it is.
    yield from _pod_steps(plan, managed.node) if managed.node.up else ()
    yield from _rollout_step(managed, phase)
    yield _driver_step(managed)


def _virtualization(result: PolicyResult, node: Node) -> tuple[list[Step], list[Problem | None]]:
    steps, problems, passthrough = [], [], result.virtualization.passthrough
    if kvm := (result.virtualization.kvm or {}).get(node.name):
        found = (kvm.report and kvm.report.details) or {"/dev/kvm": kvm.label == "true"}
        steps += [Step(need, bool(present), "yes" if present else "no") for need, present in found.items()]
        problems.append(kvm.problem)
    if node.name in passthrough.labels:
        count = sum(passthrough.bound.get(node.name, {}).values())
        steps.append(Step("passthrough", count > 0, f"{count} virtual functions are bound"))
    return steps, [*problems, passthrough.problems.get(node.name)]


def _stall(result: PolicyResult, managed: ManagedNode) -> Problem | None:
    """What stalls the policy, unless this node already has all that the spec asks for."""
    has_driver = result.is_updated(managed) or not result.decision.wanted.has_driver
    is_done = has_driver and managed.state.at_rest and not managed.why_not_serving and not managed.desired.differs
    return None if is_done and not result.revision.failure and not result.decision.stalled else result.stalled_by


def _problems(policy: str, node: Node, own: list[Problem | None], shared: list[Problem | None]) -> list[Json]:
    """The node's own problems, and then those of the whole policy. Each cause is told once.

    If the policy stalls on this very node, its message quotes the node's and says what follows. It then replaces it.
    """
    of_node = {problem.reason: problem for problem in reversed(own) if problem}
    of_policy: list[Problem] = []
    for problem in filter(None, dict.fromkeys(shared)):
        if not (same := of_node.get(problem.reason)):
            of_policy.append(problem)
        elif f"On {node.name}: {same.message}" in problem.message:
            of_node[problem.reason] = problem
    return [
        {**problem._asdict(), "next": next_step(problem.reason, policy, node.name) or "Wait.", "scope": scope}
        for scope, problems in (("node", reversed(of_node.values())), ("policy", of_policy))
        for problem in problems
    ]


def account(plan: PolicyPlan, node: Node) -> Json:
    """What one policy has to do with the node, in the form that `-o json` prints."""
    name, spec, result = plan.policy.name, plan.policy.spec, plan.result
    told: Json = {"policy": name, "runningImage": None, "wantedImage": None, "phase": None}
    if result is None:
        steps = [Step("policy", False, "cannot be acted on")]
        return told | {"steps": [steps[0]._asdict()], "problems": _problems(name, node, [], [*plan.effects.errors])}
    lacking = [f"{key}={value}" for key, value in spec.selector.items() if node.labels.get(key) != value]
    steps = [Step("selected", not lacking, f"the node lacks {', '.join(lacking)}" if lacking else "yes")]
    steps += [Step("policy", False, "is being deleted")] if plan.policy.deleting else ()
    problems: list[Json] = []
    if planned := next((each for each in result.nodes if each.node.name == node.name), None):
        managed, report = live.as_stored(planned), report_on(name, result, planned)
        told["runningImage"], told["wantedImage"] = report.running_image or None, report.wanted_image or None
        told["phase"] = phase = {
            "name": managed.state.phase.name,
            "queued": report.phase == QUEUED,
            "since": format_time(report.since) if report.since else None,
            "reason": reason_for_phase(managed.state),
            "next": report.why,
        }
        steps += _driver_steps(plan, managed, phase) if spec.has_driver or managed.state != EMPTY else ()
        further_steps, further_problems = _virtualization(result, node)
        steps += further_steps
        shared = [*plan.effects.errors, *refused_writes(plan.context), _stall(result, managed)]
        problems = _problems(name, node, [report.problem, *further_problems], shared)
    return told | {"steps": [step._asdict() for step in steps], "problems": problems}


def _phase_lines(policy: Json) -> Iterator[str]:
    """How a node came to its phase, and what it does now, are left out where they would only confuse its problem."""
    phase = policy["phase"]
    has_a_problem = any(phase["next"].startswith(f"{each['reason']}: ") for each in policy["problems"])
    since = f" since {phase['since']}" if phase["since"] else ""
    reason = f": {phase['reason']}" if phase["reason"] and not (has_a_problem or phase["queued"]) else ""
    yield f"{QUEUED if phase['queued'] else phase['name']}{since}{reason}."
    if not has_a_problem:
        yield f"Now:     {phase['next'].removesuffix('.')}."


def lines_of(policy: Json) -> Iterator[Text]:
    """An account as text."""
    yield Text(f"Policy {policy['policy']}", "bold")
    yield from (Text(f"  {line}") for line in (_phase_lines(policy) if policy["phase"] else ()))
    if policy["runningImage"] or policy["wantedImage"]:
        wanted = next((step["detail"] for step in policy["steps"] if step["step"] == "image"), "")
        yield Text(f"  Running: {policy['runningImage'] or 'none'}")
        yield Text(f"  Wanted:  {(policy['wantedImage'] and wanted) or policy['wantedImage'] or 'none'}")
    for step in (step for step in policy["steps"] if step["step"] not in _STEPS_ONLY_IN_DATA):
        mark = ("  ok ", "green") if step["ok"] else ("  NO ", "red")
        yield Text.assemble(mark, f"{step['step']:<15} {step['detail']}")
    for problem in policy["problems"]:
        whose = "" if problem["scope"] == "node" else " (of the whole policy)"
        yield Text(f"  {problem['reason']}{whose}: {problem['message']}", "yellow")
        yield Text(f"    Next: {problem['next']}")


def is_wrong(policy: Json) -> bool:
    return bool(policy["problems"]) or any(step["step"] == "driver" and not step["ok"] for step in policy["steps"])


def _print(node: Node, accounts: list[Json]) -> None:
    console = options.console()
    console.print(f"{node.name}: kernel {node.kernel or 'unknown'}, {'Ready' if node.up else 'not Ready'}")
    for policy in accounts:
        console.print("", *lines_of(policy), sep="\n")
    if not accounts:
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
    client = options.connect(kubeconfig, context)
    cluster = live.read_cluster(client, namespace)
    if not cluster.nodes.get(node_name):
        raise BadInput(f"there is no node {node_name}")
    operator = liveness.check(client, cluster.settings.namespace)
    operator.warn("This may be out of date, and the node will not move on.")
    snapshot, plans = live.plan(cluster, operator)
    node = snapshot.nodes[node_name]
    accounts = [account(plan, node) for plan in plans]
    data = {"node": node.name, "kernel": node.kernel, "operator": operator.data(), "policies": accounts}
    options.print_data(data, output) if output else _print(node, accounts)
    return int(operator.is_down or any(map(is_wrong, accounts)))
