"""The watch: for ten soaks after a load, a node's fault or loss still counts against a build that is not good yet."""

from controller.node import evidence
from controller.node.desired import Desired
from controller.node.facts import REPORT_SECONDS, Facts
from controller.node.handlers import change, failing
from controller.node.transitions import Place, Transition
from controller.snapshot.problem import Problem
from controller.stored.phases import Serving
from controller.stored.state import NO_DRIVER, Exemption, NodeState, Watch


def after_a_soak(state: NodeState, facts: Facts, desired: Desired) -> Watch | None:
    """The watch of a node whose change is ending. None with no soak."""
    if not (watch := change.watch(facts.revision, facts.node, state.since)):
        return None
    return watch._replace(
        was_changed=True,
        is_first=failing.is_first_install(state, facts, desired),
        lacks_devices=evidence.all_missing(state, facts) is not None,
    )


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
    is_for_the_wanted = is_watched(state, facts, desired)
    if not is_for_the_wanted and facts.node.uid not in facts.revision.watched_on_the_way_back:
        return state
    if failing.loss_since(watch.boot, facts):
        is_excused = failing.is_excused(state, facts, desired)
        return state._replace(watch=watch._replace(is_excused=is_excused)) if is_for_the_wanted else state
    # A cordon excuses no fault, since health checkers cordon the very nodes that have one.
    is_staying = facts.node.up and not facts.node.is_marked_for_removal
    is_judged = watch.was_changed and isinstance(state.phase, Serving) and is_staying
    since = (watch.faltering_since or facts.now) if is_judged and evidence.shortfall_in_watch(state, facts) else 0.0
    return state if since == watch.faltering_since else state._replace(watch=watch._replace(faltering_since=since))


def lasting_fault(state: NodeState, facts: Facts) -> Problem | None:
    """Why a watched node has not served for a whole soak. None if it has."""
    since, patience = state.watch and state.watch.faltering_since, max(facts.revision.soak, REPORT_SECONDS)
    return evidence.shortfall_in_watch(state, facts) if since and facts.clock.overdue(since, patience) else None


def failure(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Fails a watched node that is lost, or has not served for a whole soak.

    None for any other. The node is put back in a change, and so must soak again.
    """
    watch = state.watch
    if not watch or not is_watched(state, facts, desired):
        return None
    loss = failing.loss_since(watch.boot, facts)
    if not (problem := loss or lasting_fault(state, facts)):
        return None
    if not loss and (waiting := failing.await_a_sign_of_life(state, facts)):
        return waiting
    previous, state = NO_DRIVER if watch.is_first else state.driver, state._replace(watch=None)
    reopened = change.with_place(state, facts, desired, Place(Exemption.LOST))
    offered = () if watch.lacks_devices else state.offered or state.offered_unnamed
    reopened = reopened._replace(disrupted=True, previous=previous, offered=offered)
    good = facts.revision.last_good
    if watch.is_first and not (good and not good.revision.has_driver):
        reopened = reopened._replace(operands_need_driver=True)
    return failing.fail(state._replace(change=reopened), facts, desired, problem)
