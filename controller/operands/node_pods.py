"""The pods on a policy's nodes, as a node's step asks about them: which are its own, and which are consumers."""

from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter

from kubernetes.utils.quantity import parse_quantity

from api import labels
from api.v1alpha1.spec import Spec
from controller.drivers.proposal import RevisionDecision
from controller.node.facts import Occupancy, ReturningConsumer, Stops, Usage
from controller.objects.agent_pod import INIT_RESOURCES
from controller.objects.context import PlanContext
from controller.operands.plugin import Delegation
from controller.operands.registry import Operands
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.workload import Busy, Comeback, Way, Workload
from controller.stored.state import Change, NodeState

# A queued node that was busy is not read again for this long, nor before all that are could be read at this rate.
_BUSY_SECONDS, _NODES_READ_A_SECOND = 60, 10
_key = attrgetter("key")
_STOPS = {
    pods.VERIFY: Stops.BEFORE_THE_PLUGIN,
    **dict.fromkeys((pods.LOADER, pods.PASSTHROUGH, pods.POST_LOAD), Stops.WITH_THE_DRIVER),
    pods.DRIVER_OPERAND: Stops.LAST,
}
_WAYS_BACK = {
    Way.STATIC: "the kubelet runs it from a file. Remove that file from the node for the change.",
    Way.TOLERATION: f"its pods tolerate the taint {labels.UPGRADING_TAINT}. "
    "Narrow its tolerations and replace its pods, or take it off the node.",
    Way.NODE_NAME: "its pods are given a nodeName, which ignores taints. "
    "Use a nodeSelector instead and replace its pods, or take it off the node.",
}


@lru_cache(maxsize=64)
def _amount(quantity: str) -> float:
    return float(parse_quantity(quantity))


_ONE_MORE = {"pods": 1, **{name: _amount(amount) for name, amount in INIT_RESOURCES["requests"].items()}}


def _goes_before_a_reboot(workload: Workload, change: Change) -> bool:
    """As with kubectl drain, a successor that gets past the taint is not evicted in its turn."""
    if workload.belongs_to_node or workload.drives_changes:
        return False
    return workload.comeback is None or workload.created < change.began


def named_by(spec: Spec) -> set[str]:
    """The resources and DRA drivers whose users the spec says to drain."""
    passed_through = spec.virtualization.passthrough if spec.virtualization else []
    offered = (name for each in spec.operands for name in (*each.resources, each.dra_driver) if name)
    return {*spec.upgrade.resources, *offered, *(entry.resource_name for entry in passed_through)}


