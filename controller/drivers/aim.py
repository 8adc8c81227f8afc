"""Brings a node's state up to date with what has happened to it, and works out where it should be."""

from api.v1alpha1.common import seconds
from controller.drivers.goal import Goal, Target
from controller.drivers.member import Member, Observer
from controller.drivers.resolve import unmapped
from controller.snapshot.clock import Clock
from controller.snapshot.problem import Problem
from controller.snapshot.state import DRAINING, EMPTY, KMM, LOADING, RESTORING, STEADY, STOPPING, UNLOADING, State


def bar(state: State, goal: Goal) -> str:
    return f"{state.driver}/{goal.attempt}"


class Aimer:
    def __init__(self, goal: Goal, observer: Observer, clock: Clock) -> None:
        self._goal, self._observer, self._clock = goal, observer, clock
        self._grace = seconds(goal.upgrade.leave_grace_period)
        self._version_label = goal.revision.names.kmm_version
        self._by_label = goal.revision.manual and bool(goal.version)
        self._targets: dict[str, Target | None] = {}

    def aim(self, member: Member) -> None:
        node, state = member.node, member.state
        if node.kernel not in self._targets:
            self._targets[node.kernel] = self._goal.target(node.kernel)
        target = self._targets[node.kernel]
        if state.loader and node.boot != state.boot and node.boot:
            state = self._rebooted(state, node.boot)
        if state.loader == KMM:
            state = self._follow_kmm(member, state, target)
        if state.loader:
            member.evidence = self._observer.evidence(node, state)
            if state.ready and member.evidence.lost:
                state = state._replace(ready=False, phase=LOADING, since=self._clock.now)
        if member.selected == bool(state.left) and state != EMPTY:
            state = state._replace(left=0.0 if member.selected else self._clock.now)
        member.state = state
        self._choose(member, target)

    def _rebooted(self, state: State, boot: str) -> State:
        state = state._replace(boot=boot, ready=False, vacant=True)
        if state.phase == DRAINING:
            # Its consumers come back with its old driver, so it must drain again.
            state = state._replace(slot=False, heading="")
        if state.phase in (STEADY, DRAINING) or (state.phase == STOPPING and not state.detached):
            return state._replace(phase=LOADING, since=self._clock.now)
        return state._replace(reboots=state.reboots + 1) if state.phase == LOADING else state

    def _follow_kmm(self, member: Member, state: State, target: Target | None) -> State:
        """KMM acts on an admin's version label, and on a new kernel, without asking us."""
        if state.phase in (UNLOADING, RESTORING):
            return state
        if self._by_label and (label := member.node.labels.get(self._version_label, "")) != state.version:
            state = State(KMM, "", state.module, state.kernel, label, True, state.boot, plugin=state.plugin)
            state = state._replace(phase=LOADING, since=self._clock.now)
        if state.phase == LOADING and target and target.loader == KMM and target.version == state.version:
            driver = target.driver
            if driver.digest != state.driver:
                return state._replace(driver=driver.digest, module=driver.module, kernel=driver.kernel, proven=False)
        return state

    def _choose(self, member: Member, target: Target | None) -> None:
        goal, node, state = self._goal, member.node, member.state
        member.plugin, hold = goal.plugin, False
        if goal.deleting:
            target, hold = None, goal.keep_drivers
        elif not member.selected:
            harmless = not state.loader and state.plugin != "dra"
            hold = not harmless and not self._clock.passed(state.left + self._grace)
            target, member.plugin = None, state.plugin if hold else ""
        elif member.obstacle:
            hold, member.plugin, member.problem = True, state.plugin, member.obstacle
        elif not target and goal.revision.spec:
            hold, member.problem = state.proven and state.kernel == node.kernel, unmapped(node.kernel)
        elif target and state.barred == f"{target.driver.digest}/{goal.attempt}":
            message = f"{target.driver.image} failed here and is held back until the policy changes or is retried."
            target, member.problem = None, Problem("Quarantined", message)
        elif target and self._by_label and (label := node.labels.get(self._version_label)) != target.version:
            message = f"Set the node label {self._version_label}={target.version} to load that version."
            withdrawn = label is None and (bool(state.version) or state.loader == KMM)
            hold = not withdrawn and state.kernel == node.kernel
            target, member.problem = None, Problem("AwaitingVersionLabel", message)
        if hold:
            return
        member.target = target
        member.differs = self._differs(member, target) if target else bool(state.loader)
        if target and not member.differs and state.loader != KMM and state.version != target.version:
            member.state = state._replace(version=target.version, manual=goal.revision.manual)

    def _differs(self, member: Member, target: Target) -> bool:
        state, evidence = member.state, member.evidence
        if state.driver != target.driver.digest or state.loader != target.loader:
            return True
        # KMM never loads an older version afresh.
        stranded = not state.ready and (not state.proven or evidence.empty or evidence.failure is not None)
        return state.loader == KMM and state.version != target.version and (self._goal.pinned or stranded)
