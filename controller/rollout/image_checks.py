"""No node is given up for a new driver until every new image has passed its check."""

from collections.abc import Callable
from typing import NamedTuple

from controller.drivers.desired_revision import DesiredRevision, Target
from controller.objects.effects import Effect
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem


class ImageCheck(NamedTuple):
    """A loader's check of one image."""

    passed: bool = False
    failure: Problem | None = None
    waiting: Problem | None = None
    effects: tuple[Effect, ...] = ()


# Given a driver, and the nodes that wait for it.
ImageChecker = Callable[[Target, list[ManagedNode]], ImageCheck]


class ImageChecks(NamedTuple):
    all_passed: bool
    # Of the first image that failed.
    failure: Problem | None
    # By node, what its image waits or fails for.
    problems: dict[str, Problem]
    effects: list[Effect]


def check_images(
    revision: DesiredRevision, waiting: list[ManagedNode], proven: set[str], check: ImageChecker
) -> ImageChecks:
    """An image that some node has loaded needs no check."""
    if revision.halted or not revision.can_start_changes:
        return ImageChecks(False, None, {}, [])
    by_key: dict[str, tuple[Target, list[ManagedNode]]] = {}
    for managed in waiting:
        if (target := managed.desired.new_driver) and target.key not in proven and managed.node.up:
            by_key.setdefault(target.key, (target, []))[1].append(managed)
    by_target = dict(by_key.values())
    results = {target: check(target, nodes) for target, nodes in by_target.items()}
    failures = (
        Problem("ImageCheckFailed", f"For kernel {target.driver.kernel}: {result.failure.message}")
        for target, result in results.items()
        if result.failure
    )
    return ImageChecks(
        all_passed=all(result.passed for result in results.values()),
        failure=next(failures, None),
        problems={
            managed.node.name: problem
            for target, result in results.items()
            if (problem := result.failure or result.waiting)
            for managed in by_target[target]
        },
        effects=[effect for result in results.values() for effect in result.effects],
    )
