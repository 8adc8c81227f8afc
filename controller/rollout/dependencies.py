"""dependsOn across the policies: what is missing or circular, the order of planning, and each node's stack."""

from collections.abc import Mapping

from controller.node.stack import AWAITING_DEPENDENCY, NO_STACK, Above, Beneath, Stack
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.node import Node
from controller.snapshot.policy import Policy, names_of
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot
from controller.stored.state import NodeState

# By policy and by node, as this pass has found them. A driver that is gone shows here before that is stored.
ObservedNodes = Mapping[str, Mapping[str, ManagedNode]]


def _paths_from(start: str, policies: Mapping[str, Policy]) -> dict[str, tuple[str, ...]]:
    """The shortest path to each policy that `start` depends on, directly or not. In a cycle that includes itself."""
    paths: dict[str, tuple[str, ...]] = {}
    pending: list[tuple[str, ...]] = [(start,)]
    for path in pending:
        for name in policies[path[-1]].spec.depends_on:
            if name in policies and name not in paths:
                paths[name] = (*path, name)
                pending.append(paths[name])
    return paths


def beneath(name: str, policies: Mapping[str, Policy]) -> list[str]:
    """The policies that this one depends on, directly or not.

    Those in a cycle with it are left out, or each would wait for the other for ever.
    """
    return [lower for lower in _paths_from(name, policies) if name not in _paths_from(lower, policies)]


def lowest_first(oldest_first: list[Policy]) -> list[Policy]:
    policies = {policy.name: policy for policy in oldest_first}
    return sorted(oldest_first, key=lambda policy: len(beneath(policy.name, policies)))


def fault(policy: Policy, policies: Mapping[str, Policy]) -> Problem | None:
    """What is wrong with the policy's dependsOn: a policy that is missing or has no driver, or a cycle."""
    for name in policy.spec.depends_on:
        if name not in policies:
            return Problem("DependencyMissing", f"dependsOn names policy {name}, which does not exist.")
        if not policies[name].spec.has_driver and not policies[name].faults:
            return Problem(
                "DependencyMissing", f"dependsOn names policy {name}, which has no kernelModule and no Driver operand."
            )
    cycle = _paths_from(policy.name, policies).get(policy.name)
    return Problem("DependencyCycle", f"dependsOn goes in a circle: {' -> '.join(cycle)}.") if cycle else None


class Stacks:
    """Works out one policy's stack on each of its nodes."""

    def __init__(self, policy: Policy, snapshot: Snapshot, observed: ObservedNodes) -> None:
        policies, self._observed, self._name = snapshot.policies, observed, policy.name
        self._names = {name: names_of(name, snapshot.settings.namespace) for name in policies}
        self._beneath = {name: beneath(name, policies) for name in policies}
        self._reboots = {name for name, each in policies.items() if each.spec.upgrade.strategy == "Reboot"}
        self._in_doubt = {name for name, each in policies.items() if each.faults or fault(each, policies)}
        self._any = any(self._beneath.values()) or bool(self._in_doubt)
        self.fault = None if policy.deleting else fault(policy, policies)

    def on(self, node: Node, successor: str) -> Stack:
        """The policy's stack on the node.

        In a handover, the dependents of the `successor` count as this policy's, since they use its driver until then.
        """
        if not self._any:
            return NO_STACK
        order = self._beneath | {name: self._last_known(node, name) for name in self._in_doubt}
        lower = tuple(self._lower(node, name) for name in order[self._name])
        dependents = (name for name, below in order.items() if self._name in below or successor in below)
        upper = [self._upper(node, name) for name in dependents if name != self._name]
        is_relied_on = any(each.state.driver or each.state.change for each in upper)
        return Stack(lower, tuple(each for each in upper if each.state.driver), is_relied_on)

    def _last_known(self, node: Node, name: str) -> list[str]:
        return [each for each in node.state(self._names[name]).driver.lies_on.split() if each in self._names]

    def noted(self, state: NodeState) -> NodeState:
        """The state with the policies beneath its driver stored in it.

        A typo in dependsOn then does not undo the order.
        """
        lies_on = " ".join(self._beneath[self._name])
        is_current = not state.driver or self._name in self._in_doubt or state.driver.lies_on == lies_on
        return state if is_current else state.with_driver(lies_on=lies_on)

    def _lower(self, node: Node, name: str) -> Beneath:
        state = node.state(self._names[name])
        if not (seen := self._observed.get(name, {}).get(node.name)):
            return Beneath(name, state, state.driver.is_up and state.driver.boot == node.boot, False)
        is_there = seen.state.driver.is_up and not seen.facts.observation.is_in_doubt
        return Beneath(name, state, state.driver.is_up and is_there, bool(seen.desired.new_driver))

    def _upper(self, node: Node, name: str) -> Above:
        names = self._names[name]
        return Above(name, node.state(names), names.hold if node.is_held(names) else "", name in self._reboots)

    def obstacle(self, state: NodeState, stack: Stack) -> Problem | None:
        """What in dependsOn keeps the policy from taking on a node that it selects.

        One that has its driver keeps it.
        """
        lacking = stack.absent or ("" if state.driver or state.change else stack.awaited)
        awaits = Problem(AWAITING_DEPENDENCY, f"It waits for the driver of policy {lacking}.") if lacking else None
        return self.fault or awaits
