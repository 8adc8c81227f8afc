"""Where a build Job runs. It takes secrets there, so nothing that one node says of itself may choose that node.

Say a node that has been broken into reports a kernel that no other runs. The image for that is absent, so a Job is
made with the signing key. With buildNodeSelector it runs where the admin has said. Without, it runs on another node.
"""

from api import Json
from controller.objects.context import PlanContext
from controller.snapshot.node import Node
from controller.snapshot.pod import CANNOT_START
from controller.snapshot.problem import Problem

_NAMED_NODES = 20


def pool(context: PlanContext, architecture: str) -> Json:
    """By default the policy's nodes, as under KMM."""
    selector = context.build_node_selector | {"kubernetes.io/os": "linux"}
    selector = selector if context.build_node_selector else context.policy.spec.selector
    of_its_kind = {"kubernetes.io/arch": architecture} if architecture else {}
    return {"nodeSelector": selector | of_its_kind, "tolerations": context.tolerations}


def _named(node: Node) -> Json:
    return {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}


def within_the_pool(
    context: PlanContext, nodes: list[Node], kernel: str, architecture: str
) -> tuple[Json, Problem | None]:
    """A pod's affinity, and why no node will do, if none will. `nodes` is the policy's."""
    alike = [node for node in nodes if node.architecture == architecture]
    asking = [node for node in alike if node.kernel == kernel]
    if selector := context.build_node_selector.items():
        # A Dockerfile may read the headers of its kernel from the node.
        near = [node for node in asking if selector <= node.labels.items()][:_NAMED_NODES]
        preferred = [{"weight": 100, "preference": _named(node)} for node in near]
        return _affinity(preferredDuringSchedulingIgnoredDuringExecution=preferred) if near else {}, None
    if len(asking or alike) != 1 or len(nodes) == 1:
        return {}, None
    (alone,) = asking or alike
    if others := [_named(node) for node in alike if node is not alone and node.up and not node.cordoned][:_NAMED_NODES]:
        return _affinity(requiredDuringSchedulingIgnoredDuringExecution={"nodeSelectorTerms": others}), None
    message = (
        f"Only {alone.name} reports kernel {kernel} on {architecture}, and no other node of that architecture can take "
        "the Job. Its secrets go there only if kernelModule.buildNodeSelector selects it."
    )
    return {}, Problem(CANNOT_START, message)


def _affinity(**terms: object) -> Json:
    return {"affinity": {"nodeAffinity": terms}}
