"""What one node should run, given the revision that the policy's nodes should run."""

from dataclasses import dataclass, replace

from api.labels import ALLOW_LEAVE
from controller.drivers.desired_revision import Target
from controller.drivers.resolve import takes_no_modules, unmapped
from controller.node.evidence import all_missing
from controller.node.facts import HELD, Facts
from controller.node.stack import is_in_the_way
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.ledger import NODE_LOST
from controller.stored.lineup import own_of
from controller.stored.phases import Loading, Proving, Serving
from controller.stored.state import NodeState

AWAITING_VERSION_LABEL = "AwaitingVersionLabel"
AWAITS_LEAVE = Problem(
    "LeavingHeld",
    f"More nodes would leave within an hour than maxUnavailable. Correct the selector or labels, or set {ALLOW_LEAVE}.",
)


@dataclass(slots=True)
class Desired:
    """What a node should run, and how that differs from what it has. It is always a Hold, a Run or a Remove."""

    # The lineup that it should run.
    operands: str
    # Why the node is not to get what the spec says.
    problem: Problem | None = None
    # The driver to give it. Only Run has one.
    target: Target | None = None
    # Its driver must be loaded, replaced or removed.
    driver_differs: bool = False
    # The loader is to run its plugin.
    delegated: bool = False
    # The operands that it runs must be restarted, switched or stopped.
    operands_differ: bool = False
    # The key of the revision's build that it is to have. None if it is to leave, stay as it is, or fall back.
    build: str | None = None
    # It is to have a good build, or to go back to the in-tree driver from one that has failed.
    is_safe: bool = False
    # The build is the last good revision's, so what holds up the new revision does not hold it up.
    is_interim: bool = False

    @property
    def differs(self) -> bool:
        return self.driver_differs or self.operands_differ

    @property
    def new_driver(self) -> Target | None:
        """The driver that the node is still to be given."""
        return self.target if self.driver_differs else None

    def once_given(self) -> "Desired":
        """The same wish, as it will stand once the node has been given it."""
        return replace(self, driver_differs=False, operands_differ=False)

    @property
    def drain_target(self) -> str:
        """Identifies the change, so that a drain which began for another one is noticed."""
        return digests.drain_target(self.target.driver_key if self.target else "", self.driver_differs, self.operands)


@dataclass(slots=True)
class Hold(Desired):
    """The node keeps whatever driver it has."""


@dataclass(slots=True)
class Spared(Hold):
    """The node keeps its driver and operands through a rollback, since they are not what has failed."""


@dataclass(slots=True)
class Run(Desired):
    """The node should run `target`."""


@dataclass(slots=True)
class Remove(Desired):
    """The node should have no driver of the policy's."""


@dataclass(slots=True)
class StepAside(Remove):
    """The node should have no driver of the policy's for now, since a driver that it depends on is to change."""


def desired_for_node(state: NodeState, facts: Facts, obstacle: Problem | None) -> Desired:
    """Works out what the node should run, from the revision, the drivers around this one, and any hold label.

    `obstacle` is whatever keeps the policy from taking on a node that it selects.
    """
    if facts.stack.beneath and facts.stack.needs_room and is_in_the_way(state) and not facts.revision.keep_drivers:
        return StepAside("", driver_differs=True, operands_differ=bool(state.operands))
    if state.driver.waits_for and facts.stack.has_left_from_beneath(state) and not facts.revision.keep_drivers:
        return Remove("", obstacle, driver_differs=True, operands_differ=bool(state.operands))
    desired = _by_the_revision(state, facts, obstacle)
    if isinstance(desired, Remove) and (needed := _needed_by_a_dependent(state, facts, desired)):
        return _kept(state, facts, needed)
    would_change = desired.differs or bool(facts.handover.predecessor)
    if would_change and facts.is_held and (_can_keep_what_it_has(state, facts) or _awaits_a_drain(state, facts)):
        return _as_it_is(state, Problem(HELD, f"The node has the label {facts.hold_label}."))
    return desired


