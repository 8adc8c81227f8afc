"""Which nodes wait for a maintenance window. `drivers/windows.py` says whether one is open."""

from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.handlers import change
from controller.stored.state import NodeState


def has_something_to_lose(state: NodeState, facts: Facts) -> bool:
    """Whether a change would take anything from the node.

    It would not from one that has failed, has no driver after a reboot or a loss, or has just joined.
    """
    if state.failure or state.lacks_its_driver:
        return False
    return bool(state.driver or state.operands or facts.handover.predecessor) or not facts.is_joiner


def _has_its_driver(state: NodeState, desired: Desired) -> bool:
    return desired.target is not None and desired.target.driver.digest == state.driver.digest


def is_rolled_back(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node's change is part of a rollback, which waits for no window.

    A policy's direction is "back" for as long as its failure stands. Meanwhile nodes may also leave, be reloaded or get
    added operands, and those changes do wait.
    """
    if facts.revision.direction != "back" or desired.build is None:
        return False
    has_operands_to_undo = desired.operands_differ and bool(state.operands or state.stopped_operands)
    is_asked_anew = facts.reload_is_asked or desired.operands_differ
    return not (is_asked_anew and _has_its_driver(state, desired) and not has_operands_to_undo)


def _is_undone_at_once(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether `undo --now` covers the node's change.

    A node that leaves, is newly selected or is only reloaded still waits.
    """
    is_only_reloaded = facts.reload_is_asked and _has_its_driver(state, desired) and not desired.operands_differ
    return facts.revision.is_urgent and facts.selected and bool(state.driver or state.operands) and not is_only_reloaded


def is_out_of_its_window(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether no pod may be evicted from the node until the next window opens."""
    if facts.revision.window.is_open or facts.is_claimed or change.admins_exemption(state, facts, desired):
        return False
    is_exempt = is_rolled_back(state, facts, desired) or _is_undone_at_once(state, facts, desired)
    return has_something_to_lose(state, facts) and not is_exempt
