"""A driver that no node has loaded is tried on one node at a time."""

from collections.abc import Iterable

from controller.drivers.desired_revision import DesiredRevision
from controller.node.transitions import Permit
from controller.rollout.managed_node import ManagedNode
from controller.stored import digests
from controller.stored.phases import AwaitingLoad


def proven_drivers(nodes: Iterable[ManagedNode]) -> set[str]:
    """The keys of the drivers that some node has loaded."""
    loaded = {(driver.loader, driver.digest) for managed in nodes if (driver := managed.state.driver).loaded}
    return {digests.driver_key(loader, digest) for loader, digest in loaded}


def is_untried(managed: ManagedNode, proven: set[str]) -> bool:
    """Whether the node is to be given a driver that no node has loaded."""
    target = managed.desired.new_driver
    return target is not None and target.key not in proven


def may_load(revision: DesiredRevision, managed: ManagedNode, proven: set[str]) -> bool:
    """Whether the node may be given its driver without being the canary."""
    target = managed.desired.target
    if target is None or target.key in proven:
        return True
    if revision.halted:
        return False
    # A node outside the budget has no working driver to lose.
    return not revision.on_trial or not managed.state.holds_budget


def next_canary(changing: list[ManagedNode], proven: set[str]) -> ManagedNode | None:
    """After a second edit several nodes can be out at once; still only one of them tries the new driver."""
    for managed in changing:
        driver = managed.state.driver
        if (
            isinstance(managed.state.phase, AwaitingLoad)
            and digests.driver_key(driver.loader, driver.digest) not in proven
        ):
            return None
    return next((managed for managed in changing if managed.needs(Permit.LOAD)), None)
