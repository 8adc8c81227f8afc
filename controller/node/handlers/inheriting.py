"""Inheriting: the node has a place in this policy's budget, in which the policy that had it drains and leaves it."""

from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.handlers import change
from controller.node.transitions import Move, Permit, Transition
from controller.snapshot.problem import Problem
from controller.stored.state import NodeState


def inheriting(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    other, theirs = facts.handover.predecessor, facts.handover.predecessor_state
    is_wanted = desired.target is not None or (bool(desired.operands) and not facts.revision.has_driver)
    if not other and (is_wanted or state.is_disrupted or not desired.problem):
        return change.start_stopping(state, facts, desired, Move.INHERITED)
    if other and theirs.is_disrupted:
        noted = state if state.is_disrupted else change.disrupted(state, facts)
        is_late = facts.clock.overdue(theirs.since, facts.revision.load_timeout)
        late = Problem("AwaitingHandover", f"Policy {other} has not been able to leave {facts.node.name}.")
        reason = f"it waits for policy {other} to take its driver and operands off"
        return Transition(noted, reason, problem=late if is_late else None)
    if not is_wanted or facts.revision.is_paused:
        return change.give_back(state.with_change(disrupted=False), facts, Move.WITHDRAWN)
    return Transition(state, f"it waits for policy {other} to drain it")
