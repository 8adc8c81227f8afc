"""A node as the planner sees it, and what the planner may ask about it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from controller.drivers.goal import Target
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.snapshot.state import State


class Evidence(NamedTuple):
    """What a loader shows of the driver in a node's state. All false means that nothing is known."""

    loaded: bool = False  # proven, in this boot
    lost: bool = False  # positive evidence that it is gone, or going
    empty: bool = False  # the loader holds nothing here, and will load nothing by itself
    released: bool = False  # the unload or restore that was asked for is done
    failure: Problem | None = None
    waiting: Problem | None = None


LOADED = Evidence(loaded=True)


class Check(NamedTuple):
    passed: bool = False
    failure: Problem | None = None
    waiting: Problem | None = None


class Usage(NamedTuple):
    """A fresh reading of one node's pods."""

    consumers: tuple[str, ...] = ()
    operands: frozenset[str] = frozenset()


@dataclass(slots=True)
class Member:
    node: Node
    state: State
    selected: bool
    # Keeps the policy from taking the node on.
    obstacle: Problem | None = None

    # Set by the planner.
    evidence: Evidence = Evidence()  # noqa: RUF009 (immutable)
    target: Target | None = None
    plugin: str = ""
    differs: bool = False
    problem: Problem | None = None

    @property
    def serving(self) -> bool:
        return self.state.ready and self.node.up


class Observer(Protocol):
    def evidence(self, node: Node, state: State) -> Evidence: ...

    def check(self, target: Target, members: list[Member]) -> Check:
        """The check of an image, for nodes that wait to be given it."""

    def operands(self, node: Node) -> set[str]:
        """Roles of the policy's own pods on the node, from the cache."""

    def usage(self, node: Node) -> Usage | None:
        """None until the node's pods have been read; asking is what has them read."""

    def is_free(self, node: Node) -> bool | None:
        """Whether a node that is yet to be taken on has no consumer. Only so many are read in one pass."""
