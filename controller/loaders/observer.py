"""Both loaders behind the planner's one interface."""

import math

from api import labels
from api.v1alpha1.common import seconds
from controller.drivers.consumers import consumers, is_changing_gpu_driver
from controller.drivers.goal import Goal, Target
from controller.drivers.history import History
from controller.drivers.member import Check, Evidence, Member, Usage
from controller.drivers.resolve import Driver
from controller.loaders.daemonset import DaemonSetLoader
from controller.loaders.kmm import KMMLoader
from controller.objects.manifests import Builder
from controller.snapshot import pod as pods
from controller.snapshot.clock import Clock
from controller.snapshot.node import Node
from controller.snapshot.state import DAEMON_SET, EMPTY, KMM, RESTORING, UNLOADING, State
from controller.snapshot.workload import Unread, Workload


class ClusterObserver:
    def __init__(self, builder: Builder, goal: Goal, history: History, clock: Clock) -> None:
        self._builder, self._goal, self._history = builder, goal, history
        self.daemon_sets, self.kmm = DaemonSetLoader(builder, clock), KMMLoader(builder, clock)
        self.unread = Unread()
        self._drivers: dict[tuple[str, str], Driver | None] = {}
        names = builder.names
        self._ours = {(role, names.child(role)) for role in (pods.MONITOR, pods.DEVICE_PLUGIN, pods.DRA_PLUGIN)}
        self._ours |= {(pods.LOADER, names.id), (pods.PASSTHROUGH, names.id)}
        others = (labels.Names(name, names.namespace) for name in builder.snapshot.policies)
        self._monitors = {(pods.MONITOR, other.child(pods.MONITOR)) for other in others}

    def driver(self, state: State) -> Driver | None:
        key = state.driver, state.kernel
        if key not in self._drivers:
            self._drivers[key] = self._history.find(*key)
        return self._drivers[key]

    def evidence(self, node: Node, state: State) -> Evidence:
        driver = self.driver(state)
        if state.phase == RESTORING or (state.phase == UNLOADING and state.loader == DAEMON_SET):
            return self.daemon_sets.unload(node, state, driver)
        return (self.kmm if state.loader == KMM else self.daemon_sets).evidence(node, state, driver)

    def check(self, target: Target, members: list[Member]) -> Check:
        goal, timeout = self._goal, seconds(self._goal.upgrade.load_timeout)
        label = self._builder.names.kmm_version
        # KMM looks only at the images of nodes that it selects, and would load at once on one with a version label.
        kmm_can_look = any(m.state.loader == KMM or label not in m.node.labels for m in members)
        if target.loader == KMM and kmm_can_look and not goal.revision.manual and not goal.recreating:
            staged = (m.state.since for m in members if m.state.staged or m.state.loader == KMM)
            return self.kmm.check(target.driver, max(goal.since, min(staged, default=math.inf)), timeout)
        if target.loader == KMM and target.driver.built:
            return Check(passed=True)
        return self.daemon_sets.check(target.driver, members[0].node, goal.attempt, timeout)

    def _state(self, node: Node) -> State:
        return node.states.get(self._builder.names.state) or EMPTY

    def _must_stop(self, node: Node) -> set[tuple[str, str]]:
        """By role and owner. XPU Manager cannot outlive a GPU driver, whichever policy it belongs to."""
        return self._ours | self._monitors if is_changing_gpu_driver(self._state(node)) else self._ours

    def operands(self, node: Node) -> set[str]:
        snapshot = self._builder.snapshot
        return {role for role, owner in self._must_stop(node) if node.name in snapshot.pods_by_node(role, owner)}

    def consumers(self, node: Node) -> list[Workload]:
        workloads = self._builder.snapshot.workloads[node.name]
        return consumers(self._builder.policy.spec, self._goal.upgrade, self._state(node), workloads)

    def usage(self, node: Node) -> Usage | None:
        workloads = self._builder.snapshot.workloads.get(node.name)
        if workloads is None:
            self.unread.changing.add(node.name)
            return None
        running = {(workload.own.role, workload.own.owner) for workload in workloads if workload.own}
        return Usage(
            tuple(sorted(f"{workload.namespace}/{workload.name}" for workload in self.consumers(node))),
            frozenset(role for role, _ in running & self._must_stop(node)),
        )

    def is_free(self, node: Node) -> bool | None:
        snapshot = self._builder.snapshot
        if node.name in snapshot.workloads:
            if not self.consumers(node):
                return True
        # That a node was in use a while ago is safe to believe. That it was free is not.
        elif node.name not in snapshot.in_use.get(self._builder.policy.name, ()):
            self.unread.new.add(node.name)
            return None
        self.unread.in_use.add(node.name)
        return False
