"""One pass: snapshot, plan, writes, then one status write for each policy."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from api import Json, kinds, labels
from controller.kube import server_time
from controller.kube.client import JSON_PATCH, ApiError, Client
from controller.operands.registry import FORMER_FINALIZERS
from controller.planning.cluster import Plan, plan_cluster
from controller.planning.policy import PolicyPlan
from controller.reconcile import events
from controller.reconcile.guarded import passed_by_the_guard
from controller.reconcile.templates import refused_templates
from controller.reconcile.writer import NODE_WRITES_A_PASS, Writer
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import Clock, now
from controller.snapshot.memo import Memo
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot
from controller.snapshot.watches import Cluster
from controller.snapshot.workload import Busy
from controller.status.metrics import Metrics
from controller.status.policy import build_status, unknown_status

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_FINALIZERS = (labels.FINALIZER, *FORMER_FINALIZERS)
_BLIP_SECONDS = 2
_CONFLICT_SECONDS = 0.2
_SECOND_LOOKS_A_PASS = 25
_is_starting = attrgetter("is_starting")


class Result(NamedTuple):
    failed: bool = False
    again_in: float = math.inf
    # There is more to write, with nothing to wait for.
    unfinished: bool = False
    # How many nodes are loading with no place, so that no other node's turn waits for them.
    loading_freely: int = 0


class Reconciler:
    def __init__(self, client: Client, cluster: Cluster, metrics: Metrics) -> None:
        self._client, self._cluster, self._metrics = client, cluster, metrics
        self._writer = Writer(client, cluster)
        self._unreadable: set[str] = set()
        self._asked_for: set[str] = set()
        self._in_use: dict[str, frozenset[str]] = {}
        self._busy: dict[str, dict[str, Busy]] = {}
        self._starting_since: dict[str, float] = {}
        self._memo = Memo()
        self._failed = False

    def reconcile(self) -> Result:
        self._failed, began = False, server_time.now()
        if not self._cluster.answered:
            return Result()
        # A watch that is back within moments is not worth a status of Unknown.
        if (wait := self._cluster.last_fault + _BLIP_SECONDS - server_time.now()) > 0:
            return Result(again_in=wait)
        if blindness := self._cluster.blindness:
            return self._report_blindness(blindness)
        self._writer.settle_doubts()
        unprotected = self._add_finalizers()
        snapshot = self._cluster.snapshot()
        # A cache that was emptied since the checks above would look like a cluster with nothing in it.
        if self._cluster.last_change >= began:
            return Result(again_in=0)
        snapshot.refusals, snapshot.refused_evictions = self._writer.refusals, self._writer.evictor.refused
        snapshot.memo = self._memo = Memo(self._memo)
        snapshot.namespace_is_terminating = self._writer.namespace_is_terminating
        for name, policy in snapshot.policies.items():
            if not policy.deleting and labels.FINALIZER not in policy.finalizers and name not in unprotected:
                return Result(again_in=0, unfinished=True)
        snapshot.policies |= unprotected
        snapshot.refused_templates = refused_templates(self._client, snapshot)
        # What a template lacks may arrive, and nothing that is watched would show it.
        self._failed |= bool(snapshot.refused_templates)
        plan, clock = self._plan(snapshot)
        self._writer.write(plan, snapshot)
        snapshot.refusals = self._writer.refusals
        self._report(plan)
        for policy in plan.finished:
            self._set_finalizers(policy, [name for name in policy.finalizers if name not in _FINALIZERS])
        reads_pods = snapshot.workloads or self._asked_for
        again_in = min(clock.next_deadline - now(), _POLL_SECONDS if reads_pods else math.inf)
        if self._writer.conflicted and not self._writer.failed:
            again_in = min(again_in, _CONFLICT_SECONDS)
        unfinished = len(plan.edits) > NODE_WRITES_A_PASS or any(
            each.unread.new or each.unread.queued for each in plan.policies
        )
        loading_freely = sum(managed.is_loading_freely for each in plan.policies for managed in each.nodes)
        return Result(self._failed or self._writer.failed, again_in, unfinished, loading_freely)

    def _to_read(self, plan: PolicyPlan) -> list[str]:
        """The pods of a whole fleet would fit neither in memory nor in one pass.

        After an edit the queue is read a pass later, so that the loader and the admin hear of the edit at once.
        """
        unread, is_edited = plan.unread, plan.policy.status.get("observedGeneration") != plan.policy.generation
        queued = () if is_edited else unread.queued
        again = random.sample(list(unread.in_use), min(len(unread.in_use), _SECOND_LOOKS_A_PASS))
        return [*unread.changing, *queued, *self._writer.next_nodes(sorted(unread.new)), *again]

    def _read_pods(self, nodes: set[str], snapshot: Snapshot) -> None:
        """Adds the pods of these nodes to the snapshot."""
        workloads, errors = self._cluster.read_workloads(nodes)
        snapshot.workloads |= workloads
        snapshot.workload_errors |= errors
        self._failed |= bool(errors)
        self._unreadable = (self._unreadable - nodes | errors.keys()) & snapshot.nodes.keys()

    def _plan(self, snapshot: Snapshot) -> tuple[Plan, Clock]:
        """The plan that the guard has passed, made with a fresh reading of the pods on each node that it asks about.

        A plan that asks is made a second time. All is read at once, with what the last pass went on to ask, since
        each reading waits for the API server's cache.
        """
        snapshot.in_use, snapshot.busy, clock = self._in_use, self._busy, self._cluster.clock()
        starting = (node.uid for node in snapshot.nodes_where(_is_starting))
        self._starting_since = {uid: self._starting_since.get(uid, clock.now) for uid in starting}
        snapshot.starting_since = self._starting_since
        snapshot.refused_nodes = frozenset(self._unreadable | self._writer.refused_nodes)
        make_plan = partial(plan_cluster, snapshot, clock, may_fold=True)
        plan = make_plan()
        asked = (self._to_read(each) for each in plan.policies)
        if unread := (self._asked_for & snapshot.nodes.keys()).union(*asked):
            del plan
            self._read_pods(unread, snapshot)
            plan = make_plan()
        plan, refusals = passed_by_the_guard(plan, snapshot, make_plan)
        for refused in refusals:
            log.error("refused by the guard", extra=refused._asdict())
            self._metrics.guard_refusals.inc()
        self._asked_for = {name for each in plan.policies for name in each.unread.queued}
        self._cluster.leases.follow({name for each in plan.policies for name in each.to_hear})
        self._in_use = {each.policy.name: each.unread.in_use for each in plan.policies}
        self._busy = {each.policy.name: each.busy for each in plan.policies}
        self._cluster.jobs.follow({each.awaited_jobs for each in plan.policies} - {""})
        return plan, clock

    def _set_finalizers(self, policy: Policy, finalizers: list[str]) -> str:
        """Returns why that was refused, if it was."""
        if finalizers == policy.finalizers:
            return ""
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": policy.uid},
            {"op": "test", "path": "/metadata/finalizers", "value": policy.finalizers or None},
            {"op": "add", "path": "/metadata/finalizers", "value": finalizers},
        ]
        try:
            self._cluster.policies.absorb(self._client.patch(kinds.POLICY.path(name=policy.name), patch, JSON_PATCH))
        except ApiError as error:
            if error.status != 404:
                self._failed = True
                log.warning("cannot set the finalizer", extra={"policy": policy.name, "error": str(error)})
            return str(error)
        return ""

    def _add_finalizers(self) -> dict[str, Policy]:
        """Ours replaces that of an operator before us. A policy that cannot be given it is not acted on."""
        unprotected = {}
        for policy in self._cluster.policies.snapshot().values():
            finalizers = [name for name in policy.finalizers if name not in FORMER_FINALIZERS]
            wanted = list(dict.fromkeys([*finalizers, labels.FINALIZER]))
            if not policy.deleting and (error := self._set_finalizers(policy, wanted)):
                unprotected[policy.name] = replace(policy, faults=[f"metadata.finalizers: {error}"])
        return unprotected

    def _report(self, plan: Plan) -> None:
        statuses, results = {}, {}
        for each in plan.policies:
            policy = each.policy
            result = each.result and each.result.without_writes_to(self._writer.unwritten, each.context.names)
            status = build_status(each.context, each.effects, result)
            statuses[policy.name], results[policy.name] = status, result
            if each.abandoned:
                message = f"These nodes are down, and may still hold the driver: {', '.join(each.abandoned)}."
                events.record(self._client, policy, Problem("NodesAbandoned", message))
            if policy in plan.finished or not self._write_status(policy, status, each.nodes):
                continue
            if policy.status.get("observedGeneration") != policy.generation:
                for note in each.effects.notes:
                    events.record(self._client, policy, note)
            if result and result.rollout.failure and result.revision.upgrade.auto_rollback:
                self._metrics.rollbacks.labels(policy.name).inc()
        self._metrics.show(results, statuses)

    def _write_status(self, policy: Policy, status: Json, nodes: Sequence[ManagedNode] = ()) -> bool:
        if status == policy.status:
            return False
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": policy.uid},
            {"op": "add", "path": "/status", "value": status},
        ]
        try:
            written = self._client.patch(kinds.POLICY.path(name=policy.name) + "/status", patch, JSON_PATCH)
        except ApiError as error:
            self._failed |= error.status != 404
            log.warning("cannot write status", extra={"policy": policy.name, "error": str(error)})
            return False
        self._cluster.policies.absorb(written)
        for problem, warning in events.changes(policy.status, status, nodes):
            events.record(self._client, policy, problem, warning=warning)
        return True

    def _report_blindness(self, cause: str) -> Result:
        problem = Problem("APIUnavailable", f"Nothing changes while {cause}")
        for policy in self._cluster.policies.snapshot().values():
            self._write_status(policy, unknown_status(policy, [problem], now(), stalled=False))
        return Result(failed=True)
