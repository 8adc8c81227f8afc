"""What a plan would do to nodes: to which, in what order, and to which of their pods."""

from collections.abc import Callable
from dataclasses import asdict, replace

import click

from api import Json, labels
from controller.cli.waves import Kind, Neighbours, Wave, waves
from controller.node import disruption
from controller.node.desired import AWAITS_LEAVE
from controller.node.facts import HELD
from controller.node.handlers import next_boot, staying
from controller.operands import warnings
from controller.operands.node_pods import PolicyPods
from controller.operands.plugin import Delegation
from controller.operands.registry import Operands
from controller.planning.policy import PolicyPlan
from controller.rollout.gate import Gate
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import format_time
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.snapshot.workload_reader import Reading
from controller.status.result import PolicyResult
from controller.stored.state import Change

ReadPods = Callable[[set[str]], Reading]
_NAMED_NODES = 5
_DRIVER_ACTIONS = ("load", "reload", "unload")


def _is_held(managed: ManagedNode) -> bool:
    return managed.desired.problem is not None and managed.desired.problem.reason == HELD


def _action(managed: ManagedNode) -> str:
    before, desired = managed.found, managed.desired
    if _is_held(managed):
        return ""
    if desired.new_driver or (desired.target and desired.target.driver.digest != before.driver.digest):
        return "reload" if before.driver or managed.facts.handover.predecessor else "load"
    is_leaving = not managed.selected and not managed.facts.revision.leaving_is_blocked
    if desired.driver_differs or (before.driver and is_leaving):
        return "unload"
    if not desired.operands_differ and not (before.operands and is_leaving):
        return ""
    offers = managed.facts.devices.names
    keeps_its_plugins = offers(managed.node, before.operands) <= offers(managed.node, desired.operands)
    return "restart" if keeps_its_plugins and not is_leaving else "replug"


def _is_drained(managed: ManagedNode, action: str) -> bool:
    if action == "replug":
        successor = managed.desired.operands if managed.selected else ""
        return disruption.switch_needs_a_drain(managed.facts, managed.state.operands, successor)
    return action != "restart" and not next_boot.waits_for_it(managed.state, managed.facts, managed.desired)


def _is_rebooted(managed: ManagedNode, action: str) -> bool:
    """One that is to leave still has its grace period, in which its driver does not differ yet."""
    desired = replace(managed.desired, driver_differs=action in ("reload", "unload"))
    return disruption.needs_a_reboot(managed.state, managed.facts, desired)


def _about_to_reboot(managed: ManagedNode, names: labels.Names) -> Node:
    state = managed.state._replace(change=Change(reboots=True, began=managed.facts.now))
    return managed.node._replace(states=managed.node.states | {names.state: state})


