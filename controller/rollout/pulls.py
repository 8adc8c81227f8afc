"""A node pulls its new images while it still works, so that none of the download is spent behind the taint.

The same pod says if the node cannot take the change, which then costs it no drain.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import filterfalse, islice
from typing import NamedTuple

from controller.node.transitions import Permit
from controller.objects.effects import Effect
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem

# The most nodes that pull ahead of their turn, which a registry should bear.
_MOST_AHEAD = 100
# With so many failing, the fault is likelier the registry's than the nodes', and more pulls would only add to it.
_MOST_FAILING = 10


class Pull(NamedTuple):
    """How far one node has got in pulling the images that it needs."""

    has_begun: bool = False
    # The images are there, or there is no way to get them there ahead of the change.
    is_over: bool = False
    failure: Problem | None = None
    effects: tuple[Effect, ...] = ()
    # Its pod does not start there, and the loader's may not either.
    cannot_start: bool = False


NOTHING_TO_PULL = Pull(is_over=True)
Puller = Callable[[ManagedNode], Pull]


def together(pulls: Sequence[Pull]) -> Pull:
    return Pull(
        any(each.has_begun for each in pulls),
        all(each.is_over for each in pulls),
        next((each.failure for each in pulls if each.failure), None),
        tuple(effect for each in pulls for effect in each.effects),
        any(each.cannot_start for each in pulls),
    )


def _gains_by_pulling(managed: ManagedNode) -> bool:
    """Whether the node should pull ahead of its change.

    There is no point if it is in the budget already, has lost its driver, or is not to be tainted.
    """
    state, desired = managed.state, managed.desired
    is_working = managed.wants is Permit.START and not state.change and (state.driver.loaded or not state.driver)
    return is_working and bool(desired.new_driver or (desired.operands_differ and desired.operands))


class Pulls:
    """The pulls of one pass. One that has begun goes on for as long as its node is queued."""

    def __init__(self, pull: Puller, queue: Iterable[ManagedNode], with_pods: Container[str]) -> None:
        """No pull can have begun on a node that is not among `with_pods`."""
        self._pull = pull
        found = ((each.node.name, self._of(each)) for each in queue if each.node.name in with_pods)
        self._wanted = {name: pull for name, pull in found if pull.has_begun}
        # By node.
        self.failures = {name: pull.failure for name, pull in self._wanted.items() if pull.failure}
        self.doubtful_nodes = {name for name, pull in self._wanted.items() if pull.cannot_start}

    def _of(self, managed: ManagedNode) -> Pull:
        return self._pull(managed) if _gains_by_pulling(managed) else NOTHING_TO_PULL

    def cannot_end(self, managed: ManagedNode) -> bool:
        """Whether the node's pull has failed, or may not begin since too many others have."""
        name = managed.node.name
        if name in self._wanted:
            return name in self.failures
        return len(self.failures) >= _MOST_FAILING and _gains_by_pulling(managed)

    def is_under_way(self, managed: ManagedNode) -> bool:
        return not self._wanted.get(managed.node.name, NOTHING_TO_PULL).is_over

    def begin(self, managed: ManagedNode) -> None:
        if managed.node.name not in self._wanted:
            self._wanted[managed.node.name] = self._of(managed)

    def begin_ahead(self, next_in_line: Iterable[ManagedNode], budget: int) -> None:
        """Begins the pulls of the next wave, so that they run while the present one changes and soaks."""
        for managed in islice(filterfalse(self.cannot_end, next_in_line), min(budget, _MOST_AHEAD)):
            self.begin(managed)

    @property
    def nodes(self) -> Iterable[str]:
        """The nodes whose turn to pull has come, also those with nothing to pull."""
        return self._wanted

    @property
    def under_way(self) -> frozenset[str]:
        return frozenset(name for name, pull in self._wanted.items() if not pull.is_over and not pull.failure)

    @property
    def effects(self) -> list[Effect]:
        return [effect for pull in self._wanted.values() for effect in pull.effects]
