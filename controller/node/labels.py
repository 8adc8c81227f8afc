"""What follows from a node's phase for the labels that steer loaders and operands."""

from controller.stored.phases import Proving
from controller.stored.state import NodeState

# By label. None is for one that must be absent.
NodeLabels = dict[str, str | None]


def driver_is_assigned(state: NodeState) -> bool:
    """Whether the node's loader should keep the driver in the kernel."""
    return bool(state.driver) and state.phase.keeps_driver


def others_are_paused(state: NodeState) -> bool:
    """Whether pauseLabels keeps other people's pods off the node.

    It does from the end of the drain until the next driver is set up.
    """
    awaits_a_driver = state.is_disrupted and bool(state.driver) and not state.driver.is_up
    return state.is_tainted and (state.phase.removes_driver or awaits_a_driver)


def lineup_for(role: str, state: NodeState, *, uses_the_device: bool) -> str:
    """The lineup whose operand of that role may run on the node. Empty if none may."""
    if role in state.staying:
        return state.operands or state.stopped_operands
    return "" if uses_the_device and not device_is_usable(state) else state.operands


def device_is_usable(state: NodeState) -> bool:
    """Whether pods of ours that use the device may run. They stop first and start last."""
    has_lost_its_driver = isinstance(state.phase, Proving) and state.lacks_its_driver
    return state.phase.allows_device_use and not has_lost_its_driver
