"""How a change fails on a node, in whichever phase. `rollout/verdict.py` says what that means for the fleet."""

from dataclasses import replace

from controller.node import evidence
from controller.node.desired import Desired, StepAside
from controller.node.evidence import DEVICES_MISSING
from controller.node.facts import MODULE_IN_USE, REPORT_SECONDS, VERIFY_FAILED, Facts
from controller.node.handlers import change
from controller.node.transitions import Action, Move, Transition, move
from controller.snapshot.node import Node
from controller.snapshot.pod import CANNOT_START, STARVED
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.ledger import LOSSES, NODE_LOST, NODE_REBOOTED
from controller.stored.phases import Draining, Failed, Proving, Rebooting, Suspended
from controller.stored.state import Change, Exemption, Failure, NodeState, SetAside

_WENT_DOWN = Problem(NODE_LOST, "The node went down during its change, or soon after it.")
_REBOOTED = Problem(NODE_REBOOTED, "The node rebooted during its change, or soon after it.")
_EXCUSED = "someone else has taken it down"
OPERAND_REASONS = ("OperandFailed", DEVICES_MISSING, VERIFY_FAILED)
_LONGEST_CATCH_UP_SECONDS = 60


def loss_since(boot: str, facts: Facts) -> Problem | None:
    """The loss to report if the node has gone down, or rebooted from that boot, without our asking. Else None.

    After an outage of the control plane, healthy nodes can be NotReady until their kubelets are heard again, so they
    get time for that.
    """
    node, clock = facts.node, facts.clock
    if node.up:
        return _REBOOTED if boot not in ("", node.boot) and not is_being_rebooted(node) else None
    if is_being_rebooted(node):
        return None
    catch_up = min(max(facts.revision.soak, REPORT_SECONDS), _LONGEST_CATCH_UP_SECONDS)
    return _WENT_DOWN if clock.passed(clock.last_break + catch_up) else None


