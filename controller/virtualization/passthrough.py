"""Binds virtual functions after each boot, and after the policy's own driver; undoes it on the way out."""

import re
from dataclasses import dataclass, field

from api.v1alpha1.common import seconds
from api.v1alpha1.virtualization import Passthrough
from controller.drivers.member import Member
from controller.drivers.selection import untolerated
from controller.objects.agent_pod import agent_pod
from controller.objects.manifests import Builder, content_hash, rolling
from controller.objects.one_shot_pods import Errands
from controller.snapshot import pod as pods
from controller.snapshot.clock import Clock
from controller.snapshot.problem import Problem
from controller.snapshot.state import DRAINING, STEADY
from controller.virtualization.kvm import current_report

_BIND, _WAIT, _UNDO = "true", "waiting", "undo"
NO_DEVICE = "NoDevice"


@dataclass
class PassthroughPlan:
    labels: dict[str, str | None] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    # By node, then by the physical function's ID.
    bound: dict[str, dict[str, int]] = field(default_factory=dict)
    # The virtual functions' ID, by the physical function's.
    device_ids: dict[str, str] = field(default_factory=dict)
    pending: int = 0

    def read(self, node: str, report: pods.Report) -> None:
        if report.reason != pods.SUCCEEDED:
            self.problems[node] = Problem(report.reason, report.message)
        for function, found in (report.details or {}).items():
            match found:
                case {"bound": int(count), "id": str(device)} if count > 0 and re.fullmatch(r"\w{4}:\w{4}", device):
                    self.bound.setdefault(node, {})[function] = count
                    self.device_ids[function] = device


def plan_passthrough(
    builder: Builder, entries: list[Passthrough], members: list[Member], clock: Clock, *, needs_driver: bool
) -> PassthroughPlan:
    plan, names, policy = PassthroughPlan(), builder.names, builder.policy
    request = {"owner": names.id, "devices": [entry.dump() for entry in entries]}
    config, undoing = content_hash(request), Errands(builder, pods.UNDO_PASSTHROUGH, clock)
    if entries:
        pod = agent_pod(builder, "passthrough", request) | {"nodeSelector": {names.passthrough: _BIND}}
        selector = builder.pod_labels(pods.PASSTHROUGH)
        builder.add(builder.daemon_set(names.child(pods.PASSTHROUGH), selector, pod, rolling("10%"), config=config))
    for member in members:
        node, state, label = member.node, member.state, member.node.labels.get(names.passthrough)
        if entries and member.selected:
            if not label and (obstacle := untolerated(policy.spec, node)):
                plan.problems[node.name] = obstacle
                continue
            driver_is_there = (state.ready or not needs_driver) and state.phase in (STEADY, DRAINING)
            plan.labels[node.name] = _BIND if driver_is_there else label and _WAIT
            report, waiting = current_report(builder, pods.PASSTHROUGH, node, config)
            if report and driver_is_there:
                plan.read(node.name, report)
            elif not node.up:
                plan.problems[node.name] = Problem("NodeDown", "The node is not Ready.")
            elif not driver_is_there:
                plan.problems[node.name] = Problem("DriverNotLoaded", "The policy's driver is not loaded yet.")
            else:
                plan.pending += 1
                plan.problems |= {node.name: waiting} if waiting else {}
        elif label:
            grace = seconds(policy.spec.upgrade.leave_grace_period)
            done = policy.deleting and not node.up and clock.passed(node.down_since + grace)
            if label == _UNDO and node.name not in builder.snapshot.pods_by_node(pods.PASSTHROUGH, names.id):
                undo = agent_pod(builder, "passthrough", request | {"devices": []}, stays=False)
                result = undoing.run([node.name, node.boot], node, undo.copy)
                done = done or result.done
                if problem := result.failure or result.waiting:
                    plan.problems[node.name] = problem
            plan.labels[node.name] = None if done else _UNDO
            plan.pending += not done
    undoing.sweep()
    return plan
