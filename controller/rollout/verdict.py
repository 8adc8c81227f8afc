"""Whether a revision that is on trial has failed, or has proved good."""

from controller.drivers.desired_revision import DesiredRevision
from controller.node.handlers.loading import is_in_reboot_loop
from controller.rollout.budget import is_out
from controller.rollout.canary import is_untried
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem

# How long a driver that no node has tried waits for its only nodes to come back up.
_UNTRIED_SECONDS = 3600


def node_failure(revision: DesiredRevision, nodes: list[ManagedNode]) -> Problem | None:
    """The first failure of a node that the revision is to blame for."""
    if not revision.on_trial:
        return None
    for managed in nodes:
        if (failure := managed.transitions[-1].failure) and _is_to_blame(revision, managed):
            return Problem(failure.reason, f"On {managed.node.name}: {failure.message}")
    return None


def _is_to_blame(revision: DesiredRevision, managed: ManagedNode) -> bool:
    if managed.state.holds_budget or is_in_reboot_loop(managed.state):
        return True
    # A new node that goes down says more about the cloud than about the driver.
    target = managed.desired.target
    return managed.node.up and target is not None and revision.can_fall_back(target)


def is_good(revision: DesiredRevision, nodes: list[ManagedNode], proven: set[str]) -> bool:
    """Whether every node that is up runs the revision, and at least one does."""
    tried = not revision.has_driver
    for managed in nodes:
        if not managed.node.up and not is_out(managed):
            if _is_awaited(revision, managed, proven):
                return False
        elif _is_unfinished(revision, managed):
            return False
        elif managed.state.driver.loaded and managed.desired.target:
            tried = True
    return tried


def _is_awaited(revision: DesiredRevision, down: ManagedNode, proven: set[str]) -> bool:
    if not revision.on_trial or not is_untried(down, proven):
        return False
    return not down.facts.clock.passed(down.node.down_since + _UNTRIED_SECONDS)


def _is_unfinished(revision: DesiredRevision, managed: ManagedNode) -> bool:
    state, target = managed.state, managed.desired.target
    if state.holds_budget or (managed.desired.driver_differs and managed.selected):
        return True
    if state.driver.ever_loaded or state.at_rest:
        return False
    # Its first load may yet fail the revision.
    return target is not None and revision.can_fall_back(target)
