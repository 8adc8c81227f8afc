"""Nodes' problems, grouped by cause so that status stays small."""

from collections import defaultdict
from collections.abc import Iterable

from api import Json
from controller.snapshot.problem import Problem

_MOST_PROBLEMS, _MOST_NODES = 20, 5


def group(problems: Iterable[tuple[str, Problem]]) -> list[Json]:
    """From (node, problem) pairs; the commonest first."""
    nodes = defaultdict(list)
    for node, problem in problems:
        nodes[problem].append(node)
    common = sorted(nodes.items(), key=lambda item: (-len(item[1]), item[0]))[:_MOST_PROBLEMS]
    return [
        {**problem._asdict(), "count": len(names), "nodes": sorted(names)[:_MOST_NODES]} for problem, names in common
    ]
