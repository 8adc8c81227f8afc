"""One version of one of spec.operands.

Each version has a DaemonSet of its own, so a node that loses its pod gets back the very one that it had.
"""

from collections.abc import Iterator
from functools import cached_property

from api import Json, kinds, labels
from controller.drivers.revision import OperandSettings
from controller.node.facts import Stops
from controller.node.labels import NodeLabels, device_is_usable
from controller.objects.accounts import account_objects
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect
from controller.operands.daemon_set import LiveDaemonSet
from controller.operands.interface import Wanted
from controller.operands.own import template
from controller.operands.own.placement import is_placed
from controller.snapshot.node import Node
from controller.snapshot.workload import Workload
from controller.stored.lineup import Entry, describe, own_of
from controller.stored.state import NodeState

# With the longest policy name, this leaves room for the hash in the names of the DaemonSet's revisions.
_NAME_LENGTH = 30


def gates(names: labels.Names, state: NodeState) -> NodeLabels:
    """Two labels serve all of a policy's operands, so that their names need not fit into a label's."""
    own = own_of(state.operands) or None
    return {names.own_plugins: own, names.own_others: own if device_is_usable(state) else None}


def may_run_on(entry: Entry, names: labels.Names, node: Node) -> bool:
    return is_placed(entry.template.get("spec") or {}, node, but_for=(names.own_plugins, names.own_others, names.ready))


class OwnOperand:
    def __init__(self, context: PlanContext, own: str, entry: Entry, settings: OperandSettings | None) -> None:
        """With no `settings`, its DaemonSet is all that is left of it."""
        self._context, self._names, self._settings = context, context.names, settings
        self.own, self.entry = own, entry
        self.role = self.column = template.role_of(entry.name)
        # An exporter may hold a device or a claim.
        self.stops = Stops.WITH_THE_PLUGIN if entry.offers else Stops.BEFORE_THE_PLUGIN
        name = f"{entry.name[:_NAME_LENGTH].rstrip('-')}-{labels.short_hash(f'{own}/{entry.name}')}"
        self.live = LiveDaemonSet(context, self.role, self._names.child(name), owner=self._names.id)

    def runs_in(self, operands: str, settings: OperandSettings) -> bool:
        return own_of(operands) == self.own

    def may_run_on(self, node: Node) -> bool:
        return may_run_on(self.entry, self._names, node)

    def mark(self, settings: OperandSettings) -> str:
        return self.own

    def node_labels(self, node: Node, state: NodeState) -> NodeLabels:
        return gates(self._names, state)

    def owners_to_stop(self, node: Node) -> list[str]:
        return [self._names.id]

    def is_consumer(self, workload: Workload, state: NodeState) -> bool:
        is_the_nodes = own_of(state.operands or state.stopped_operands) == self.own
        return is_the_nodes and workload.uses_any(self.entry.offers) and not workload.drives_changes

    def objects(self, wanted: Wanted) -> Iterator[Effect]:
        if self.own not in wanted.own:
            return
        obj = self.daemon_set if self._settings else self.live.obj
        pod = obj["spec"]["template"].get("spec")
        if isinstance(pod, dict) and pod.get("serviceAccountName") == self.default_account:
            account = account_objects(
                self._context, "operands", self.default_account, privileged=True, host_network=True, host_pid=True
            )
            yield from map(Child, account)
        yield Child(obj, frozen=not self._settings)

    @property
    def default_account(self) -> str:
        return self._names.child("operands")

    @cached_property
    def daemon_set(self) -> Json:
        assert self._settings
        context, entry = self._context, self.entry
        selector = context.pod_labels(template.COMPONENT) | {labels.OPERAND: entry.name, labels.OPERANDS: self.own}
        # Only a plugin is worth ending other pods for.
        defaults: Json = {"priorityClassName": "system-node-critical"} if entry.offers else {}
        if not names_an_account(entry.template):
            defaults |= {"serviceAccountName": self.default_account, "automountServiceAccountToken": False}
        pod = template.confined(
            entry.template,
            selector=selector,
            gate={self._names.own_plugins if entry.offers else self._names.own_others: self.own},
            ready_label=self._names.ready,
            defaults=defaults,
            pull_secret=self._settings.fields.get("pullSecret"),
            own=self.own,
        )
        spec = {"selector": {"matchLabels": selector}, "updateStrategy": {"type": "OnDelete"}, "template": pod}
        # A DRA plugin must outlast the policy's deletion, until its consumers have ended.
        obj = context.make(kinds.DAEMON_SET, self.live.name, owned=not entry.dra_driver, spec=spec)
        obj["metadata"]["annotations"] = describe(self.own, entry)
        return obj


def names_an_account(pod_template: Json) -> bool:
    pod = pod_template.get("spec")
    return isinstance(pod, dict) and bool(pod.get("serviceAccountName") or pod.get("serviceAccount"))
