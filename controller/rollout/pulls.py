"""A node pulls its new image while it still works, so that none of the download is spent behind the taint.

The same pod says if the node cannot take the change, which then costs it no drain.
"""

from collections.abc import Callable, Container, Iterable
from itertools import filterfalse, islice
from typing import NamedTuple

from controller.drivers.desired_revision import Target
from controller.node.transitions import Permit
from controller.objects.effects import Effect
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem

# The most nodes that pull ahead of their turn, which a registry should bear.
_MOST_AHEAD = 100
# With so many failing, the fault is likelier the registry's than the nodes', and more pulls would only add to it.
_MOST_FAILING = 10


class Pull(NamedTuple):
    """Of one image, on one node."""

    has_begun: bool = False
    # The image is there, or there is no way to get it there ahead of the load.
    is_over: bool = False
    failure: Problem | None = None
    effects: tuple[Effect, ...] = ()
    # Its pod does not start there, and the loader's may not either.
    cannot_start: bool = False


NOTHING_TO_PULL = Pull(is_over=True)
Puller = Callable[[Target, Node], Pull]


def _image_for(managed: ManagedNode) -> Target | None:
    """A node that is in the budget already, or has lost its driver, or is not to be tainted, gains nothing."""
    state = managed.state
    is_working = managed.wants is Permit.START and not state.change and (state.driver.loaded or not state.driver)
    return managed.desired.new_driver if is_working else None


class Pulls:
    """Those of one pass. A pull that has begun goes on for as long as its node is queued."""

    def __init__(self, pull: Puller, queue: Iterable[ManagedNode], with_pods: Container[str]) -> None:
        """No pull can have begun on a node that is not among `with_pods`."""
        self._pull = pull
        found = ((each.node.name, self._of(each)) for each in queue if each.node.name in with_pods)
        self._wanted = {name: pull for name, pull in found if pull.has_begun}
        # By node.
        self.failures = {name: pull.failure for name, pull in self._wanted.items() if pull.failure}
        self.doubtful_nodes = {name for name, pull in self._wanted.items() if pull.cannot_start}

    def _of(self, managed: ManagedNode) -> Pull:
        target = _image_for(managed)
        return self._pull(target, managed.node) if target else NOTHING_TO_PULL

    def cannot_end(self, managed: ManagedNode) -> bool:
        """It has failed, or is not to begin for now."""
        name = managed.node.name
        if name in self._wanted:
            return name in self.failures
        return len(self.failures) >= _MOST_FAILING and _image_for(managed) is not None

    def is_under_way(self, managed: ManagedNode) -> bool:
        return not self._wanted.get(managed.node.name, NOTHING_TO_PULL).is_over

    def begin(self, managed: ManagedNode) -> None:
        if managed.node.name not in self._wanted:
            self._wanted[managed.node.name] = self._of(managed)

    def begin_ahead(self, next_in_line: Iterable[ManagedNode], budget: int) -> None:
        """For one more wave, whose pulls then pass while the present one changes and soaks."""
        for managed in islice(filterfalse(self.cannot_end, next_in_line), min(budget, _MOST_AHEAD)):
            self.begin(managed)

    @property
    def under_way(self) -> frozenset[str]:
        return frozenset(name for name, pull in self._wanted.items() if not pull.is_over and not pull.failure)

    @property
    def effects(self) -> list[Effect]:
        return [effect for pull in self._wanted.values() for effect in pull.effects]
