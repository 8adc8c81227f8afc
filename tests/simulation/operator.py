"""The operator's process: the real planner, guard, order of writes and status, between simulated caches and writes."""

import math
import time
from collections import Counter
from dataclasses import replace
from functools import partial

from api import kinds, labels
from controller.loaders.kmm.modules import ANY_MODULE
from controller.objects.manifests import identity
from controller.operands.intel.gpus import GPU_DRIVER
from controller.operands.slices import Slice
from controller.planning.cluster import plan_cluster
from controller.reconcile.guarded import passed_by_the_guard
from controller.reconcile.order import carry_out
from controller.snapshot.clock import Clock
from controller.snapshot.heartbeats import after_reading
from controller.snapshot.memo import Memo
from controller.snapshot.node import PIN_ANNOTATIONS
from controller.snapshot.snapshot import Settings, Snapshot
from controller.snapshot.workload import Workload
from controller.status.metrics import samples
from controller.status.policy import build_status
from controller.stored.state_format import decode
from tests.simulation.host import AWAITED, BYSTANDER, LEASE_SECONDS, THEIRS

NAMESPACE, AGENT_IMAGE = "ns", "agent"
# The most seconds by which a cache is behind.
LAG = 3
_SETTINGS = Settings(NAMESPACE, AGENT_IMAGE)
_OF_THEIR_DAEMON_SET = {"belongs_to_node": True, "selects_on": frozenset({THEIRS})}
# Now and then a pass is planned again with nothing remembered.
_SECONDS_A_FRESH_PLAN = 41
_CACHES = ("nodes", "pods", "kept")


class _Killed(Exception):
    pass


