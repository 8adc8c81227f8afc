"""The label and annotation changes that carry a policy's planned states to its nodes."""

from controller.loaders.registry import Loaders
from controller.node.labels import NodeLabels
from controller.objects.context import PlanContext
from controller.operands.registry import Operands
from controller.snapshot.node import Node, NodeEdit
from controller.stored import state_format
from controller.stored.phases import Stopping, Unknown
from controller.stored.state import EMPTY, NodeState


class _Wanted:
    """The labels that follow from a state, in a form that is quick to hold against a node's."""

    def __init__(self, labels: NodeLabels) -> None:
        self.labels = labels
        self._present = {label: value for label, value in labels.items() if value is not None}.items()
        self._absent = [label for label, value in labels.items() if value is None]

    def are_on(self, node: Node) -> bool:
        return self._present <= node.labels.items() and node.labels.keys().isdisjoint(self._absent)


class NodeEditor:
    """A node's labels follow from its state, and both change in one write."""

    def __init__(self, context: PlanContext, loaders: Loaders, operands: Operands, *, keep_drivers: bool) -> None:
        self._names, self._loaders, self._operands = context.names, loaders, operands
        self._annotation = context.names.state
        self._others = [names.state for names in context.other_policies]
        self._left_in_place = {label for loader in loaders for label in loader.holding_labels if keep_drivers}
        self._known: dict[object, _Wanted] = {}

    def _wanted(self, node: Node, state: NodeState, before: NodeState) -> _Wanted:
        # A fleet has few states that differ in more than their times and boots, which no label shows.
        key = _shown(state) if before is state else (_shown(state), _shown(before))
        for other in self._others:
            key = key, _shown(node.states.get(other) or EMPTY)
        if (wanted := self._known.get(key)) is None:
            labels = {self._names.ready: "true" if state.driver.loaded else None}
            for loader in self._loaders:
                labels |= loader.node_labels(state, before)
            for operand in self._operands.all:
                labels |= operand.node_labels(node, state)
            wanted = self._known[key] = _Wanted(labels)
        return wanted

    def _drifted(self, node: Node, stored: NodeState, changes: NodeLabels) -> tuple[str, ...]:
        """Of the labels that are to change, those that the stored state already asked for."""
        if stored == EMPTY:
            return ()
        names, asked = self._names, self._wanted(node, stored, stored).labels.items()
        watched = (names.ready, names.load, names.kmm, names.kmm_version, names.plugin)
        return tuple(label for label in watched if label in changes and (label, changes[label]) in asked)

    def edit(self, node: Node, state: NodeState, further_labels: NodeLabels | None) -> NodeEdit | None:
        """None if the node is as it should be."""
        # None here is an annotation that is damaged, and so differs from every state.
        stored = node.states.get(self._annotation, EMPTY)
        wanted = self._wanted(node, state, stored or EMPTY)
        if (state is stored and not further_labels and wanted.are_on(node)) or isinstance(state.phase, Unknown):
            return None
        labels = wanted.labels | (further_labels or {})
        changes = {label: value for label, value in labels.items() if node.labels.get(label) != value}
        if self._left_in_place and state == EMPTY:
            changes = {label: value for label, value in changes.items() if label not in self._left_in_place}
        if not changes and state == stored:
            return None
        annotations = {} if state == stored else {self._annotation: state_format.encode(state)}
        return NodeEdit(changes, annotations, drifted=self._drifted(node, stored or EMPTY, changes))


def _shown(state: NodeState) -> object:
    driver, phase = state.driver, state.phase
    return (
        (driver.loader, driver.digest, driver.module, driver.version, driver.manual, driver.loaded),
        phase if isinstance(phase, Stopping) else type(phase),
        state.staged,
        state.operands,
    )
