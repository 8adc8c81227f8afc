"""Loads KVM where it can, and says truly whether /dev/kvm opens."""

from typing import NamedTuple

from api import labels
from controller.drivers.selection import untolerated
from controller.objects.agent_pod import agent_pod
from controller.objects.manifests import Builder, rolling
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem


class KVMNode(NamedTuple):
    # The label's value; None until this boot has reported.
    label: str | None
    problem: Problem | None = None
    pending: bool = False
    report: pods.Report | None = None


def current_report(
    builder: Builder, role: str, node: Node, config: str = ""
) -> tuple[pods.Report | None, Problem | None]:
    """The agent's report from this boot, or else what keeps its pod from running."""
    waiting = None
    for pod in builder.snapshot.pods_by_node(role, builder.names.id).get(node.name, ()):
        if pod.report and pod.report.boot == node.boot and pod.template == config:
            return pod.report, None
        if pod.skipped_agent(node.boot):
            builder.delete_pods.append(pod)
        unreadable = pod.report and pod.report.reason == pods.UNREADABLE
        waiting = Problem(*pod.report[1:3]) if pod.report and unreadable else pod.waiting
    return None, waiting


def plan_kvm(builder: Builder, nodes: list[Node]) -> dict[str, KVMNode]:
    spec = builder.policy.spec
    pod = agent_pod(builder, "kvm", {}) | {"nodeSelector": spec.selector, "tolerations": builder.tolerations}
    builder.add(builder.daemon_set(builder.names.child(pods.KVM), builder.pod_labels(pods.KVM), pod, rolling("25%")))
    found = {}
    for node in nodes:
        report, waiting = current_report(builder, pods.KVM, node)
        if report:
            works = report.reason == pods.SUCCEEDED
            problem = None if works else Problem(report.reason, report.message)
            found[node.name] = KVMNode(str(works).lower(), problem, report=report)
        else:
            known, obstacle = (
                node.labels.get(labels.KVM) if node.kvm_boot == node.boot else None,
                untolerated(spec, node),
            )
            found[node.name] = KVMNode(known, obstacle or waiting, pending=node.up and not known and not obstacle)
    return found