class Operator:
    # It reads only the pods that a plan asks for, as the real one does, and every plan is made again afresh.
    is_thorough = False

    def __init__(self, world):
        self.world = world
        self.started, self.stopped_until, self.deadline = 0.0, 0.0, math.inf
        self.caches, self.read_at = {}, dict.fromkeys(_CACHES, 0.0)
        # A cache lags, or a write was lost, so that another pass is due even if nothing changes.
        self.behind = False
        self.applied, self.in_use, self.busy = {}, {}, {}
        # How many of its plans have left queued nodes out.
        self.folded_queues = 0
        self.plans, self.memo = {}, Memo()
        # By node, of those whose Leases are being read.
        self.heartbeats = {}
        # The names of the moves that it has planned.
        self.moves = set()
        # How many writes it has sent, and the CPU time of its passes that sent none.
        self.writes, self.idle_seconds = 0, 0.0
        # For a test to set: nodes whose pods cannot be listed, and objects that the server refuses, by policy.
        self.unreadable, self.refusals = set(), {}

    def __getstate__(self):
        return self.__dict__ | {"plans": {}, "memo": Memo(), "idle_seconds": 0.0, "_plan": None, "_seen": None}

    @property
    def has_work(self):
        return (self.world.changed or self.behind) and self.world.now + 1 >= self.stopped_until

    @property
    def next_pass(self):
        now, hosts = self.world.now, self.world.hosts
        if now < self.stopped_until:
            return self.stopped_until
        alive = (hosts[name] for name in self.heartbeats if name in hosts and hosts[name].is_alive)
        return min([self.deadline, *(host.renewal(now) + LEASE_SECONDS for host in alive)])

    def restart(self, after=0):
        """As after a crash, or for as long as the control plane is away."""
        self.world.log(f"operator: stops, back in {after}s")
        self.started = self.stopped_until = max(self.world.now + after, self.stopped_until)
        self.in_use, self.heartbeats, self.read_at, self.behind = {}, {}, dict.fromkeys(_CACHES, 0.0), True

    def status(self, name="p"):
        plan = self.plans[name]
        return build_status(plan.context, plan.effects, plan.result)

    def conditions(self, name="p"):
        found = self.status(name)["conditions"]
        return {each["type"]: each["reason"] for each in found if each["type"] != "UpcomingKernelsReady"}

    def blocked(self, name):
        """The reason that status gives for a rollout that cannot go on, if any."""
        problem = (result := self.plans[name].result) and result.rollout.progress.blocked
        return problem.reason if problem else ""

    def is_ready(self, name):
        """Status costs as much as a plan, and a policy with a node on its way is never Ready."""
        progress = (result := self.plans[name].result) and result.rollout.progress
        return (
            bool(progress) and not (progress.changing or progress.queued) and self.conditions(name)["Ready"] == "Ready"
        )

    def step(self):
        world = self.world
        if world.now < self.stopped_until:
            return
        self._read_leases(self.heartbeats)
        if not (world.changed or self.behind or world.now >= self.deadline):
            return
        for policy in list(world.policies.values()):
            if not policy.deleting and not policy.finalizers:
                world.edit_policy(policy.name, finalizers=[labels.FINALIZER])
        world.changed = self.behind = False
        began, writes = time.process_time(), self.writes
        snapshot, clock = self.snapshot(), Clock(world.now, self.started, self.started)
        make_plan = partial(plan_cluster, snapshot, clock, may_fold=True)
        if self.is_thorough:
            self._read_what_is_asked(snapshot, replace(clock))
        plan, refused = passed_by_the_guard(make_plan(), snapshot, make_plan)
        self.plans = {each.policy.name: each for each in plan.policies}
        self.in_use = {name: each.unread.in_use for name, each in self.plans.items()}
        self.busy = {name: each.busy for name, each in self.plans.items()}
        self.folded_queues += any(
            node.represents and node.desired.differs for each in plan.policies for node in each.nodes
        )
        self.refused(refused)
        if self.is_thorough or world.now % _SECONDS_A_FRESH_PLAN == 0:
            fresh = plan_cluster(replace(snapshot, memo=Memo()), replace(clock, next_deadline=math.inf))
            assert refused or _outcome_of(plan) == _outcome_of(fresh), "the memo has changed a plan"
        self._read_leases({name for each in plan.policies for name in each.to_hear})
        for each in plan.policies:
            assert each.result or each.policy.faults, each.effects.errors
            self._check_transitions(each)
        self._write(plan, snapshot)
        if self.writes == writes:
            self.idle_seconds += time.process_time() - began
        if not self.behind:
            # A wrong Ready would last until the operator had nothing to write.
            world.oracle.after_pass(with_status=not world.changed)
        self.deadline = clock.next_deadline

    def _read_what_is_asked(self, snapshot, clock):
        readable, snapshot.workloads, snapshot.busy = snapshot.workloads, {}, self.busy
        while True:
            plans = plan_cluster(snapshot, clock, may_fold=True).policies
            if not (asked := readable.keys() & {name for plan in plans for names in plan.unread for name in names}):
                return
            snapshot.workloads |= {name: readable.pop(name) for name in asked}

    def refused(self, refusals):
        assert not refusals, f"refused by the guard: {refusals[0].why}"

    def _read_leases(self, names):
        world, before = self.world, self.heartbeats
        found = ((name, world.hosts[name].renewal(world.now)) for name in names if name in world.hosts)
        self.heartbeats = {name: after_reading(before.get(name), renewal, world.now) for name, renewal in found}
        world.changed |= any(
            name in before and before[name].renewal != beat.renewal for name, beat in self.heartbeats.items()
        )
        if self.heartbeats.keys() - before.keys():
            # Only a node that stays silent needs a pass with no change to its Lease.
            world.changed |= not all(world.hosts[name].is_alive for name in self.heartbeats)

    def _check_transitions(self, plan):
        """The table is the documentation, so every change of phase must be one of its rows."""
        for managed in plan.nodes:
            phase = managed.found.phase
            for transition in managed.transitions:
                source, target = type(phase), type(phase := transition.state.phase)
                if transition.move:
                    self.moves.add(transition.move.name)
                    row = transition.move.value
                    assert source in row.sources and target in row.targets, f"not in the table: {source} {transition}"
                else:
                    assert source is target and transition.reason, f"not in the table: {source} {transition}"

    # Reading

    def snapshot(self):
        world = self.world
        for cache, read in zip(_CACHES, (self._nodes, self._pods, self._kept), strict=True):
            if world.rough and world.now - self.read_at[cache] < LAG and world.chance(0.25):
                world.log(f"operator: stale {cache}")
                self.behind = True
            else:
                self.caches[cache], self.read_at[cache] = read(), world.now
        # The real one plans twice, to learn whose pods to read. It comes to the same.
        workloads = {name: _workloads(host) for name, host in world.hosts.items() if name not in self.unreadable}
        self.memo = Memo(self.memo)
        return Snapshot(
            _SETTINGS,
            dict(world.policies),
            objects={kind: dict(objects) for kind, objects in world.objects.items() if objects},
            served=world.served,
            spec_fields={kinds.MODULE: frozenset({"dra"})},
            workloads=workloads,
            refused_nodes=frozenset(self.unreadable),
            heartbeats=self.heartbeats,
            in_use=self.in_use,
            refusals=self.refusals,
            definition_uid="crd",
            memo=self.memo,
            **{name: dict(content) for name, content in self.caches.items()},
        )

    def _nodes(self):
        return {name: host.node for name, host in self.world.hosts.items()}

    def _pods(self):
        processes = [each for host in self.world.hosts.values() for each in host.processes.values()]
        self._count_operands([each for each in processes if each.operand])
        return {each.pod.name: each.pod for each in processes}

    def _count_operands(self, operands):
        """The counts in the status of DaemonSets and Modules."""
        objects = self.world.objects
        ready = Counter(each.daemon_set for each in operands if each.pod.ready)
        for name, daemon_set in objects[kinds.DAEMON_SET].items():
            daemon_set["status"] = {"numberReady": ready[name], "desiredNumberScheduled": ready[name]}
        for name, module in objects[kinds.MODULE].items():
            count = sum(count for owner, count in ready.items() if owner.startswith(f"{name}-kmm-"))
            module["status"] = dict.fromkeys(("devicePlugin", "dra"), {"availableNumber": count})  # noqa: RUF024

    def _kept(self):
        hosts, stranger = self.world.hosts, self.world.stranger
        return {
            ANY_MODULE: {"stranger": stranger.module} if stranger else {},
            kinds.NODE_MODULES: {name: host.kmm for name, host in hosts.items()},
            kinds.MODULE_IMAGES: dict(self.world.kmm.images),
            kinds.RESOURCE_SLICE: {
                name: Slice(name, GPU_DRIVER, 2) for name, host in hosts.items() if host.offers_gpus() == "dra"
            },
        }

    # Writing

    def _write(self, plan, snapshot):
        self._plan, self._seen = plan, snapshot.nodes
        try:
            carry_out(plan, self)
        except _Killed:
            self.restart()
            return
        for policy in plan.finished:
            self.world.edit_policy(policy.name, finalizers=[])

    def _is_lost(self, what):
        self.writes += 1
        if not self.world.rough or (luck := self.world.random.random()) > 0.06:
            return False
        if luck < 0.02:
            raise _Killed
        self.world.log(f"operator: lost a write to {what}")
        self.behind = True
        return True

    def apply(self, plan, child):
        kind, name = key = identity(child.obj)
        live = self.world.objects[kind].get(name)
        if live and (child.frozen or "deletionTimestamp" in live["metadata"]):
            return True
        if live and (self.applied.get(key) is child.obj or self.applied.get(key) == child.obj):
            self.applied[key] = child.obj
            return True
        if f"{kind.name} {name}" in self.refusals.get(plan.policy.name, ()) or self._is_lost(name):
            return False
        if self.world.trace is not None and kind in (kinds.DAEMON_SET, kinds.MODULE, kinds.REVISION):
            self.world.log(f"operator: applies {kind.name} {name} {child.obj['metadata'].get('annotations', '')}")
        self.applied[key] = child.obj
        self.world.apply(child.obj)
        return True

    def prune(self, obj):
        kind, name = identity(obj)
        if not self._is_lost(name):
            if kind in (kinds.DAEMON_SET, kinds.MODULE, kinds.REVISION):
                self.world.log(f"operator: deletes {kind.name} {name}")
            self.world.delete(obj)

    def edit_nodes(self, names):
        """The real one writes them in parallel."""
        names = self.world.random.sample(names, len(names)) if self.world.rough else names
        return {name for name in names if self._edit_node(self._seen[name], self._plan.edits[name])}

    def run_pods(self, plan):
        for patch in plan.effects.patches:
            if patch.kind == kinds.MODULE and not self._is_lost(patch.name):
                self.world.stranger.patch(patch.body)
        for pod in plan.effects.delete_pods:
            self._delete_pod(pod)
        for obj in plan.effects.create_pods:
            self._create_pod(obj)

    def evict(self):
        for plan in self._plan.policies:
            for pod in plan.evictions:
                self._evict(pod, plan.policy.name)

    def _edit_node(self, seen, edit):
        world, host = self.world, self.world.hosts.get(seen.name)
        if not host or host.node != seen or self._is_lost(seen.name):
            self.behind = True
            return False
        if world.trace is not None:
            self._log_edit([each for each in self._plan.policies if seen.name in each.edits], seen, edit)
        annotations = dict(edit.annotations)
        kvm_boot = annotations.pop(labels.KVM_BOOT, seen.kvm_boot) or ""
        pins = dict(seen.pins) | {key: annotations.pop(key) for key in PIN_ANNOTATIONS if key in annotations}
        states = seen.states | {key: text and decode(text) for key, text in annotations.items()}
        world.oracle.look_at(host)
        world.relabel(host, edit.labels)
        world.edit_node(
            host,
            states={key: state for key, state in states.items() if state},
            taints=seen.taints if edit.taints is None else edit.taints,
            kvm_boot=kvm_boot,
            pins=tuple((key, value) for key, value in pins.items() if value),
        )
        self.caches["nodes"][seen.name] = host.node
        world.oracle.node_written(host, seen)
        return True

    def _log_edit(self, writers, seen, edit):
        moves = [
            f"{plan.policy.name} {transition.move.name} -> {transition.state.phase.name}"
            for plan in writers
            for managed in plan.nodes
            for transition in managed.transitions
            if managed.node is seen and transition.move
        ]
        changes = [f"{key.rpartition('/')[2]}={value}" for key, value in edit.labels.items()]
        taints = [] if edit.taints is None else [f"taints={[taint.key for taint in edit.taints]}"]
        self.world.log(f"operator: {seen.name}: {', '.join(moves + changes + taints) or 'state'}")

    def _delete_pod(self, pod):
        host = self.world.hosts.get(pod.node)
        process = host and host.processes.get(pod.name)
        if process and process.pod.uid == pod.uid and not self._is_lost(pod.name):
            self.world.log(f"operator: {pod.node}: deletes pod {pod.name}")
            self.world.edit_pod(host, process, terminating=True)
            self.caches["pods"][pod.name] = process.pod
            if not host.node.up:
                self.world.remove_pod(host, process)

    def _create_pod(self, obj):
        metadata, hosts = obj["metadata"], self.world.hosts
        name, host = metadata["name"], hosts.get(_node_of(obj["spec"]))
        if host and not any(name in each.processes for each in hosts.values()) and not self._is_lost(name):
            process = self.world.create_pod(host, metadata, obj["spec"], metadata["labels"][labels.POLICY])
            self.caches["pods"][name] = process.pod

    def _evict(self, pod, policy):
        host = self.world.hosts[pod.name]
        job = host.jobs[pod.uid]
        if not job.evicted and not self._is_lost(pod.name):
            job.asked = True
            self.world.oracle.evicting(host, job, policy)
            if not job.protected:
                self.world.log(f"operator: {host.name}: evicts the {pod.uid} job")
                job.evicted = host.stirred = True
                # No pod will end there, and the real one reads the node again.
                self.behind |= not host.is_alive