def _needed_by_a_dependent(state: NodeState, facts: Facts, desired: Remove) -> Problem | None:
    """Why the driver must stay though it is to be removed: another policy's depends on it.

    None if it may go, as it always may after a failure or in a handover.
    """
    if not facts.stack.above or not desired.driver_differs or desired.is_safe or facts.handover.successor:
        return None
    if not (state.driver.ever_loaded and _can_keep_what_it_has(state, facts)) and not _awaits_a_load(state, facts):
        return None
    return Problem("DependentsRemain", f"The driver of policy {facts.stack.above[0].policy} depends on this one.")


def _can_keep_what_it_has(state: NodeState, facts: Facts) -> bool:
    """Whether the node can be left as it is.

    It cannot once a change has begun to take things off, or after it has booted another kernel.
    """
    if facts.revision.keep_drivers or (state.is_disrupted and not isinstance(state.phase, Proving)):
        return False
    return not state.driver or state.driver.kernel == facts.node.kernel


def _awaits_a_drain(state: NodeState, facts: Facts) -> bool:
    """Whether a change that began with no taint has yet to get one, before it can take the node's driver off."""
    is_open = state.phase.keeps_driver and not (state.is_tainted or state.no_consumers)
    return is_open and state.driver.kernel == facts.node.kernel and not facts.revision.keep_drivers


def _awaits_a_load(state: NodeState, facts: Facts) -> bool:
    """Whether a node that is no longer selected has booted a new kernel, and still lacks its driver for that."""
    if facts.selected or not state.driver or not facts.revision.target(facts.node):
        return False
    return state.driver.kernel != facts.node.kernel or isinstance(state.phase, Loading)


def _kept(state: NodeState, facts: Facts, why: Problem | None) -> Desired:
    """What a node should run while it may not leave: what it has, or after a kernel change that kernel's driver."""
    if state.driver.kernel != facts.node.kernel and _awaits_a_load(state, facts):
        return replace(_for_its_kernel(state, facts), problem=why)
    return _as_it_is(state, why)


def _by_the_revision(state: NodeState, facts: Facts, obstacle: Problem | None) -> Desired:
    revision = facts.revision
    if revision.keep_drivers:
        return Hold("", operands_differ=bool(state.operands))
    if revision.deleting or not facts.selected:
        return _leave(state, facts)
    if obstacle:
        return _as_it_is(state, obstacle)
    if facts.handover.predecessor and revision.failure:
        return _as_it_is(state, Problem("RolloutStopped", f"It stays with policy {facts.handover.predecessor}."))
    if revision.after_the_good and _is_spared_the_rollback(state, facts):
        return Spared(state.operands or state.stopped_operands, delegated=state.delegated, is_safe=True)
    if not revision.has_driver:
        return _remove(state, facts, build="")
    return _for_its_kernel(state, facts)


def _is_spared_the_rollback(state: NodeState, facts: Facts) -> bool:
    """Whether the node keeps the driver of a revision that was superseded before it was good, and has not failed.

    A later edit's failure says nothing against that. It goes back once it shows a fault, or has rebooted, which may
    have been a crash.
    """
    has_rebooted = state.watch is not None and state.watch.boot != facts.node.boot
    is_left_alone = isinstance(state.phase, Serving) and not (facts.reload_is_asked or facts.handover.foreign)
    if not is_left_alone or has_rebooted or not facts.revision.spares(state.driver):
        return False
    return not (all_missing(state, facts) or facts.operands.failure or facts.set_up.failure)


