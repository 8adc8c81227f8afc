"""One node as users are shown it, in the commands, the metrics and its Events."""

from controller.node.desired import Spared
from controller.node.transitions import Action, Permit
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import format_time
from controller.status.result import PolicyResult
from controller.stored.state import BY_OPERAND, AssignedDriver

QUEUED = "Queued"
UNKNOWN_IMAGE = "(unknown)"


def _is_queued(managed: ManagedNode) -> bool:
    return managed.state.at_rest and managed.wants is not Permit.NONE


def _is_left_alone(managed: ManagedNode) -> bool:
    return managed.state.at_rest and managed.wants is Permit.NONE


def phase_of(managed: ManagedNode) -> str:
    """Nothing is stored for a node that waits for its turn."""
    return QUEUED if _is_queued(managed) else managed.state.phase.name


def image_of(result: PolicyResult, assigned: AssignedDriver) -> str:
    """Empty for no driver."""
    if not assigned:
        return ""
    driver = result.decision.history.driver_of(assigned)
    return driver.origin if driver else UNKNOWN_IMAGE


def running_image(result: PolicyResult, managed: ManagedNode) -> str:
    """The image that is confirmed to be loaded in this boot. Empty if none is.

    A Driver operand that loads its own modules shows that it has done so only by becoming ready.
    """
    is_running = managed.has_driver_ready if managed.state.driver.loader == BY_OPERAND else managed.has_driver_loaded
    return image_of(result, managed.state.driver) if is_running else ""


def wanted_image(result: PolicyResult, managed: ManagedNode) -> str:
    """That of the revision being rolled out, which after a rollback is the last good one. Empty if there is none."""
    is_concerned = managed.selected and not managed.obstacle
    driver = result.revision.revision.driver(managed.node.kernel) if is_concerned else None
    return driver.origin if driver else ""


def is_to_leave(managed: ManagedNode) -> bool:
    """Whether the policy no longer selects the node, and is leaving it alone for now."""
    return not managed.selected and managed.state.is_taken_on and _is_left_alone(managed)


def reloads_with(managed: ManagedNode) -> str:
    """The policy whose rollout will unload the node's driver and load it again, if the node waits for nothing else."""
    return managed.facts.stack.outdated if managed.state.driver.loaded and _is_left_alone(managed) else ""


def _why_it_stays(result: PolicyResult, managed: ManagedNode) -> str:
    if result.revision.leaving_is_blocked:
        return "it is no longer selected, but stays while the selector matches no node"
    due = format_time(managed.state.unselected_since + result.revision.leave_grace_period)
    return f"it is no longer selected, and leaves the policy once leaveGracePeriod has passed, at {due}"


def why(result: PolicyResult, managed: ManagedNode) -> str:
    """Its problem, or else what it waits for."""
    if cause := managed.problem or managed.waits_for:
        return f"{cause.reason}: {cause.message}"
    if not managed.transitions:
        return "the policy has nothing to give it"
    if _is_queued(managed):
        return _why_queued(result, managed)
    if is_to_leave(managed):
        return _why_it_stays(result, managed)
    if isinstance(managed.desired, Spared):
        return "its driver is not what has failed, so it keeps that until it reboots or the policy is fixed"
    if lower := reloads_with(managed):
        return f"it is reloaded when policy {lower} changes its driver here"
    last = managed.transitions[-1]
    if Action.READ_NEW_NODE in last.actions:
        return "it is about to get its first driver"
    is_moving_on = last.move and managed.state.phase.name != managed.found.phase.name
    return f"it moves on to {managed.state.phase.name}, since {last.reason}" if is_moving_on else last.reason


def _why_queued(result: PolicyResult, managed: ManagedNode) -> str:
    revision, target = result.revision, managed.desired.new_driver
    if revision.is_paused:
        return "it waits, since the rollout is paused"
    if blocked := result.rollout.progress.blocked:
        return f"it waits, since the rollout is stalled by {blocked.reason}"
    if managed.node.name in result.rollout.pulling:
        return "it works on while it pulls its new image"
    if managed.node.name in result.rollout.to_read:
        return "it is among the next to start"
    if target and revision.needs_canary(target.key):
        return "it waits until its new driver has passed the image check and a canary"
    return "it waits for its turn, and for room in the budget (maxUnavailable)"
