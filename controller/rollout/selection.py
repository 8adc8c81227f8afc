"""Which nodes a policy takes on, and who keeps a node that two policies want."""

from collections.abc import Iterable
from functools import cached_property

from api import labels
from api.v1alpha1.common import seconds
from api.v1alpha1.kernel_module import canonical
from api.v1alpha1.spec import Spec
from controller.drivers.resolve import name_of_container
from controller.node.facts import NO_HANDOVER, Handover
from controller.snapshot.clock import Clock
from controller.snapshot.node import Node
from controller.snapshot.pod import KVM
from controller.snapshot.policy import Policy, names_of
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot
from controller.stored.lineup import mode_of, own_of
from controller.stored.phases import Inheriting, Removing, Stopping, Unmanaged
from controller.stored.state import NodeState

# What Kubernetes itself tolerates for every DaemonSet, and our own.
_HARMLESS_TAINTS = ("node.kubernetes.io/", labels.UPGRADING_TAINT, *labels.STARTUP_TAINTS)
_PLUGIN = "the GPU plugin"


def untolerated(spec: Spec, node: Node) -> Problem | None:
    for taint in node.taints:
        if taint.effect == "PreferNoSchedule" or taint.key.startswith(_HARMLESS_TAINTS):
            continue
        if not any(toleration.tolerates(*taint[:3]) for toleration in spec.tolerations):
            return Problem("TaintNotTolerated", f"spec.tolerations does not cover {taint.key}:{taint.effect}.")
    return None


def _wants(spec: Spec) -> set[str]:
    module = spec.kernel_module
    containers = [name_of_container(each.template or {}) for each in spec.driver_operands[:1]]
    modules = module.module_names if module else containers
    return {f"module {canonical(name)}" for name in modules} | ({_PLUGIN} if spec.resource_registration else set())


def _plugins(offers: Iterable[str]) -> set[str]:
    return {f"the plugin for {name}" for name in offers}


def _holds(state: NodeState) -> set[str]:
    module = {f"module {canonical(state.driver.module)}"} if state.driver else set()
    return module | ({_PLUGIN} if mode_of(state.operands or state.stopped_operands) else set())


def selector_matches_nothing(policy: Policy, names: labels.Names, snapshot: Snapshot) -> bool:
    """Whether every node would leave the policy at once, which is likelier a typo than a wish."""
    if policy.deleting or policy.is_on(labels.ALLOW_LEAVE):
        return False
    selector, nodes = policy.spec.selector.items(), snapshot.nodes.values()
    if any(selector <= node.labels.items() for node in nodes):
        return False
    with_kvm = snapshot.pods_by_node(KVM, names.id)
    return (
        sum(
            node.state(names).is_taken_on or names.passthrough in node.labels or node.name in with_kvm for node in nodes
        )
        >= 2
    )


class _Other:
    """A policy, as far as it may contend with others for a node."""

    def __init__(self, policy: Policy, snapshot: Snapshot, clock: Clock, *, is_older: bool) -> None:
        self.policy, self.is_older, self._snapshot, self._clock = policy, is_older, snapshot, clock
        self.names = names_of(policy.name, snapshot.settings.namespace)
        self.wants, self._selector = _wants(policy.spec), policy.spec.selector.items()
        run = (each for each in policy.spec.operands if each.template is not None)
        self._own_plugins = _plugins(name for each in run for name in (*each.resources, each.dra_driver) if name)
        self.wants |= self._own_plugins

    @property
    def wants_only_plugins(self) -> bool:
        return bool(self.wants) and not self.policy.spec.has_driver

    def holds(self, state: NodeState) -> set[str]:
        entries = self._snapshot.own_operands.get(own_of(state.operands or state.stopped_operands), {})
        return _holds(state) | _plugins(name for entry in entries.values() for name in entry.offers)

    def selects(self, node: Node) -> bool:
        return not self.policy.deleting and not self.policy.orphaning and self._selector <= node.labels.items()

    def takes_on(self, node: Node) -> bool:
        return self.selects(node) and not untolerated(self.policy.spec, node)

    @cached_property
    def _keeps_every_node(self) -> bool:
        return selector_matches_nothing(self.policy, self.names, self._snapshot)

    def is_giving_up(self, node: Node) -> bool:
        if self.policy.deleting:
            return not self.policy.is_on(labels.KEEP_DRIVERS)
        since, grace = node.state(self.names).unselected_since, seconds(self.policy.spec.upgrade.leave_grace_period)
        if not since or self._selector <= node.labels.items() or self._keeps_every_node:
            return False
        return self._clock.passed(since + grace)

    def has(self, node: Node, ours: NodeState) -> set[str]:
        theirs = node.state(self.names)
        taken = self.holds(theirs)
        is_left_with_kmm = self.names.kmm in node.labels and self.policy.deleting and not self.is_giving_up(node)
        if (theirs.driver or is_left_with_kmm) and not ours.driver:
            # A state names only the first module of a chain.
            taken |= self.wants - {_PLUGIN} - self._own_plugins
        return taken


