"""Which nodes a policy takes on, and who keeps a node that two policies want."""

from typing import NamedTuple

from api import labels
from api.v1alpha1.kernel_module import canonical
from api.v1alpha1.spec import Spec
from controller.snapshot.node import Node
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.stored.state import NodeState

# What Kubernetes itself tolerates for every DaemonSet, and our own.
_HARMLESS_TAINTS = ("node.kubernetes.io/", labels.UPGRADING_TAINT, labels.STARTUP_TAINT)
_PLUGIN = "the GPU plugin"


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
    return {f"module {canonical(name)}" for name in modules} | ({_PLUGIN} if spec.resource_registration else set())


def _holds(state: NodeState) -> set[str]:
    module = {f"module {canonical(state.driver.module)}"} if state.driver else set()
    return module | ({_PLUGIN} if state.operands else set())


class _Other(NamedTuple):
    policy: Policy
    names: labels.Names
    selector: dict[str, str]
    wants: set[str]
    is_older: bool

    def takes(self, node: Node, ours: NodeState) -> set[str]:
        theirs = node.state(self.names)
        taken = _holds(theirs)
        if theirs.driver and not ours.driver:
            # A state names only the first module of a chain.
            taken |= self.wants - {_PLUGIN}
        if self.is_older and self._takes_on(node):
            taken |= self.wants
        return taken

    def _takes_on(self, node: Node) -> bool:
        selects = self.selector.items() <= node.labels.items()
        return selects and not self.policy.deleting and not untolerated(self.policy.spec, node)


class Conflicts:
    """The policy that has a module or the plugin on a node keeps it. Where none has, the oldest that wants it wins."""

    def __init__(self, policy: Policy, oldest_first: list[Policy], namespace: str) -> None:
        self._wants = _wants(policy.spec)
        position = oldest_first.index(policy)
        self._others = [
            _Other(other, labels.Names(other.name, namespace), other.spec.selector, _wants(other.spec), at < position)
            for at, other in enumerate(oldest_first)
            if at != position
        ]

    def on(self, node: Node, state: NodeState) -> Problem | None:
        for other in self._others:
            if contested := (self._wants - _holds(state)) & other.takes(node, state):
                return Problem("Conflict", f"Policy {other.policy.name} has {min(contested)} on these nodes.")
        return None
