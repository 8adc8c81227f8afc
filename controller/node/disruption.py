"""How far a change disrupts a node: whether its consumers must go first, and whether it reboots."""

from controller.node.desired import Desired, StepAside
from controller.node.facts import Facts
from controller.stored.ledger import LOSSES, NODE_LOST
from controller.stored.lineup import is_dra_driver
from controller.stored.phases import Restoring, Unloading
from controller.stored.state import NodeState


def loses_a_dra_plugin(facts: Facts, old: str, new: str) -> bool:
    """Whether going from one lineup to the other removes a DRA plugin.

    That needs a drain, since the kubelet cannot end a pod that holds a claim without the plugin.
    """
    if old in ("", new):
        return False
    return any(map(is_dra_driver, facts.devices.names(facts.node, old) - facts.devices.names(facts.node, new)))


def switch_needs_a_drain(facts: Facts, old: str, new: str) -> bool:
    """Whether going from one lineup to the other replaces a plugin, or removes a DRA plugin."""
    if old in ("", new):
        return False
    before, after = facts.devices.names(facts.node, old), facts.devices.names(facts.node, new)
    # A plugin that replaces another would not know which devices that has given out.
    return bool(before - after and after - before) or loses_a_dra_plugin(facts, old, new)


def strands_consumers(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether operands are to go that the node's consumers need in order to end."""
    return loses_a_dra_plugin(facts, state.operands, desired.operands)


def reaches_the_driver(state: NodeState, desired: Desired) -> bool:
    """Whether the node's driver changes. One that is not known to be loaded is given afresh, even if it is wanted."""
    return desired.driver_differs or state.lacks_its_driver


def needs_a_drain(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node's change evicts its consumers. A mere restart of its operands does not."""
    return reaches_the_driver(state, desired) or switch_needs_a_drain(facts, state.operands, desired.operands)


def needs_a_reboot(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node's change reboots it.

    It does under `strategy: Reboot` if the driver that is to go may be in the kernel, and for a driver that can go in
    only at boot. A dependent never reboots the node itself, but has the driver beneath it do so.
    """
    driver, seen = state.driver, facts.observation
    if not desired.driver_differs or isinstance(desired, StepAside):
        return False
    if (facts.stack.needs_reboot and driver) or (driver.awaits_boot and facts.revision.changes_at_boot):
        return True
    if facts.revision.upgrade.strategy != "Reboot" or seen.empty:
        return False
    has_been_in = driver.ever_loaded or driver.inserted or seen.loaded
    if facts.loader.loads_by_version:
        # It loads by itself, also for a new kernel, at any moment until it is told not to.
        return has_been_in or not (seen.failure or seen.waiting)
    return (has_been_in or _may_be_in_since_its_loss(state, facts)) and driver.kernel == facts.node.kernel


def _may_be_in_since_its_loss(state: NodeState, facts: Facts) -> bool:
    """Whether a node that was lost while it loaded its driver may have that in its kernel, unseen.

    On standby it may have from before the loss. Otherwise its loader's pod loads again as soon as the node is back.
    """
    if not state.failure or state.failure.reason not in LOSSES:
        return False
    if state.driver.standby:
        return state.failure.reason == NODE_LOST and not state.driver.reboots
    return not (facts.observation.failure or facts.observation.waiting)


def may_have_gained_consumers(state: NodeState, facts: Facts) -> bool:
    """Whether a node with no driver of ours is open to pods that use the in-tree one.

    After a boot it is so only through someone else's plugin, since its own waits for the driver.
    """
    has_only_booted = state.driver.ever_loaded and not (state.change and isinstance(state.phase, Unloading | Restoring))
    return not state.is_tainted and (not has_only_booted or _is_offered_without_our_driver(facts))


def _is_offered_without_our_driver(facts: Facts) -> bool:
    """Whether a plugin that does not wait for our driver may offer the devices of the host's own.

    Only a kernelModule's check can find that the host has one. Of a vendor's container that is merely assumed.
    """
    revision = facts.revision
    host_has_a_driver = revision.fate.displaces and revision.revision.spec is not None
    runs_a_plugin = bool(facts.devices.names(facts.node, revision.operands))
    return bool(facts.plugin_of_another_policy) or (host_has_a_driver and not runs_a_plugin)
