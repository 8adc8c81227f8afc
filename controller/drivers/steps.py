"""One node's way through a change, a step at a time:

Draining -> Stopping -> Unloading -> Restoring -> Loading -> steady
"""

from collections.abc import Callable

from api import labels
from api.v1alpha1.common import seconds
from controller.drivers.aim import bar
from controller.drivers.goal import Goal, Target
from controller.drivers.member import Member, Observer
from controller.snapshot import pod
from controller.snapshot.clock import Clock, format_time
from controller.snapshot.problem import Problem
from controller.snapshot.state import (
    DAEMON_SET,
    DRAINING,
    EMPTY,
    KMM,
    LOADING,
    RESTORING,
    STEADY,
    STOPPING,
    UNLOADING,
    State,
)

REBOOT_LIMIT = 3
BUILD_PENDING = "BuildPending"
_GPU_OPERANDS = {pod.MONITOR, pod.DEVICE_PLUGIN, pod.DRA_PLUGIN}


def heading(member: Member) -> str:
    driver = member.target.key if member.target else "none"
    return f"{driver if member.differs else 'same'}/{member.plugin}"


class Steps:
    """Gives each node's next state, and gathers what the fleet as a whole must decide."""

    def __init__(
        self, goal: Goal, observer: Observer, clock: Clock, may_load: Callable[[Member, Target], bool]
    ) -> None:
        self._goal, self._observer, self._clock, self._may_load = goal, observer, clock, may_load
        self._load_timeout = seconds(goal.upgrade.load_timeout)
        self.queue: list[Member] = []
        self.evict: list[Member] = []
        self.drained: list[Member] = []
        self.abandoned: list[str] = []
        self.failure: Problem | None = None

    def advance(self, member: Member) -> State:
        state, node, goal = member.state, member.node, self._goal
        if goal.keep_drivers and not state.plugin:
            return EMPTY
        if not node.up:
            return self._down(member)
        if state.phase == STEADY:
            return self._steady(member)
        if state.phase == LOADING:
            return self._loading(member)
        if state.slot and not node.has_taint(labels.UPGRADING_TAINT):
            return state
        if state.phase == DRAINING:
            return self._draining(member)
        return self._stopping(member) if state.phase == STOPPING else self._unloading(member)

    def enter(self, state: State, phase: str) -> State:
        return state._replace(phase=phase, since=self._clock.now)

    def stop(self, member: Member) -> State:
        state = member.state
        detached = member.differs or (bool(state.loader) and not state.ready)
        return self.enter(state._replace(detached=detached, ready=state.ready and not detached), STOPPING)

    def can_move(self, member: Member) -> bool:
        return not member.differs or not member.target or self._goal.available or self._goal.recreating

    def _down(self, member: Member) -> State:
        state, goal = member.state, self._goal
        member.problem = Problem("NodeDown", "The node is not Ready; it is skipped until it returns.")
        if goal.deleting and self._clock.passed(member.node.down_since + seconds(goal.upgrade.leave_grace_period)):
            if state.loader:
                self.abandoned.append(member.node.name)
            return EMPTY
        if state.phase == DRAINING:
            return self._resume(state)
        return self._judge(member) if state.phase == LOADING and not member.differs else state

    def _resume(self, state: State) -> State:
        return self.enter(
            state._replace(slot=False, heading=""), LOADING if state.loader and not state.ready else STEADY
        )

    def _steady(self, member: Member) -> State:
        state = member.state
        if not member.differs:
            if state.plugin == member.plugin:
                return state if state.loader or state.plugin or self._keeps_notes(member) else EMPTY
            if not state.plugin:
                runs = state.loader or not self._goal.revision.spec
                return state._replace(plugin=member.plugin, vacant=False) if runs else state
            if state.plugin == "dp" and not member.plugin:
                return state._replace(plugin="")
        elif member.target and not state.loader and not state.plugin:
            if not self._goal.available or not self._may_load(member, member.target):
                return state
            free = state.vacant or self._observer.is_free(member.node)
            if free is None:
                return state
            if free:
                return self._give(member, member.target, state._replace(vacant=True))
        self.queue.append(member)
        return state

    def _keeps_notes(self, member: Member) -> bool:
        return member.selected and bool(self._goal.revision.spec)

    def _clear_of_consumers(self, member: Member) -> bool:
        usage = self._observer.usage(member.node)
        if usage and usage.consumers:
            self.evict.append(member)
            if self._clock.overdue(member.state.since, seconds(self._goal.upgrade.drain_timeout)):
                pods, since = ", ".join(usage.consumers[:3]), format_time(member.state.since)
                member.problem = Problem("DrainBlocked", f"{member.node.name} has waited since {since} for pod {pods}.")
        return usage is not None and not usage.consumers

    def _draining(self, member: Member) -> State:
        # A new heading has not been through the image check or a canary, so the node queues again.
        if heading(member) != member.state.heading or self._goal.halted:
            return self._resume(member.state)
        if self.can_move(member) and self._clear_of_consumers(member):
            self.drained.append(member)
        return member.state

    def _stopping(self, member: Member) -> State:
        state = member.state
        if state.plugin:
            # XPU Manager holds a claim or a device, and crashes if the driver goes first.
            waits_for, following = {pod.MONITOR}, state._replace(plugin="")
        else:
            waits_for, following = _GPU_OPERANDS | ({pod.LOADER, pod.PASSTHROUGH} if state.detached else set()), None
        if running := waits_for & self._observer.operands(member.node):
            return self._wait(member, Problem("OperandStuck", f"The {min(running)} pod has not stopped."))
        in_use = not state.vacant or (state.plugin == "dra" and member.plugin != "dra")
        if in_use and not self._clear_of_consumers(member):
            return state
        if (usage := self._observer.usage(member.node)) is None or waits_for & usage.operands:
            return state
        if following:
            return following
        if not state.detached:
            return self._resume(state._replace(plugin=member.plugin))
        if not member.differs:
            return self.enter(state._replace(detached=False), LOADING) if state.loader else self._finish(member)
        if not self.can_move(member):
            return state
        target = member.target
        # Our agent swaps one build for another itself, so that it can put the first back.
        swaps = (
            target
            and state.loader == target.loader == DAEMON_SET
            and (state.module == target.driver.module or state.kernel != member.node.kernel)
        )
        return self._proceed(member, state) if swaps or not state.loader else self.enter(state, UNLOADING)

    def _unloading(self, member: Member) -> State:
        state, evidence, target = member.state, member.evidence, member.target
        wanted_again = target and not member.differs and state.loader == DAEMON_SET and evidence.failure
        if not evidence.released and not wanted_again:
            member.problem = evidence.failure or member.problem
            stuck = Problem("UnloadStuck", f"The {state.loader} loader has not finished unloading {state.module}.")
            return state if evidence.failure else self._wait(member, evidence.waiting or stuck)
        if state.phase == UNLOADING and state.loader == KMM and not (target and target.loader == KMM):
            return self.enter(state, RESTORING)
        return self._proceed(member, state)

    def _wait(self, member: Member, problem: Problem) -> State:
        if self._clock.overdue(member.state.since, self._load_timeout):
            member.problem = problem
        return member.state

    def _proceed(self, member: Member, state: State) -> State:
        target = member.target
        if target is None:
            return self._finish(member)
        if not self._goal.available or not self._may_load(member, target):
            return member.state
        return self._give(member, target, state)

    def _give(self, member: Member, target: Target, state: State) -> State:
        driver = target.driver
        given = State(target.loader, driver.digest, driver.module, driver.kernel, target.version)
        given = given._replace(manual=self._goal.revision.manual, boot=member.node.boot, barred=state.barred)
        return self.enter(given._replace(vacant=state.vacant, slot=state.slot, plugin=state.plugin), LOADING)

    def _finish(self, member: Member) -> State:
        """The node is left with the in-tree driver. One that was working before gets its operands back."""
        state = member.state
        plugin = member.plugin if (state.slot and not state.vacant) or not self._goal.revision.spec else ""
        if not self._keeps_notes(member):
            return State(plugin=plugin, left=state.left if plugin else 0.0)
        return State(plugin=plugin, barred=state.barred, vacant=state.vacant and not plugin)

    def _loading(self, member: Member) -> State:
        state, evidence, node = member.state, member.evidence, member.node
        going_back = member.differs and state.slot and not self._goal.trial and not self._goal.halted
        if evidence.loaded and not going_back:
            proven = state._replace(ready=True, proven=True, vacant=False, reboots=0, barred="", slot=False, heading="")
            return self.enter(proven._replace(plugin=state.plugin or member.plugin), STEADY)
        if evidence.loaded or (evidence.empty and state.proven and not state.slot and not state.plugin):
            member.state = state = state._replace(vacant=not evidence.loaded)
        strands_claims = state.plugin == "dra" and member.plugin != "dra"
        if member.differs and self.can_move(member):
            if evidence.empty and not strands_claims and (member.target or not state.plugin):
                return self.enter(state, UNLOADING)
            # A node that is only reloading its old driver after a reboot waits for its turn like any other.
            stuck = not state.proven or evidence.failure or state.kernel != node.kernel
            stuck = stuck or (not member.target and (evidence.waiting or self._load_is_overdue(member)))
            if state.slot or (state.vacant and stuck and not strands_claims):
                return self.stop(member)
        if (member.differs and not state.vacant) or strands_claims:
            if state.slot and strands_claims:
                return self.stop(member)
            if not state.slot:
                self.queue.append(member)
        return self._close_gate(member, self._judge(member))

    def _close_gate(self, member: Member, state: State) -> State:
        """With no driver the plugin stops too, but the DRA plugin not before its consumers, unless by a reboot."""
        if not state.plugin or pod.MONITOR in self._observer.operands(member.node):
            return state
        if state.plugin == "dra" and not (state.vacant and member.plugin == "dra"):
            usage = self._observer.usage(member.node)
            if usage is None or usage.consumers:
                return state
        return state._replace(plugin="")

    def _judge(self, member: Member) -> State:
        state, evidence, goal, target = member.state, member.evidence, self._goal, member.target
        failure, looping = evidence.failure, state.reboots >= REBOOT_LIMIT and not state.proven
        if looping:
            failure = Problem("RebootLoop", f"The node rebooted {REBOOT_LIMIT} times while loading {state.module}.")
        elif not failure and self._load_is_overdue(member):
            late = Problem("LoadTimeout", f"{state.module} was not loaded within {goal.upgrade.load_timeout}.")
            failure = evidence.waiting or late
        member.problem = failure or member.problem or evidence.waiting
        if not failure or state.proven or member.differs or not target:
            return state
        # A new node that goes down says more about the cloud than about the driver.
        if goal.trial and (state.slot or looping or (member.node.up and goal.can_fall_back(target))):
            self.failure = self.failure or Problem(failure.reason, f"On {member.node.name}: {failure.message}")
        nothing_to_go_back_to = state.slot and goal.halted and goal.upgrade.auto_rollback
        return state._replace(barred=bar(state, goal)) if looping or nothing_to_go_back_to else state

    def _load_is_overdue(self, member: Member) -> bool:
        waiting = member.evidence.waiting
        if (waiting and waiting.reason == BUILD_PENDING) or not self._goal.available:
            return False
        return self._clock.overdue(member.state.since, self._load_timeout)
