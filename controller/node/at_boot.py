"""loadAtBoot: what a host should load by itself when it boots.

That is its driver once the build is good, so a host that is trying a new one still boots with the last good one. The
exception is a reboot that we make in order to change the driver: the new build is then tried in that one boot.
"""

from controller.node.desired import Desired, StepAside
from controller.node.facts import Facts
from controller.node.handlers import next_boot
from controller.stored.phases import Serving, Soaking, Stopping
from controller.stored.state import NodeState

# The host has some earlier build of the driver, or may have.
EARLIER = "earlier"
_ONCE = "once "


def is_for_one_boot(kept: str) -> bool:
    """Whether `kept` names a build that the host is to try in its next boot only."""
    return kept.startswith(_ONCE)


def build_for_one_boot(kept: str) -> str:
    """The digest of the build that the host was told to try in one boot. Empty if there is none."""
    return kept.removeprefix(_ONCE).partition(" ")[0] if is_for_one_boot(kept) else ""


def unwanted_build(state: NodeState, desired: Desired) -> str:
    """The digest of the build that a node was rebooted for, if it is no longer to have that. Otherwise empty."""
    digest, target = build_for_one_boot(state.driver.kept), desired.target
    return "" if target and target.driver.digest == digest else digest


def outdated(kept: str) -> str:
    """What `kept` becomes when the node's driver is replaced or unloaded, since the host keeps the old files."""
    return EARLIER if kept else ""


def _is_about_to_reboot(state: NodeState, facts: Facts, desired: Desired) -> bool:
    if state.phase != Stopping(changes_driver=True) or not state.change:
        return False
    if isinstance(desired, StepAside):
        return facts.stack.is_to_be_rebooted or facts.revision.upgrade.strategy == "Reboot"
    return state.change.reboots and desired.driver_differs


def awaits_permit(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node's reboot would load a build that the rollout has yet to permit there.

    The host loads it with no further word from us, so the permit must come before the host is told.
    """
    return _to_try(state, facts, desired) not in ("", state.change.boots_with if state.change else "")


def _to_try(state: NodeState, facts: Facts, desired: Desired) -> str:
    """The digest of the build that the node's coming reboot is to load. Empty if it is to load none."""
    target = desired.target
    if not (target and facts.loader.keeps_for_boot and _is_about_to_reboot(state, facts, desired)):
        return ""
    return target.driver.digest if target.driver.at_boot and target.driver.module == state.driver.module else ""


def to_keep(state: NodeState, facts: Facts, desired: Desired) -> str:
    """What the host should now be told to load at boot, in the form of `state.driver.kept`. Empty for nothing."""
    driver, target = state.driver, desired.target
    if not facts.loader.keeps_for_boot or awaits_permit(state, facts, desired):
        return driver.kept
    if _is_about_to_reboot(state, facts, desired):
        digest = _to_try(state, facts, desired)
        return f"{_ONCE}{digest} {facts.node.boot}" if digest else ""
    if next_boot.waits_for_it(state, facts, desired):
        return ""
    if not target or desired.driver_differs or not driver.loaded or not isinstance(state.phase, Serving | Soaking):
        return driver.kept
    if not target.driver.at_boot:
        return ""
    is_good = desired.is_safe or not facts.revision.is_new_driver(target)
    return f"{driver.digest} {driver.lies_on}".strip() if is_good else driver.kept
