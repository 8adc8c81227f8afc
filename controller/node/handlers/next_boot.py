"""strategy: OnNextBoot. A working node waits, and has its turn in the moment after something else has rebooted it."""

from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.transitions import Move, Permit, Transition, move
from controller.stored.phases import Failed, Reloading
from controller.stored.state import NodeState


def _applies(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node's change is left for its next boot.

    Only a swap of one driver of the policy's for another is, and not if the admin has asked for this node now.
    """
    if facts.revision.upgrade.strategy != "OnNextBoot" or state.change or facts.reload_is_asked:
        return False
    return desired.new_driver is not None and state.driver.ever_loaded and state.driver.kernel == facts.node.kernel


def waits_for_it(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node runs its old driver, and waits for someone to reboot it."""
    return _applies(state, facts, desired) and state.driver.loaded


def has_come(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node has just rebooted, and has loaded no driver yet.

    It can take the new driver only in this moment. If it gets no permit, it loads the old one until its next reboot.
    """
    is_fresh = isinstance(state.phase, Reloading) and state.last_move == Move.REBOOTED.name
    return is_fresh and _applies(state, facts, desired)


def _was_lost_on_its_driver(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node is down after a failure, and must come back without the driver that its change gave it."""
    if not state.failure or facts.node.up:
        return False
    is_quarantined = state.is_quarantined_from(state.driver.digest)
    return is_quarantined or (desired.driver_differs and isinstance(state.phase, Failed))


def is_left_to_itself(state: NodeState, facts: Facts) -> bool:
    """Whether the node's policy is being orphaned, so that nobody would end a standby after its next boot."""
    return facts.revision.orphaning and not state.failure and not state.phase.removes_driver


def with_standby(state: NodeState, facts: Facts, desired: Desired) -> NodeState:
    """Puts the driver on standby, so that it is not loaded again at the next boot, or takes it off standby.

    It stands by while the node waits for that boot, and after the node was lost on it.
    """
    if _was_lost_on_its_driver(state, facts, desired):
        return state.with_driver(standby=facts.loader.can_stand_by)
    # Its dependsOn was removed while it was aside, so nothing else would end its standby.
    has_resumed = state.change and state.change.stepped_aside and state.phase.allows_a_load
    if state.driver.standby and state.change and not state.driver.loaded and not has_resumed:
        # It is on its way to the new driver.
        return state
    stands_by = facts.loader.can_stand_by and _applies(state, facts, desired) and not is_left_to_itself(state, facts)
    stands_by = stands_by and (state.driver.loaded or has_come(state, facts, desired))
    return state if stands_by == state.driver.standby else state.with_driver(standby=stands_by)


def take_turn(state: NodeState, facts: Facts, permit: Permit) -> Transition:
    """Asks for a turn for a node that has just booted. If that is refused, it loads its old driver again."""
    if permit is Permit.REFUSED:
        return move(state.with_driver(standby=False), Move.MISSED_BOOT, Reloading(), state.since)
    return Transition(state, "it has rebooted, and asks for its turn", needs=Permit.START)
