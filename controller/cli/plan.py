"""The plan command: what applying a file would do. It writes nothing."""

from collections import Counter
from dataclasses import asdict, replace
from typing import BinaryIO

import click

from api import Json, kinds, labels
from controller.cli import liveness, options, plan_registry
from controller.cli.advice import next_step
from controller.cli.files import Document, read_policies, read_policies_and_config_maps
from controller.cli.plan_nodes import ReadPods, dependents_changes, node_changes
from controller.cli.plan_text import print_plan
from controller.cli.plan_unchanged import why_unchanged
from controller.drivers.resolve import takes_no_modules, unmapped
from controller.install.manifests import DEFAULT_NAMESPACE, PLACEHOLDER_IMAGE
from controller.kube.apply import differences
from controller.kube.client import Client
from controller.loaders.daemonset.loader import DAEMON_SET, loader_pods
from controller.loaders.kmm.choice import why_not_kmm
from controller.loaders.kmm.foreign import ForeignModules
from controller.loaders.kmm.narrowing import Narrowing
from controller.objects.context import PlanContext
from controller.objects.effects import Child
from controller.objects.manifests import identity
from controller.operands.own.settings import asked_driver
from controller.operands.warnings import default_module, unproved
from controller.planning.cluster import Plan, plan_cluster
from controller.reconcile.templates import refused_templates
from controller.snapshot.clock import Clock, now
from controller.snapshot.mirror import at
from controller.snapshot.pod import AGENT_CONTAINER
from controller.snapshot.policy import Policy, with_mirror
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Settings, Snapshot

_LISTS = (
    *("nodes", "dependents", "evictions", "awaited", "reboots", "held", "unchanged"),
    *("waves", "starts", "problems", "warnings"),
)
_DELETING = Problem("Deleting", "The policy is being deleted, and no edit stops that. Apply it again once it has gone.")


def _kernel_rows(policy: Policy, namespace: str, kernels: Counter[str]) -> list[Json]:
    spec, rows = policy.spec.kernel_module, []
    context = PlanContext(policy, Snapshot(Settings(namespace, "")), Clock(0))
    for kernel, nodes in (dict.fromkeys(spec.upcoming_kernels if spec else (), 0) | kernels).items():
        driver = None if takes_no_modules(kernel) else asked_driver(context, kernel)
        reason = "Mapped" if driver else unmapped(kernel).reason if policy.spec.has_driver else "NoKernelModule"
        rows.append(
            {
                "policy": policy.name,
                "kernel": kernel,
                "image": driver and driver.origin,
                "reason": reason,
                "nodes": nodes,
            }
        )
    return rows


def _object_changes(plan: Plan, snapshot: Snapshot, names: set[str]) -> list[Json]:
    wanted = {identity(child.obj): child for each, child in plan.children if each.policy.name in names}
    for each in (each for each in plan.policies if each.policy.name in names):
        # These are made only once the rollout reaches a node.
        for target in {managed.desired.new_driver for managed in each.nodes}:
            if target and target.loader == DAEMON_SET:
                obj = loader_pods(each.context).daemon_set(target.driver)
                wanted[identity(obj)] = Child(obj)
    changes: list[Json] = []
    for (kind, name), child in sorted(wanted.items()):
        live, obj = snapshot.get(kind, name), child.obj
        if kind != kinds.REVISION and (not live or (not child.frozen and differences(live, obj))):
            diff = differences(live, obj) if live else []
            changes.append({"action": "update" if live else "create", "kind": kind.name, "name": name, "diff": diff})
    for each in (each for each in plan.policies if each.policy.name in names):
        diff = [f"spec.selector: gains {each.context.names.old}", f"spec.tolerations: covers {labels.UPGRADING_TAINT}"]
        for module in Narrowing(ForeignModules(each.context)).pending:
            changes.append({"action": "update", "kind": kinds.MODULE.name, "name": "/".join(module.key), "diff": diff})
    pruned = (identity(obj) for obj in plan.prune if obj["kind"] != kinds.REVISION.name)
    return changes + [{"action": "delete", "kind": kind.name, "name": name, "diff": []} for kind, name in pruned]


def _refused_templates(client: Client, snapshot: Snapshot) -> dict[str, str]:
    """A user who may only read gets no verdict."""
    return {name: why for name, why in refused_templates(client, snapshot).items() if "is forbidden: User " not in why}


def _agent_image_in_use(snapshot: Snapshot) -> str:
    """For an operator that has no Deployment to tell its image. Any other would show as a change to each DaemonSet."""
    daemon_sets = snapshot.objects[kinds.DAEMON_SET].values()
    ours = (
        each for each in daemon_sets if each["metadata"].get("labels", {}).get(labels.MANAGED_BY) == labels.OPERATOR
    )
    containers = (container for each in ours for container in at(each, "spec", "template", "spec", "initContainers"))
    return next((str(each["image"]) for each in containers if each["name"] == AGENT_CONTAINER), PLACEHOLDER_IMAGE)


def _as_if_applied(snapshot: Snapshot, policies: list[Policy], config_maps: list[Document]) -> Snapshot:
    namespace, ours = snapshot.settings.namespace, {}
    for document in config_maps:
        if document.obj["metadata"].get("namespace") in (None, namespace):
            ours[document.obj["metadata"]["name"]] = document.obj
        else:
            document.skip(f"a policy can use only the ConfigMaps of the operator's namespace, {namespace}")
    snapshot.objects[kinds.CONFIG_MAP] = {**snapshot.objects[kinds.CONFIG_MAP], **ours}
    for policy in policies:
        if live := snapshot.policies.get(policy.name):
            edits = {"spec": policy.spec, "faults": [], "annotations": live.annotations | policy.annotations}
            edits["module_is_defaulted"] = policy.module_is_defaulted
            policy = replace(live, generation=live.generation + (live.spec != policy.spec), **edits)  # type: ignore[arg-type]
        snapshot.policies[policy.name] = policy
    return snapshot


