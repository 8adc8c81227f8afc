"""Loads KVM where it can, and says truly whether /dev/kvm opens."""

from typing import NamedTuple

from api import Json, labels
from controller.objects.agent_pod import agent_pod
from controller.objects.context import PlanContext
from controller.objects.manifests import rolling
from controller.rollout.selection import untolerated
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.virtualization.reports import current_report


class KVMNode(NamedTuple):
    # The label's value; None until this boot has reported.
    label: str | None
    problem: Problem | None = None
    pending: bool = False
    report: pods.Report | None = None


def daemon_set(context: PlanContext) -> Json:
    placement = {"nodeSelector": context.policy.spec.selector, "tolerations": context.tolerations}
    pod, name = agent_pod(context, "kvm", {}) | placement, context.names.child(pods.KVM)
    return context.daemon_set(name, context.pod_labels(pods.KVM), pod, rolling("25%"))


def observe(context: PlanContext, node: Node) -> KVMNode:
    report, waiting = current_report(context, pods.KVM, node)
    if report and report.reason == pods.SUCCEEDED:
        return KVMNode("true", report=report)
    if report:
        return KVMNode("false", Problem(report.reason, report.message), report=report)
    known = node.labels.get(labels.KVM) if node.kvm_boot == node.boot else None
    obstacle = untolerated(context.policy.spec, node)
    return KVMNode(known, obstacle or waiting, pending=node.up and not known and not obstacle)
