"""The survey: an image check on the nodes that were in the cluster before the policy took them on.

Such a node may be doing work with a module of its own, which a first load would displace. So it is checked, however it
came to be selected and however well the driver does elsewhere.
"""

from collections.abc import Set

from controller.drivers.desired_revision import DesiredRevision
from controller.rollout.image_checks import ImageChecks
from controller.rollout.managed_node import ManagedNode
from controller.stored.revisions import Fate


def is_long_standing(managed: ManagedNode) -> bool:
    """Whether the node has not just joined, and has no driver yet.

    Such a node may have something to displace, so it is checked first.
    """
    return managed.is_bare and managed.desired.target is not None and not managed.facts.is_joiner


def is_due(revision: DesiredRevision, key: str) -> bool:
    """Whether that build still needs its survey.

    None does once a driver is known to displace a module, since all such nodes are then drained.
    """
    return not revision.fate.displaces and key not in revision.fate.surveyed


def keys_awaited(nodes: list[ManagedNode]) -> set[str]:
    """The keys of the builds that long-standing nodes wait for."""
    return {managed.key for managed in nodes if not managed.found.driver.loader and is_long_standing(managed)}


def recorded(fate: Fate, awaited: Set[str], checks: ImageChecks) -> Fate:
    """The fate, with what this pass's checks have surveyed and found."""
    passed = {each.target.key for each in checks.checked if each.result.passed and each.has_first_loads}
    surveyed = frozenset((fate.surveyed | passed) & awaited)
    return fate._replace(displaces=fate.displaces or checks.displaces, surveyed=surveyed)
