"""One policy's progress on one node. It is stored on the Node, so that the operator may be killed at any line."""

from typing import NamedTuple

from controller.stored.phases import AtRest, Loading, Phase, Reloading, Serving, Unmanaged


class AssignedDriver(NamedTuple):
    """The driver that a node has been given, and what is known of its load. False if there is none."""

    loader: str = ""
    digest: str = ""
    module: str = ""
    kernel: str = ""
    version: str = ""
    # The admin writes the node's version label, so we must not.
    manual: bool = False
    # The boot that `loaded` speaks of.
    boot: str = ""
    loaded: bool = False
    ever_loaded: bool = False
    # Reboots since it was last loaded, or was given.
    reboots: int = 0

    def __bool__(self) -> bool:
        return self.loader != ""


NO_DRIVER = AssignedDriver()


class NodeState(NamedTuple):
    phase: Phase = Unmanaged()
    since: float = 0.0
    # The name of the transition that led to the phase.
    last_move: str = ""
    driver: AssignedDriver = NO_DRIVER
    # The resourceRegistration whose operands may run here, if any.
    operands: str = ""
    # The node counts against maxUnavailable, and is tainted.
    holds_budget: bool = False
    # No pod can be using a driver: the node has never had one, or has rebooted since.
    no_consumers: bool = False
    # A driver and attempt that failed here, and that the node must not be given again.
    quarantined: str = ""
    # Shown to the next loader ahead of its turn, so that the loader checks its image.
    staged: bool = False
    # When the policy stopped selecting the node.
    unselected_since: float = 0.0

    @property
    def at_rest(self) -> bool:
        return isinstance(self.phase, AtRest)

    @property
    def resting_phase(self) -> Phase:
        return Serving() if self.driver or self.operands else Unmanaged()

    @property
    def loading_phase(self) -> Phase:
        return Reloading() if self.driver.ever_loaded else Loading()

    def with_driver(self, **changes: object) -> "NodeState":
        return self._replace(driver=self.driver._replace(**changes))  # type: ignore[arg-type]


# Stored as no annotation at all.
EMPTY = NodeState()