class PolicyPods:
    def __init__(
        self, context: PlanContext, operands: Operands, decision: RevisionDecision, delegation: Delegation
    ) -> None:
        self._context, self._snapshot, self._revision = context, context.snapshot, decision.desired
        self._operands, upgrade = operands.all, decision.desired.upgrade
        self._delegated = {delegation.pod_identity: Stops.WITH_THE_PLUGIN} if delegation.follows_run_label else {}
        self._selector, self._awaited = upgrade.pod_selector, upgrade.wait_for and upgrade.wait_for.pod_selector
        self._pausable = context.pausable(upgrade.pause_labels)
        offered = (name for entry in decision.desired.revision.operands.entries for name in entry.offers)
        self._named = {*upgrade.resources, *offered, *named_by(context.policy.spec)}

    def _own(self, node: Node) -> dict[tuple[str, str], Stops]:
        """When each stops, by role and owner.

        Even a loader pod that only sleeps is waited for: on a full node its successor would preempt someone's pod.
        """
        names = self._context.names
        own = {(role, names.id): stops for role, stops in _STOPS.items()} | self._delegated
        stopping = (each for each in self._operands if each.role not in node.state(names).staying)
        return own | {(each.role, owner): each.stops for each in stopping for owner in each.owners_to_stop(node)}

    def running(self, node: Node, up_to: Stops) -> list[str]:
        return sorted(
            role
            for (role, owner), stops in self._own(node).items()
            if stops <= up_to and node.name in self._snapshot.pods_by_node(role, owner)
        )

    def _is_consumer(self, workload: Workload, state: NodeState) -> bool:
        names = self._named.union(state.driver.once_offered.split())
        is_named = workload.uses_any(names) or (self._selector and self._selector.matches(workload.labels))
        if is_named and not workload.drives_changes:
            return True
        return any(operand.is_consumer(workload, state) for operand in self._operands)

    def _consumers_on(self, node: Node) -> list[Workload]:
        state = node.state(self._context.names)
        others = [each for each in self._snapshot.workloads[node.name] if not each.own]
        if state.change and state.change.reboots:
            return [each._replace(comeback=None) for each in others if _goes_before_a_reboot(each, state.change)]
        return [each for each in others if self._is_consumer(each, state)]

    def bystanders(self, node: Node) -> list[Workload]:
        """Other people's pods that a drain would leave, of a node whose pods have been read."""
        drained = {each.uid for each in self._consumers_on(node)}
        others = (each for each in self._snapshot.workloads[node.name] if not each.own and not each.terminating)
        return [each for each in others if each.uid not in drained]

    def _is_protected(self, workload: Workload) -> bool:
        is_staying = workload.belongs_to_node or workload.terminating
        return bool(workload.protection) and not is_staying and not self._revision.upgrade.evict_unmanaged

    def _why_protected(self, workloads: Iterable[Workload], jobs: Iterable[Workload] = ()) -> str:
        """Of the first that is, but for the jobs, which are waited for. Empty if none is."""
        awaited = {each.uid for each in jobs}
        protected = sorted(
            (each for each in workloads if self._is_protected(each) and each.uid not in awaited), key=_key
        )
        return f"Pod {protected[0].key} {protected[0].protection}, and is not evicted." if protected else ""

    def _jobs_on(self, node: Node) -> list[Workload]:
        """One that is protected is waited for beyond the timeout."""
        change, selector = node.state(self._context.names).change, self._awaited
        others = (each for each in self._snapshot.workloads[node.name] if not each.own) if selector else ()
        jobs = [each for each in others if selector and selector.matches(each.labels)]
        if not change or not change.waited_out:
            return jobs
        consumers = {each.uid for each in self._consumers_on(node)}
        return [each for each in jobs if self._is_protected(each) and each.uid in consumers]

    def to_evict(self, node: Node) -> list[Workload]:
        """For a node whose pods have been read."""
        spared = {each.uid for each in self._jobs_on(node)}
        evictable = (each for each in self._consumers_on(node) if not self._is_protected(each))
        return [each for each in evictable if not (each.terminating or each.comeback or each.uid in spared)]

    def watched_jobs(self, node: Node) -> tuple[str, ...]:
        return tuple(self._snapshot.watched_jobs.get(str(self._awaited), {}).get(node.name, ()))

    def _has_no_room(self, node: Node) -> bool:
        """Whether the kubelet would refuse one more pod of the agent's."""
        found, limits = self._snapshot.workloads[node.name], dict(node.allocatable)
        used = {
            "pods": len(found),
            "cpu": sum(each.cpu for each in found),
            "memory": sum(each.memory for each in found),
        }
        return any(name in limits and used[name] + more > _amount(limits[name]) for name, more in _ONE_MORE.items())

    def _last_seen_busy(self, node: Node) -> Busy | None:
        now = self._context.clock.now
        if node.name in self._snapshot.workloads:
            has_jobs = bool(self._jobs_on(node))
            has_work = has_jobs or bool(self._consumers_on(node))
            is_full = self._has_no_room(node)
            return Busy(now, has_jobs, has_work, is_full) if has_work or is_full else None
        return self._snapshot.busy.get(self._context.policy.name, {}).get(node.name)

    def was_busy_lately(self, node: Node) -> bool:
        """A reading outlasts a look through all the busy nodes, or the search for an idle canary would never end."""
        busy, all_busy = self._last_seen_busy(node), self._snapshot.busy.get(self._context.policy.name, ())
        lasts = max(_BUSY_SECONDS, len(all_busy) / _NODES_READ_A_SECOND)
        return busy is not None and self._context.clock.now - busy.read_at < lasts

    def occupancy(self, node: Node) -> Occupancy:
        if busy := self._last_seen_busy(node):
            return Occupancy.HAS_JOBS if busy.has_jobs else Occupancy.IN_USE if busy.has_work else Occupancy.FULL
        return Occupancy.IDLE if node.name in self._snapshot.workloads else Occupancy.UNKNOWN

    def is_full(self, node: Node) -> bool:
        return (busy := self._last_seen_busy(node)) is not None and busy.is_full

    def busy_among(self, nodes: Iterable[Node]) -> dict[str, Busy]:
        return {node.name: busy for node in nodes if (busy := self._last_seen_busy(node))}

    def _returning(self, node: Node, workload: Workload, comeback: Comeback) -> ReturningConsumer:
        who = f"{comeback.kind} {workload.namespace}/{comeback.name}"
        message = f"{who} uses the driver and would come straight back if evicted: {_WAYS_BACK[comeback.way]}"
        goes_by_a_label = not workload.selects_on.isdisjoint(
            (self._context.names.ready, *node.as_paused(self._pausable))
        )
        return ReturningConsumer(workload.key, message, goes_by_a_label)

    def usage(self, node: Node) -> Usage | None:
        if node.name not in self._snapshot.workloads:
            return None
        own = self._own(node)
        present = ((each.own.role, each.own.owner) for each in self._snapshot.workloads[node.name] if each.own)
        consumers, to_evict = sorted(self._consumers_on(node), key=_key), self.to_evict(node)
        jobs, paused = self._jobs_on(node), node.as_paused(self._pausable)
        others = [each for each in self._snapshot.workloads[node.name] if not each.own and not each.drives_changes]
        return Usage(
            tuple(each.key for each in consumers),
            frozenset(own[key] for key in present if key in own),
            to_evict=tuple(each.key for each in to_evict),
            refusals=tuple(filter(None, (self._snapshot.refused_evictions.get(each.uid) for each in to_evict))),
            returning=tuple(self._returning(node, each, each.comeback) for each in consumers if each.comeback),
            to_pause=tuple(sorted(each.key for each in others if each.selects_on.intersection(paused))),
            jobs=tuple(sorted(map(_key, jobs))),
            protected=self._why_protected(consumers, jobs),
            protected_from_a_reboot=self._why_protected(others, jobs),
            protected_job=self._why_protected(each for each in consumers if each.uid in {job.uid for job in jobs}),
        )

    def was_in_use(self, node: Node) -> bool:
        return node.name in self._snapshot.in_use.get(self._context.policy.name, ())
