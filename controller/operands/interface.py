"""What planning asks of an operand. One is made for each policy in each pass, and asking it changes nothing."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from api import Json
from controller.drivers.revision import OperandSettings
from controller.node.facts import Stops
from controller.node.labels import NodeLabels
from controller.objects.effects import Effect
from controller.operands.daemon_set import LiveDaemonSet
from controller.snapshot.node import Node
from controller.snapshot.workload import Workload
from controller.stored.state import NodeState


class Wanted(NamedTuple):
    """The operands that a policy's nodes need. A mode is a value of resourceRegistration."""

    # For pods that start from now on.
    settings: OperandSettings
    # Those of the policy's revisions, newest first, for an operand that is on its way out.
    earlier: tuple[OperandSettings, ...] = ()
    # The modes that some node is open to, with the plugin run by us, and with it run by a loader.
    own_modes: frozenset[str] = frozenset()
    delegated_modes: frozenset[str] = frozenset()
    # Some node still runs other settings than the revision's.
    in_transition: bool = False
    # A loader keeps the DeviceClasses.
    loader_has_classes: bool = False
    # Some node whose plugin a loader runs does not yet have the label that keeps ours off it.
    awaits_delegated_labels: bool = False
    # The versions of spec.operands that some node has or may be given, by the hash in their lineup.
    own: frozenset[str] = frozenset()


class Operand(Protocol):
    # Names its DaemonSet and its pods.
    role: str
    # Its field in status.
    column: str
    stops: Stops
    live: LiveDaemonSet
    # False if it shares its run label, and so cannot run on while another operand restarts.
    has_its_own_run_label: bool

    def runs_in(self, operands: str, settings: OperandSettings) -> bool:
        """Whether it must be ready on a node that is open to this lineup, for the node to serve."""

    def may_run_on(self, node: Node) -> bool:
        """False where its own template keeps it off, and the node then serves without it."""

    def mark(self, settings: OperandSettings) -> str:
        """What its pods are marked with under these settings."""

    def part_of(self, settings: OperandSettings) -> str:
        """Identifies the settings that are its own, so that a pod with another mark may do. Empty if none may."""

    def node_labels(self, node: Node, state: NodeState) -> NodeLabels:
        """Its run label: the label that lets it run on the node."""

    def owners_to_stop(self, node: Node) -> Iterable[str]:
        """The DaemonSets whose pods of this role must go for the node's change."""

    def is_consumer(self, workload: Workload, state: NodeState) -> bool:
        """Whether the pod uses what it offers, and so must leave before the driver does."""

    def pod_spec(self, settings: OperandSettings) -> Json:
        """As much as says which images it runs, and how they are pulled."""

    def objects(self, wanted: Wanted) -> Iterable[Effect]: ...
