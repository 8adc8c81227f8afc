"""The watch: for ten soaks after a load, a node's fault or loss still counts against a build that is not good yet."""

from controller.node import evidence
from controller.node.desired import Desired
from controller.node.facts import REPORT_SECONDS, Facts
from controller.node.handlers import change, failing
from controller.node.transitions import Place, Transition
from controller.stored.phases import Serving
from controller.stored.state import NO_DRIVER, Exemption, NodeState


def is_watched(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node's watch is running, and is of a build that is still wanted and not yet good."""
    watch = state.watch
    if not watch or watch.is_excused or desired.build is None or desired.is_safe:
        return False
    is_running = facts.now < watch.until or facts.node.uid in facts.revision.fate.ledger.watched
    return is_running and not failing.is_overtaken(state, facts, desired)


def has_outlived_it(state: NodeState, facts: Facts) -> bool:
    """Whether the node's watch has ended by the clock, or it had none.

    The ledger also waits for a changed node's Lease.
    """
    return not state.watch or (not state.watch.is_excused and facts.clock.passed(state.watch.until))


def brought_up_to_date(state: NodeState, facts: Facts, desired: Desired) -> NodeState:
    """Notes in the watch whether the node serves, and whether a loss of it is excused.

    A watch that an excused loss has cut short shows nothing, so it begins again once the node serves.
    """
    watch = state.watch
    assert watch
    if watch.is_excused and not evidence.why_not_serving(state, facts):
        again = change.watch(facts.revision, facts.node, facts.now)
        return state._replace(watch=again and again._replace(was_changed=watch.was_changed, is_first=watch.is_first))
    if not is_watched(state, facts, desired):
        return state
    is_excused = failing.is_excused(state, facts, desired)
    if failing.loss_since(watch.boot, facts):
        return state._replace(watch=watch._replace(is_excused=is_excused))
    is_judged = watch.was_changed and isinstance(state.phase, Serving) and facts.node.up and not is_excused
    since = (watch.faltering_since or facts.now) if is_judged and evidence.why_not_serving(state, facts) else 0.0
    return state if since == watch.faltering_since else state._replace(watch=watch._replace(faltering_since=since))


def failure(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Fails a watched node that is lost, or has not served for a whole soak.

    None for any other. The node is put back in a change, and so must soak again.
    """
    watch = state.watch
    if not watch or not is_watched(state, facts, desired):
        return None
    problem, patience = failing.loss_since(watch.boot, facts), max(facts.revision.soak, REPORT_SECONDS)
    if not problem and watch.faltering_since and facts.clock.overdue(watch.faltering_since, patience):
        problem = evidence.why_not_serving(state, facts)
        if problem and (waiting := failing.await_a_sign_of_life(state, facts)):
            return waiting
    if not problem:
        return None
    previous, state = NO_DRIVER if watch.is_first else state.driver, state._replace(watch=None)
    reopened = change.with_place(state, facts, desired, Place(Exemption.LOST))
    reopened = reopened._replace(disrupted=True, previous=previous, offered=state.offered)
    good = facts.revision.last_good
    if watch.is_first and not (good and not good.revision.has_driver):
        # Its operands have never run without our driver, so they do not come back if that is taken off.
        reopened = reopened._replace(offered_by="")
    return failing.fail(state._replace(change=reopened), facts, desired, problem)
