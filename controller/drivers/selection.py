"""Which nodes a policy takes on, and who keeps a node that two policies want."""

from api import labels
from api.v1alpha1.kernel_module import canonical
from api.v1alpha1.spec import Spec
from controller.snapshot.node import Node
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.state import EMPTY, State

# What Kubernetes itself tolerates for every DaemonSet, and our own.
_HARMLESS_TAINTS = ("node.kubernetes.io/", labels.UPGRADING_TAINT, labels.STARTUP_TAINT)
_GPU = "the GPU plugin"


def untolerated(spec: Spec, node: Node) -> Problem | None:
    for taint in node.taints:
        if taint.effect == "PreferNoSchedule" or taint.key.startswith(_HARMLESS_TAINTS):
            continue
        if not any(toleration.tolerates(*taint[:3]) for toleration in spec.tolerations):
            return Problem("TaintNotTolerated", f"spec.tolerations does not cover {taint.key}:{taint.effect}.")
    return None


def _wants(spec: Spec) -> set[str]:
    module = spec.kernel_module
    modules = [module.module_name, *module.modules_loading_order] if module else []
    return {f"module {canonical(name)}" for name in modules} | ({_GPU} if spec.resource_registration else set())


def _holds(state: State) -> set[str]:
    return ({f"module {canonical(state.module)}"} if state.loader else set()) | ({_GPU} if state.plugin else set())


class Rivals:
    """The policy that holds a thing on a node keeps it. Where none does, the oldest that wants it gets it."""

    def __init__(self, policy: Policy, oldest_first: list[Policy], namespace: str) -> None:
        self._wants = _wants(policy.spec)
        position = oldest_first.index(policy)
        self._others = [
            (other, labels.Names(other.name, namespace).state, other.spec.selector, _wants(other.spec), at < position)
            for at, other in enumerate(oldest_first)
            if at != position
        ]

    def conflict(self, node: Node, state: State) -> Problem | None:
        for other, annotation, selector, wants, older in self._others:
            theirs = node.states.get(annotation) or EMPTY
            taken = _holds(theirs) | (wants - {_GPU} if theirs.loader and not state.loader else set())
            if older and not other.deleting and selector.items() <= node.labels.items():
                taken |= set() if untolerated(other.spec, node) else wants
            if contested := (self._wants - _holds(state)) & taken:
                return Problem("Conflict", f"Policy {other.name} has {min(contested)} on these nodes.")
        return None
