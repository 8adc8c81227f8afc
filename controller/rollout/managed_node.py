"""A node that a policy concerns, before and during one pass.

Like Facts, Desired and Transition, these are never changed. They are not frozen only because every pass makes one of
each for every node, and freezing would triple that cost.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from controller.node.desired import Desired
from controller.node.evidence import why_not_serving
from controller.node.facts import NO_HANDOVER, Facts, Handover
from controller.node.handlers.failing import is_first_install
from controller.node.lineups import has_just_been_set_up
from controller.node.stack import NO_STACK, Stack
from controller.node.step import step, take_place
from controller.node.transitions import GIVING_MOVES, Move, Permit, Place, Transition
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.phases import AwaitingLoad, Reloading
from controller.stored.state import NodeState

_Key = TypeVar("_Key")


@dataclass(slots=True)
class FoundNode:
    """A node as the pass finds it: with its stored state, or one rebuilt from its labels."""

    node: Node
    state: NodeState
    selected: bool
    # Keeps the policy from taking the node on.
    obstacle: Problem | None
    handover: Handover
    stack: Stack = NO_STACK


def is_ours_alone(node: FoundNode | Facts) -> bool:
    """Whether no other policy has a say in what the node gets: there is no handover, and no dependency."""
    return node.handover is NO_HANDOVER and node.stack is NO_STACK


@dataclass(slots=True)
class ManagedNode:
    """A node with all that one pass knows of it, and the steps that it has taken so far."""

    node: Node
    # The state that this pass will store.
    state: NodeState
    # The state that the pass began with.
    found: NodeState
    selected: bool
    obstacle: Problem | None
    facts: Facts
    desired: Desired
    problem: Problem | None = None
    # Those of this pass, in order.
    transitions: tuple[Transition, ...] = ()
    # The permit with which it would go further.
    wants: Permit = Permit.NONE
    # For a queued node: which of the admin's terms keeps it from starting.
    waits_for: Problem | None = None
    # It rests, and its observations and its step are those of an earlier plan, which had nothing to write to it.
    is_kept: bool = False
    # The names of the resting nodes that are like it in all but name, and that the plan is therefore not shown.
    represents: Sequence[str] = ()

    @property
    def count(self) -> int:
        """How many nodes it counts for: itself, and those that it represents."""
        return 1 + len(self.represents)

    @property
    def is_bare(self) -> bool:
        """Whether the pass found nothing of the policy's on the node, and no other policy is handing it over."""
        return not self.found.is_taken_on and not self.facts.handover.predecessor

    @property
    def has_driver_loaded(self) -> bool:
        return self.state.driver.loaded and self.node.up

    @property
    def has_driver_ready(self) -> bool:
        """Whether the node is up, with its driver loaded and set up."""
        return self.state.driver.is_ready and self.node.up

    @property
    def is_served(self) -> bool:
        """Whether the policy has, or will give, anything on the node.

        Percentages are of these nodes, and not of those that it selects and cannot take on.
        """
        state = self.state
        return bool(self.desired.target or state.is_taken_on or state.quarantined or self.facts.handover.predecessor)

    @property
    def is_starting_up(self) -> bool:
        """Whether the node has rebooted, and is loading its driver or starting its operands with nobody's help.

        The rollout waits for such a node without stalling. After loadTimeout it no longer counts as starting up.
        """
        state, facts = self.state, self.facts
        is_reloading = isinstance(state.phase, Reloading) and state.no_consumers and not facts.observation.failure
        has_reloaded = state.last_move == Move.LOADED.name or has_just_been_set_up(state)
        has_reloaded = has_reloaded and not (facts.operands.failure or facts.set_up.failure)
        if state.change or not (is_reloading or has_reloaded) or not self.node.up or facts.revision.deleting:
            return False
        return not facts.clock.overdue(state.since, facts.revision.load_timeout)

    @property
    def is_loading_freely(self) -> bool:
        """Whether the node is about to report a load that is part of no change, as when it has joined or rebooted."""
        state, facts = self.state, self.facts
        is_loading = state.change is None and isinstance(state.phase, AwaitingLoad)
        return is_loading and self.node.up and facts.now < state.since + facts.revision.load_timeout

    @property
    def key(self) -> str:
        """The key of the build that the node is to have. Empty if it is to have no driver."""
        return self.desired.target.key if self.desired.target else ""

    @property
    def key_as_found(self) -> str:
        """The key of the build that the pass found on the node, whatever it is to have."""
        driver = self.found.driver
        return digests.canary_key(digests.driver_key(driver.loader, driver.digest), self.node.architecture)

    @property
    def is_first(self) -> bool:
        """Whether the node is getting a driver, and has none to go back to."""
        return is_first_install(self.state, self.facts, self.desired)

    @property
    def may_boot_with_its_build(self) -> bool:
        """Whether the rollout has already let its host load, in a reboot, the driver that it is to have."""
        change, target = self.state.change, self.desired.target
        return change is not None and target is not None and change.boots_with == target.driver.digest

    @property
    def why_not_serving(self) -> Problem | None:
        return why_not_serving(self.state, self.facts)

    @property
    def serves_its_build(self) -> bool:
        """Whether it is at rest and serves, with all that the revision has for it."""
        state, desired = self.state, self.desired
        if desired.build is None or desired.differs or desired.problem or not (state.at_rest and state.is_taken_on):
            return False
        # What was seen of operands that are opened in this pass says nothing.
        return state.operands == desired.operands == self.facts.operands.mode and not self.why_not_serving

    def waiting(self, reason: str) -> "ManagedNode":
        """The node with a reason to wait, in place of a step."""
        return replace(self, transitions=(*self.transitions, Transition(self.state, reason)))

    def stepped(self, permit: Permit | Place) -> "ManagedNode":
        """The node after one step with that permit or place, and any further steps that need no wait."""
        if isinstance(permit, Place):
            taken = take_place(self.state, self.facts, self.desired, self.wants, permit)
        else:
            taken = step(self.state, self.facts, self.desired, permit)
        problem, transitions = taken.problem or self.problem, (*self.transitions, taken)
        desired = self.desired.once_given() if taken.move and taken.move in GIVING_MOVES else self.desired
        managed = ManagedNode(
            self.node,
            taken.state,
            self.found,
            self.selected,
            self.obstacle,
            self.facts,
            desired,
            problem,
            transitions,
            taken.needs,
        )
        return managed.stepped(Permit.NONE) if taken.continues else managed


def count(nodes: Iterable[ManagedNode]) -> int:
    """How many nodes these are, with those that they represent."""
    return sum(managed.count for managed in nodes)


def count_by(key: Callable[[ManagedNode], _Key], nodes: Iterable[ManagedNode]) -> Counter[_Key]:
    counts = Counter[_Key]()
    for managed in nodes:
        counts[key(managed)] += managed.count
    return counts


def every_node(nodes: Iterable[ManagedNode], by_name: Mapping[str, Node]) -> Iterator[Node]:
    """The Nodes of these and of those that they represent, for a rule that reads more of them than a cohort shares."""
    for managed in nodes:
        yield managed.node
        yield from map(by_name.__getitem__, managed.represents)