def _outcome_of(plan):
    """Its writes, what it has made of each node, its status and metrics, and when it wants the next pass."""
    nodes = {
        (policy.policy.name, name): _outcome_for(each)
        for policy in plan.policies
        for each in policy.nodes
        for name in (each.node.name, *each.represents)
    }
    policies = [
        vars(each) | {"context": each.context.clock, "result": None, "taken_on": None} for each in plan.policies
    ]
    statuses = [(each, build_status(each.context, each.effects, each.result)) for each in plan.policies]
    told = [(status, sorted(samples(each.policy.name, each.result, status))) for each, status in statuses]
    return nodes, policies, told, [child for _, child in plan.children], plan.edits, plan.prune, plan.finished


def _outcome_for(managed):
    """A state that a step leaves as it was is the node's own, and not its representative's."""
    steps = [replace(each, state=None) if each.state == managed.found else each for each in managed.transitions]
    facts = managed.facts
    return facts.observation, facts.operands, managed.desired, steps, managed.problem, managed.waits_for


def _node_of(spec):
    if "nodeName" in spec:
        return spec["nodeName"]
    (term,) = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return term["matchFields"][0]["values"][0]


def _workloads(host):
    found = [Workload(NAMESPACE, name, "", {}, frozenset(), own=each.pod) for name, each in host.processes.items()]
    if host.has_their_pod:
        found.append(Workload("theirs", host.name, THEIRS, {}, frozenset(), **_OF_THEIR_DAEMON_SET))
    for device, job in host.jobs.items():
        resource = f"{GPU_DRIVER}/xe" if device == "gpu" else f"example.com/{device}"
        uses = (frozenset(), frozenset({GPU_DRIVER})) if job.mode == "dra" else (frozenset({resource}), frozenset())
        if device == BYSTANDER:
            uses = frozenset(), frozenset()
        fields = {"terminating": job.evicted, "node": host.name, "protection": "has no controller" * job.bare}
        found.append(Workload("jobs", host.name, device, AWAITED if job.awaited else {}, *uses, running=True, **fields))
    return found
