"""The operands that there are, and the questions that concern all of a policy's."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from api import kinds
from controller.drivers.revision import NO_OPERANDS, OperandSettings, Revision
from controller.node.labels import NodeLabels
from controller.objects.context import PlanContext
from controller.objects.effects import Effect, Error
from controller.operands import slices
from controller.operands.intel import adoption, gpus, integrations
from controller.operands.intel.device_plugin import DevicePlugin
from controller.operands.intel.dra import DRAPlugin
from controller.operands.intel.settings import settings_of
from controller.operands.intel.xpu_manager import XPUManager
from controller.operands.interface import Operand, Wanted
from controller.operands.own import settings as own_settings
from controller.operands.own import template
from controller.operands.own.operand import OwnOperand, lineup_labels
from controller.operands.plugin import PluginOperand
from controller.rollout.managed_node import FoundNode, ManagedNode
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.snapshot.sources import Sources
from controller.stored.lineup import lineup, mode_of
from controller.stored.state import NodeState

SOURCES = Sources(watches=(slices.WATCH,), recognisers=(template.recognise_pod, gpus.recognise_pod))
FORMER_FINALIZERS = adoption.FINALIZERS
former_owner = adoption.policy_of

_NO_DRA = Problem("DRANotAvailable", "Dynamic Resource Allocation (resource.k8s.io/v1) is not enabled in the cluster.")


class Asked(NamedTuple):
    """The operands that the spec asks for, as far as the cluster can give them."""

    settings: OperandSettings
    # Those with role: Driver.
    of_the_driver: OperandSettings
    errors: list[Effect]
    # Why the whole edit must wait, since a driver and its plugin may belong together.
    objection: Problem | None = None


class Operands:
    def __init__(self, context: PlanContext, known: Iterable[OperandSettings] = ()) -> None:
        """`known` is the settings of the policy's revisions, once they have been decided."""
        self._context, names = context, context.names
        self.plugins: dict[str, PluginOperand] = {each.mode: each(context) for each in (DevicePlugin, DRAPlugin)}
        self._monitor = XPUManager(context)
        self.labels = (names.plugin, names.monitor, names.delegated, names.own_plugins, names.own_others)
        versions = {settings.own: settings for settings in known if settings.own}
        entries = {key: {entry.name: entry for entry in settings.entries} for key, settings in versions.items()}
        # By the hash in a lineup. It has other policies' too, whose plugins may serve our driver.
        self.entries = context.snapshot.own_operands | entries
        self.all: list[Operand] = [*self.plugins.values(), self._monitor, *self._own(versions)]

    def _own(self, versions: Mapping[str, OperandSettings]) -> Iterable[OwnOperand]:
        """One for each DaemonSet, also for one that has outlived its revision."""
        found: dict[str, OwnOperand] = {}
        for own in sorted(self.entries, key=lambda own: own not in versions):
            for entry in self.entries[own].values():
                operand = OwnOperand(self._context, own, entry, versions.get(own))
                if own in versions or operand.live.obj:
                    found.setdefault(operand.live.name, operand).lineups.add(own)
        return found.values()

    def node_labels(self, node: Node, state: NodeState) -> NodeLabels:
        names = self._context.names
        found = lineup_labels(names, state) | {names.plugin: None, names.delegated: "true" if state.delegated else None}
        for operand in self.all:
            found |= operand.node_labels(node, state)
        return found

    @property
    def run_labels(self) -> list[str]:
        """The labels whose loss would stop a plugin."""
        names = self._context.names
        plugins = (each.entry for each in self.all if isinstance(each, OwnOperand) and each.entry.offers)
        return [names.plugin, names.own_plugins, *(names.operand_gate(each.version) for each in plugins)]

    def recover_lineup(self, node: Node) -> str:
        mode = next((mode for mode, plugin in self.plugins.items() if plugin.was_running_on(node)), "")
        return lineup(mode, node.labels.get(self._context.names.own_plugins, ""))

    @property
    def run_no_plugin(self) -> bool:
        return not any(plugin.live.obj for plugin in self.plugins.values())

    def asked(self, nodes: list[FoundNode], latest: Revision) -> Asked:
        """`latest` has what was asked before, which stays while the spec cannot be used."""
        context, before = self._context, latest.operands.as_undelegated()
        if context.policy.deleting:
            return Asked(NO_OPERANDS, NO_OPERANDS, [])
        for_gpus, errors = self._asked_for_gpus(nodes, own_settings.without_own(before))
        settings, of_the_driver = own_settings.with_own(context, for_gpus), own_settings.of_the_driver(context)
        objection = own_settings.objection(context, of_the_driver, latest.driver_operands, nodes)
        if objection := objection or own_settings.objection(context, settings, before, nodes):
            return Asked(before or for_gpus, of_the_driver, [*errors, Error(objection)], objection)
        return Asked(settings, of_the_driver, errors)

    def _asked_for_gpus(self, nodes: list[FoundNode], latest: OperandSettings) -> tuple[OperandSettings, list[Effect]]:
        context, errors = self._context, list[Effect]()
        if not (mode := context.policy.spec.resource_registration):
            return NO_OPERANDS, errors
        if self.plugins[mode].dra_driver and (problem := context.lacks(kinds.DEVICE_CLASS, _NO_DRA)):
            errors.append(Error(problem))
            # Where the plugin runs, a wrong answer from one API server must not drain the fleet.
            if not any(mode_of(found.state.operands) == mode for found in nodes):
                return latest if latest.mode != mode else NO_OPERANDS, errors
        settings, unusable = settings_of(context)
        if unusable:
            return latest or settings, [*errors, Error(unusable)]
        return settings, errors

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
