"""The label and annotation changes that carry a policy's planned states to its nodes."""

from controller.loaders.registry import Loaders
from controller.node.labels import NodeLabels
from controller.objects.context import PlanContext
from controller.operands.registry import Operands
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.node import Node, NodeEdit
from controller.stored import state_format
from controller.stored.phases import Unknown
from controller.stored.state import EMPTY, NodeState


class NodeEditor:
    """A node's labels follow from its state, and both change in one write."""

    def __init__(self, context: PlanContext, loaders: Loaders, operands: Operands, *, keep_drivers: bool) -> None:
        self._names, self._loaders, self._operands = context.names, loaders, operands
        self._others = [names.state for names in context.other_policies]
        self._left_in_place = {label for loader in loaders for label in loader.holding_labels if keep_drivers}
        self._known: dict[object, NodeLabels] = {}

    def _labels(self, node: Node, state: NodeState, before: NodeState) -> NodeLabels:
        # A fleet has few states that differ in more than their times and boots, which no label shows.
        key = _shown(state), _shown(before), *[_shown(node.states.get(other) or EMPTY) for other in self._others]
        if (wanted := self._known.get(key)) is None:
            wanted = {self._names.ready: "true" if state.driver.loaded else None}
            for loader in self._loaders:
                wanted |= loader.node_labels(state, before)
            for operand in self._operands.all:
                wanted |= operand.node_labels(node, state)
            self._known[key] = wanted
        return wanted

    def _drifted(self, node: Node, stored: NodeState, changes: NodeLabels) -> tuple[str, ...]:
        """Of the labels that are to change, those that the stored state already asked for."""
        if stored == EMPTY:
            return ()
        names, asked = self._names, self._labels(node, stored, stored)
        watched = (names.ready, names.load, names.kmm, names.kmm_version, names.plugin)
        return tuple(
            label for label in watched if label in changes and label in asked and changes[label] == asked[label]
        )

    def edit(self, managed: ManagedNode, further_labels: NodeLabels) -> NodeEdit | None:
        """None if the node is as it should be."""
        node, state = managed.node, state_format.as_stored(managed.state)
        if isinstance(state.phase, Unknown):
            return None
        # None here is an annotation that is damaged, and so differs from every state.
        stored = node.states.get(self._names.state, EMPTY)
        wanted = self._labels(node, state, stored or EMPTY)
        if further_labels:
            wanted = wanted | further_labels
        changes = {label: value for label, value in wanted.items() if node.labels.get(label) != value}
        if self._left_in_place and state == EMPTY:
            changes = {label: value for label, value in changes.items() if label not in self._left_in_place}
        if not changes and state == stored:
            return None
        annotations = {} if state == stored else {self._names.state: state_format.encode(state)}
        return NodeEdit(changes, annotations, drifted=self._drifted(node, stored or EMPTY, changes))


def _shown(state: NodeState) -> object:
    driver = state.driver
    identity = driver.loader, driver.digest, driver.module, driver.version, driver.manual
    return identity, driver.loaded, state.phase, state.staged, state.operands
