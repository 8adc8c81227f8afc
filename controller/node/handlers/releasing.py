"""keep-drivers: when a policy that is being deleted may let go of a node, and leave its driver loaded."""

from controller.node import disruption
from controller.node.facts import Facts, Stops
from controller.node.handlers import down
from controller.stored.phases import Stopping, Unknown
from controller.stored.state import NodeState


def may_release(state: NodeState, facts: Facts) -> bool:
    """Whether the node's state and taint can go now, with nothing on it left half done."""
    checks = _has_operands_to_stop, _awaits_its_dra_plugins_end, _cannot_be_called_off, _is_being_set_up_again
    return not any(check(state, facts) for check in checks)


def _has_operands_to_stop(state: NodeState, facts: Facts) -> bool:
    """Whether the node still runs operands. One that is down waits only for a DRA plugin, which its consumers need."""
    if isinstance(state.phase, Unknown):
        return False
    if facts.node.up:
        return bool(state.operands or state.staying)
    return disruption.loses_a_dra_plugin(facts, state.operands, "") and not down.is_given_up(facts)


def _awaits_its_dra_plugins_end(state: NodeState, facts: Facts) -> bool:
    """Whether a DRA plugin that was told to stop still runs. The taint outlasts it, so that no pod gets a claim."""
    if not isinstance(state.phase, Stopping) or not facts.node.up or state.delegated:
        return False
    had_one = disruption.loses_a_dra_plugin(facts, state.stopped_operands, "")
    return had_one and bool(facts.pods.running(facts.node, Stops.WITH_THE_PLUGIN))


def _cannot_be_called_off(state: NodeState, facts: Facts) -> bool:
    """Whether a reboot or an unload is under way, and is not stuck. The node stays tainted until that is over."""
    if not state.phase.is_irreversible or facts.observation.failure:
        return False
    if not facts.node.up:
        return not down.is_given_up(facts)
    return not facts.clock.overdue(state.since, facts.revision.load_timeout)


def _is_being_set_up_again(state: NodeState, facts: Facts) -> bool:
    """Whether a change has undone the driver's postLoad or stopped its Driver operands, and they are coming back."""
    driver = state.driver
    if not (driver.set_up and state.is_disrupted and facts.node.up) or driver.is_up or state.failure:
        return False
    return not facts.clock.overdue(state.since, facts.revision.load_timeout)
