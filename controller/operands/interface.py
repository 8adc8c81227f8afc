"""What planning asks of an operand. One is made for each policy in each pass, and asking it changes nothing."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from controller.node.facts import Stops
from controller.node.labels import NodeLabels
from controller.objects.effects import Effect
from controller.snapshot.node import Node
from controller.snapshot.workload import Workload
from controller.stored.state import NodeState


class Wanted(NamedTuple):
    """The operands that a policy's nodes need. A mode is a value of resourceRegistration."""

    mode: str
    # The modes that some node is still open to.
    open_modes: frozenset[str] = frozenset()
    # A loader is to run the plugin, and whether one runs a plugin now.
    delegated: bool = False
    loader_runs_plugin: bool = False


class Operand(Protocol):
    # Names its DaemonSet and its pods.
    role: str
    # Its field in status.
    column: str
    stops: Stops
    # A consumer cannot end without it.
    outlives_consumers: bool

    def runs_in(self, mode: str) -> bool:
        """Whether the policy runs it on a node that is open to this mode."""

    def node_labels(self, node: Node, state: NodeState) -> NodeLabels:
        """Its gate: the label that lets it run on the node."""

    def owners_to_stop(self, node: Node) -> Iterable[str]:
        """The DaemonSets whose pods of this role must go for the node's change."""

    def is_consumer(self, workload: Workload, state: NodeState) -> bool:
        """Whether the pod uses what it offers, and so must leave before the driver does."""

    def is_serving(self, node: Node) -> bool: ...

    def objects(self, wanted: Wanted) -> Iterable[Effect]: ...
