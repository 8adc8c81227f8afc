"""Both loaders behind the planner's one interface."""

from api.v1alpha1.common import seconds
from controller.driver.consumers import consumers
from controller.driver.goal import Goal, Target
from controller.driver.history import History
from controller.driver.member import Check, Evidence, Member, Usage
from controller.driver.resolve import Driver
from controller.loaders.daemonset import DaemonSetLoader
from controller.loaders.kmm import KMMLoader
from controller.objects import Builder
from controller.view import pod as pods
from controller.view.clock import Clock
from controller.view.node import Node
from controller.view.state import DAEMON_SET, EMPTY, KMM, RESTORING, UNLOADING, State
from controller.view.workload import Workload


class ClusterObserver:
    def __init__(self, builder: Builder, goal: Goal, history: History, clock: Clock) -> None:
        self._builder, self._goal, self._history = builder, goal, history
        self.daemon_sets, self.kmm = DaemonSetLoader(builder, clock), KMMLoader(builder, clock)
        self.unread: set[str] = set()
        self.occupied: set[str] = set()
        self._drivers: dict[tuple[str, str], Driver | None] = {}
        names = builder.names
        self._owners = {role: names.child(role) for role in (pods.MONITOR, pods.DEVICE_PLUGIN, pods.DRA_PLUGIN)}
        self._owners |= {pods.LOADER: names.id, pods.PASSTHROUGH: names.id}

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
            return self.kmm.check(target.driver, goal.since, timeout)
        if target.loader == KMM and target.driver.built:
            return Check(passed=True)
        return self.daemon_sets.check(target.driver, members[0].node, goal.attempt, timeout)

    def operands(self, node: Node) -> set[str]:
        snapshot = self._builder.snapshot
        return {role for role, owner in self._owners.items() if node.name in snapshot.pods_by_node(role, owner)}

    def consumers(self, node: Node) -> list[Workload]:
        state = node.states.get(self._builder.names.state) or EMPTY
        return consumers(self._builder.policy.spec, state, self._builder.snapshot.workloads[node.name])

    def usage(self, node: Node) -> Usage | None:
        workloads = self._builder.snapshot.workloads.get(node.name)
        if workloads is None:
            self.unread.add(node.name)
            return None
        if found := self.consumers(node):
            self.occupied.add(node.name)
        return Usage(
            tuple(sorted(f"{w.namespace}/{w.name}" for w in found)),
            frozenset(w.own.role for w in workloads if w.own and self._owners.get(w.own.role) == w.own.owner),
        )
