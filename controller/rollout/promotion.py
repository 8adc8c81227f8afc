"""When a revision is complete, and when it and its builds become good."""

from controller.drivers.desired_revision import DesiredRevision
from controller.node.transitions import Permit
from controller.rollout.exposure import needs_canary
from controller.rollout.managed_node import ManagedNode
from controller.stored.phases import Failed
from controller.stored.revisions import Fate

# How long a driver that no node has tried waits for its only nodes to come back up.
_UNTRIED_SECONDS = 3600


def promoted(revision: DesiredRevision, nodes: list[ManagedNode], fate: Fate) -> tuple[Fate, frozenset[str]]:
    """The fate to store, and the builds to add to those of the last good revision.

    A revision is complete once it serves, and every node that had a driver has soaked on it. It is good when no node
    is watched any more either. The build for a kernel that comes later becomes good by itself, in the same way.
    """
    if fate.halt or revision.has_no_way_back or revision.deleting:
        return fate._replace(is_complete=False), frozenset()
    on_trial = [
        each for each in nodes if not each.desired.is_safe and each.desired.build not in (None, *fate.failed_builds)
    ]
    is_calm = not fate.ledger.watched and not any(map(_is_on_its_way, on_trial))
    if fate.good or fate.failure:
        return fate._replace(is_complete=False), _soaked_builds(on_trial, fate) if is_calm else frozenset()
    is_finished = not any(_is_unfinished(revision, managed) for managed in nodes)
    has_served = any(managed.serves_its_build for managed in nodes) or not (revision.has_driver or revision.operands)
    if not fate.is_complete and not (is_finished and has_served):
        return fate, frozenset()
    is_good = is_calm and is_finished
    return fate._replace(good=is_good, is_complete=not is_good, good_builds=_soaked_builds(nodes, fate)), frozenset()


def _is_on_its_way(managed: ManagedNode) -> bool:
    return (
        managed.node.up
        and not managed.state.failure
        and (bool(managed.state.change) or managed.wants is not Permit.NONE)
    )


def _soaked_builds(nodes: list[ManagedNode], fate: Fate) -> frozenset[str]:
    """A loader can load a build by itself, with no canary. That counts once the node has outlived its watch."""
    builds = set(fate.ledger.proven)
    for managed in nodes:
        watch, is_known = managed.state.watch, managed.key in builds
        if not is_known and managed.serves_its_build:
            is_watched = watch and not watch.was_changed and not managed.desired.is_safe
            if not (watch and is_watched) or managed.facts.clock.passed(watch.until):
                builds.add(managed.key)
    return frozenset(builds - fate.failed_builds - {""})


def _is_unfinished(revision: DesiredRevision, managed: ManagedNode) -> bool:
    node, state, desired, ledger = managed.node, managed.state, managed.desired, revision.fate.ledger
    if desired.problem and desired.problem.reason == "NoKernelMapping" and managed.has_driver_loaded:
        # A revision that has lost a kernel's mapping is no way back for that kernel's nodes.
        return True
    if not state.change and not desired.differs:
        return bool(ledger.changed) and node.up and managed.why_not_serving is not None and node.uid in ledger.changed
    if node.is_marked_for_removal or desired.build is None or managed.is_first:
        return False
    if isinstance(state.phase, Failed) and not state.driver.loaded and not desired.driver_differs:
        # Its failure is entered, or belongs to an earlier rollout of the same driver.
        return False
    if state.change:
        # A failure that is tolerated does not keep the revision on trial for ever.
        is_given_up = state.failure and (node.uid in ledger.failed or not state.holds_a_place)
        return not is_given_up or (node.up and not isinstance(state.phase, Failed))
    is_awaited = needs_canary(revision, managed) and not managed.facts.clock.passed(node.down_since + _UNTRIED_SECONDS)
    return node.up or is_awaited