def is_canary(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node is the first to try a build, or is one of canary.nodeSelector. It is until its soak ends."""
    if desired.build is None or not state.change or state.change.exemption is Exemption.LOST:
        return False
    return facts.revision.needs_canary(desired.build) or facts.revision.is_in_canary_group(facts.node)


def is_excused(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether a loss now would be someone else's doing. A cordon never excuses a canary."""
    return facts.node.is_marked_for_removal or (facts.node.cordoned and not is_canary(state, facts, desired))


def lose(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Fails the change of a disrupted node that has just gone down or rebooted unasked, unless that is excused."""
    assert state.change
    if not state.is_disrupted or state.failure or state.phase.expects_reboot:
        return None
    if not (loss := loss_since(state.change.boot, facts)):
        is_back = state.change.is_away and facts.node.up
        return Transition(state.with_change(is_away=False), "it is back", continues=True) if is_back else None
    if not (state.change.is_away or is_excused(state, facts, desired)):
        return fail(state, facts, desired, loss)
    boot = facts.node.boot if facts.node.up else state.change.boot
    excused = state.with_change(was_excused=True, is_away=not facts.node.up, boot=boot)
    if facts.node.up and isinstance(state.phase, Proving):
        return change.give_back(excused, facts, Move.REBOOTED)
    return None if excused == state else Transition(excused, _EXCUSED)


def is_being_rebooted(node: Node) -> bool:
    """Whether any policy is rebooting the node, and that has not timed out."""
    return any(state and isinstance(state.phase, Rebooting) and not state.failure for state in node.states.values())


def has_been_given_its_change(state: NodeState) -> bool:
    """Whether the node runs, or is loading, what its change gave it.

    One that is being drained for a further change still does.
    """
    return state.is_disrupted and (state.phase.has_been_given_driver or isinstance(state.phase, Draining))


def is_at_stake(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether a failure now would count against the rollout, and not against something that is no longer wanted."""
    if _only_makes_way(state, facts, desired):
        return False
    return not has_been_given_its_change(state) or not is_overtaken(state, facts, desired)


def _only_makes_way(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node's change only steps aside for a driver beneath, and comes back as it was.

    Any failure is then that driver's.
    """
    if not state.change or not state.change.stepped_aside:
        return False
    if isinstance(desired, StepAside) or isinstance(state.phase, Suspended):
        return True
    return state.driver.digest == state.change.previous.digest and not facts.revision.operands_are_new


def is_overtaken(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether an edit or a rollback has ended the trial of what the node was given."""
    if desired.driver_differs and not _only_its_kernel_differs(state, facts):
        return True
    # New operands do not end the trial of a driver.
    return desired.operands_differ and not (desired.target and facts.revision.is_new_driver(desired.target))


def _only_its_kernel_differs(state: NodeState, facts: Facts) -> bool:
    """Whether the node has the revision's driver, but for a kernel that it no longer runs.

    That is common after a crash, since a node comes back with the newest kernel that is installed.
    """
    driver, revision = state.driver, facts.revision.revision
    if not driver or not facts.selected or driver.kernel == facts.node.kernel:
        return False
    return revision.driver_key(driver.kernel) == digests.driver_key(driver.loader, driver.digest)


def is_first_install(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node has no driver to go back to: it had none for its kernel, and no good revision has one."""
    had = state.change.previous if state.change else state.driver
    had_one = (had.ever_loaded and had.kernel == facts.node.kernel) or (state.change and state.change.inherited)
    if had_one or facts.handover.predecessor or desired.target is None:
        return False
    return not facts.revision.can_fall_back(desired.target)


def _is_left_with_its_build(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node is to stay as it is, with the revision's driver. One that is held, or unselected, can be."""
    driver, is_to_stay = state.driver, desired.build is None and not (desired.target or desired.driver_differs)
    its_key = digests.driver_key(driver.loader, driver.digest)
    return is_to_stay and bool(driver) and facts.revision.revision.driver_key(driver.kernel) == its_key


def _build_tried(state: NodeState, facts: Facts, desired: Desired) -> str:
    """The key of the build to blame for a failure now. After a kernel change, that is the old kernel's."""
    is_the_one_that_it_has = _only_its_kernel_differs(state, facts) or _is_left_with_its_build(state, facts, desired)
    if has_been_given_its_change(state) and is_the_one_that_it_has:
        return facts.revision.revision.build_key(state.driver.kernel, facts.node.architecture)
    return desired.target.key if desired.target else ""


def note_failure(state: NodeState, facts: Facts, problem: Problem, build: str = "", *, counts: bool) -> NodeState:
    """Stores the failure with the node's change. `counts` says whether it counts against the rollout.

    A node's first loss is no repeat, whatever faults it has had, since one loss is always tolerated.
    """
    rollout = facts.revision.rollout_id
    failed_in = f"{rollout.attempt} {rollout.direction} {build}"
    lost_in = f"{failed_in} lost"
    failed_in = lost_in if problem.reason in LOSSES or state.failed_in == lost_in else failed_in
    failure = Failure(*problem, rollout, counts, counts and state.failed_in == failed_in, build)
    return state.with_change(failure=failure)._replace(failed_in=failed_in if counts else state.failed_in)


def stored_problem(state: NodeState) -> Problem | None:
    """The failure that is stored with the node's change, as status shows it."""
    return Problem(state.failure.reason, state.failure.message) if state.failure else None


def await_a_sign_of_life(state: NodeState, facts: Facts) -> Transition | None:
    """Holds a fault back until the kubelet's Lease changes. None once it has.

    A node that has hung also starts no pod and offers no device, and that is a loss and not a fault.
    """
    if not facts.revision.soak or evidence.was_just_seen_alive(facts):
        return None
    reason = "it is not healthy, and waits for its kubelet to show that it is alive"
    return Transition(state, reason, actions=(Action.READ_LEASE,), problem=evidence.silence(facts))


def time_out(state: NodeState, facts: Facts, desired: Desired, problem: Problem) -> Transition:
    """Fails a change whose good news has not come in time, once the node is seen to be alive."""
    return await_a_sign_of_life(state, facts) or fail(state, facts, desired, problem)


def fail(state: NodeState, facts: Facts, desired: Desired, problem: Problem) -> Transition:
    """Records that the node's change has failed, and decides who is to blame and whether the node keeps its place.

    A node that has been given its driver moves to Failed. One that is still on its way stays in its phase, and carries
    on if it can.
    """
    begun = state.change
    assert begun
    is_fault = problem.reason not in LOSSES and has_been_given_its_change(state)
    # Only a fault that leaves its node alive earns a first driver another canary.
    if is_fault and is_first_install(state, facts, desired) and (waiting := await_a_sign_of_life(state, facts)):
        return waiting
    is_own = is_fault and _is_the_nodes_own(begun, desired, problem) and not is_of_new_operands(facts, problem.reason)
    counts = is_at_stake(state, facts, desired) and not is_own and _may_be_the_builds(desired, problem)
    if counts and _must_be_taken_off(state, facts, desired, problem):
        state = quarantine(state, facts)
    if problem.reason == NODE_LOST and state.phase.allows_a_load:
        # The load may have ended unseen, and the node gained consumers.
        state = state._replace(no_consumers=False)
    if is_fault and counts and not desired.is_safe:
        state = state.with_change(had_fault=True)
    has_cost_nothing = is_fault and not begun.takes_node_out and not begun.exemption
    if is_own or has_cost_nothing:
        state = state.with_change(exemption=Exemption.FREED, takes_node_out=False, has_own_fault=is_own)
    state = note_failure(state, facts, problem, _build_tried(state, facts, desired), counts=counts)
    if not state.phase.has_been_given_driver:
        return Transition(state, "its change has failed", problem=problem)
    return replace(move(state, Move.FAILED, Failed(), facts.now), problem=problem)


def tries_new_operands(state: NodeState, facts: Facts) -> bool:
    """Whether the node's change has started operands that are on trial.

    It does so even where it has left the old driver, or none, since all nodes' pods are made from one template.
    """
    return facts.revision.operands_are_new and state.has_started_operands(facts.revision.revision.operands.config)


def is_of_new_operands(facts: Facts, reason: str) -> bool:
    """Whether a fault may be that of operands on trial, which have replaced good ones."""
    revision = facts.revision
    had_operands = revision.last_good is not None and bool(revision.last_good.revision.operands)
    return reason in OPERAND_REASONS and revision.operands_are_new and had_operands


def _is_the_nodes_own(begun: Change, desired: Desired, fault: Problem) -> bool:
    """Whether a fault has outlasted the way back to a good build, so that the node is to blame and not the build.

    A module that is in use does not count: the bad build is then still loaded, and must stay behind the taint.
    """
    has_outlasted = begun.has_own_fault or (begun.had_fault and desired.is_safe)
    return has_outlasted and fault.reason != MODULE_IN_USE


def _may_be_the_builds(desired: Desired, problem: Problem) -> bool:
    """Whether a problem says anything of the wanted build. A pod that never ran does not, nor do outdated operands."""
    is_of_old_operands = problem.reason in OPERAND_REASONS and desired.operands_differ
    return not is_of_old_operands and problem.reason not in (CANNOT_START, STARVED)


def _must_be_taken_off(state: NodeState, facts: Facts, desired: Desired, problem: Problem) -> bool:
    """Whether the failed driver comes off this node now, with no wait for a rollback.

    A lost node comes back on the last good driver, if its loader can still load that. No rollback will come for a first
    driver, so one that has taken the node out of service is removed from that node alone.
    """
    revision, target = facts.revision, desired.target
    if not target or not has_been_given_its_change(state) or revision.revision.manual:
        return False
    is_first = is_first_install(state, facts, desired)
    if problem.reason in LOSSES:
        return is_first or (revision.has_stopgap and revision.can_fall_back(target))
    if not is_first or not revision.upgrade.auto_rollback:
        return False
    may_be_the_operands = problem.reason in OPERAND_REASONS and revision.operands_are_new
    return state.change is not None and state.change.takes_node_out and not may_be_the_operands


def quarantine(state: NodeState, facts: Facts) -> NodeState:
    """Keeps the node from its present driver until a retry or another driver starts a new attempt."""
    return state._replace(quarantined=digests.quarantine_key(state.driver.digest, facts.revision.fate.attempt))


def may_set_aside(state: NodeState, facts: Facts) -> bool:
    """Whether the node's change may be called off, so that it keeps its old driver.

    It may not if the policy is being deleted, or has promised the node to another.
    """
    return state.change is not None and not facts.revision.deleting and not facts.is_claimed


def set_aside(state: NodeState, facts: Facts, desired: Desired, busy: Problem) -> NodeState:
    """Notes that the old driver stays, so that the node does not queue again.

    It is in use, or its preUnload has failed.
    """
    wanted = desired.target.driver.digest if desired.target else ""
    key = digests.set_aside_key(wanted, facts.revision.fate.attempt, facts.node.boot)
    return state._replace(set_aside=SetAside(key, *busy))