def node_changes(
    plan: PolicyPlan, result: PolicyResult, plans: list[PolicyPlan], read_pods: ReadPods
) -> tuple[Json, list[Problem]]:
    """Entries for the keys of plan's output, and why any node would be skipped. `plans` has every policy's."""
    context, names, policy = plan.context, plan.context.names, plan.policy.name
    fleet = [replace(managed, state=managed.found) for managed in result.nodes]
    moving = [(managed, action) for managed in fleet if (action := _action(managed))]
    workloads, errors = read_pods({managed.node.name for managed, _ in moving})
    context.snapshot.workloads |= workloads
    if errors:
        raise click.ClickException(f"the pods of node {min(errors)} cannot be read: {errors[min(errors)]}")
    pods = PolicyPods(context, Operands(context, result.decision.operand_settings), result.decision, Delegation())
    found: Json = {"nodes": [], "evictions": [], "awaited": [], "reboots": []}
    leavers = sum(not (each.selected or each.facts.handover.successor) for each, _ in moving)
    is_metered = not (result.revision.allows_leaving or result.revision.deleting)
    futile, going = [AWAITS_LEAVE] if is_metered and leavers > result.rollout.account.limit else [], []
    for managed, action in moving:
        node, is_rebooted = managed.node, _is_rebooted(managed, action)
        found["nodes"].append({"policy": policy, "node": node.name, "action": action})
        usage = pods.usage(node) if _is_drained(managed, action) else None
        if usage and (problem := staying.problem_in(usage, driver_goes=action != "replug", reboots=is_rebooted)):
            futile.append(problem)
            continue
        going.append(managed)
        if usage is None:
            continue
        if is_rebooted:
            found["reboots"].append({"policy": policy, "node": node.name})
        for pod in pods.to_evict(_about_to_reboot(managed, names) if is_rebooted else node):
            found["evictions"].append({"node": node.name, "namespace": pod.namespace, "pod": pod.name})
        wait_for = result.revision.upgrade.wait_for
        for namespace, _, name in (job.partition("/") for job in usage.jobs):
            timeout = wait_for and wait_for.timeout
            found["awaited"].append({"node": node.name, "namespace": namespace, "pod": name, "timeout": timeout})
    live = (each.node for each, action in moving if action in _DRIVER_ACTIONS and not _is_rebooted(each, action))
    found["warnings"] = [{"policy": policy, **asdict(each)} for each in warnings.undrained(context, pods, live)]
    found["held"] = [{"policy": policy, "node": managed.node.name} for managed in fleet if _is_held(managed)]
    neighbours = Neighbours.of(plan, plans)
    ahead = waves(result.revision, fleet, going, result.rollout.account.limit, neighbours)
    found["waves"] = [
        {
            "policy": policy,
            "kind": wave.kind.value,
            "zone": wave.zone,
            "nodes": [each.node.name for each in wave.nodes],
            "soakSeconds": wave.soak,
        }
        for wave in ahead
    ]
    found["starts"] = [_start(policy, result, neighbours, ahead)] if going else []
    return found, futile


def dependents_changes(plan: PolicyPlan, result: PolicyResult, beneath: list[Json]) -> Json:
    """What a policy does because a driver that it depends on changes. `beneath` are the rows of `nodes` so far."""
    actions = {(row["policy"], row["node"]): row["action"] for row in beneath if row["action"] in ("reload", "unload")}
    pods = PolicyPods(plan.context, Operands(plan.context), result.decision, Delegation())
    found: Json = {"nodes": [], "evictions": []}
    for managed in result.nodes:
        node = managed.node
        action = max((actions.get((each.policy, node.name), "") for each in managed.facts.stack.beneath), default="")
        if action and managed.found.driver and (plan.policy.name, node.name) not in actions:
            found["nodes"].append({"policy": plan.policy.name, "node": node.name, "action": action})
            evicted = pods.to_evict(node)
            found["evictions"] += ({"node": node.name, "namespace": pod.namespace, "pod": pod.name} for pod in evicted)
    return found


def _why_no_room(gate: Gate, ahead: list[Wave]) -> str | None:
    """Names a budget that keeps the first wave from starting, unless the nodes that fill it are on their way back."""
    first = ahead[0]
    if first.kind not in (Kind.CANARY, Kind.CANARY_GROUP, Kind.BATCH):
        return None
    if any(gate.has_room(managed.node.name, is_healthy=True) for managed in first.nodes):
        return None
    full = next(iter(gate.full.values()))
    out = sorted(set.union(*gate.out_of(full)))
    if any(name in account.passing for name in out for account in gate.accounts):
        return None
    by = ", ".join(out[:_NAMED_NODES]) or "changed nodes that were deleted"
    return f"The maxUnavailable of policy {full.policy} is used up by {by}."


def _start(policy: str, result: PolicyResult, neighbours: Neighbours, ahead: list[Wave]) -> Json:
    window, own = result.revision.window, result.rollout.account
    going = {managed.node.name for wave in ahead for managed in wave.nodes}
    tighter = (each for each in neighbours.accounts if each.limit < min(own.limit, len(going & set(each.served))))
    is_closed = not window.is_open and result.revision.waits_for_windows
    return {
        "policy": policy,
        "budget": own.limit,
        "limitedBy": [{"policy": each.policy, "budget": each.limit} for each in tighter],
        "leastSeconds": sum(wave.soak for wave in ahead),
        "noRoom": _why_no_room(Gate(own, neighbours.accounts), ahead),
        # The pause in which a Module is made ready for its takeover passes by itself.
        "paused": replace(result.revision, awaits_takeover=False).is_paused,
        "nextWindow": format_time(window.until) if is_closed else None,
    }
