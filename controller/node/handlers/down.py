"""A node that is not Ready, in any phase. Nothing can be done on it until it returns."""

from dataclasses import replace

from controller.node.desired import Desired
from controller.node.evidence import DOWN
from controller.node.facts import Facts
from controller.node.handlers import change, draining, failing, loading, staying
from controller.node.transitions import Action, Move, Transition, move
from controller.snapshot.problem import Problem
from controller.stored.phases import AwaitingLoad, Preparing, Rebooting, Soaking
from controller.stored.state import EMPTY, NodeState


def is_expected(state: NodeState, facts: Facts) -> bool:
    """Whether the node is down for our own reboot, which Rebooting deals with until a deletion may give up on it."""
    return isinstance(state.phase, Rebooting) and not (state.failure and facts.revision.deleting)


def is_given_up(facts: Facts) -> bool:
    """Whether a deletion has waited long enough for the node."""
    return facts.revision.deleting and facts.clock.passed(facts.node.down_since + facts.revision.leave_grace_period)


def while_down(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    """Gives back a node on which nothing was stopped, abandons one that holds up a deletion, and otherwise waits.

    A node that is marked for removal keeps its place until it is deleted. Otherwise an autoscaler that removes each
    node as it is drained would never be noticed.
    """
    if is_given_up(facts) and not facts.handover.successor:
        return _abandon(state, facts)
    if state.failure:
        return Transition(
            state, "it is down, and still counts against maxUnavailable", problem=failing.stored_problem(state)
        )
    if isinstance(state.phase, Preparing) and not state.is_disrupted:
        if facts.handover.predecessor_state.is_disrupted:
            return Transition(change.disrupted(state, facts), "it went down as the other policy left", problem=DOWN)
        if any(each.state.is_disrupted for each in facts.stack.aside):
            return Transition(change.disrupted(state, facts), "it went down as a dependent unloaded", problem=DOWN)
        if not facts.node.is_marked_for_removal:
            return replace(change.give_back(state, facts, Move.SKIPPED), problem=DOWN)
    if isinstance(state.phase, AwaitingLoad) and not state.change and not desired.driver_differs:
        # The load may be what took it down.
        return loading.wait_for_load(state, facts, replace(desired, problem=DOWN))
    if isinstance(state.phase, Soaking):
        state = state._replace(phase=Soaking(state.phase.faltering_since or facts.now))
    return Transition(state, "it is down", problem=DOWN)


def _abandon(state: NodeState, facts: Facts) -> Transition:
    """Forgets a node that has been down too long for the policy's deletion to wait.

    A loader that cannot call off an unload makes it as soon as the node returns, so the consumers are evicted first.
    """
    if state.driver.ever_loaded and not facts.loader.cancels_unloads:
        usage = facts.pods.usage(facts.node)
        if usage is None:
            return Transition(state, "it is down, and its pods are being read", None, (Action.READ_PODS,), problem=DOWN)
        # They cannot end while it is down, but once evicted they end when it returns.
        if usage.protected:
            return Transition(
                state, "it is down", None, (Action.READ_PODS,), problem=staying.protected(usage.protected)
            )
        if usage.to_evict:
            reason = f"it is down, and is abandoned once pod {usage.to_evict[0]} has been evicted"
            state = state._replace(refused_eviction=draining.refusal_of(state, usage))
            words = draining.in_words(state.refused_eviction)
            blocked = Problem("DrainBlocked", f"{facts.node.name} is down, and keeps pod {usage.to_evict[0]}{words}.")
            return Transition(state, reason, None, (Action.EVICT_CONSUMERS,), problem=blocked)
    actions = (Action.REPORT_ABANDONED,) if state.driver else ()
    return replace(move(EMPTY, Move.ABANDONED, EMPTY.phase, 0.0), actions=actions, problem=DOWN)
