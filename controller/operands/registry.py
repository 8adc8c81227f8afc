"""The operands that there are, and the questions that concern all of a policy's."""

from typing import NamedTuple

from api import kinds
from controller.objects.context import PlanContext
from controller.objects.effects import Effect, Error
from controller.operands.intel import adoption, gpus, integrations
from controller.operands.intel.device_plugin import DevicePlugin
from controller.operands.intel.dra import DRAPlugin
from controller.operands.intel.xpu_manager import XPUManager
from controller.operands.interface import Operand, Wanted
from controller.operands.plugin import Delegation, PluginOperand
from controller.rollout.managed_node import FoundNode, ManagedNode
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem

SOURCES = gpus.SOURCES
FORMER_FINALIZERS = adoption.FINALIZERS
former_owner = adoption.policy_of

_NO_DRA = Problem("DRANotAvailable", "Dynamic Resource Allocation (resource.k8s.io/v1) is not enabled in the cluster.")


class OperandPlan(NamedTuple):
    effects: list[Effect]
    # Pods ready and desired, by the field in status.
    counts: dict[str, tuple[int, int]]
    # The roles with fewer pods ready than there are nodes open to them.
    pending: list[str]
    plugins: dict[str, PluginOperand]
    delegation: Delegation
    # The plugin that a loader may start now.
    delegated_plugin: PluginOperand | None

    def plugin_is_serving(self, node: Node, mode: str) -> bool:
        return self.plugins[mode].is_serving(node) or any(pod.ready for pod in self.delegation.pods.get(node.name, ()))


class Operands:
    def __init__(self, context: PlanContext) -> None:
        self._context = context
        self.plugins: dict[str, PluginOperand] = {each.mode: each(context) for each in (DevicePlugin, DRAPlugin)}
        self.all: list[Operand] = [*self.plugins.values(), XPUManager(context)]

    def recover_mode(self, node: Node) -> str:
        return next((mode for mode, plugin in self.plugins.items() if plugin.was_running_on(node)), "")

    def usable_mode(self, nodes: list[FoundNode]) -> tuple[str, list[Effect]]:
        """The policy's resourceRegistration, unless the cluster cannot serve it."""
        policy = self._context.policy
        mode = "" if policy.deleting else policy.spec.resource_registration or ""
        needs_dra = bool(mode and self.plugins[mode].dra_driver)
        if not needs_dra or not (problem := self._context.lacks(kinds.DEVICE_CLASS, _NO_DRA)):
            return mode, []
        # Where the plugin runs, a wrong answer from one API server must not drain the fleet.
        return mode if any(found.state.operands == mode for found in nodes) else "", [Error(problem)]

    def plan(self, nodes: list[ManagedNode], mode: str, delegation: Delegation) -> OperandPlan:
        gate, mode = self._context.names.plugin, delegation.mode or mode
        open_modes = {each.state.operands for each in nodes} | {each.node.labels.get(gate, "") for each in nodes}
        wanted = Wanted(mode, frozenset(open_modes), bool(delegation.mode), delegation.is_running)
        effects = [effect for operand in self.all for effect in operand.objects(wanted)]
        effects += integrations.objects(self._context, mode, nodes)

        running = [operand for operand in self.all if operand.runs_in(mode)]
        counts = {operand.column: self._counts(operand, delegation) for operand in running}
        expected = sum(managed.state.operands == mode and managed.node.up for managed in nodes) if running else 0
        pending = [operand.role for operand in running if counts[operand.column][0] < expected]
        # Never both at once: each side starts its plugin only when the other's pods are gone.
        ours_are_gone = not any(plugin.live.obj or plugin.live.pods for plugin in self.plugins.values())
        delegated = self.plugins.get(delegation.mode) if ours_are_gone else None
        return OperandPlan(effects, counts, pending, self.plugins, delegation, delegated)

    def _counts(self, operand: Operand, delegation: Delegation) -> tuple[int, int]:
        if operand is self.plugins.get(delegation.mode):
            return delegation.counts
        live = self._context.snapshot.get(kinds.DAEMON_SET, self._context.names.child(operand.role)) or {}
        status = live.get("status", {})
        return status.get("numberReady", 0), status.get("desiredNumberScheduled", 0)
