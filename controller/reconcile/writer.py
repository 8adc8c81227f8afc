"""Makes the writes of one plan. One that fails is remembered for status, and stops no other policy."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from api import Json, kinds, labels
from controller.kube.apply import Applier
from controller.kube.client import STRATEGIC_MERGE, ApiError, Client, path_of
from controller.objects.effects import Child
from controller.objects.manifests import identity
from controller.planning.cluster import Plan
from controller.planning.policy import PolicyPlan
from controller.reconcile import events
from controller.reconcile.evictor import Evictor
from controller.reconcile.node_events import NodeEvents
from controller.reconcile.order import carry_out
from controller.snapshot.clock import now
from controller.snapshot.pod import Pod
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Refusal, Snapshot
from controller.snapshot.watches import Cluster

log = logging.getLogger(__name__)
# More would keep an edit to a policy waiting behind them.
NODE_WRITES_A_PASS = 250


class Writer:
    def __init__(self, client: Client, cluster: Cluster) -> None:
        self._client, self._cluster, self._applier = client, cluster, Applier(client)
        self._pool = ThreadPoolExecutor(8, "write")
        self._doubtful: set[str] = set()
        self._failed_at: dict[str, float] = {}
        self._node_events = NodeEvents()
        self.evictor = Evictor(client)
        self.refusals: dict[str, dict[str, Refusal]] = {}
        self._earlier_refusals = self.refusals
        self.failed = self.conflicted = self.namespace_is_terminating = False
        self.unwritten: set[str] = set()
        self.refused_nodes: set[str] = set()

    def settle_doubts(self) -> None:
        """A node write that timed out may have been applied, and planning without it could overspend the budget."""
        for name in sorted(self._doubtful):
            if node := self._client.get(kinds.NODE.path(name=name)):
                self._cluster.nodes.absorb(node)
            self._doubtful.discard(name)

    def next_nodes(self, nodes: list[str]) -> list[str]:
        """As many as one pass writes. Those whose write failed go last, or enough of them would fill every pass."""
        return sorted(nodes, key=lambda name: self._failed_at.get(name, 0))[:NODE_WRITES_A_PASS]

    @contextmanager
    def _attempt(self, policies: list[str], what: str, node: str = "") -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            # A conflict only means that someone else was quicker.
            self.conflicted, self.failed = True, self.failed or error.status != 409
            level = logging.DEBUG if error.status == 409 else logging.WARNING
            log.log(level, "write failed", extra={"object": what, "status": error.status, "error": str(error)})
            if error.causes.get("NamespaceTerminating") and not what.startswith(kinds.LOCAL_QUEUE.name):
                self.namespace_is_terminating = True
            if error.status not in (0, 409, 429):
                self.refused_nodes.update(filter(None, [node]))
                for policy in policies:
                    earlier = self._earlier_refusals.get(policy, {}).get(what)
                    self.refusals[policy][what] = Refusal(str(error), earlier.since if earlier else now())

    def write(self, plan: Plan, snapshot: Snapshot) -> None:
        self._earlier_refusals, self.refusals, self.unwritten = self.refusals, defaultdict(dict), set(plan.edits)
        self.failed = self.conflicted = self.namespace_is_terminating = False
        self._plan, self._snapshot = plan, snapshot
        try:
            carry_out(plan, self)
        finally:
            # A plan is too large to keep beside the next.
            del self._plan, self._snapshot
        self._failed_at = {name: at for name, at in self._failed_at.items() if name in snapshot.nodes}
        self.refused_nodes &= self._failed_at.keys()
        for each in plan.policies:
            self._log_transitions(each)
            self._report_drift(each)
            self._patch(each)
        node_events = self._node_events.of_pass(plan.policies, self.unwritten)
        list(self._pool.map(partial(events.record_on_node, self._client), node_events))
        if plan.kubevirt_patch:
            installation, patch = plan.kubevirt_patch
            users = [each.policy.name for each in plan.policies if each.policy.spec.virtualization]
            with self._attempt(users, installation.kind.name):
                self._cluster.objects[installation.kind].absorb(self._client.patch(path_of(installation.obj), patch))

    def apply(self, plan: PolicyPlan, child: Child) -> bool:
        policy, (kind, key) = plan.policy, identity(child.obj)
        live, what = self._snapshot.get(kind, key), f"{kind.name} {key}"
        if live and (child.frozen or "deletionTimestamp" in live["metadata"]):
            return True
        with self._attempt([policy.name], what):
            written, drift = self._applier.sync(child.obj, live, exclusive=kind == kinds.MODULE)
            if written:
                self._cluster.objects[kind].absorb(written)
                log.info("applied", extra={"policy": policy.name, "object": what})
            if drift:
                events.record(self._client, policy, Problem("DriftRepaired", f"{what}: {'; '.join(drift)}"))
            return True
        return False

    def prune(self, obj: Json) -> None:
        (kind, key), owner = identity(obj), obj["metadata"].get("labels", {}).get(labels.POLICY)
        owners = [each.policy.name for each in self._plan.policies if each.context.names.id == owner]
        with self._attempt(owners, f"{kind.name} {key}"):
            self._client.delete(path_of(obj), obj["metadata"]["uid"], propagationPolicy="Background")
            self._applier.forget(path_of(obj))

    def edit_nodes(self, names: list[str]) -> set[str]:
        list(self._pool.map(self._edit_node, self.next_nodes(names)))
        return set(names) - self.unwritten

    def _edit_node(self, name: str) -> None:
        if not (version := self._cluster.nodes.version_if_unchanged(name, self._snapshot.nodes[name])):
            return
        self._doubtful.add(name)
        self._failed_at[name] = time.monotonic()
        with self._attempt([each.policy.name for each in self._plan.policies if name in each.edits], "Node", name):
            patch = self._plan.edits[name].patch(version)
            # It means the same as a JSON merge patch here, and spares the API server a round of the Node through JSON.
            self._cluster.nodes.absorb(self._client.patch(kinds.NODE.path(name=name), patch, STRATEGIC_MERGE))
            self._doubtful.discard(name)
            self.unwritten.discard(name)
            self.refused_nodes.discard(name)
            del self._failed_at[name]

    def evict(self) -> None:
        self.evictor.evict(self._plan)

    def _log_transitions(self, plan: PolicyPlan) -> None:
        written = plan.edits.keys() - self.unwritten
        for managed in plan.nodes if written else ():
            if managed.node.name not in written:
                continue
            phase = managed.node.state(plan.context.names).phase
            for transition in managed.transitions:
                if transition.move:
                    fields = {"policy": plan.policy.name, "node": managed.node.name, "reason": transition.reason}
                    phases = {"from": phase.name, "to": transition.state.phase.name}
                    log.info("transition", extra=fields | phases | {"move": transition.move.name})
                phase = transition.state.phase

    def _report_drift(self, plan: PolicyPlan) -> None:
        repaired = (name for name, edit in plan.edits.items() if edit.drifted and name not in self.unwritten)
        if found := "; ".join(f"Node {name}: label {', '.join(plan.edits[name].drifted)}" for name in repaired):
            events.record(self._client, plan.policy, Problem("DriftRepaired", found[:1000]))

    def run_pods(self, plan: PolicyPlan) -> None:
        context, cache = plan.context, self._cluster.pods

        def delete(pod: Pod) -> None:
            node = context.snapshot.nodes.get(pod.node)
            # No kubelet would ever confirm the end of a pod on a dead node.
            force = {} if node and node.up else {"gracePeriodSeconds": 0}
            with self._attempt([context.policy.name], "Pod"):
                if deleted := self._client.delete(kinds.POD.path(context.names.namespace, pod.name), pod.uid, **force):
                    cache.absorb(deleted)

        def create(obj: Json) -> None:
            with self._attempt([context.policy.name], "Pod"):
                cache.absorb(self._client.create(obj))

        list(self._pool.map(delete, plan.effects.delete_pods))
        list(self._pool.map(create, plan.effects.create_pods))

    def _patch(self, plan: PolicyPlan) -> None:
        for patch in plan.effects.patches:
            what = f"{patch.kind.name} {patch.namespace}/{patch.name}"
            with self._attempt([plan.policy.name], what):
                self._client.patch(patch.kind.path(patch.namespace, patch.name), patch.body)
                log.info("patched", extra={"policy": plan.policy.name, "object": what})