class Conflicts:
    """Decides which policy has a node that two of them want.

    The policy that has a module or the plugin on a node keeps it. Where none has, the oldest that wants it wins. A node
    that one policy is giving up, and another wants, is handed over in one change.
    """

    def __init__(self, policy: Policy, oldest_first: list[Policy], snapshot: Snapshot, clock: Clock) -> None:
        position = oldest_first.index(policy)
        self._us = _Other(policy, snapshot, clock, is_older=False)
        self._others = [
            _Other(other, snapshot, clock, is_older=at < position)
            for at, other in enumerate(oldest_first)
            if at != position
        ]

    def on(self, node: Node, state: NodeState) -> tuple[Problem | None, Handover]:
        """What keeps our policy from a node that it selects, and whom it must take the node over from."""
        handover, lacking = NO_HANDOVER, self._us.wants - self._us.holds(state)
        for other in self._others if lacking else ():
            taken = lacking & other.has(node, state)
            if taken and _has_nothing(state) and other.is_giving_up(node):
                handover, taken = Handover(other.policy.name, node.state(other.names)), set()
            if other.is_older and not state.change and other.takes_on(node):
                taken |= lacking & other.wants
            if taken:
                return Problem("Conflict", f"Policy {other.policy.name} has {min(taken)} on these nodes."), NO_HANDOVER
        if handover.predecessor and (heir := self._heir_of_the_driver(node, handover.predecessor_state)):
            return Problem("AwaitingHandover", f"It waits for policy {heir} to take its driver over."), NO_HANDOVER
        return None, handover

    def still_under_way(self, node: Node) -> Handover:
        """For a node that our policy has claimed: its handover, while the other policy is taking things off.

        The node is out through our doing, so it keeps our place even if we no longer want it. Once the other policy
        puts its driver back, that is a change of its own, whose soak would wait for our taint.
        """
        leaving = (other for other in self._others if other.is_giving_up(node))
        states = ((other, node.state(other.names)) for other in leaving)
        taking_off = ((other, theirs) for other, theirs in states if isinstance(theirs.phase, Stopping | Removing))
        return next((Handover(other.policy.name, theirs) for other, theirs in taking_off), NO_HANDOVER)

    def _heir_of_the_driver(self, node: Node, theirs: NodeState) -> str:
        """The policy that must take the node's driver over before ours takes its plugin, or empty.

        That happens where a policy is split in two.
        """
        if not theirs.driver or not self._us.wants_only_plugins:
            return ""
        driver = _holds(theirs) - {_PLUGIN}
        heirs = (other for other in self._others if driver <= other.wants and other.takes_on(node))
        return next((other.policy.name for other in heirs if _has_nothing(node.state(other.names))), "")

    def _is_to_have(self, other: _Other, node: Node) -> bool:
        """Whether the other policy is to get the node.

        A newer one that only lacks a toleration is, since that is likely a rename with a typo.
        """
        is_a_rename = not other.is_older and not self._us.policy.is_on(labels.ALLOW_LEAVE)
        return other.selects(node) if is_a_rename else other.takes_on(node)

    def successor(self, node: Node, state: NodeState) -> Handover:
        """The handover of a node that our policy is giving up, to the policy that is to have it, if any."""
        for other in sorted(self._others, key=lambda each: (not each.takes_on(node), each.wants_only_plugins)):
            theirs = node.state(other.names)
            if _has_nothing(theirs) and self._is_to_have(other, node) and other.wants & self._us.has(node, theirs):
                # Once an unload has begun it cannot be called off, whatever the other policy does.
                is_claimed = isinstance(theirs.phase, Inheriting) or not state.phase.keeps_driver
                return Handover(successor=other.policy.name, claimed=is_claimed)
        return NO_HANDOVER


def _has_nothing(state: NodeState) -> bool:
    return isinstance(state.phase, Unmanaged | Inheriting)
