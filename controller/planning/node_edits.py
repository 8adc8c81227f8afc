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
    """The labels that follow from a state, in a form that is quick to compare with a node's."""

    def __init__(self, labels: NodeLabels) -> None:
        self.labels = labels
        self._present = {label: value for label, value in labels.items() if value is not None}.items()
        self._absent = {label for label, value in labels.items() if value is None}

    def are_on(self, node: Node) -> bool:
        return self._present <= node.labels.items() and node.labels.keys().isdisjoint(self._absent)


class NodeEditor:
    """Turns planned states into node edits. A node's labels follow from its state, and both change in one write."""

    def __init__(self, context: PlanContext, loaders: Loaders, operands: Operands, *, keep_drivers: bool) -> None:
        self._names, self._loaders, self._operands = context.names, loaders, operands
        self._annotation = context.names.state
        self._others = [names.state for names in context.other_policies]
        self._left_in_place = {label for loader in loaders for label in loader.holding_labels if keep_drivers}
        self._left_in_place |= {context.names.driver_operands} if keep_drivers else set()
        self._known: dict[object, _Wanted] = {}

    def _wanted(self, node: Node, state: NodeState, before: NodeState) -> _Wanted:
        # A fleet has few states that differ in more than their times and boots, which no label shows.
        key = _shown(state) if before is state else (_shown(state), _shown(before))
        for other in self._others:
            key = key, _shown(node.states.get(other) or EMPTY)
        if (wanted := self._known.get(key)) is None:
            labels = {self._names.ready: "true" if state.driver.is_ready else None}
            if state.driver or before.driver:
                # On any other node it can only be that of a driver which a deleted policy has left running.
                labels[self._names.driver_operands] = state.driver.digest if state.driver.runs_operands else None
            if not state.driver.ever_loaded:
                # The reload that the admin asked for has begun, or there is nothing to reload.
                labels[self._names.reload] = None
            for loader in self._loaders:
                labels |= loader.node_labels(state, before)
            labels |= self._operands.node_labels(node, state)
            wanted = self._known[key] = _Wanted(labels)
        return wanted

    def _drifted(self, node: Node, stored: NodeState, changes: NodeLabels) -> tuple[str, ...]:
        """The labels that someone else has changed.

        They must change now, though the stored state already asked for that.
        """
        if stored == EMPTY:
            return ()
        names, asked = self._names, self._wanted(node, stored, stored).labels.items()
        run_labels = *self._operands.run_labels, names.driver_operands
        watched = (names.ready, *(label for loader in self._loaders for label in loader.own_labels), *run_labels)
        return tuple(label for label in watched if label in changes and (label, changes[label]) in asked)

    def edit(self, node: Node, state: NodeState, further_labels: NodeLabels | None) -> NodeEdit | None:
        """The edit that stores the state on the node, with its labels. None if the node is as it should be."""
        stored = node.state(self._names)
        wanted = self._wanted(node, state, stored)
        is_stored = state is stored and (stored is not EMPTY or self._annotation not in node.states)
        if is_stored and not further_labels and wanted.are_on(node):
            return None
        if isinstance(state.phase, Unknown):
            # All stays as the other release left it, but for a ready label that is no longer true.
            is_untrue = stored.driver.loaded and not state.driver.loaded and self._names.ready in node.labels
            return NodeEdit({self._names.ready: None}) if is_untrue else None
        labels = wanted.labels | (further_labels or {})
        changes = {label: value for label, value in labels.items() if node.labels.get(label) != value}
        if self._left_in_place and state == EMPTY:
            changes = {label: value for label, value in changes.items() if label not in self._left_in_place}
        is_damaged = self._annotation in node.states and stored is EMPTY
        annotations = {self._annotation: state_format.encode(state)} if state != stored or is_damaged else {}
        if not changes and not annotations:
            return None
        had_place, has_place = stored.holds_a_place, state.holds_a_place
        # A node forgets its failure only after the ledger, which must remember it, has been stored.
        forgets_failure = stored.failure is not None and state.failure is None
        starts_afresh = state.change is not None and (stored.change is None or forgets_failure)
        return NodeEdit(
            changes,
            annotations,
            drifted=self._drifted(node, stored, changes),
            takes_budget=(has_place and not had_place) or starts_afresh,
            frees_budget=had_place and not has_place,
        )


def _shown(state: NodeState) -> object:
    """All of a state that labels depend on, as a key for caching them. A field that steers a label must be in it."""
    driver, phase = state.driver, state.phase
    return (
        (driver.loader, driver.digest, driver.module, driver.version, driver.manual, driver.loaded),
        (
            driver.ever_loaded,
            driver.noted,
            driver.inserted,
            driver.standby,
            driver.has_firmware,
            driver.set_up,
            driver.runs_operands,
            state.change and (state.change.previous.loader, state.change.previous.has_firmware),
        ),
        phase if isinstance(phase, Stopping) else type(phase),
        state.staged,
        state.operands or (state.staying and state.stopped_operands),
        bool(state.operands),
        state.delegated,
    )
