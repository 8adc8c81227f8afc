"""A node that was in the cluster before the policy took it on may be doing work with a module of its own.

However it came to be selected, and however well the driver does elsewhere, the image check first looks at such nodes.
"""

from collections.abc import Set

from controller.drivers.desired_revision import DesiredRevision
from controller.rollout.image_checks import ImageChecks
from controller.rollout.managed_node import ManagedNode
from controller.stored.revisions import Fate


def is_long_standing(managed: ManagedNode) -> bool:
    """And is yet to get its first driver."""
    return managed.is_bare and managed.desired.target is not None and not managed.facts.is_newcomer


def is_due(revision: DesiredRevision, key: str) -> bool:
    """Once the driver is known to displace a module, all such nodes are drained for it in any case."""
    return not revision.fate.displaces and key not in revision.fate.surveyed


def keys_awaited(nodes: list[ManagedNode]) -> set[str]:
    return {managed.key for managed in nodes if not managed.found.driver.loader and is_long_standing(managed)}


def recorded(fate: Fate, awaited: Set[str], checks: ImageChecks) -> Fate:
    passed = {each.target.key for each in checks.checked if each.result.passed and each.has_first_loads}
    surveyed = frozenset((fate.surveyed | passed) & awaited)
    return fate._replace(displaces=fate.displaces or checks.displaces, surveyed=surveyed)
