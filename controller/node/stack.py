"""dependsOn: the drivers of other policies that lie beneath and above this policy's on one node.

A driver loads only once all beneath it have. Before one changes, all above it step aside, and its change lasts until
they serve again. Each policy reads the others' stored states, which are on the same Node and so never out of step.
"""

from typing import NamedTuple

from controller.stored.phases import Draining, Failed, Inheriting, Soaking, Suspended, Unstacking
from controller.stored.state import NodeState

AWAITING_DEPENDENCY = "AwaitingDependency"


def is_in_the_way(state: NodeState) -> bool:
    """Whether a dependent's driver may be in the kernel, and so keeps the driver beneath it from changing.

    After a reboot it is not, for as long as it stands by.
    """
    driver = state.driver
    awaits_its_load = driver.standby and not driver.loaded and state.no_consumers
    return bool(driver) and not awaits_its_load and not isinstance(state.phase, Suspended)


class Beneath(NamedTuple):
    """A policy that this one depends on, and its state on the node."""

    policy: str
    state: NodeState
    # Its driver is loaded and set up, in the node's present boot.
    is_loaded: bool
    # Its own rollout has yet to reach the node.
    is_outdated: bool

    @property
    def is_absent(self) -> bool:
        return not self.state.driver and not self.state.change

    @property
    def needs_room(self) -> bool:
        """Whether its driver is about to change or is changing, so that the drivers above it must step aside."""
        return isinstance(self.state.phase, Unstacking | Inheriting) or self.state.phase.removes_driver


class Above(NamedTuple):
    """A policy that depends on this one, and its state on the node."""

    policy: str
    state: NodeState
    # Its hold label, if the node has that.
    hold_label: str
    # Its driver leaves the kernel only with a reboot.
    needs_reboot: bool

    @property
    def has_stepped_aside(self) -> bool:
        return self.state.change is not None and self.state.change.stepped_aside


class Stack(NamedTuple):
    """The policies beneath and above this one on a node, directly or not.

    A property that returns a string gives the name of the first policy for which it holds, or is empty.
    """

    beneath: tuple[Beneath, ...] = ()
    above: tuple[Above, ...] = ()
    # A dependent has a driver here, or is on its way to its first.
    is_relied_on: bool = False

    @property
    def absent(self) -> str:
        """A policy beneath that has nothing on the node."""
        return next((each.policy for each in self.beneath if each.is_absent), "")

    @property
    def all_unloaded(self) -> list[str]:
        """The policies beneath whose drivers should be loaded and are not.

        That includes one that has failed here and been taken off, since a retry brings it back.
        """
        expected = (each for each in self.beneath if not each.is_absent or each.state.quarantined)
        return [each.policy for each in expected if not each.is_loaded]

    @property
    def unloaded(self) -> str:
        return next(iter(self.all_unloaded), "")

    @property
    def awaited(self) -> str:
        """A policy beneath that a load must wait for.

        Its driver is not loaded, or it is draining and may go on to its unload in this very pass.
        """
        return self.unloaded or next(
            (each.policy for each in self.beneath if isinstance(each.state.phase, Draining)), ""
        )

    def has_left_from_beneath(self, state: NodeState) -> bool:
        """Whether a driver that this one was waiting for has left the node meanwhile, so that this one cannot load.

        One that was never on the node is another matter: this driver has worked without it, and loads as before.
        """
        stands_by = not is_in_the_way(state) and not isinstance(state.phase, Suspended)
        gone = {each.policy for each in self.beneath if each.is_absent and not each.state.quarantined}
        return stands_by and not gone.isdisjoint(state.driver.waits_for.split())

    @property
    def outdated(self) -> str:
        return next((each.policy for each in self.beneath if each.is_outdated), "")

    @property
    def needs_room(self) -> str:
        return next((each.policy for each in self.beneath if each.needs_room), "")

    @property
    def is_to_be_rebooted(self) -> bool:
        return any(each.state.change and each.state.change.reboots for each in self.beneath)

    @property
    def in_the_way(self) -> str:
        """A policy above whose driver must go before this one's can change."""
        return next((each.policy for each in self.above if is_in_the_way(each.state)), "")

    @property
    def needs_reboot(self) -> bool:
        """Whether a driver above can go only with a reboot, which this policy's change must then make."""
        return any(each.needs_reboot and (each.has_stepped_aside or is_in_the_way(each.state)) for each in self.above)

    @property
    def aside(self) -> list[Above]:
        """The policies above that have stepped aside for this one's change, and have not finished their soak."""
        return [each for each in self.above if each.has_stepped_aside]

    @property
    def yet_to_serve(self) -> str:
        """A policy that has stepped aside, and does not serve again yet."""
        return next((each.policy for each in self.aside if not isinstance(each.state.phase, Soaking)), "")

    @property
    def failed(self) -> Above | None:
        return next((each for each in self.aside if isinstance(each.state.phase, Failed)), None)


NO_STACK = Stack()
