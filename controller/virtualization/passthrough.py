"""Binds virtual functions after each boot, and after the policy's own driver; undoes it on the way out."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from api import Json
from api.v1alpha1.common import seconds
from api.v1alpha1.virtualization import Passthrough
from controller.drivers.desired_revision import DesiredRevision
from controller.node.labels import NodeLabels, device_is_usable
from controller.objects import one_shot_pods
from controller.objects.agent_pod import agent_pod
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect
from controller.objects.manifests import rolling
from controller.rollout.managed_node import ManagedNode
from controller.rollout.selection import untolerated
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.digests import content_hash
from controller.virtualization.reports import current_report, replace_skipped

_BIND, _WAIT, _UNDO = "true", "waiting", "undo"
NO_DEVICE = "NoDevice"


@dataclass(frozen=True)
class PassthroughPlan:
    # Each of these three is by node.
    labels: dict[str, NodeLabels] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    # Counts, by the physical function's ID.
    bound: dict[str, dict[str, int]] = field(default_factory=dict)
    # The virtual functions' ID, by the physical function's.
    device_ids: dict[str, str] = field(default_factory=dict)
    pending: int = 0
    effects: list[Effect] = field(default_factory=list)


class _Functions(NamedTuple):
    count_bound: int
    device_id: str


class _OnNode(NamedTuple):
    labels: NodeLabels
    problem: Problem | None = None
    pending: bool = False
    # By the physical function's ID.
    functions: dict[str, _Functions] = {}  # noqa: RUF012 (never changed)
    effects: tuple[Effect, ...] = ()


def _functions(report: pods.Report) -> dict[str, _Functions]:
    found = {}
    for function, details in (report.details or {}).items():
        match details:
            case {"bound": int(count), "id": str(device)} if count > 0 and re.fullmatch(r"\w{4}:\w{4}", device):
                found[function] = _Functions(count, device)
    return found


def _bind(context: PlanContext, managed: ManagedNode, config: str, *, needs_driver: bool) -> _OnNode:
    node, label = managed.node, context.names.passthrough
    if not node.labels.get(label) and (obstacle := untolerated(context.policy.spec, node)):
        return _OnNode({}, obstacle)
    down = None if node.up else Problem("NodeDown", "The node is not Ready.")
    if not device_is_usable(managed.state) or (needs_driver and not managed.state.driver.is_up):
        no_driver = Problem("DriverNotLoaded", "The policy's driver is not loaded yet.")
        return _OnNode({label: _WAIT if label in node.labels else None}, down or no_driver)
    report, waiting = current_report(context, pods.PASSTHROUGH, node, config)
    if report is None:
        return _OnNode({label: _BIND}, down or waiting, pending=node.up)
    failure = None if report.reason == pods.SUCCEEDED else Problem(report.reason, report.message)
    return _OnNode({label: _BIND}, failure, functions=_functions(report))


def _undo(context: PlanContext, node: Node, request: Json) -> _OnNode:
    """The pod that binds stops first, and then a pod of its own undoes the binding."""
    policy, label = context.policy, context.names.passthrough
    grace = seconds(policy.spec.upgrade.leave_grace_period)
    given_up = policy.deleting and not node.up and context.clock.passed(node.down_since + grace)
    result = one_shot_pods.Result()
    if node.labels[label] == _UNDO and node.name not in context.snapshot.pods_by_node(
        pods.PASSTHROUGH, context.names.id
    ):
        pod = agent_pod(context, "passthrough", request | {"devices": []}, stays=False)
        result = one_shot_pods.run(context, pods.UNDO_PASSTHROUGH, [node.name, node.boot], node, pod.copy)
    done = given_up or result.done
    return _OnNode({label: None if done else _UNDO}, result.failure or result.waiting, not done, effects=result.effects)


def plan_passthrough(
    context: PlanContext, entries: list[Passthrough], nodes: list[ManagedNode], revision: DesiredRevision
) -> PassthroughPlan:
    names, effects = context.names, list[Effect]()
    request = {"owner": names.id, "devices": [entry.dump() for entry in entries]}
    config = content_hash(request)
    if entries:
        pod = agent_pod(context, "passthrough", request) | {"nodeSelector": {names.passthrough: _BIND}}
        name, selector = names.child(pods.PASSTHROUGH), context.pod_labels(pods.PASSTHROUGH)
        effects.append(Child(context.daemon_set(name, selector, pod, rolling("10%"), config=config)))
        effects += replace_skipped(context, pods.PASSTHROUGH, [each.node for each in nodes if each.selected])
    found = {}
    for managed in nodes:
        is_kept = revision.leaving_is_blocked and names.passthrough in managed.node.labels
        if entries and (managed.selected or is_kept):
            found[managed.node.name] = _bind(context, managed, config, needs_driver=revision.has_driver)
        elif managed.node.labels.get(names.passthrough):
            found[managed.node.name] = _undo(context, managed.node, request)
    return PassthroughPlan(
        labels={name: each.labels for name, each in found.items() if each.labels},
        problems={name: each.problem for name, each in found.items() if each.problem},
        bound={
            name: {pf: functions.count_bound for pf, functions in each.functions.items()}
            for name, each in found.items()
            if each.functions
        },
        device_ids={pf: functions.device_id for each in found.values() for pf, functions in each.functions.items()},
        pending=sum(each.pending for each in found.values()),
        effects=effects + [effect for each in found.values() for effect in each.effects],
    )
