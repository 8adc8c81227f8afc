"""Which of the queued nodes start now: each must pass the verdict, the admin's terms, exposure and the gate."""

from collections.abc import Iterator, Mapping, Set
from itertools import filterfalse, islice

from controller.drivers.desired_revision import DesiredRevision
from controller.node import evidence
from controller.node.facts import Occupancy
from controller.node.handlers import next_boot
from controller.node.handlers.change import admins_exemption, is_withheld
from controller.node.transitions import Permit, Place
from controller.rollout.exposure import Exposure, is_ours_to_choose, needs_canary
from controller.rollout.gate import Gate
from controller.rollout.image_checks import ImageChecks
from controller.rollout.managed_node import ManagedNode, is_ours_alone
from controller.rollout.order import needs_reading, occupancy
from controller.rollout.pulls import Pulls
from controller.rollout.terms import AWAITING_WINDOW, Terms
from controller.snapshot.problem import Problem
from controller.stored.state import Exemption

# The most queued nodes whose pods one pass asks to have read.
_READ_AHEAD = 250


def has_just_rebooted(managed: ManagedNode) -> bool:
    """Whether the node has just rebooted under OnNextBoot, so that it has its turn now or not until its next boot."""
    return next_boot.has_come(managed.state, managed.facts, managed.desired)


def is_held_back(revision: DesiredRevision, managed: ManagedNode, stall: Problem | None) -> bool:
    """Whether the verdict keeps the node from starting until someone acts.

    One that has failed is kept only from a new driver.
    """
    if managed.facts.is_claimed or (managed.state.failure and not managed.desired.new_driver):
        return False
    is_stalled = stall is not None and not managed.desired.is_safe and not managed.state.holds_a_place
    return is_stalled or is_withheld(revision, managed.desired)


def _is_paused(revision: DesiredRevision, managed: ManagedNode) -> bool:
    """Whether a pause keeps the node from starting.

    It does not keep a node on a driver that failed there, nor a joiner from a good revision's build.
    """
    desired = managed.desired
    is_mended = managed.state.failure and desired.is_safe and desired.build is None
    if not revision.is_paused or is_mended or (desired.is_interim and managed.wants is Permit.LOAD):
        return False
    is_a_joiner = managed.wants is Permit.LOAD and not is_ours_to_choose(managed)
    return revision.on_trial or revision.orphaning or not is_a_joiner


def _has_its_own_fault(managed: ManagedNode) -> bool:
    return managed.state.change is not None and managed.state.change.has_own_fault


def _only_awaits_room(managed: ManagedNode) -> bool:
    """Whether the node works on with a driver that we chose, and no other policy or Lease has a say in its turn."""
    state, facts = managed.state, managed.facts
    works_on = state.at_rest and state.driver.loaded and not state.driver.manual
    return works_on and facts.heartbeat is None and is_ours_alone(facts)


def _may_be_busy(managed: ManagedNode) -> bool:
    """Whether the node's pods must be read to tell what its change would disturb."""
    return needs_reading(managed) and not managed.state.change and not has_just_rebooted(managed)


