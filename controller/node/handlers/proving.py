"""Verifying, Soaking and Failed: the node has its change, and stays in the budget until it has served with it."""

from dataclasses import replace

from controller.node import disruption, evidence, lineups
from controller.node.desired import Desired
from controller.node.facts import REPORT_SECONDS, VERIFY_FAILED, Facts
from controller.node.handlers import change, failing, loading, watching
from controller.node.transitions import Action, Move, Permit, Transition, move
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.ledger import LOSSES
from controller.stored.phases import Soaking, Testing, Verifying
from controller.stored.state import NO_DRIVER, NodeState

_AWAITS_MENDING = "it waits for its turn to be fixed"
# Stored as the change's `test` while a node is untainted before its verify pod has run.
_TEST_IS_DUE = "due"
_LAPSES_TO_A_FAULT = 5


def verifying(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Waits for the operands to be ready and to offer the node's devices, and then goes on to the test or the soak."""
    if failing_now := fail_if_sure(state, facts, desired):
        return failing_now
    if lineups.lacks_operands(state, desired):
        return Transition(lineups.with_operands(state, facts, desired), "its operands are starting")
    shortfall = evidence.why_not_serving(state, facts)
    if shortfall and shortfall != evidence.others_missing(state, facts):
        if facts.clock.overdue(state.since, facts.revision.load_timeout):
            return failing.time_out(state, facts, desired, shortfall)
        reason = "it waits for its operands to be ready and to offer its devices"
        waiting = _stay(state, desired, reason if state.driver.is_set_up else change.IS_BEING_SET_UP)
        return replace(waiting, problem=facts.set_up.hindrance or facts.operands.hindrance)
    if dependent := facts.stack.yet_to_serve:
        return _stay(state, desired, f"it waits for policy {dependent} to be healthy again")
    if shortfall:
        # Someone else's plugin may need the taint gone. Jobs can then land before the verify pod runs.
        untainted = start_soaking(state.with_change(test=_TEST_IS_DUE, evicts=False), facts).state
        return move(untainted, Move.SERVES, Soaking(facts.now), facts.now)
    return _test_or_soak(state, facts, desired)


def soaking(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Ends the change once the node has served through a whole soak. Any lapse starts the soak again."""
    assert isinstance(state.phase, Soaking) and state.change
    if failing_now := fail_if_sure(state, facts, desired):
        return failing_now
    if any(dependent.state.is_tainted for dependent in facts.stack.aside):
        return move(state, Move.RESTACKED, Verifying(), facts.now)
    soak = _soak(state, facts)
    if soak and facts.is_tainted_by_another:
        closed = state._replace(phase=Soaking(is_closed=True))
        return _stay(closed, desired, "it soaks once another policy's change has lifted its taint")
    if shortfall := evidence.why_not_serving(state, facts) or _keeps_lapsing(state):
        lapsed = state if state.phase.faltering_since else state.with_change(lapses=state.change.lapses + 1)
        return _falter(lapsed, facts, desired, shortfall, state.phase.faltering_since or facts.now)
    if state.change.test == _TEST_IS_DUE and (testing := _test(state, facts, desired)):
        return testing
    if state.phase.faltering_since or state.phase.is_closed:
        return _stay(
            state._replace(phase=Soaking(), since=facts.now), desired, "it is healthy again, and starts its soak again"
        )
    if not facts.clock.passed(state.since + soak):
        return _stay(state, desired, "it is healthy, and waits for the soak to pass")
    if soak and (waiting := _wait_for_good_news(state, facts, desired, state.since + soak)):
        return waiting
    if aside := facts.stack.aside:
        waiting = _stay(state, desired, f"it is healthy, and waits for the soak of policy {aside[0].policy}")
        return replace(waiting, actions=(Action.READ_LEASE,) if soak else ())
    return _come_to_rest(state, facts, desired, is_watched=soak > 0)


def _keeps_lapsing(state: NodeState) -> Problem | None:
    """Reports a node that has lapsed too often to count as healthy again. Its soak would otherwise never end."""
    if not state.change or state.change.lapses < _LAPSES_TO_A_FAULT:
        return None
    reason = "OperandFailed" if state.operands else evidence.DEVICES_MISSING
    return Problem(reason, f"Its operands or devices have failed {_LAPSES_TO_A_FAULT} times in one soak.")


def _falter(state: NodeState, facts: Facts, desired: Desired, shortfall: Problem, since: float) -> Transition:
    """Gives a soaking node that does not serve a short while to recover, and then fails it.

    Someone else's plugin can start only once the taint is gone, so its devices get the whole of loadTimeout.
    """
    timeout = facts.revision.load_timeout
    patience = timeout if shortfall == evidence.others_missing(state, facts) else min(REPORT_SECONDS, timeout)
    if facts.clock.overdue(since, patience):
        return failing.time_out(state, facts, desired, shortfall)
    return _stay(state._replace(phase=Soaking(since)), desired, f"it is not healthy. {shortfall.message.rstrip('.')}")


def _wait_for_good_news(state: NodeState, facts: Facts, desired: Desired, soak_end: float) -> Transition | None:
    """Waits for proof that the node was well when its soak ended, since a timer proves nothing. None once there is."""
    if facts.observation.is_in_doubt:
        return _stay(state, desired, "its soak has passed, and it waits for the agent's probe to pass")
    if evidence.is_alive_after(facts, soak_end):
        return None
    waiting = _stay(state, desired, "its soak has passed, and it waits for its kubelet to renew its Lease")
    return replace(waiting, actions=(Action.READ_LEASE,), problem=evidence.silence(facts))


def _come_to_rest(state: NodeState, facts: Facts, desired: Desired, *, is_watched: bool) -> Transition:
    """Ends the node's change, which frees its place, and begins its watch unless the build is good already."""
    state = evidence.with_devices_recounted(state, facts)
    watch = watching.after_a_soak(state, facts, desired) if is_watched and not desired.is_safe else None
    unnamed = evidence.unnamed_devices(state, facts) if watch else ()
    state = state._replace(change=None, watch=watch, offered_unnamed=unnamed)
    if desired.build is not None and desired.target and not desired.driver_differs:
        state = state._replace(quarantined="")
    soaked = move(state, Move.SOAKED, state.resting_phase, facts.now)
    return replace(soaked, continues=lineups.lacks_operands(state, desired))


def failed(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Keeps a failed node in the budget until it serves after all, or until a rollback, edit or retry moves it on."""
    if state.lacks_its_driver:
        return _failed_with_no_driver(state, facts, desired)
    problem = failing.stored_problem(state)
    if desired.differs or (_is_to_be_retried(state, facts) and not facts.operands.ready):
        return Transition(state, _AWAITS_MENDING, needs=Permit.START, problem=problem)
    if lineups.lacks_operands(state, desired):
        return Transition(lineups.with_operands(state, facts, desired), "its operands are starting", problem=problem)
    if evidence.why_not_serving(state, facts) or _test_stands_failed(state, facts) or facts.stack.yet_to_serve:
        # A taint may be all that keeps someone else's plugin away, so a retry lifts it for another while.
        is_retried = _is_to_be_retried(state, facts) and state.is_tainted
        needs = Permit.START if is_retried and evidence.others_missing(state, facts) else Permit.NONE
        return Transition(state, "it is not healthy", needs=needs, problem=problem)
    return _test_or_soak(state._replace(quarantined="") if desired.build is not None else state, facts, desired)


def _failed_with_no_driver(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    """The same for a failed node whose driver is not loaded. It may still load, be retried, or be replaced."""
    seen, problem = facts.observation, failing.stored_problem(state)
    if seen.loaded and not desired.driver_differs:
        return Transition(loading.as_loaded(state), "its driver has loaded after all", problem=problem)
    if seen.loaded or (desired.driver_differs and loading.may_have_reloaded_unseen(state, facts)):
        state = state._replace(no_consumers=False)
    is_retried = desired.target is not None and not desired.driver_differs and _driver_is_to_be_retried(state, facts)
    is_retried = is_retried and not _is_loading_by_itself(state, facts)
    is_to_load_again = is_retried or (desired.target is not None and desired.driver_differs)
    if not (is_to_load_again and loading.needs_a_place_first(state, facts, desired)):
        if redirected := loading.redirect(state, facts, desired, worth_finishing=False):
            return redirected
        if is_retried:
            return change.start_stopping(state, facts, desired, Move.REDIRECTED)
    if is_to_load_again or desired.driver_differs or disruption.strands_consumers(state, facts, desired):
        return Transition(state, _AWAITS_MENDING, needs=Permit.START, problem=problem)
    waiting = Transition(state, f"{state.driver.module} is not loaded", problem=seen.failure or problem)
    return loading.stop_plugin(waiting, facts, desired)


def _is_loading_by_itself(state: NodeState, facts: Facts) -> bool:
    """Whether the node is back from a loss, and its loader is carrying on with a load that has never failed."""
    was_lost, seen = state.failure is not None and state.failure.reason in LOSSES, facts.observation
    return was_lost and facts.loader.loads_by_version and not (seen.failure or seen.waiting or seen.needs_unload)


def _is_to_be_retried(state: NodeState, facts: Facts) -> bool:
    """Whether the node's failure belongs to an earlier rollout, so that this one tries again."""
    return (
        state.failure is not None and state.failure.rollout != facts.revision.rollout_id and not facts.revision.halted
    )


def _driver_is_to_be_retried(state: NodeState, facts: Facts) -> bool:
    """Whether the node's failure belongs to an earlier attempt at the driver.

    New operands are no reason to load it again.
    """
    if state.failure is None or facts.revision.halted:
        return False
    return not state.failure.rollout.tries_the_same_driver_as(facts.revision.rollout_id)


def _stay(state: NodeState, desired: Desired, reason: str) -> Transition:
    """Stays in the phase. If an edit has overtaken the node, it asks to start on that, in the place that it has."""
    return Transition(state, reason, needs=Permit.START if desired.differs else Permit.NONE)


def _soak(state: NodeState, facts: Facts) -> int:
    """How many seconds the node soaks for. An admin who moves a node by its version label watches it too, so then 0."""
    previous = state.change.previous if state.change else NO_DRIVER
    was_moved_by_label = (previous.manual or not previous) and previous.version != state.driver.version
    if facts.revision.version_label and was_moved_by_label:
        return 0
    target = facts.revision.target(facts.node)
    return facts.revision.soak_of(facts.node, target.key if target else "")


def _test(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Moves the node to Testing. None if there is no verify pod, or the node is leaving or going back."""
    if not facts.revision.verify or desired.build is None or desired.problem or desired.driver_differs:
        return None
    state = state.with_change(test=digests.verify_culprit(facts.revision.verify.dump()))
    return move(change.disrupted(state, facts), Move.TEST, Testing(), facts.now)


def _test_or_soak(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    return _test(state, facts, desired) or start_soaking(state, facts)


def _test_stands_failed(state: NodeState, facts: Facts) -> bool:
    """Whether the verify pod has failed and is not to run again. Only a retry, or an edit to it, runs it again."""
    failure, verify = state.failure, facts.revision.verify
    if not state.change or not failure or failure.reason != VERIFY_FAILED or not verify:
        return False
    return state.change.test == digests.verify_culprit(verify.dump()) and failure.rollout == facts.revision.rollout_id


def start_soaking(state: NodeState, facts: Facts) -> Transition:
    # Jobs land again from here, and those have not been waited for.
    afresh = change.disrupted(state.with_change(waited_out=False, lapses=0), facts)
    soak = move(afresh, Move.SERVES, Soaking(), facts.now)
    return replace(soak, continues=_soak(state, facts) == 0)


def fail_if_sure(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Fails a node that waiting cannot cure. None for any other.

    A loader's records go with their Node, and a cache can show that before it shows the Node gone. So a driver counts
    as gone only once that has been written to the Node, which proves that the Node is still there.
    """
    if state.lacks_its_driver and facts.node.state(facts.revision.revision.names).driver.loaded:
        return Transition(state, "its driver seems to be gone")
    failure = _sure_failure(state, facts)
    return failure and failing.fail(state, facts, desired, failure)


def _sure_failure(state: NodeState, facts: Facts) -> Problem | None:
    """A failure that waiting cannot cure: the driver has gone, or a dependent, hook or operand has failed."""
    if state.lacks_its_driver:
        gone = Problem("WrongModule", f"{state.driver.module} left the kernel, or lost a device, soon after its load.")
        return facts.observation.failure or gone
    if (dependent := facts.stack.failed) and dependent.state.failure:
        message = f"Policy {dependent.policy} is not healthy on top of it. {dependent.state.failure.message}"
        return Problem("DependentFailed", message)
    return facts.set_up.failure or facts.operands.failure
