"""What follows from a node's phase for the labels that steer loaders and operands."""

from controller.stored.phases import AtRest, Draining, LettingGo, Probing, Proving, Sealing, Stopping
from controller.stored.state import NodeState

# By label. None is for one that must be absent.
NodeLabels = dict[str, str | None]


def driver_is_assigned(state: NodeState) -> bool:
    """Whether the node's loader should keep the driver in the kernel."""
    return bool(state.driver) and not isinstance(state.phase, LettingGo)


def driver_is_changing(state: NodeState) -> bool:
    """Whether the pods that stop with the driver should be gone."""
    return state.phase == Stopping(changes_driver=True) or isinstance(state.phase, Probing | Sealing | LettingGo)


def others_are_paused(state: NodeState) -> bool:
    """Whether pauseLabels keeps other people's pods away: from the end of the drain until a driver is set up again."""
    awaits_a_driver = state.is_disrupted and bool(state.driver) and not state.driver.is_up
    return state.is_tainted and (driver_is_changing(state) or awaits_a_driver)


def lineup_for(role: str, state: NodeState, *, uses_the_device: bool) -> str:
    """The lineup whose operand of that role may run on the node. Empty if none may."""
    if role in state.staying:
        return state.operands or state.stopped_operands
    return "" if uses_the_device and not device_is_usable(state) else state.operands


def device_is_usable(state: NodeState) -> bool:
    """Whether pods of ours that use the device may run. They stop first and start last."""
    if isinstance(state.phase, Proving):
        return state.driver.loaded or not state.driver
    return isinstance(state.phase, AtRest | Draining)
