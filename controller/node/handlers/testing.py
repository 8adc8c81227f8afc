"""Testing: the admin's own pod runs on a changed node, before the node is given back."""

from api.v1alpha1.upgrade import Verify
from controller.node.desired import Desired
from controller.node.facts import VERIFY_FAILED, Facts
from controller.node.handlers import failing, proving
from controller.node.transitions import Action, Permit, Transition
from controller.snapshot.problem import Problem
from controller.stored.state import NodeState


def testing(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Runs the verify pod, and begins the soak once that has passed, or has nothing left to judge."""
    if failing_now := proving.fail_if_sure(state, facts, desired):
        return failing_now
    if facts.test.failure:
        return failing.fail(state, facts, desired, facts.test.failure)
    verify = facts.revision.verify
    if verify is None or facts.test.passed or desired.driver_differs or not facts.selected:
        return proving.start_soaking(state, facts)
    if _may_find_no_device(state, facts, verify):
        if (usage := facts.pods.usage(facts.node)) is None:
            return Transition(state, "its pods are being read", actions=(Action.READ_PODS,))
        if usage.consumers:
            return proving.start_soaking(state, facts)
    if facts.clock.overdue(state.since, facts.revision.verify_timeout):
        return failing.time_out(state, facts, desired, _timed_out(facts, verify))
    reason = "it waits for the verify pod to end"
    return Transition(state, reason, actions=(Action.RUN_TEST,), problem=facts.test.waiting)


def _may_find_no_device(state: NodeState, facts: Facts, verify: Verify) -> bool:
    """Whether the verify pod might never get a device. With no drain, the node's jobs may hold all of them."""
    was_drained = state.change is None or state.change.evicts
    return verify.asks_for_a_device and not was_drained and not facts.test.has_begun


def _timed_out(facts: Facts, verify: Verify) -> Problem:
    late = f"The verify pod did not end within {verify.timeout or facts.revision.upgrade.load_timeout}."
    return Problem(VERIFY_FAILED, f"{late} {facts.test.waiting.message}" if facts.test.waiting else late)
