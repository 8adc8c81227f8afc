"""Draining: the node is tainted and its consumers are evicted. Nothing else on it has been touched yet."""

from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.handlers import change
from controller.node.transitions import Action, Move, Permit, Transition
from controller.snapshot.clock import format_time
from controller.snapshot.problem import Problem
from controller.stored.phases import Draining
from controller.stored.state import NodeState

_NAMED_PODS = 3


def draining(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    # Another change has not been through the image check or a canary, so the node queues for it afresh.
    if state.phase != Draining(desired.drain_target) or _is_held_up(state, facts):
        return change.give_back(state, facts, Move.WITHDRAWN)
    if not change.loader_can_follow(facts, desired):
        return Transition(state, change.WAITS_FOR_LOADER)
    if evicting := evict_consumers(state, facts):
        return evicting
    if permit is not Permit.STOP:
        return Transition(state, "it is drained, and waits for the other nodes", needs=Permit.STOP)
    return change.start_stopping(state, facts, desired, Move.DRAINED)


def _is_held_up(state: NodeState, facts: Facts) -> bool:
    """A node that has failed is mended in any case, and one that another policy has claimed goes on its terms."""
    if state.failure or facts.handover.claimed:
        return False
    return facts.revision.halted or facts.revision.is_paused


def evict_consumers(state: NodeState, facts: Facts) -> Transition | None:
    """None once a fresh reading of the node shows no consumer."""
    usage = facts.pods.usage(facts.node)
    if usage is None:
        return Transition(state, "it waits until it is seen to have no consumers", actions=(Action.READ_PODS,))
    if not usage.consumers:
        return None
    pods, blocked = ", ".join(usage.consumers[:_NAMED_PODS]), None
    if facts.clock.overdue(state.since, facts.revision.drain_timeout):
        message = f"{facts.node.name} has waited since {format_time(state.since)} for pod {pods}."
        blocked = Problem("DrainBlocked", message)
    return Transition(state, f"it waits for pod {pods} to end", actions=(Action.EVICT_CONSUMERS,), problem=blocked)
