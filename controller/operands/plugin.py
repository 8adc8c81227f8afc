"""The operand that offers a node's devices to pods. It runs in our DaemonSet, or a loader runs it for us."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from api import Json
from controller.drivers.revision import OperandSettings
from controller.node.facts import Stops
from controller.node.labels import NodeLabels, lineup_for
from controller.objects.context import PlanContext, memoized
from controller.objects.effects import Child, Effect
from controller.operands.daemon_set import LiveDaemonSet, OperandPod, node_affinity
from controller.operands.interface import Wanted
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod
from controller.snapshot.problem import Problem
from controller.snapshot.workload import Workload
from controller.stored.lineup import mode_of
from controller.stored.state import NodeState


class Delegation(NamedTuple):
    """What a loader that can run the plugin shows of that."""

    # It is set up to run a plugin, on some nodes or on none.
    is_set_up: bool = False
    # False while the loader cannot be read.
    is_known: bool = True
    # Its plugin pods, by node, and their role and owner.
    pods: Mapping[str, list[Pod]] = {}
    pod_identity: tuple[str, str] = ("", "")
    # They follow our run label, as ours do. Otherwise they come and go with the driver.
    follows_run_label: bool = False
    has_device_classes: bool = False
    # Why its pods cannot be made.
    refusal: Problem | None = None


class PluginOperand(ABC):
    role: str
    column: str
    # The resourceRegistration that it serves.
    mode: str
    # Set for a DRA plugin.
    dra_driver = ""
    # Its resources, or its DRA driver.
    offers: tuple[str, ...]
    stops, has_its_own_run_label = Stops.WITH_THE_PLUGIN, True

    def __init__(self, context: PlanContext) -> None:
        self.context = context
        self.live = LiveDaemonSet(context, self.role)

    @abstractmethod
    def plugin(self, settings: OperandSettings, health_port: int | None = None) -> OperandPod:
        """`health_port` is one that whoever runs it insists on probing."""

    @abstractmethod
    def support(self, *, delegated: bool) -> list[Json]:
        """Its account and rights. A loader runs it privileged."""

    @abstractmethod
    def is_consumer(self, workload: Workload, state: NodeState) -> bool: ...

    def device_filter(self, settings: OperandSettings) -> object:
        """The settings that say which devices it offers."""
        return None

    def device_classes(self, settings: OperandSettings) -> list[Json]:
        return []

    def runs_in(self, operands: str, settings: OperandSettings) -> bool:
        return mode_of(operands) == self.mode

    def may_run_on(self, node: Node) -> bool:
        return True

    def mark(self, settings: OperandSettings) -> str:
        return settings.config

    def part_of(self, settings: OperandSettings) -> str:
        return settings.hash_without("xpu", "operands")

    def pod_spec(self, settings: OperandSettings) -> Json:
        return {"containers": [self.plugin(settings).container]}

    def node_labels(self, node: Node, state: NodeState) -> NodeLabels:
        """The run label, if this plugin may run. Both modes share it, so the caller removes it if neither may."""
        is_open = mode_of(lineup_for(self.role, state, uses_the_device=False)) == self.mode
        return {self.context.names.plugin: self.mode} if is_open else {}

    def owners_to_stop(self, node: Node) -> list[str]:
        return [self.live.name]

    def was_running_on(self, node: Node) -> bool:
        """For a node with no stored state: by our label, or from before we had one."""
        adoptable = any(pod.adoptable for pod in self.live.pods.get(node.name, ()))
        return adoptable or node.labels.get(self.context.names.plugin) == self.mode

    def objects(self, wanted: Wanted) -> Iterator[Effect]:
        is_current = wanted.settings.mode == self.mode
        is_ours = self.mode in wanted.own_modes or (is_current and not wanted.settings.delegated)
        is_delegated = self.mode in wanted.delegated_modes or (is_current and wanted.settings.delegated)
        if not is_ours and not is_delegated and not self.live.pods:
            return
        # An outgoing plugin stays as it is until the last node has closed to it.
        known = (each for each in (wanted.settings, *wanted.earlier) if each.mode == self.mode)
        settings = next(known, None) or OperandSettings({"resourceRegistration": self.mode})
        needs = _needs(self.context, type(self), settings, is_delegated, with_classes=not wanted.loader_has_classes)
        yield from (Child(obj, frozen=not is_current) for obj in needs)
        if is_ours and (self.live.obj or not wanted.awaits_delegated_labels):
            is_frozen = self.live.awaits_labels or not (is_current or self.live.is_foreign)
            yield Child(_daemon_set(self.context, type(self), settings), frozen=is_frozen)


@memoized
def _needs(
    context: PlanContext, kind: type[PluginOperand], settings: OperandSettings, delegated: bool, *, with_classes: bool
) -> list[Json]:
    """A plugin's account, rights and DeviceClasses."""
    operand = kind(context)
    return [*operand.support(delegated=delegated), *(operand.device_classes(settings) if with_classes else ())]


@memoized
def _daemon_set(context: PlanContext, kind: type[PluginOperand], settings: OperandSettings) -> Json:
    operand, names = kind(context), context.names
    run_label = {
        "nodeSelector": {names.plugin: operand.mode},
        "affinity": node_affinity(names.delegated, "DoesNotExist"),
    }
    return operand.plugin(settings).daemon_set(context, settings, operand.part_of(settings), **run_label)