def _for_its_kernel(state: NodeState, facts: Facts) -> Desired:
    """What a selected node should run: the revision's driver for its kernel, unless a rule here keeps it from that."""
    revision, kernel = facts.revision, facts.node.kernel
    target = revision.target(facts.node)
    if target is None or (takes_no_modules(kernel) and not state.driver.ever_loaded):
        still_works = state.driver.ever_loaded and state.driver.kernel == kernel
        return _hold(state, facts, unmapped(kernel)) if still_works else _remove(state, facts, unmapped(kernel))
    if state.quarantined and _is_kept_from(state, facts, target):
        message = f"{target.driver.origin} failed here and is held back until it changes or is retried."
        problem = Problem("Quarantined", message)
        return _instead_of(target, state, facts, problem) or replace(_remove(state, facts, problem), is_safe=True)
    if revision.version_label and facts.node.labels.get(revision.version_label) != target.version:
        return _until_labelled(state, facts, target)
    if state.set_aside and (busy := _set_aside(state, facts, target.driver.digest)):
        return _as_it_is(state, busy) if state.driver.ever_loaded else _remove(state, facts, busy)
    if revision.has_stopgap and (interim := _interim(state, facts, target)):
        run = _run(state, facts, interim, interim.key)
        return replace(run, operands=revision.proven_operands, operands_differ=False, is_interim=True)
    is_on_its_way = state.is_disrupted and not _has(state, target)
    if is_on_its_way and revision.withholds(target.key) and (instead := _instead_of(target, state, facts, None)):
        return instead
    if revision.has_stopgap and not state.driver.loaded and (good := _stopgap(state, facts, target)):
        return _run(state, facts, good, None)
    return _run(state, facts, target, target.key)


def _run(state: NodeState, facts: Facts, target: Target, build: str | None) -> Run:
    """The wish to run `target`. `build` is None where that is the last good driver, in place of the revision's."""
    revision = facts.revision
    delegated, is_safe = revision.revision.operands.delegated, build is None or revision.is_good(build)
    differs, operands_differ = (
        _driver_differs(state, facts, target, delegated),
        _operands_differ(state, facts, delegated),
    )
    return Run(revision.operands, None, target, differs, delegated, operands_differ, build, is_safe)


def _has(state: NodeState, target: Target) -> bool:
    return (state.driver.loader, state.driver.digest) == (target.loader, target.driver.digest)


def _is_kept_from(state: NodeState, facts: Facts, target: Target) -> bool:
    """Whether the node's quarantine keeps it from the target.

    A node that was only out of reach for a while, and still runs a build that has not failed, may keep that.
    """
    revision = facts.revision
    if state.quarantined != digests.quarantine_key(target.driver.digest, revision.fate.attempt):
        return _would_return_unasked(state, facts, target)
    was_only_away = state.failure is not None and state.failure.reason == NODE_LOST and state.driver.loaded
    has_failed = target.key in revision.fate.failed_builds and revision.upgrade.auto_rollback
    return has_failed or not (was_only_away and _has(state, target))


def _would_return_unasked(state: NodeState, facts: Facts, target: Target) -> bool:
    """Whether the target is what a quarantine took off the node, and is on offer only as the last good driver.

    It can be good on the other nodes, and an edit to another driver asks for no second try of it here.
    """
    revision, digest = facts.revision, target.driver.digest
    if state.driver or not state.is_quarantined_from(digest):
        return False
    wanted = revision.target(facts.node)
    return revision.direction == "back" or not wanted or wanted.driver.digest != digest


def _instead_of(target: Target, state: NodeState, facts: Facts, problem: Problem | None) -> Desired | None:
    """What a node that may not have the target runs: its working driver, or else the last good one, or None."""
    revision, driver = facts.revision, state.driver
    is_working = driver.ever_loaded and driver.kernel == facts.node.kernel and state.phase.keeps_driver
    if is_working and not _has(state, target):
        return replace(_as_it_is(state, problem), is_safe=True)
    good = revision.way_back_from(target) if revision.has_stopgap else None
    return good and replace(_run(state, facts, good, None), operands=revision.proven_operands, operands_differ=False)


