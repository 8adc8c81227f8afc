"""The phases of a node, and what each allows. `node/transitions.py` has the moves between them.

A change takes a node through these in order, and each phase belongs to one of them:

    AtRest -> Preparing -> Stopping -> Removing -> AwaitingLoad -> Proving -> AtRest

`Phase` lists what a phase can allow or need. A family answers for its members, and a member says only where it differs.
Users see the members' names, and their docstrings are in the manual.
"""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Phase:
    """Where a node is, for one policy. Its fields are the data that only its own handler needs."""

    # The loader is told to keep the node's driver in the kernel.
    keeps_driver: ClassVar[bool] = True
    # The loader may load the node's driver at any moment.
    allows_a_load: ClassVar[bool] = False
    # Pods of ours that use the device may run.
    allows_device_use: ClassVar[bool] = False
    # A change that takes the node out of service keeps it tainted.
    keeps_taint: ClassVar[bool] = True
    # Nothing is done until the taint shows on the Node, since an evicted pod could be scheduled straight back.
    waits_for_taint: ClassVar[bool] = False
    # The host or the loader has been asked to do something that cannot be called off.
    is_irreversible: ClassVar[bool] = False
    # A reboot is part of the plan, and so is no failure.
    expects_reboot: ClassVar[bool] = False
    # The node has been given the driver that it is to run, so a failure moves it to Failed.
    has_been_given_driver: ClassVar[bool] = False
    # The phase fails by itself after a timeout, so until then a problem in it does not stall the rollout.
    times_out: ClassVar[bool] = False
    # The phase exists only as part of a change.
    needs_a_change: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def removes_driver(self) -> bool:
        """Whether the driver is on its way out or is out, so that the pods which need it must be gone."""
        return not self.keeps_driver


class AtRest(Phase):
    """Nothing is being done to the node."""

    allows_device_use = True


class Unmanaged(AtRest):
    """The policy has neither a driver nor an operand on the node."""


class Serving(AtRest):
    """The node runs the driver and operands that it was given."""

    has_been_given_driver = True


class Preparing(Phase):
    """The node is tainted, and waits for what is in the way to go. Nothing is stopped, so it can be given back."""


class Inheriting(Preparing):
    """The node is tainted, and waits for the policy that had it to leave."""

    needs_a_change = True


@dataclass(frozen=True)
class Draining(Preparing):
    """The node is tainted, and the pods that use its driver are being evicted."""

    allows_device_use = True
    waits_for_taint = True

    # Identifies the change that the node was admitted for. For any other it must queue again.
    drain_target: str


@dataclass(frozen=True)
class WaitingForJobs(Draining):
    """The node is tainted, and nothing is evicted until the pods of waitFor have ended."""

    # One of those pods, as namespace/name.
    job: str = ""


class Unstacking(Draining):
    """The node is drained, and the drivers that depend on this one are being unloaded."""


@dataclass(frozen=True)
class Stopping(Phase):
    """The operands are being stopped, in order."""

    waits_for_taint = True

    # False when only the operands change.
    changes_driver: bool
    # The roles of the operands that keep running, since their settings have not changed.
    staying: tuple[str, ...] = ()

    @property
    def removes_driver(self) -> bool:
        return self.changes_driver


class Removing(Phase):
    """The operands have stopped, and the old driver is being taken out of the kernel, by an unload or a reboot."""

    keeps_driver = False
    waits_for_taint = True
    is_irreversible = True

    @property
    def removes_driver(self) -> bool:
        return True


class Probing(Removing):
    """The agent is checking whether the driver is still in use, before an unload that could not be called off."""

    keeps_driver = True
    waits_for_taint = False
    is_irreversible = False


class Sealing(Removing):
    """The agent is forbidding unloads until the reboot, since the loader would unload as it releases the node."""

    keeps_driver = True
    waits_for_taint = False


class Rebooting(Removing):
    """The loader has released the node, and the agent is rebooting the node."""

    expects_reboot = True
    times_out = True
    needs_a_change = True


class Unloading(Removing):
    """The loader is unloading the driver."""


class Restoring(Removing):
    """The agent is putting the in-tree driver back, after a loader that does not."""


@dataclass(frozen=True)
class Suspended(Phase):
    """The driver is unloaded for now, and waits for a driver that it depends on to change."""

    keeps_driver = False
    waits_for_taint = True
    expects_reboot = True
    needs_a_change = True

    # The driver is still in the kernel, since the other driver's change will reboot the node.
    awaits_reboot: bool = False


class AwaitingLoad(Phase):
    """The loader has been told to load the driver, and has not yet shown that it did."""

    allows_a_load = True
    has_been_given_driver = True
    times_out = True


class Loading(AwaitingLoad):
    """A driver that this node has never run is being loaded."""


class Reloading(AwaitingLoad):
    """A driver that this node has run is being loaded again."""


class Proving(Phase):
    """The node has been given its new driver or operands, and has yet to show that it serves with them."""

    allows_device_use = True
    has_been_given_driver = True
    needs_a_change = True


class Verifying(Proving):
    """The driver is loaded, and the operands are starting."""

    times_out = True


class Testing(Proving):
    """The node is healthy and still tainted, and the admin's verify pod runs on it."""

    times_out = True


@dataclass(frozen=True)
class Soaking(Proving):
    """The node is healthy and untainted, so that real work tests the change. It is still in the budget."""

    keeps_taint = False

    # When the node was first seen not to serve; 0 while it serves.
    faltering_since: float = 0.0
    # Another policy's taint keeps work away, so the soak begins again once that is gone.
    is_closed: bool = False


class Failed(Proving):
    """The change has failed on the node, which stays in the budget."""

    allows_a_load = True


@dataclass(frozen=True)
class Unknown(Phase):
    """Another release stored a phase that this one does not know, so the node is left exactly as it is."""

    needs_a_change = True

    stored_phase: str
    stored_step: str = ""


def members(family: type[Phase]) -> tuple[type[Phase], ...]:
    """The phases of a family that a node can be in, in the order in which this file defines them."""
    below = (member for each in family.__subclasses__() for member in members(each))
    return (*below,) if family in (Phase, AtRest, Preparing, Removing, AwaitingLoad, Proving) else (family, *below)
