"""maxUnavailable: which nodes count against it, and which queued nodes may start."""

from controller.drivers.desired_revision import DesiredRevision
from controller.rollout.canary import is_untried
from controller.rollout.managed_node import ManagedNode
from controller.stored.phases import Reloading


def is_out(managed: ManagedNode) -> bool:
    """Whether the node counts against the budget. One that has died, or cannot reload, counts only for a while."""
    state, facts = managed.state, managed.facts
    if state.holds_budget and managed.node.up:
        return True
    if not state.holds_budget and not _is_coming_back_from_a_reboot(managed):
        return False
    return not facts.clock.overdue(state.since, facts.revision.load_timeout)


def _is_coming_back_from_a_reboot(managed: ManagedNode) -> bool:
    state, facts = managed.state, managed.facts
    rebooted = isinstance(state.phase, Reloading) and state.no_consumers
    return rebooted and managed.node.up and not facts.observation.failure and not facts.revision.deleting


def is_paused(revision: DesiredRevision) -> bool:
    """A pause holds up neither a rollback nor a deletion."""
    return revision.upgrade.paused and not revision.failure and not revision.deleting


def admit(
    revision: DesiredRevision,
    nodes: list[ManagedNode],
    queue: list[ManagedNode],
    proven: set[str],
    *,
    images_passed: bool,
) -> list[ManagedNode]:
    """The queued nodes that start now, in name order."""
    if not queue or is_paused(revision):
        return []
    queue = sorted(queue, key=lambda managed: managed.node.name)
    out = list(filter(is_out, nodes))
    room = max(revision.upgrade.budget(len(nodes)) - len(out), 0)
    # Leaving, or changing operands alone, needs neither an image check nor a canary.
    without_new_driver = [] if revision.halted else [managed for managed in queue if not managed.desired.new_driver]
    if not images_passed:
        return without_new_driver[:room]
    with_new_driver = [managed for managed in queue if managed.desired.new_driver]
    if unlimited := [managed for managed in with_new_driver if _is_exempt(revision, managed)]:
        return unlimited
    untried = [managed for managed in with_new_driver if is_untried(managed, proven)]
    if not untried:
        return (without_new_driver + with_new_driver)[:room]
    # A canary goes alone.
    if any(managed.state.holds_budget for managed in out):
        return without_new_driver[:room]
    return untried[: min(room, 1)]


def _is_exempt(revision: DesiredRevision, managed: ManagedNode) -> bool:
    """maxUnavailable does not limit nodes that the admin has moved by label, or agreed to reload all at once."""
    driver = managed.state.driver
    moved_by_label = revision.revision.manual and driver.manual and driver.version != revision.version
    return moved_by_label or revision.all_at_once
