"""A deleted policy's pods on nodes that are down, where no kubelet will ever confirm their end."""

from controller.objects.context import PlanContext
from controller.operands.plugin import Delegation
from controller.operands.registry import Operands
from controller.snapshot.pod import Pod


def stranded_pods(context: PlanContext, operands: Operands, delegation: Delegation) -> list[Pod]:
    """The pods of a deleted policy on the down nodes that it has abandoned, or never had a driver on."""
    if not context.policy.deleting:
        return []
    nodes, names = context.snapshot.nodes, context.names
    given_up = {node.name for node in nodes.values() if not node.up and names.state not in node.states}
    ours = {(operand.role, operand.live.name) for operand in operands.all} | {delegation.pod_identity}
    on_them = (pod for pod in context.snapshot.pods.values() if pod.node in given_up and pod.role)
    return [pod for pod in on_them if pod.owner == names.id or (pod.role, pod.owner) in ours]
