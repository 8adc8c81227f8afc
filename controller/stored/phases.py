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
class Proving(Phase):
    """The node has been given its change, and has yet to show that it serves with it."""


@dataclass(frozen=True)
class Unmanaged(AtRest):
    """The policy has neither a driver nor an operand on the node."""


@dataclass(frozen=True)
class Serving(AtRest):
    """The node runs the driver and operands that it was given."""


@dataclass(frozen=True)
class Inheriting(Phase):
    """The node is tainted, and waits for the policy that had it to leave."""


@dataclass(frozen=True)
class Draining(Phase):
    """The node is tainted, and its consumers are being evicted."""

    # The change that the node was admitted for. Any other must queue afresh.
    drain_target: str


@dataclass(frozen=True)
class WaitingForJobs(Draining):
    """The node is tainted, and nothing is evicted until the pods of waitFor have ended."""

    # One of them, as namespace/name.
    job: str = ""


@dataclass(frozen=True)
class Unstacking(Draining):
    """The node is drained, and the drivers that depend on this one are stepping aside."""


@dataclass(frozen=True)
class Stopping(Phase):
    """The operands are being stopped, in order."""

    # False when the operands alone change.
    changes_driver: bool
    # The roles of the operands that then run on, since nothing of theirs changes.
    staying: tuple[str, ...] = ()


@dataclass(frozen=True)
class Probing(Phase):
    """The agent is looking whether the driver is still in use, before an unload that could not be called off."""


@dataclass(frozen=True)
class Unloading(LettingGo):
    """The loader is unloading the driver."""


@dataclass(frozen=True)
class Sealing(Phase):
    """The agent is forbidding unloads until the reboot, since the loader would make one as it lets go of the node."""


@dataclass(frozen=True)
class Rebooting(LettingGo):
    """The loader has let go, and the agent is rebooting the node."""


@dataclass(frozen=True)
class Restoring(LettingGo):
    """The agent is putting the in-tree driver back, after a loader that does not."""


@dataclass(frozen=True)
class Suspended(LettingGo):
    """The driver has stepped aside, and waits for the one beneath it to change."""

    # It was not unloaded, since that change reboots the node.
    awaits_reboot: bool = False


@dataclass(frozen=True)
class Loading(AwaitingLoad):
    """A driver that this node has never run is being loaded."""


@dataclass(frozen=True)
class Reloading(AwaitingLoad):
    """A driver that this node has run is being loaded again."""


@dataclass(frozen=True)
class Verifying(Proving):
    """The driver is loaded, and the operands are starting."""


@dataclass(frozen=True)
class Testing(Proving):
    """The node serves and is still tainted, and the admin's verify pod runs on it."""


@dataclass(frozen=True)
class Soaking(Proving):
    """The node serves and is untainted, so that real work tests the change. It is still in the budget."""

    # When it was first seen not to serve; 0 while it does.
    faltering_since: float = 0.0
    # Another policy's taint keeps work away, so the soak begins again once that is gone.
    is_closed: bool = False


@dataclass(frozen=True)
class Failed(Proving):
    """The change has failed on the node, which stays in the budget."""


@dataclass(frozen=True)
class Unknown(Phase):
    """Another release stored a phase that this one does not know, so the node is left exactly as it is."""

    stored_phase: str
    stored_step: str = ""
