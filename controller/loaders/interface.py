"""What planning asks of a loader. One is made for each policy in each pass, and asking it changes nothing."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from api.kinds import Kind
from controller.drivers.desired_revision import DesiredRevision, Target
from controller.drivers.proposal import RevisionDecision
from controller.drivers.resolve import Driver
from controller.node.facts import LoaderObservation, LoaderTraits
from controller.node.labels import NodeLabels
from controller.node.transitions import Transition
from controller.objects.effects import Effect
from controller.operands.interface import Wanted
from controller.operands.plugin import PluginOperand
from controller.rollout.image_checks import ImageCheck
from controller.rollout.managed_node import ManagedNode
from controller.rollout.pulls import NOTHING_TO_PULL, Pull
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod
from controller.stored.state import AssignedDriver, NodeState


class Fleet(NamedTuple):
    """A policy's nodes once the rollout has given each its next state."""

    decision: RevisionDecision
    nodes: list[ManagedNode]
    # One for each driver that a node has, before this pass's write or after it.
    drivers_in_use: list[AssignedDriver]
    # For a loader that runs the plugin: the plugins by mode, and what the nodes need of them.
    plugins: dict[str, PluginOperand]
    operands: Wanted


class Loader(Protocol):
    """A way to get a driver into a node's kernel.

    The defaults are for one with no objects, labels or pods of its own.
    """

    # As in spec.kernelModule.loader, in status and in stored states.
    name: str
    traits: LoaderTraits
    # The kinds of its objects, which are never pruned while it cannot be read.
    own_kinds: tuple[Kind, ...] = ()
    # Its node labels, and those of them whose removal would unload the driver.
    own_labels: tuple[str, ...] = ()
    holding_labels: tuple[str, ...] = ()

    def is_readable(self) -> bool:
        """Whether the loader's objects can be read. If not, nothing is known of its nodes."""
        return True

    def is_available(self, version: str) -> bool:
        """Whether it could load that version of the policy's driver on a node now."""
        return True

    def running_driver(self, node: Node, assigned: AssignedDriver) -> Driver | None:
        """The settings behind a node's digest, from its own objects. None if they no longer tell."""

    def recover(self, node: Node, operands_digest: str) -> NodeState | None:
        """The state of a node that has none stored, from what this loader has there. None if it has nothing.

        `operands_digest` is that of the driver whose Driver operands the node's labels let run, if there is one.
        """

    def catch_up(self, node: Node, state: NodeState, decision: RevisionDecision) -> list[Transition]:
        """The transitions that record what the loader has done to one of its nodes without being told by us."""
        return []

    def observe(self, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
        """What it shows of one of its nodes. `driver` is None if no revision has the node's settings any more."""

    def check_image(self, target: Target, waiting: list[ManagedNode], opinion: int) -> ImageCheck:
        """Checks an image on the first of the nodes that wait for it, and changes none of them.

        Each `opinion` is a separate check.
        """

    def ready_node(self, target: Target, node: Node, revision: DesiredRevision) -> Pull:
        """Has a node that is next pull the image while it still works. The node may also refuse the change."""
        return NOTHING_TO_PULL

    def prepare(self, nodes: list[ManagedNode], revision: DesiredRevision) -> list[ManagedNode]:
        """The nodes, with whatever the loader needs noted in their states ahead of their turn."""
        return nodes

    def node_labels(self, state: NodeState, before: NodeState) -> NodeLabels:
        """Its labels for any node of the policy, also one that is on another loader."""
        return {}

    def objects(self, fleet: Fleet) -> Iterable[Effect]:
        """The objects that, with those labels, give each of its nodes its driver."""
        return ()

    def pods_on(self, node: Node) -> list[Pod]:
        """The loader's pods on the node, for `explain` to show."""
        return []
