"""One version of one of spec.operands that is no part of the driver.

Each version has a DaemonSet and a run label of its own, whichever lineups it is in. So it restarts only for its own
change, and a node that loses its pod gets back the very one that it had.
"""

from collections.abc import Iterator

from api import Json, kinds, labels
from controller.drivers.revision import OperandSettings
from controller.node.facts import Stops
from controller.node.labels import NodeLabels, device_is_usable, lineup_for
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect
from controller.operands.daemon_set import LiveDaemonSet
from controller.operands.interface import Wanted
from controller.operands.own import config_maps, daemon_sets, template
from controller.operands.own.placement import is_placed
from controller.snapshot.node import Node
from controller.snapshot.workload import Workload
from controller.stored.lineup import Entry, description, own_of
from controller.stored.state import NodeState


def lineup_labels(names: labels.Names, state: NodeState) -> NodeLabels:
    """The labels that name the node's lineup, should its state be lost. Format 2's DaemonSets also select on them."""
    own = own_of(state.operands) or None
    return {names.own_plugins: own, names.own_others: own if device_is_usable(state) else None}


def may_run_on(entry: Entry, names: labels.Names, node: Node) -> bool:
    run_labels = names.own_plugins, names.own_others, names.operand_gate(entry.version), names.driver_operands
    return is_placed(entry.template.get("spec") or {}, node, but_for=(*run_labels, names.ready))


def from_format_2(context: PlanContext, own: str, entry: Entry) -> Entry | None:
    """The entry as it runs, if format 2 made its DaemonSet. That was one for each lineup, and has no version.

    It mounted the admin's own ConfigMaps, and is taken to have been tried with what those first showed us.
    """
    live = context.snapshot.get(kinds.DAEMON_SET, daemon_sets.name_of(context.names, entry.name, own))
    if not (described := live and description(live)):
        return None
    found = described[1].config_maps or config_maps.hashes(context.snapshot, entry.template)
    return entry._replace(config_maps=found, version="")


class OwnOperand:
    def __init__(self, context: PlanContext, own: str, entry: Entry, settings: OperandSettings | None) -> None:
        """`own` is one of the lineups that it is in. With no `settings`, its DaemonSet is all that is left of it."""
        self._context, self._names, self._settings = context, context.names, settings
        self.entry = entry = from_format_2(context, own, entry) or entry
        self.lineups, self._mark, self.has_its_own_run_label = {own}, entry.version or own, bool(entry.version)
        self.role = self.column = template.role_of(entry.name)
        # An exporter may hold a device or a claim.
        self.stops = Stops.WITH_THE_PLUGIN if entry.offers else Stops.BEFORE_THE_PLUGIN
        name = daemon_sets.name_of(self._names, entry.name, self._mark)
        self.live = LiveDaemonSet(context, self.role, name, owner=self._names.id)

    def runs_in(self, operands: str, settings: OperandSettings) -> bool:
        return own_of(operands) in self.lineups

    def may_run_on(self, node: Node) -> bool:
        return may_run_on(self.entry, self._names, node)

    def mark(self, settings: OperandSettings) -> str:
        return self._mark

    def part_of(self, settings: OperandSettings) -> str:
        return ""

    def pod_spec(self, settings: OperandSettings) -> Json:
        return self.entry.template.get("spec") or {}

    def node_labels(self, node: Node, state: NodeState) -> NodeLabels:
        is_open = own_of(lineup_for(self.role, state, uses_the_device=not self.entry.offers)) in self.lineups
        return {self._names.operand_gate(self._mark): "true" if is_open else None} if self.has_its_own_run_label else {}

    def owners_to_stop(self, node: Node) -> list[str]:
        return [self._names.id]

    def is_consumer(self, workload: Workload, state: NodeState) -> bool:
        is_the_nodes = own_of(state.operands or state.stopped_operands) in self.lineups
        return is_the_nodes and workload.uses_any(self.entry.offers) and not workload.drives_changes

    def objects(self, wanted: Wanted) -> Iterator[Effect]:
        if lineups := sorted(self.lineups & wanted.own):
            child = Child(self.daemon_set(lineups)) if self._settings else Child(self.live.obj, frozen=True)
            yield from daemon_sets.with_its_needs(self._context, child, self.entry)
        elif self._settings and not self._context.policy.deleting:
            # For an undo.
            yield from config_maps.copies(self._context, self.entry.config_maps)

    def daemon_set(self, lineups: list[str]) -> Json:
        assert self._settings
        names, entry = self._names, self.entry
        shared_run_label = {names.own_plugins if entry.offers else names.own_others: self._mark}
        run_label = {names.operand_gate(self._mark): "true"} if self.has_its_own_run_label else shared_run_label
        return daemon_sets.build(
            self._context, entry, self._mark, run_label, self._settings.fields.get("pullSecret"), lineups
        )
