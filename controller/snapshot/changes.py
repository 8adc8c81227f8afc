"""Finds what has changed between two passes, and keeps selections of nodes up to date by that.

A Python loop over 5,000 nodes takes milliseconds, which a pass that changes ten of them cannot spend on every rule.
The caches keep an object for as long as it is the same, so a comparison of identities finds the few to look at.
"""

from collections.abc import Callable, Hashable, Mapping
from itertools import compress
from operator import is_not

from controller.snapshot.node import Node

NodeTest = Callable[..., object]


def replaced(before: Mapping[str, object], after: Mapping[str, object]) -> set[str]:
    """The keys that have come or gone, or now have another object."""
    if before is after:
        return set()
    keys = set(compress(after, map(is_not, after.values(), map(before.get, after))))
    has_lost_any = len(before) + len(keys.difference(before)) > len(after)
    return keys.union(before.keys() - after.keys()) if has_lost_any else keys


class Selections:
    """The nodes that pass each test. One that the pass before made too is repeated only where it might now hold."""

    def __init__(self, nodes: Mapping[str, Node], earlier: "Selections | None") -> None:
        self._nodes = nodes
        self._found: dict[Hashable, dict[str, Node]] = {}
        self._earlier: dict[Hashable, dict[str, Node]] = earlier._found if earlier else {}
        self._replaced = replaced(earlier._nodes, nodes) if earlier else set()

    def where(self, test: NodeTest, *arguments: Hashable) -> Mapping[str, Node]:
        key = test, arguments
        if key not in self._found:
            names = self._replaced.union(self._earlier[key]) if key in self._earlier else self._nodes
            nodes = filter(None, map(self._nodes.get, names))
            self._found[key] = {node.name: node for node in nodes if test(node, *arguments)}
        return self._found[key]