def forecast(
    snapshot: Snapshot, at: float, read_pods: ReadPods, names: set[str], kernels: tuple[str, ...] = ()
) -> Json:
    """What would follow from the policies of those names, in a snapshot that has them as they are to be."""
    plan = plan_cluster(snapshot, Clock(at, at))
    result: Json = {"kernels": [], "objects": _object_changes(plan, snapshot, names), **{key: [] for key in _LISTS}}
    for each in (each for each in plan.policies if each.policy.name in names):
        policy, decision = each.policy, each.result and each.result.decision
        running = Counter(sorted(m.node.kernel for m in each.nodes if m.selected and m.node.kernel))
        running.update(dict.fromkeys(kernels, 0))
        result["kernels"] += _kernel_rows(policy, snapshot.settings.namespace, running)
        found, futile = node_changes(each, each.result, plan.policies, read_pods) if each.result else ({}, [])
        for key, entries in found.items():
            result[key] += entries
        result["warnings"] += [{"policy": policy.name, **asdict(warning)} for warning in each.effects.warnings]
        conflicts = (m.problem for m in each.nodes if m.problem and m.problem.reason == "Conflict")
        held_back = each.result.held_back if each.result else ()
        stalls = (decision.stalled, decision.desired.failure, *held_back) if decision else ()
        problems = dict.fromkeys([*[_DELETING] * policy.deleting, *each.effects.errors, *conflicts, *stalls, *futile])
        result["problems"] += [{"policy": policy.name, **problem._asdict()} for problem in problems if problem]
    asked = list(result["nodes"])
    for each in plan.policies:
        for key, entries in dependents_changes(each, each.result, asked).items() if each.result else ():
            known = {tuple(entry.values()) for entry in result[key]}
            result[key] += (entry for entry in entries if tuple(entry.values()) not in known)
    result["dependents"] = result["nodes"][len(asked) :]
    changed = {(row["policy"], row["node"]) for row in result["nodes"]}
    for each in (each for each in plan.policies if each.policy.name in names and each.result):
        result["unchanged"] += why_unchanged(each, changed)
    return result


def _is_uncovered(row: Json) -> bool:
    return row["reason"] == "NoKernelMapping" or row.get("registry", "Present") not in plan_registry.FINE


@click.command()
@options.files
@options.namespace
@options.kernels
@click.option("--check-registry", is_flag=True, help="Ask each image's registry whether it has the image.")
@click.option("--registry-auth", type=click.File("rb"), help="A Docker config.json with credentials for that.")
@options.kubeconfig
@options.context
@options.output
def plan(
    files: tuple[BinaryIO, ...],
    namespace: str | None,
    kernels: tuple[str, ...],
    check_registry: bool,
    registry_auth: BinaryIO | None,
    kubeconfig: str | None,
    context: str | None,
    output: str | None,
) -> int:
    """Show what applying a policy would do, and write nothing.

    With --kernel it needs no cluster, unless --kubeconfig or --context is given.
    Exits 1 if a kernel has no mapping, --check-registry finds an image missing, or the policy would stall.
    """
    if registry_auth and not check_registry:
        raise click.UsageError("--registry-auth has no effect without --check-registry")
    if kernels and not kubeconfig and not context:
        policies = read_policies(files)
        asked = Counter(dict.fromkeys(kernels, 0))
        result: Json = {
            "kernels": [row for p in policies for row in _kernel_rows(p, namespace or DEFAULT_NAMESPACE, asked)]
        }
        if warnings := [
            {"policy": p.name, **asdict(each)} for p in policies for each in (*default_module(p), *unproved(p))
        ]:
            result["warnings"] = warnings
    else:
        policies, config_maps = read_policies_and_config_maps(files)
        client = options.connect(kubeconfig, context)
        cluster = options.read_cluster(client, namespace)
        liveness.check(client, cluster.settings.namespace).warn("None of this would happen until the operator runs.")
        policies = [with_mirror(policy, cluster.settings.mirror) for policy in policies]
        snapshot = _as_if_applied(cluster.snapshot(), policies, config_maps)
        if snapshot.settings.agent_image == PLACEHOLDER_IMAGE:
            snapshot.settings = snapshot.settings._replace(agent_image=_agent_image_in_use(snapshot))
        snapshot.refused_templates = _refused_templates(client, snapshot)
        result = forecast(snapshot, now(), cluster.read_workloads, {policy.name for policy in policies}, kernels)
    for cause in (cause for key in ("problems", "warnings", "unchanged") for cause in result.get(key, ())):
        cause["next"] = next_step(cause["reason"], cause["policy"])
    result["loaders"] = [
        {"policy": policy.name, "loader": DAEMON_SET, "message": why.message}
        for policy in policies
        if (why := why_not_kmm(policy.spec))
    ]
    auths, by_name = plan_registry.read_auths(registry_auth), {policy.name: policy for policy in policies}
    for row in result["kernels"]:
        if check_registry and row["image"]:
            row |= plan_registry.ask_registry(by_name[row["policy"]], row["kernel"], row["image"], auths)
    options.print_data(result, output) if output else print_plan(result)
    return int(bool(result.get("problems")) or any(map(_is_uncovered, result["kernels"])))
