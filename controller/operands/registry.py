"""The operands that there are, and the questions that concern all of a policy's."""

from collections.abc import Iterable
from typing import NamedTuple

from api import kinds
from controller.drivers.revision import NO_OPERANDS, OperandSettings
from controller.objects.context import PlanContext
from controller.objects.effects import Effect, Error
from controller.operands.intel import adoption, gpus, integrations
from controller.operands.intel.device_plugin import DevicePlugin
from controller.operands.intel.dra import DRAPlugin
from controller.operands.intel.settings import settings_of
from controller.operands.intel.xpu_manager import XPUManager
from controller.operands.interface import Operand, Wanted
from controller.operands.plugin import PluginOperand
from controller.rollout.managed_node import FoundNode, ManagedNode
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem

SOURCES = gpus.SOURCES
FORMER_FINALIZERS = adoption.FINALIZERS
former_owner = adoption.policy_of

_NO_DRA = Problem("DRANotAvailable", "Dynamic Resource Allocation (resource.k8s.io/v1) is not enabled in the cluster.")


class Asked(NamedTuple):
    """The operands that the spec asks for, as far as the cluster can give them."""

    settings: OperandSettings
    errors: list[Effect]


class Operands:
    def __init__(self, context: PlanContext) -> None:
        self._context = context
        self.plugins: dict[str, PluginOperand] = {each.mode: each(context) for each in (DevicePlugin, DRAPlugin)}
        self._monitor = XPUManager(context)
        self.labels = (context.names.plugin, context.names.monitor, context.names.delegated)
        self.all: list[Operand] = [*self.plugins.values(), self._monitor]

    def recover_mode(self, node: Node) -> str:
        return next((mode for mode, plugin in self.plugins.items() if plugin.was_running_on(node)), "")

    @property
    def run_no_plugin(self) -> bool:
        return not any(plugin.live.obj for plugin in self.plugins.values())

    def asked(self, nodes: list[FoundNode], latest: OperandSettings) -> Asked:
        """`latest` is what was asked before, which stays while the spec cannot be used."""
        context, errors = self._context, list[Effect]()
        mode = "" if context.policy.deleting else context.policy.spec.resource_registration
        if not mode:
            return Asked(NO_OPERANDS, errors)
        if self.plugins[mode].dra_driver and (problem := context.lacks(kinds.DEVICE_CLASS, _NO_DRA)):
            errors.append(Error(problem))
            # Where the plugin runs, a wrong answer from one API server must not drain the fleet.
            if not any(found.state.operands == mode for found in nodes):
                return Asked(latest if latest.mode != mode else NO_OPERANDS, errors)
        settings, unusable = settings_of(context)
        if unusable:
            return Asked(latest or settings, [*errors, Error(unusable)])
        return Asked(settings, errors)

    def run_as(self, settings: OperandSettings) -> bool:
        """Whether the pods that are there from before we marked them can be taken to have these settings."""
        plugin = self.plugins.get(settings.mode)
        if plugin and plugin.live.runs_otherwise_than(plugin.plugin(settings)):
            return False
        monitor = self._monitor
        return not (
            monitor.runs_in(settings.mode, settings) and monitor.live.runs_otherwise_than(monitor.pod(settings))
        )

    def objects(self, wanted: Wanted, nodes: Iterable[ManagedNode]) -> list[Effect]:
        effects = [effect for operand in self.all for effect in operand.objects(wanted)]
        return [*effects, *integrations.objects(self._context, wanted.settings.mode, nodes)]
