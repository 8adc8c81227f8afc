"""The phases of a node. Each holds only the data that its own handler needs; `node/transitions.py` joins them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Phase:
    @property
    def name(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class AtRest(Phase):
    """Nothing is being done to the node."""


@dataclass(frozen=True)
class AwaitingLoad(Phase):
    """The loader has been told to load the driver, and has not yet shown that it did."""


@dataclass(frozen=True)
class LettingGo(Phase):
    """The driver is being taken out of the kernel."""


@dataclass(frozen=True)
class Unmanaged(AtRest):
    """The policy has neither a driver nor an operand on the node."""


@dataclass(frozen=True)
class Serving(AtRest):
    """The node runs the driver and operands that it was given."""


@dataclass(frozen=True)
class Draining(Phase):
    """The node is tainted, and its consumers are being evicted."""

    # The change that the node was admitted for. Any other must queue afresh.
    drain_target: str


@dataclass(frozen=True)
class Stopping(Phase):
    """The operands are being stopped, in order."""

    # False when the operands alone change.
    changes_driver: bool


@dataclass(frozen=True)
class Unloading(LettingGo):
    """The loader is unloading the driver."""


@dataclass(frozen=True)
class Restoring(LettingGo):
    """The agent is putting the in-tree driver back, after a loader that does not."""


@dataclass(frozen=True)
class Loading(AwaitingLoad):
    """A driver that this node has never run is being loaded."""


@dataclass(frozen=True)
class Reloading(AwaitingLoad):
    """A driver that this node has run is being loaded again."""


@dataclass(frozen=True)
class Unknown(Phase):
    """Another release stored a phase that this one does not know, so the node is left exactly as it is."""

    stored_as: str