class Admission:
    """Goes through the queue once, and decides which nodes start in this pass.

    A node that is granted a place but cannot start yet, as while it pulls its image, keeps that place for this pass
    alone.
    """

    def __init__(
        self, revision: DesiredRevision, terms: Terms, checks: ImageChecks, pulls: Pulls, exposure: Exposure, gate: Gate
    ) -> None:
        self._revision, self._terms, self._checks = revision, terms, checks
        self._pulls, self._exposure, self._gate = pulls, exposure, gate
        # All by node. Those that start, and why others wait, where that is not just for their turn.
        self.places: dict[str, Place] = {}
        self.waits: dict[str, Problem] = {}
        # Those that have a place and will start by themselves, with what each lacks.
        self.imminent: dict[str, str] = {}
        # Those whose pods, and whose Leases, are to be read.
        self.to_read: set[str] = set()
        self.to_hear: set[str] = set()
        self._next_in_line: list[ManagedNode] = []

    def admit(self, queue: list[ManagedNode], busy: Mapping[str, str], unreadable: Set[str], limit: int) -> None:
        """Gives each queued node a place, or a reason to wait.

        `queue` is in the order in which nodes should go. `busy` has the other policy that is changing each node.
        """
        awaits_canaries = self._exposure.awaits_canaries(filterfalse(self._terms.awaits_the_group, queue))
        for managed in self._worth_a_look(queue, busy):
            name, exemption = managed.node.name, admins_exemption(managed.state, managed.facts, managed.desired)
            if managed.facts.is_claimed:
                # The policy that waits for it has made room for this.
                self._start(managed, self._grant(managed))
            elif _is_paused(self._revision, managed):
                if managed.state.lacks_its_driver:
                    self.waits[name] = Problem("Paused", f"{name} has no driver, and gets none until the pause ends.")
            elif not exemption and (wait := self._terms.why_wait(managed)):
                self._wait(managed, wait)
            elif name in busy:
                self.waits[name] = Problem("AwaitingPolicy", f"Policy {busy[name]} is changing {name}.")
            elif not self._checks.allow(managed):
                continue
            elif exemption:
                self._start(managed, self._grant(managed, exemption))
            elif self._yields_to_a_sound_canary(managed, queue):
                self._next_in_line.append(managed)
            elif not self._pulls.cannot_end(managed):
                self._take_turn(managed, unreadable, awaits_canaries=awaits_canaries)
        if self.to_read:
            self._read_ahead(queue)
        else:
            self._pulls.begin_ahead(filter(self._checks.allow, self._next_in_line), limit)

    def _worth_a_look(self, queue: list[ManagedNode], busy: Mapping[str, str]) -> Iterator[ManagedNode]:
        """The queue, less the nodes that can only wait for room once the budget is full. A long queue is mostly those.

        Each of them goes straight to the end of the line of those that may pull ahead.
        """
        has_no_terms = self._terms.are_none and not (self._revision.is_paused or self._revision.all_at_once)
        for managed in queue:
            name = managed.node.name
            if has_no_terms and self._gate.is_shut_to(name) and name not in busy and _only_awaits_room(managed):
                self._next_in_line.append(managed)
            else:
                yield managed

    def _yields_to_a_sound_canary(self, managed: ManagedNode, queue: list[ManagedNode]) -> bool:
        """Whether the node would be a canary whose failure says nothing, while another could be one in its stead."""
        if not _has_its_own_fault(managed) or not needs_canary(self._revision, managed):
            return False
        alike = (each for each in queue if each.desired.build == managed.desired.build)
        return not all(_has_its_own_fault(each) or self._terms.awaits_the_group(each) for each in alike)

    def _grant(self, managed: ManagedNode, exemption: Exemption = Exemption.NONE) -> Place | None:
        """Asks the gate for a place.

        A node that has no driver after a boot or a loss, or has just joined, has nothing more to lose, and so does not
        count as healthy.
        """
        has_nothing = managed.state.lacks_its_driver or (managed.is_bare and managed.facts.is_joiner)
        return self._gate.grant(managed.node.name, is_healthy=not has_nothing, exemption=exemption)

    def _start(self, managed: ManagedNode, place: Place | None) -> None:
        if place is not None:
            self.places[managed.node.name] = place

    def _wait(self, managed: ManagedNode, why: Problem) -> None:
        self.waits[managed.node.name] = why
        self._next_in_line.append(managed)
        if why.reason == AWAITING_WINDOW:
            # If the window would open to no purpose, the admin can fix that beforehand.
            self._gate.has_room(managed.node.name, is_healthy=True)

    def _take_turn(self, managed: ManagedNode, unreadable: Set[str], *, awaits_canaries: bool) -> None:
        """Starts a node whose terms are met, if it is alive and both its build's wave and the budget have room."""
        name, is_canary = managed.node.name, needs_canary(self._revision, managed)
        if has_just_rebooted(managed):
            # It is out in any case, so only the proof of its build can keep it waiting.
            if not is_canary or self._exposure.has_room(managed, Permit.START):
                self._exposure.enter(managed, Permit.START)
                self._start(managed, self._grant(managed, Exemption.NEXT_BOOT))
            return
        if silence := evidence.silence(managed.facts):
            self.waits[name] = silence
            self.to_hear.add(name)
            return
        is_an_upgrade = managed.desired.build is not None and not (
            managed.desired.is_safe or is_canary or managed.is_first
        )
        # One that uses up the budget must not wait for another kernel's canary, which may be waiting for that room.
        lets_canaries_go_first = awaits_canaries and is_an_upgrade and not self._gate.counts(name)
        if lets_canaries_go_first or not self._exposure.has_room(managed, Permit.START):
            self._next_in_line.append(managed)
            return
        if (place := self._grant(managed)) is None:
            self._next_in_line.append(managed)
            return
        self._terms.note_turn(managed)
        self._exposure.enter(managed, Permit.START)
        if lacks := self._what_it_lacks(managed, unreadable):
            self.imminent[name] = lacks
        else:
            self._start(managed, place)

    def _what_it_lacks(self, managed: ManagedNode, unreadable: Set[str]) -> str:
        """What a node with a place still waits for, in words, and asks for that. Empty if it can start.

        Its pods are read before it pulls. Otherwise every node of a busy fleet would pull before any started.
        """
        name, needs_a_sign_of_life = managed.node.name, self._revision.soak and not managed.state.is_tainted
        if not self._pulls.is_under_way(managed) and _may_be_busy(managed) and name not in unreadable:
            self.to_read.add(name)
            self.to_hear.update([name] if managed.facts.heartbeat else [])
            return "its pods are being read"
        self.to_hear.update([name] if needs_a_sign_of_life else [])
        self._pulls.begin(managed)
        if self._pulls.is_under_way(managed):
            return "it pulls its new image"
        is_unheard = needs_a_sign_of_life and not evidence.was_just_seen_alive(managed.facts)
        return "it starts once its kubelet has renewed its Lease" if is_unheard else ""

    def _read_ahead(self, queue: list[ManagedNode]) -> None:
        """Asks for more queued nodes' pods to be read: one more for each that has been found busy.

        A busy fleet then takes few passes to look through.
        """
        busy = sum(occupancy(managed) > Occupancy.UNKNOWN for managed in queue)
        further = (each.node.name for each in queue if each.node.name not in self.waits and _may_be_busy(each))
        self.to_read.update(islice(further, min(len(self.to_read) + busy, _READ_AHEAD)))
