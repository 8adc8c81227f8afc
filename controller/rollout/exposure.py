"""Rule 2, exposure: a build earns its nodes. If n nodes have soaked on it, n + 1 may be trying it at once.

Say 20 nodes are to get a new build, with maxUnavailable at 8. None has passed, so one canary tries it. Once that has
soaked, 2 may be on trial; when those have too, 4; and then 8, which is the budget. A node that joins meanwhile gets the
last good build until the canary has passed, and the new one at once after that. A way back to a good build has no
canary and no waves.

Nodes that count against each other in this way share a *lane*, and its *width* is how many of them may be on trial.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from controller.drivers.desired_revision import DesiredRevision
from controller.node import at_boot
from controller.node.facts import Occupancy
from controller.node.handlers.draining import is_blocked
from controller.node.handlers.failing import tries_new_operands
from controller.node.transitions import Permit
from controller.rollout.managed_node import ManagedNode, count_by
from controller.rollout.order import needs_reading, occupancy
from controller.stored.phases import Draining, Stopping

# The canaries of an upgrade go one after another, whatever their kernels.
_UPGRADE = "upgrade"


def needs_canary(revision: DesiredRevision, managed: ManagedNode) -> bool:
    return managed.desired.build is not None and revision.needs_canary(managed.desired.build)


def lanes(revision: DesiredRevision, managed: ManagedNode) -> tuple[str | None, ...]:
    """The lanes in which the node counts. Each build has one, and the canaries of an upgrade share another.

    The canaries of one kernel and architecture share a third, since two revisions' builds may have the same modules.
    """
    build, node = managed.desired.build, managed.node
    if not needs_canary(revision, managed):
        return (build,)
    platform = (f"{node.kernel} {node.architecture}",) if build else ()
    return (build, *platform) if managed.is_first else (build, *platform, _UPGRADE)


def width(revision: DesiredRevision, managed: ManagedNode, passed: Counter[str | None]) -> float:
    """How many nodes of this one's lane may be on trial at once.

    `passed` counts the nodes that have soaked, by build.
    """
    if needs_canary(revision, managed):
        return 1
    has_waves = managed.desired.build is not None and not managed.desired.is_safe
    return passed[managed.desired.build] + 1 if has_waves and revision.soak and not revision.all_at_once else math.inf


def is_ours_to_choose(managed: ManagedNode) -> bool:
    """Whether we choose when a waiting node loads. We do not for one that has just joined, or booted a new kernel."""
    return not managed.facts.is_joiner and not managed.state.driver.ever_loaded


def loads_at_once(revision: DesiredRevision, managed: ManagedNode) -> bool:
    """Whether a node that waits to load, and holds no place, needs none."""
    target, build = managed.desired.target, managed.desired.build
    has_proof_off = not revision.soak or revision.revision.manual
    if target and managed.desired.is_interim:
        return revision.has_earned_joiners(target.key)
    if target is None or not is_ours_to_choose(managed):
        return target is not None and revision.gives_at_once(target)
    if build is None:
        return has_proof_off
    is_open = not (revision.is_paused or revision.withholds(build) or revision.awaits_its_canary_group)
    return has_proof_off and is_open and not revision.needs_canary(build)


def _is_on_trial(managed: ManagedNode) -> bool:
    """Whether a changing node takes up room in its lane.

    One that has failed does not, nor one that someone else has taken down. Nor does one whose build an edit has
    replaced, unless it is still trying the same first driver. Nor does one that needs a place before it can load, or it
    and the holder of that place could wait for each other.
    """
    state, is_overtaken = managed.state, managed.desired.driver_differs or not managed.is_first
    if (state.failure and not isinstance(state.phase, Draining)) or (managed.wants is Permit.START and is_overtaken):
        return False
    is_to_load_afresh = managed.desired.driver_differs or isinstance(state.phase, Stopping)
    has_yet_to_queue = not state.holds_a_place and is_to_load_afresh
    is_excused = managed.node.is_marked_for_removal or (state.change is not None and state.change.is_away)
    return not has_yet_to_queue and (managed.node.up or not is_excused)


def _is_on_trial_for_its_predecessor(managed: ManagedNode) -> bool:
    """Whether the policy that is handing the node over is trying on it the very driver that this one wants."""
    theirs, target = managed.facts.handover.predecessor_state, managed.desired.target
    is_tried = theirs.is_disrupted and not theirs.failure and not managed.state.change
    return is_tried and target is not None and theirs.driver.digest == target.driver.digest


def _with_the_build_that_it_tries(revision: DesiredRevision, managed: ManagedNode) -> ManagedNode:
    """The node, counted under the build that it runs, or that its host has been told to boot with.

    One that is no longer selected, or keeps its old driver, is to have no build. It may still be trying one, or its
    operands.
    """
    target, state = revision.target(managed.node), managed.state
    tried = at_boot.build_for_one_boot(state.driver.kept) or state.driver.digest
    if managed.desired.build is not None or not target or not state.is_disrupted:
        return managed
    if tried == target.driver.digest or tries_new_operands(state, managed.facts):
        return replace(managed, desired=replace(managed.desired, build=target.key))
    return managed


class Exposure:
    """Counts the nodes on trial in each lane, at each of the three steps that the rollout permits.

    A node whose drain is blocked lets an idle one start in its stead, and must find room again before it goes further.
    """

    def __init__(
        self, revision: DesiredRevision, changing: list[ManagedNode], queue: list[ManagedNode], fleet: list[ManagedNode]
    ) -> None:
        self._revision, self._fleet = revision, fleet
        self._at: dict[Permit, Counter[str | None]] = {
            each: Counter() for each in (Permit.START, Permit.STOP, Permit.LOAD)
        }
        self._started, self._blocked = set[str](), set[str | None]()
        for managed in queue:
            if managed.facts.handover.predecessor and _is_on_trial_for_its_predecessor(managed):
                self.enter(managed, Permit.START)
        for managed in filter(_is_on_trial, changing):
            managed = _with_the_build_that_it_tries(revision, managed)
            if is_blocked(managed.state, managed.facts):
                self._blocked.add(managed.desired.build)
                continue
            self.enter(managed, Permit.START)
            if not isinstance(managed.state.phase, Draining):
                self.enter(managed, Permit.STOP)
                has_it = not managed.desired.driver_differs and managed.wants is not Permit.LOAD
                if has_it or managed.may_boot_with_its_build:
                    self.enter(managed, Permit.LOAD)

    @cached_property
    def _passed(self) -> Counter[str | None]:
        changed = set(self._revision.fate.ledger.changed)
        passed = (each for each in self._fleet if each.node.uid in changed and each.serves_its_build)
        return count_by(lambda each: each.desired.build, passed)

    def has_room(self, managed: ManagedNode, step: Permit) -> bool:
        if step is Permit.START and managed.node.name in self._started:
            return True
        if step is Permit.START and self._is_no_stand_in(managed):
            return False
        count = max(self._at[step][each] for each in lanes(self._revision, managed))
        return count == 0 or count < width(self._revision, managed, self._passed if self._revision.soak else Counter())

    def enter(self, managed: ManagedNode, step: Permit) -> None:
        if step is not Permit.START or managed.node.name not in self._started:
            self._at[step].update(lanes(self._revision, managed))
        self._started.add(managed.node.name)

    def _is_no_stand_in(self, managed: ManagedNode) -> bool:
        """Whether the canary of the node's build cannot be drained, and this node is too busy to replace it."""
        is_canary = managed.desired.build in self._blocked and needs_canary(self._revision, managed)
        if not is_canary or managed.state.change:
            return False
        return occupancy(managed) >= Occupancy.IN_USE and not needs_reading(managed)

    def awaits_canaries(self, queue: Iterable[ManagedNode]) -> bool:
        """Whether the rest of an upgrade must wait.

        It does until every kernel's canary has passed, or is blocked with no idle node to stand in.
        """
        to_come = (each for each in queue if _UPGRADE in lanes(self._revision, each))
        return self._at[Permit.START][_UPGRADE] > 0 or not all(map(self._is_no_stand_in, to_come))
