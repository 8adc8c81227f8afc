"""When a revision is complete, and when it and its builds become good."""

from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.history import Watches
from controller.node.desired import AWAITING_VERSION_LABEL
from controller.node.handlers.failing import is_excused, loss_since
from controller.node.handlers.watching import has_outlived_it, lasting_fault
from controller.node.transitions import Permit
from controller.rollout.exposure import needs_canary
from controller.rollout.managed_node import ManagedNode, count
from controller.rollout.verdict import tolerated_losses
from controller.snapshot.problem import Problem
from controller.stored.phases import Failed
from controller.stored.revisions import Fate, Suspect

# How long a driver that no node has tried waits for its only nodes to come back up.
_UNTRIED_SECONDS = 3600


def promoted(revision: DesiredRevision, nodes: list[ManagedNode], fate: Fate) -> tuple[Fate, frozenset[str]]:
    """The fate to store, and the builds to add to those of the last good revision.

    A revision is complete while it serves, once every node that had a driver has soaked on it. It is good when no node
    is watched any more either, and one has outlived its watch. The build for a kernel that comes later becomes good
    by itself, in the same way.
    """
    if fate.halt or revision.has_no_way_back or revision.deleting:
        return fate._replace(is_complete=False), frozenset()
    on_trial = [
        each for each in nodes if not each.desired.is_safe and each.desired.build not in (None, *fate.failed_builds)
    ]
    is_calm = not fate.ledger.watched and not any(map(_is_on_its_way, on_trial))
    if fate.good or fate.failure:
        return fate._replace(is_complete=False), _outlived(on_trial, fate) - {""} if is_calm else frozenset()
    is_finished = not any(_is_unfinished(revision, managed) for managed in nodes)
    gives_nothing = not (revision.has_driver or revision.operands)
    if not (fate.is_complete or is_finished) or not (gives_nothing or any(each.serves_its_build for each in nodes)):
        return fate._replace(is_complete=False), frozenset()
    builds = _outlived(nodes, fate)
    is_good = is_calm and is_finished and (gives_nothing or bool(builds))
    return fate._replace(good=is_good, is_complete=not is_good, good_builds=builds - {""}), frozenset()


def watches_of_the_way_back(revision: DesiredRevision, nodes: list[ManagedNode]) -> Watches:
    """Follows the watches that an edit would otherwise have cut short, until they end or their nodes are changed."""
    good, watched = revision.last_good, revision.watched_on_the_way_back
    if not good or not watched:
        return Watches()
    running, lost, faults, builds = set[str](), set[str](), dict[str, Problem](), dict[str, Suspect]()
    for managed in (each for each in nodes if each.node.uid in watched):
        state, facts, uid = managed.found, managed.facts, managed.node.uid
        if not (watch := state.watch) or watch.is_excused or state.change:
            continue
        if not watch.faltering_since and facts.clock.passed(watch.until):
            continue
        loss = loss_since(watch.boot, facts)
        if not (problem := loss or lasting_fault(state, facts)):
            running.add(uid)
        elif not (loss and is_excused(state, facts, managed.desired)):
            cause = Problem(problem.reason, f"On {managed.node.name}: {problem.message}")
            builds[managed.key_as_found] = Suspect(state.driver.kernel, *cause)
            if loss:
                lost.add(uid)
            else:
                faults[uid] = cause
    fleet, failed = count(each for each in nodes if each.is_served), len(good.fate.failed_on.union(lost, faults))
    losses_tolerated = tolerated_losses(revision.upgrade, fleet)
    # As in the verdict, one odd node does not fail a driver that has no good one before it.
    faults_tolerated = revision.upgrade.tolerated_failures(fleet) if len(revision.good) > 1 else losses_tolerated
    fault = faults[min(faults)] if faults and failed > faults_tolerated else None
    is_past_tolerance = fault is not None or (bool(lost) and failed > losses_tolerated)
    return Watches(frozenset(running), frozenset({*lost, *faults}), is_past_tolerance, fault, builds)


def _is_on_its_way(managed: ManagedNode) -> bool:
    return (
        managed.node.up
        and not managed.state.failure
        and (bool(managed.state.change) or managed.wants is not Permit.NONE)
    )


def _outlived(nodes: list[ManagedNode], fate: Fate) -> frozenset[str]:
    """The builds that are good already, or that a node still serves with after its watch.

    A deleted node shows nothing.
    """
    builds = set[str]()
    for managed in nodes:
        if managed.key in builds or managed.node.uid in fate.ledger.watched or not managed.serves_its_build:
            continue
        if managed.desired.is_safe or has_outlived_it(managed.state, managed.facts):
            builds.add(managed.key)
    return frozenset(builds - fate.failed_builds)


def _is_unfinished(revision: DesiredRevision, managed: ManagedNode) -> bool:
    """Whether the node keeps the revision from being complete."""
    node, state, desired, ledger = managed.node, managed.state, managed.desired, revision.fate.ledger
    if desired.problem and desired.problem.reason == "NoKernelMapping" and managed.has_driver_loaded:
        # A revision that has lost a kernel's mapping is no way back for that kernel's nodes.
        return True
    if desired.problem and desired.problem.reason == AWAITING_VERSION_LABEL:
        # Such a revision has no canary and no watches. The admin vouches for it only by giving it to every node.
        return node.up
    if not state.change and not desired.differs:
        return bool(ledger.changed) and node.up and managed.why_not_serving is not None and node.uid in ledger.changed
    is_passed_over = state.returning is not None and not state.change
    if node.is_marked_for_removal or is_passed_over or desired.build is None or managed.is_first:
        return False
    if isinstance(state.phase, Failed) and not state.driver.loaded and not desired.driver_differs:
        # Its failure is entered, or belongs to an earlier rollout of the same driver.
        return False
    if state.change:
        # A failure that is tolerated does not keep the revision on trial for ever.
        is_given_up = state.failure and (node.uid in ledger.failed_nodes or not state.holds_a_place)
        return not is_given_up or (node.up and not isinstance(state.phase, Failed))
    is_awaited = needs_canary(revision, managed) and not managed.facts.clock.passed(node.down_since + _UNTRIED_SECONDS)
    return node.up or is_awaited
