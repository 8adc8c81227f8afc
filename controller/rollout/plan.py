"""One pass over a fleet. Every node takes the step that it may take alone; then the rollout hands out permits."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from controller.drivers.desired_revision import DesiredRevision
from controller.node.transitions import Permit
from controller.objects.effects import Effect
from controller.rollout import budget, canary, verdict
from controller.rollout.image_checks import ImageChecker, check_images
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem
from controller.stored.phases import AwaitingLoad, Draining

_STOPPED = Problem("RolloutStopped", "The rollout has failed, so it waits.")


class Rollout(NamedTuple):
    # Each with its next state.
    nodes: list[ManagedNode]
    effects: tuple[Effect, ...] = ()
    # Fails the revision that is on trial.
    failure: Problem | None = None
    # Stalls the policy for as long as it lasts.
    blocked: Problem | None = None
    good: bool = False
    changing: int = 0
    queued: int = 0


def plan_rollout(revision: DesiredRevision, nodes: list[ManagedNode], check_image: ImageChecker) -> Rollout:
    nodes = _step_each(revision, nodes)
    proven = canary.proven_drivers(nodes)
    queue = [managed for managed in nodes if managed.needs(Permit.START)]
    changing = [managed for managed in nodes if managed.state.holds_budget]

    not_yet_loading = [managed for managed in changing if not isinstance(managed.state.phase, AwaitingLoad)]
    checks = check_images(revision, queue + not_yet_loading, proven, check_image)
    # With no revision to go back to, a bad image only blocks, so that mending it needs no retry.
    check_fails_revision = revision.on_trial and revision.last_good is not None
    failure = verdict.node_failure(revision, nodes) or (checks.failure if check_fails_revision else None)

    if checks.all_passed and (first := canary.next_canary(changing, proven)):
        nodes = _grant(nodes, Permit.LOAD, [first])
    started = []
    if not failure:
        nodes = _grant(nodes, Permit.STOP, _drains_to_end(revision, changing, queue))
        started = budget.admit(revision, nodes, queue, proven, images_passed=checks.all_passed)
        nodes = _grant(nodes, Permit.START, started)
    nodes = _with_problems(nodes, checks.problems)

    stuck = (managed.problem or checks.problems.get(managed.node.name) for managed in changing if managed.node.up)
    return Rollout(
        nodes,
        effects=tuple(checks.effects),
        failure=failure,
        blocked=(None if check_fails_revision else checks.failure) or next(filter(None, stuck), None),
        good=verdict.is_good(revision, nodes, proven),
        changing=sum(map(budget.is_out, changing)) + len(started),
        queued=len(queue) - len(started),
    )


def _step_each(revision: DesiredRevision, nodes: list[ManagedNode]) -> list[ManagedNode]:
    proven, load, none = canary.proven_drivers(nodes), Permit.LOAD, Permit.NONE
    nodes = [managed.stepped(load if canary.may_load(revision, managed, proven) else none) for managed in nodes]
    if not revision.halted:
        return nodes
    return _with_problems(nodes, {managed.node.name: _STOPPED for managed in nodes if managed.needs(Permit.LOAD)})


def _grant(nodes: list[ManagedNode], permit: Permit, to: Iterable[ManagedNode]) -> list[ManagedNode]:
    names = {managed.node.name for managed in to}
    return [managed.stepped(permit) if managed.node.name in names else managed for managed in nodes] if names else nodes


def _with_problems(nodes: list[ManagedNode], problems: dict[str, Problem]) -> list[ManagedNode]:
    """A node's own problem comes first."""
    if not problems:
        return nodes
    return [
        replace(managed, problem=managed.problem or problems[name])
        if (name := managed.node.name) in problems
        else managed
        for managed in nodes
    ]


def _drains_to_end(
    revision: DesiredRevision, changing: list[ManagedNode], queue: list[ManagedNode]
) -> list[ManagedNode]:
    draining = [managed for managed in changing if isinstance(managed.state.phase, Draining)]
    drained = [managed for managed in draining if managed.needs(Permit.STOP)]
    # Where all must unload together, one blocked pod would otherwise leave every other node with no driver.
    if revision.all_at_once and (queue or len(drained) < len(draining)):
        return []
    return drained
