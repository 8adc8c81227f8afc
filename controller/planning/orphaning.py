"""kubectl delete --cascade=orphan, after which all that the policy has made stays and keeps running."""

from dataclasses import replace

from api import kinds
from controller.node.facts import Facts
from controller.objects.context import PlanContext
from controller.objects.effects import Child, CreatePod, Effect, KeepPod
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.policy import Policy, names_of
from controller.snapshot.snapshot import Snapshot
from controller.stored.phases import AwaitingLoad, Failed, Rebooting, Soaking
from controller.stored.state import NodeState

# The API server adds it, and the garbage collector removes it as soon as it has disowned the policy's objects.
_FINALIZER = "orphan"


def _witness_name(policy: Policy, namespace: str) -> str:
    """The name of the policy's witness.

    It has the UID in it, so that a restored copy, which has lost its owner too, is not taken for this policy's.
    """
    return names_of(policy.name, namespace).child(f"owner-{policy.uid[:8]}")


def witness(context: PlanContext) -> list[Child]:
    """An empty ConfigMap that only the policy owns. Losing its owner shows an orphaning that we did not see."""
    policy, name = context.policy, _witness_name(context.policy, context.names.namespace)
    if not policy.uid or ((policy.deleting or policy.orphaning) and not context.snapshot.get(kinds.CONFIG_MAP, name)):
        return []
    obj = context.make(kinds.CONFIG_MAP, name, owned=False)
    obj["metadata"]["ownerReferences"] = [policy.owner]
    return [Child(obj, frozen=True)]


def as_planned(policy: Policy, snapshot: Snapshot) -> Policy:
    """The policy as planning sees it. One that is being orphaned is planned as a live one that starts nothing."""
    if not policy.deleting:
        return policy
    found = snapshot.get(kinds.CONFIG_MAP, _witness_name(policy, snapshot.settings.namespace))
    is_orphaning = _FINALIZER in policy.finalizers or (found and not found["metadata"].get("ownerReferences"))
    return replace(policy, deleting=False, orphaning=True) if is_orphaning else policy


def may_end(nodes: list[ManagedNode]) -> bool:
    """Whether an orphaned policy may go. It waits while a node is half changed, unless that node cannot go on."""
    checks = _is_half_changed, _awaits_its_own_driver, _awaits_another_policys_driver
    return not any(check(managed) for managed in nodes for check in checks)


def without_one_shot_pods(effects: list[Effect]) -> list[Effect]:
    """The effects of an orphaned policy that is about to go, so that its one-shot pods are deleted first.

    Its taints go with it, and a reboot or an unload that had not started would then meet a node that is open to work.
    """
    return [effect for effect in effects if not isinstance(effect, CreatePod | KeepPod)]


def _is_half_changed(managed: ManagedNode) -> bool:
    """Whether the node's change can go on. A reboot must end or time out: while it is stored it excuses any loss."""
    state = managed.state
    if isinstance(state.phase, Rebooting) and not state.failure:
        return True
    return bool(state.change) and not managed.problem and not isinstance(state.phase, Soaking | Failed)


def _awaits_its_own_driver(managed: ManagedNode) -> bool:
    """Whether the node's operands are stopped until its driver loads, as after a reboot."""
    is_loading = isinstance(managed.state.phase, AwaitingLoad) and managed.node.up and not managed.problem
    return is_loading and bool(managed.state.stopped_operands)


def _awaits_another_policys_driver(managed: ManagedNode) -> bool:
    """Whether another policy is changing a driver under the node's operands.

    They stop for that, and nobody would start them again.
    """
    if not managed.state.operands or not managed.node.up:
        return False
    others = (state for state in managed.node.states.values() if state and state is not managed.found)
    return any(_is_about_to_load(state, managed.facts) for state in others)


def _is_about_to_load(state: NodeState, facts: Facts) -> bool:
    is_under_way = state.phase.removes_driver or isinstance(state.phase, AwaitingLoad)
    return is_under_way and not facts.clock.overdue(state.since, facts.revision.load_timeout)
