"""The admin's terms for starting a change: windows, reboots, the canary group and zones. Each says why a node waits."""

from controller.drivers.desired_revision import DesiredRevision
from controller.node.disruption import needs_a_drain
from controller.node.handlers import next_boot
from controller.node.handlers.windows import has_something_to_lose, is_out_of_its_window, is_rolled_back
from controller.node.stack import AWAITING_DEPENDENCY
from controller.node.transitions import Permit
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import format_time
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.phases import Draining
from controller.stored.state import Exemption, NodeState

AWAITING_WINDOW = "AwaitingWindow"
NO_CANARY = Problem("NoCanary", "No node of canary.nodeSelector is up and able to take the change, so the others wait.")
_AWAITS_REBOOT = Problem("AwaitingReboot", "Each node takes the new driver when something reboots it.")
_AWAITS_CANARIES = Problem("AwaitingCanaries", "The nodes of canary.nodeSelector go first.")


def is_under_way(node: Node, state: NodeState) -> bool:
    """Whether the node's change keeps its zone's turn open.

    One that has failed within maxFailures does not, unless it is being drained for a fix, or it would hold the others
    up for ever.
    """
    if not state.change or not state.change.takes_node_out:
        return False
    return not state.failure or (node.up and isinstance(state.phase, Draining))


def _is_yet_to_pass(managed: ManagedNode) -> bool:
    """Whether the node is changing or queued, or will queue once a consumer that is not evicted has gone."""
    state = managed.state
    return bool(managed.wants is not Permit.NONE or state.returning or (state.change and not state.failure))


def _is_yet_to_be_drained(managed: ManagedNode) -> bool:
    """Whether the node's change has left its consumers in place, and the one that it now wants would evict them."""
    state = managed.state
    return state.change is not None and not state.change.evicts and needs_a_drain(state, managed.facts, managed.desired)


class Terms:
    def __init__(
        self, revision: DesiredRevision, changing: list[ManagedNode], fleet: list[ManagedNode], also_out: list[Node]
    ) -> None:
        """The nodes in `also_out` keep their zones' turns open too, though this policy is not changing them."""
        self._revision = revision
        ours = (each.node for each in changing if is_under_way(each.node, each.state))
        self._zones = set(map(revision.zone_of, (*ours, *also_out)))
        group = (each for each in fleet if revision.is_in_canary_group(each.node) and _is_yet_to_pass(each))
        self._for_group = _AWAITS_CANARIES if revision.awaits_its_canary_group and any(group) else NO_CANARY

    @property
    def are_none(self) -> bool:
        """Whether no window, reboot, canary group or zone can keep a node waiting in this pass."""
        revision, upgrade = self._revision, self._revision.upgrade
        has_an_order = revision.awaits_its_canary_group or upgrade.topology_key
        return revision.window.is_open and not has_an_order and upgrade.strategy != "OnNextBoot"

    def why_wait(self, managed: ManagedNode) -> Problem | None:
        """Which of the admin's terms keeps the node from starting. None if all are met.

        A tainted node has started already, but its drain begins only in a window. One that soaks has work again, so a
        further change is a new start. A first load ends no work, and waits only for the canary group.
        """
        state, facts, desired = managed.state, managed.facts, managed.desired
        if state.is_tainted:
            return self._for_window(managed) if _is_yet_to_be_drained(managed) else None
        if state.failure and (state.holds_a_place or desired.is_safe):
            return None
        for_group = self._for_group if self.awaits_the_group(managed) else None
        if managed.wants is Permit.LOAD:
            return for_group
        if next_boot.waits_for_it(state, facts, desired):
            return _AWAITS_REBOOT
        if (lower := facts.stack.outdated) and desired.new_driver and not is_rolled_back(state, facts, desired):
            # Its new build may be for that one's, and goes with it.
            return Problem(AWAITING_DEPENDENCY, f"The new driver of policy {lower} goes first.")
        return self._for_window(managed) or for_group or self._for_zone(managed)

    def _for_window(self, managed: ManagedNode) -> Problem | None:
        window = self._revision.window
        if not is_out_of_its_window(managed.state, managed.facts, managed.desired):
            return None
        return window.fault or Problem(AWAITING_WINDOW, f"The next window opens at {format_time(window.until)}.")

    def awaits_the_group(self, managed: ManagedNode) -> bool:
        """Whether the canary group goes first. Not before a node whose change uses up room that the group may need."""
        revision, desired, change = self._revision, managed.desired, managed.state.change
        uses_up_room = change is not None and (managed.state.holds_a_place or change.exemption is Exemption.LOST)
        if not revision.awaits_its_canary_group or uses_up_room or desired.is_interim:
            return False
        return desired.build is not None and not desired.is_safe and not revision.is_in_canary_group(managed.node)

    def _for_zone(self, managed: ManagedNode) -> Problem | None:
        """Why the node waits for another zone to finish, if it does. One that has nothing to lose waits for no zone."""
        if not self._revision.upgrade.topology_key:
            return None
        others = self._zones - {self._revision.zone_of(managed.node)}
        if not others or not has_something_to_lose(managed.state, managed.facts):
            return None
        return Problem("AwaitingZone", f"Zone {min(others) or '(none)'} goes first.")

    def note_turn(self, managed: ManagedNode) -> None:
        """Gives the turn to the zone of a node that has got a place, unless that node did not have to wait for one."""
        if managed.wants is Permit.START and has_something_to_lose(managed.state, managed.facts):
            self._zones.add(self._revision.zone_of(managed.node))