def _as_it_is(state: NodeState, problem: Problem | None = None) -> Hold:
    """The wish that neither the node's driver nor its operands change."""
    return Hold(state.operands or state.stopped_operands, problem, delegated=state.delegated)


def _hold(state: NodeState, facts: Facts, problem: Problem) -> Hold:
    """The wish that the node keeps its driver, while its operands follow the revision.

    Who runs the plugin stays the same, since that can depend on the driver's version.
    """
    if facts.loader.is_foreign:
        return _as_it_is(state, problem)
    differ = _operands_differ(state, facts, state.delegated)
    revision = facts.revision
    return Hold(revision.operands, problem, None, False, state.delegated, differ, "", revision.is_good(""))


def _remove(state: NodeState, facts: Facts, problem: Problem | None = None, build: str | None = None) -> Desired:
    """The wish that the node has no driver of the policy's, while its operands follow the revision.

    A driver that is someone else's, or was found in use, stays.
    """
    if facts.loader.is_foreign:
        return _as_it_is(state, problem)
    if state.driver.ever_loaded and (busy := _set_aside(state, facts, "")):
        return _as_it_is(state, busy)
    revision = facts.revision
    # A loader that loads the policy's driver runs the plugin only where it has.
    delegated = revision.revision.operands.delegated and not revision.has_driver
    differ = _operands_differ(state, facts, delegated)
    is_safe = build is not None and revision.direction == "back"
    return Remove(revision.operands, problem, None, bool(state.driver), delegated, differ, build, is_safe)


def _leave(state: NodeState, facts: Facts) -> Desired:
    """What a node should run once the policy no longer selects it, or is being deleted.

    That is nothing, after any grace period, limit on leaving, or handover.
    """
    revision, handover = facts.revision, facts.handover
    leave = Remove("", driver_differs=bool(state.driver), operands_differ=bool(state.operands))
    if handover.claimed:
        return leave
    if not revision.deleting:
        if revision.leaving_is_blocked:
            return _kept(state, facts, None)
        if _is_in_grace_period(state, facts):
            return _as_it_is(state)
        is_let_go = revision.allows_leaving or facts.node.uid in revision.fate.let_go
        can_stay = _can_keep_what_it_has(state, facts) or _awaits_a_load(state, facts)
        if leave.differs and not is_let_go and not handover.successor and can_stay:
            return _kept(state, facts, AWAITS_LEAVE)
        if busy := _set_aside(state, facts, ""):
            return _as_it_is(state, busy)
    # A driver for a kernel that the node no longer runs is nothing to hand over.
    if handover.successor and state.driver.kernel in ("", facts.node.kernel):
        return _as_it_is(state, Problem("AwaitingHandover", f"It waits for policy {handover.successor} to take it."))
    return leave


def _set_aside(state: NodeState, facts: Facts, wanted_digest: str) -> Problem | None:
    """Why the node is left alone, if its old module was found in use.

    That lasts until it reboots, or until another driver or attempt is wanted.
    """
    aside = state.set_aside
    if aside and aside.key == digests.set_aside_key(wanted_digest, facts.revision.fate.attempt, facts.node.boot):
        return Problem(aside.reason, aside.message)
    return None


def _stopgap(state: NodeState, facts: Facts, target: Target) -> Target | None:
    """The last good driver, for a node that has no working one and may not have the target yet.

    It then need not wait for the trial to end. None for any other node.
    """
    revision, driver = facts.revision, state.driver
    has_working_driver = driver.ever_loaded and driver.kernel == facts.node.kernel
    if state.change or has_working_driver or facts.handover.predecessor or facts.observation.loaded:
        return None
    if _would_be_drained_for_a_load(state, facts):
        # Not for a driver that is on its way out.
        return None
    is_trusted = revision.gives_at_once(target) and not revision.fate.ledger.has_a_row_of_excuses
    good = None if is_trusted else revision.good_target(target)
    return good if good and not _would_return_unasked(state, facts, good) else None


