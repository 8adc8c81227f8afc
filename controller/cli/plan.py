"""The plan command: what applying a file would do. It writes nothing."""

from collections import Counter
from dataclasses import replace
from typing import BinaryIO

import click

from api import Json, kinds, labels
from controller.cli import options
from controller.cli.files import read_policies
from controller.drivers.consumers import consumers
from controller.drivers.member import Member
from controller.drivers.resolve import resolve, unmapped
from controller.install.manifests import DEFAULT_NAMESPACE
from controller.kube.apply import differences
from controller.loaders.daemonset import daemon_set
from controller.objects.manifests import identity
from controller.planning.cluster import Plan, plan_cluster
from controller.snapshot import watches as observe
from controller.snapshot.clock import Clock
from controller.snapshot.policy import Policy
from controller.snapshot.snapshot import Snapshot
from controller.snapshot.state import DAEMON_SET, EMPTY
from controller.snapshot.watches import Cluster


def _kernel_rows(policy: Policy, namespace: str, kernels: Counter[str]) -> list[Json]:
    spec, rows = policy.spec.kernel_module, []
    for kernel, nodes in kernels.items():
        driver = spec and resolve(spec, kernel, labels.Names(policy.name, namespace))
        reason = "Mapped" if driver else unmapped(kernel).reason if spec else "NoKernelModule"
        rows.append(
            {
                "policy": policy.name,
                "kernel": kernel,
                "image": driver and driver.image,
                "reason": reason,
                "nodes": nodes,
            }
        )
    return rows


def _object_changes(plan: Plan, snapshot: Snapshot, names: set[str]) -> list[Json]:
    wanted = {identity(child.obj): child for each, child in plan.children if each.builder.policy.name in names}
    for each in (each for each in plan.policies if each.builder.policy.name in names):
        for driver in {
            m.target.driver for m in each.members if m.target and m.differs and m.target.loader == DAEMON_SET
        }:
            each.builder.add(daemon_set(each.builder, driver))
            wanted[identity(each.builder.children[-1].obj)] = each.builder.children[-1]
    changes: list[Json] = []
    for (kind, name), (obj, frozen) in sorted(wanted.items()):
        live = snapshot.get(kind, name)
        if kind != kinds.REVISION and (not live or (not frozen and differences(live, obj))):
            diff = differences(live, obj) if live else []
            changes.append({"action": "update" if live else "create", "kind": kind.name, "name": name, "diff": diff})
    pruned = (identity(obj) for obj in plan.prune if obj["kind"] != kinds.REVISION.name)
    return changes + [{"action": "delete", "kind": kind.name, "name": name, "diff": []} for kind, name in pruned]


def _action(member: Member, annotation: str) -> str:
    before = member.node.states.get(annotation) or EMPTY
    if member.differs:
        return "unload" if not member.target else "reload" if before.loader else "load"
    if before.loader and not member.selected:
        return "unload"
    return (
        "replug"
        if before.plugin and before.plugin != member.plugin and (member.plugin or before.plugin == "dra")
        else ""
    )


def _against_cluster(cluster: Cluster, policies: list[Policy], kernels: tuple[str, ...]) -> Json:
    snapshot = cluster.snapshot()
    for policy in policies:
        if live := snapshot.policies.get(policy.name):
            edits = {"spec": policy.spec, "faults": [], "annotations": live.annotations | policy.annotations}
            policy = replace(live, generation=live.generation + (live.spec != policy.spec), **edits)  # type: ignore[arg-type]
        snapshot.policies[policy.name] = policy
    names = {policy.name for policy in policies}
    plan = plan_cluster(snapshot, Clock(observe.now(), observe.now()))
    result: Json = {
        "kernels": [],
        "objects": _object_changes(plan, snapshot, names),
        "nodes": [],
        "evictions": [],
        "problems": [],
    }
    for each in (each for each in plan.policies if each.builder.policy.name in names):
        policy, findings = each.builder.policy, each.findings
        running = Counter(sorted(m.node.kernel for m in each.members if m.selected and m.node.kernel))
        running.update(dict.fromkeys(kernels, 0))
        result["kernels"] += _kernel_rows(policy, snapshot.settings.namespace, running)
        moving = [(m, action) for m in each.members if (action := _action(m, each.builder.names.state))]
        workloads, errors = cluster.read_workloads({member.node.name for member, _ in moving})
        if errors:
            raise click.ClickException(f"the pods of node {min(errors)} cannot be read: {errors[min(errors)]}")
        for member, action in moving:
            node = member.node.name
            result["nodes"].append({"policy": policy.name, "node": node, "action": action})
            for pod in consumers(policy.spec, findings.goal.upgrade, member.state, workloads[node]) if findings else ():
                result["evictions"].append({"node": node, "namespace": pod.namespace, "pod": pod.name})
        conflicts = (m.problem for m in each.members if m.problem and m.problem.reason == "Conflict")
        problems = [*each.builder.errors, *conflicts, *((findings.stalled, findings.goal.failure) if findings else ())]
        result["problems"] += [{"policy": policy.name, **p._asdict()} for p in dict.fromkeys(problems) if p]
    return result


def _print(result: Json) -> None:
    for row in result["kernels"]:
        nodes = f" ({row['nodes']} node{'s' * (row['nodes'] > 1)})" if row["nodes"] else ""
        outcome = row["image"] or (
            "NOT COVERED: NoKernelMapping" if row["reason"] == "NoKernelMapping" else "the in-tree driver"
        )
        click.echo(f"{row['policy']}: kernel {row['kernel']}{nodes} -> {outcome}")
    if "objects" not in result:
        return
    for change in result["objects"]:
        click.echo("\n    ".join([f"{change['action']} {change['kind']} {change['name']}", *change["diff"]]))
    for action, text in {
        "load": "load",
        "reload": "reload",
        "unload": "unload",
        "replug": "change their plugin",
    }.items():
        if nodes_ := sorted(row["node"] for row in result["nodes"] if row["action"] == action):
            click.echo(
                f"Nodes that would {text} ({len(nodes_)}): {', '.join(nodes_[:20])}{', ...' * (len(nodes_) > 20)}"
            )
    if not result["nodes"]:
        click.echo("No node would change.")
    for pod in result["evictions"]:
        click.echo(f"evict {pod['namespace']}/{pod['pod']} from {pod['node']}")
    for problem in result["problems"]:
        click.echo(f"{problem['policy']}: {problem['reason']}: {problem['message']}")


@click.command()
@options.file
@options.namespace
@options.kernels
@options.kubeconfig
@options.context
@options.output
def plan(
    file: BinaryIO,
    namespace: str | None,
    kernels: tuple[str, ...],
    kubeconfig: str | None,
    context: str | None,
    output: str | None,
) -> int:
    """Show what applying a policy would do, and write nothing.

    With --kernel it needs no cluster, unless --kubeconfig or --context is given.
    Exits 1 if a kernel has no mapping, or the policy would stall.
    """
    policies = read_policies(file)
    if kernels and not kubeconfig and not context:
        asked = Counter(dict.fromkeys(kernels, 0))
        result: Json = {
            "kernels": [row for p in policies for row in _kernel_rows(p, namespace or DEFAULT_NAMESPACE, asked)]
        }
    else:
        result = _against_cluster(
            options.read_cluster(options.connect(kubeconfig, context), namespace), policies, kernels
        )
    options.print_data(result, output) if output else _print(result)
    return int(bool(result.get("problems")) or any(row["reason"] == "NoKernelMapping" for row in result["kernels"]))
