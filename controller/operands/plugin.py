"""The operand that offers a node's devices to pods. It runs in our DaemonSet, or a loader runs it for us."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from api import Json
from controller.node.facts import Stops
from controller.node.labels import NodeLabels
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect
from controller.operands.daemon_set import LiveDaemonSet, OperandPod
from controller.operands.interface import Wanted
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod
from controller.snapshot.workload import Workload
from controller.stored.state import NodeState


class Delegation(NamedTuple):
    """What a loader that can run the plugin says of that."""

    # The mode whose plugin it is to run, if any.
    mode: str = ""
    is_running: bool = False
    # Its plugin pods: ready and desired, and by node.
    counts: tuple[int, int] = (0, 0)
    pods: dict[str, list[Pod]] = {}  # noqa: RUF012 (never changed)


class PluginOperand(ABC):
    role: str
    column: str
    # The resourceRegistration that it serves.
    mode: str
    # Set for a DRA plugin.
    dra_driver = ""
    stops = Stops.WITH_THE_PLUGIN
    outlives_consumers = False

    def __init__(self, context: PlanContext) -> None:
        self.context = context
        self.live = LiveDaemonSet(context, self.role, context.names.plugin)

    @abstractmethod
    def plugin(self, health_port: int | None = None) -> OperandPod:
        """`health_port` is one that whoever runs it insists on probing."""

    @abstractmethod
    def support(self, *, delegated: bool) -> list[Json]:
        """The other objects that it needs. A loader runs it privileged, and makes its DeviceClasses itself."""

    @abstractmethod
    def is_consumer(self, workload: Workload, state: NodeState) -> bool: ...

    def device_classes(self) -> dict[str, list[Json]]:
        """Selectors, by the name of the class."""
        return {}

    def runs_in(self, mode: str) -> bool:
        return mode == self.mode

    def node_labels(self, node: Node, state: NodeState) -> NodeLabels:
        return {self.context.names.plugin: state.operands or None}

    def owners_to_stop(self, node: Node) -> list[str]:
        return [self.live.name]

    def is_serving(self, node: Node) -> bool:
        return self.live.is_ready_on(node)

    def was_running_on(self, node: Node) -> bool:
        """For a node with no stored state: by our label, or from before we had one."""
        adoptable = any(pod.adoptable for pod in self.live.pods.get(node.name, ()))
        return adoptable or node.labels.get(self.context.names.plugin) == self.mode

    def objects(self, wanted: Wanted) -> Iterator[Effect]:
        has_nodes = self.mode == wanted.mode or self.mode in wanted.open_modes
        if not has_nodes and not self.live.pods:
            return
        # An outgoing plugin stays as it is until the last node has closed to it.
        outgoing = self.mode != wanted.mode
        delegated = wanted.delegated or wanted.loader_runs_plugin
        yield from (Child(obj, frozen=outgoing) for obj in self.support(delegated=delegated))
        if has_nodes and not delegated:
            daemon_set = self.plugin().daemon_set(self.context, {self.context.names.plugin: self.mode})
            yield Child(daemon_set, frozen=self.live.awaits_labels or (outgoing and not self.live.is_ungated))
