"""Which of the queued nodes start now."""

from collections.abc import Set
from typing import NamedTuple

from controller.rollout import canary
from controller.rollout.budget import Room
from controller.rollout.image_checks import ImageChecks
from controller.rollout.ledger import goes_to_the_revision, key_of
from controller.rollout.managed_node import ManagedNode
from controller.rollout.trial import Trial, is_first


class Admission(NamedTuple):
    started: list[ManagedNode]
    # Some node lacked nothing but a place in the budget.
    lacked_room: bool = False


def _is_exempt(managed: ManagedNode) -> bool:
    """The budget does not limit nodes that the admin has moved by label, or has agreed to reload all at once."""
    revision, driver = managed.facts.revision, managed.state.driver
    moved_by_label = revision.revision.manual and driver.manual and driver.version != revision.version
    return managed.desired.new_driver is not None and (moved_by_label or revision.all_at_once)


def is_held_back(trial: Trial, managed: ManagedNode) -> bool:
    """Whether the node will not start until someone acts."""
    revision = trial.revision
    if managed.desired.target and key_of(managed) in trial.given_up:
        return True
    if managed.state.failure:
        # It is out in any case, so only a driver that has failed is kept from it.
        return revision.halted and managed.desired.new_driver is not None
    return revision.halted or (trial.stopped is not None and not _is_exempt(managed))


def admit(
    trial: Trial,
    queue: list[ManagedNode],
    lanes_in_use: set[str],
    checks: ImageChecks,
    room: Room,
    changing_elsewhere: Set[str],
) -> Admission:
    started, lanes, lacked_room = [], set(lanes_in_use), False
    awaits_canaries = canary.upgrade_awaits_canaries(trial, queue, lanes)
    for managed in canary.in_order(queue, checks.doubtful_nodes):
        if managed.facts.handover.claimed:
            # The policy that is to have the node has made room for this.
            started.append(managed)
            continue
        if trial.revision.is_paused and not _is_being_taken_off(managed):
            continue
        if is_held_back(trial, managed) or not checks.allow(managed):
            continue
        if managed.node.name in changing_elsewhere and not managed.state.change:
            continue
        if _is_exempt(managed):
            started.append(managed)
            continue
        is_canary = trial.needs_canary(managed)
        if is_canary and canary.lane(managed) in lanes:
            continue
        if not is_canary and awaits_canaries and _is_part_of_upgrade(managed):
            continue
        if not room.take(managed.node.name):
            lacked_room = True
            continue
        started.append(managed)
        if is_canary:
            lanes.add(canary.lane(managed))
    return Admission(started, lacked_room)


def _is_being_taken_off(managed: ManagedNode) -> bool:
    return managed.state.failure is not None and managed.desired.driver_differs and not managed.desired.target


def _is_part_of_upgrade(managed: ManagedNode) -> bool:
    return goes_to_the_revision(managed) and not is_first(managed)
