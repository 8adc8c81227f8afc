"""Narrows the selector of a Module that is being taken over by a label of ours, so that it can let go of one node.

KMM watches Nodes and Modules apart, and unloads a node whose label it sees later than the selector. So:

    label its nodes -> mark the Module -> pause -> narrow its selector
    widen its selector -> pause -> unmark it -> remove the labels
"""

from collections.abc import Iterator

from api import Json, kinds, labels
from controller.loaders.kmm.foreign import ForeignModules
from controller.loaders.kmm.module_plan import KMM_CACHE_SECONDS
from controller.loaders.kmm.modules import Module
from controller.node.labels import driver_is_assigned
from controller.objects.effects import Effect, Patch
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.state import FOREIGN, NodeState

AWAITS_NARROWING = Problem("AwaitingHandover", "It waits until the Module that is being taken over does not select it.")
# KMM would unload as soon as we tainted a node for its drain. It stays afterwards, since taking it away could unload.
_TOLERATION = {"key": labels.UPGRADING_TAINT, "operator": "Exists"}


def _has_label(node: Node, key: str) -> bool:
    return key in node.labels


def _has_our_driver(state: NodeState) -> bool:
    return state.driver.loader not in ("", FOREIGN)


def _is_to_get_our_driver(managed: ManagedNode) -> bool:
    revision, target = managed.facts.revision, managed.facts.revision.target(managed.node)
    if not managed.selected or managed.obstacle not in (None, AWAITS_NARROWING):
        return False
    return target is not None and target.loader != FOREIGN and not revision.halted and not managed.state.quarantined


class Narrowing:
    def __init__(self, modules: ForeignModules) -> None:
        self._modules, self._context, self._label = modules, modules.context, modules.context.names.old

    @property
    def pending(self) -> list[Module]:
        """The Modules to take over that are not narrowed yet.

        They would unload a node that we tainted, or keep one that we took.
        """
        modules = self._modules.to_take_over
        return [each for each in modules if self._label not in each.selector or not each.tolerates_our_taint]

    @property
    def is_undone(self) -> bool:
        return not self._modules.marked or self._leaves_all_as_it_is

    @property
    def _leaves_all_as_it_is(self) -> bool:
        """Whether the policy is being deleted with keep-drivers.

        The old Module then stays narrowed, so that it does not load over the drivers that are left behind.
        """
        policy = self._context.policy
        return policy.deleting and policy.is_on(labels.KEEP_DRIVERS)

    def label_changes(self, nodes: list[ManagedNode]) -> dict[str, str | None]:
        """The new value of our label on each node of the cluster where it must change. None removes it."""
        if self._leaves_all_as_it_is:
            return {}
        selectors = [each.own_selector.items() for each in (*self._modules.to_take_over, *self._modules.marked)]
        snapshot = self._context.snapshot
        if not selectors:
            labelled = snapshot.nodes_where(_has_label, self._label) if self._modules.is_readable else ()
            return {node.name: None for node in labelled}
        by_name, changes = {managed.node.name: managed for managed in nodes}, {}
        for node in snapshot.nodes.values():
            is_selected = any(selector <= node.labels.items() for selector in selectors)
            stays = is_selected and self._stays_with_the_module(node, by_name.get(node.name))
            if node.labels.get(self._label) != (wanted := "true" if stays else None):
                changes[node.name] = wanted
        return changes

    def _stays_with_the_module(self, node: Node, managed: ManagedNode | None) -> bool:
        """Whether the node keeps the label, and so the old Module.

        One that has the old driver loses it only in its own change.
        """
        if managed is None:
            return True
        state = managed.state
        if state.driver.loader == FOREIGN:
            return driver_is_assigned(state)
        if any(found.wanted for found in self._modules.on(node).values()):
            return True
        return not (state.driver or state.change or _is_to_get_our_driver(managed))

    def patches(self, nodes: list[ManagedNode]) -> Iterator[Effect]:
        if self._leaves_all_as_it_is:
            return
        if self.pending and self._has_labelled_all(nodes):
            yield from filter(None, map(self._narrow, self.pending))
        for module in self._modules.marked:
            if module not in self._modules.to_take_over and not self._has_lost_nodes(module, nodes):
                yield from filter(None, [self._widen(module)])

    def _has_labelled_all(self, nodes: list[ManagedNode]) -> bool:
        return "true" not in self.label_changes(nodes).values()

    def _has_lost_nodes(self, module: Module, nodes: list[ManagedNode]) -> bool:
        """Whether any node that the Module would select again has our driver, or is in a change."""
        selector = module.own_selector.items()
        ours = (
            each for each in nodes if _has_our_driver(each.state) or _has_our_driver(each.found) or each.state.change
        )
        return any(selector <= managed.node.labels.items() for managed in ours)

    def _narrow(self, module: Module) -> Patch | None:
        if self._label not in module.marks or not module.tolerates_our_taint:
            tolerations = module.tolerations + ([] if module.tolerates_our_taint else [_TOLERATION])
            return _patch(module, {self._label: self._context.policy.name}, {"tolerations": tolerations})
        if self._label not in module.selector and self._has_been_seen(module):
            return _patch(module, {}, {"selector": {self._label: "true"}})
        return None

    def _widen(self, module: Module) -> Patch | None:
        if self._label in module.selector:
            return _patch(module, {}, {"selector": {self._label: None}})
        return _patch(module, {self._label: None}, {}) if self._has_been_seen(module) else None

    def _has_been_seen(self, module: Module) -> bool:
        return self._context.clock.passed(module.changed + KMM_CACHE_SECONDS)


def _patch(module: Module, annotations: Json, spec: Json) -> Patch:
    body = {"metadata": {"uid": module.uid, "annotations": annotations}, "spec": spec}
    return Patch(kinds.MODULE, module.namespace, module.name, body)