def _would_be_drained_for_a_load(state: NodeState, facts: Facts) -> bool:
    if not state.at_rest:
        return not state.no_consumers
    return bool(state.operands) or facts.would_lose_a_module or (facts.is_in_use and not state.no_consumers)


def _interim(state: NodeState, facts: Facts, target: Target) -> Target | None:
    """The last good revision's untried build, for a node that has joined with a new kernel or booted one.

    Such a node has no good build, and a trial that is held up would leave it with no driver. None for any other node.
    """
    if not (interim := facts.revision.interim_target(target, facts.node)) or facts.handover.predecessor:
        return None
    driver = state.driver
    if _has(state, interim):
        return interim if state.change or not driver.loaded else None
    is_new_here = driver.kernel != facts.node.kernel if driver else facts.is_joiner and not state.operands
    return interim if is_new_here and not state.failure else None


def _operands_differ(state: NodeState, facts: Facts, delegated: bool) -> bool:
    """Whether the node's operands must be restarted, switched or stopped, in a change of their own if need be."""
    if not state.operands:
        # Nothing is known of an admin's template, so even its first pod goes to a working node behind a canary.
        has_none = isinstance(state.phase, Serving) and not state.stopped_operands
        return has_none and bool(own_of(facts.revision.operands))
    if state.operands != facts.revision.operands or state.delegated != delegated:
        return True
    if state.change and state.change.operand_config:
        # Its pods may not exist yet, or have come from a template that was just being replaced.
        is_to_restart = state.is_open_in_its_change and facts.operands.outdated and facts.operands.ready
        return is_to_restart or not state.has_started_operands(facts.revision.revision.operands.config)
    return facts.operands.outdated


def _is_in_grace_period(state: NodeState, facts: Facts) -> bool:
    """Whether a node that is no longer selected still waits to leave. A label that flaps must not cost a drain."""
    if not state.driver and not state.operands:
        return False
    return not facts.clock.passed(state.unselected_since + facts.revision.leave_grace_period)


def _until_labelled(state: NodeState, facts: Facts, target: Target) -> Desired:
    """What a node should run until the admin moves its version label.

    That is what it has, or no driver if the label has been removed.
    """
    label = facts.revision.version_label
    problem = Problem(AWAITING_VERSION_LABEL, f"Set the node label {label}={target.version} to load that version.")
    had_label = bool(state.driver.version) or facts.loader.loads_by_version
    if (had_label and label not in facts.node.labels) or state.driver.kernel != facts.node.kernel:
        return _remove(state, facts, problem)
    return _hold(state, facts, problem)


def _is_to_be_reloaded(state: NodeState, facts: Facts) -> bool:
    """Whether the admin has asked for a reload, and it can begin.

    A change that is being proved ends first, or its failure would be blamed on a driver that is no longer wanted.
    """
    is_on_trial = isinstance(state.phase, Proving) and not state.failure
    return facts.reload_is_asked and state.driver.ever_loaded and not is_on_trial


def _driver_differs(state: NodeState, facts: Facts, target: Target, delegated: bool) -> bool:
    """Whether the node needs a load to have the target: it has another driver, or this one must be loaded again."""
    driver, seen = state.driver, facts.observation
    if driver.digest != target.driver.digest or driver.loader != target.loader:
        return True
    awaits_boot = driver.awaits_boot and facts.revision.changes_at_boot
    if awaits_boot or _is_to_be_reloaded(state, facts) or facts.handover.foreign:
        return True
    if driver.version == target.version or not facts.loader.loads_by_version:
        return False
    if delegated or state.delegated or facts.revision.all_at_once:
        # The plugin that a loader runs belongs to the version.
        return True
    # The same driver under an older version may stay, unless it has to be loaded afresh.
    return not driver.loaded and (not driver.ever_loaded or seen.empty or seen.failure is not None)
