"""The fleet's side of a change: image checks, canaries and the budget."""

from collections import defaultdict
from dataclasses import dataclass, field

from api.v1alpha1.common import seconds
from controller.drivers.aim import Aimer
from controller.drivers.goal import Goal, Target
from controller.drivers.member import Member, Observer
from controller.drivers.steps import Steps, heading
from controller.snapshot.clock import Clock
from controller.snapshot.problem import Problem
from controller.snapshot.state import DRAINING, KMM, LOADING, STEADY, UNLOADING, State

_UNTRIED_SECONDS = 3600


@dataclass
class Outcome:
    """Besides this, planning leaves each member's next state and problem on the member."""

    evict: list[Member] = field(default_factory=list)
    abandoned: list[str] = field(default_factory=list)
    failure: Problem | None = None  # ends the trial of the revision
    blocked: Problem | None = None  # stalls the policy for as long as it lasts
    good: bool = False
    busy: int = 0
    queued: int = 0


def plan_rollout(goal: Goal, members: list[Member], observer: Observer, clock: Clock) -> Outcome:
    return _Rollout(goal, members, observer, clock).plan()


def _key(state: State) -> str:
    return f"{state.loader}/{state.driver}"


class _Rollout:
    def __init__(self, goal: Goal, members: list[Member], observer: Observer, clock: Clock) -> None:
        self._goal, self._members, self._observer, self._clock = goal, members, observer, clock
        self._steps = Steps(goal, observer, clock, self._may_load)
        self._outcome = Outcome()
        self._waiting_to_load: list[tuple[Member, Target]] = []
        self._proven: set[str] = set()
        self._canary: Member | None = None

    def plan(self) -> Outcome:
        goal, steps, outcome = self._goal, self._steps, self._outcome
        aimer = Aimer(goal, self._observer, self._clock)
        for member in self._members:
            aimer.aim(member)
        self._note_proven()
        for member in self._members:
            member.state = steps.advance(member)
        self._note_proven()

        busy = [member for member in self._members if member.state.slot]
        checked = self._check_images(steps.queue + [m for m in busy if m.state.phase != LOADING])
        if checked:
            self._load_one_canary(busy)
        outcome.failure = steps.failure or outcome.failure
        self._end_drains(busy)
        if not outcome.failure:
            self._admit(busy, checked)
        self._stage()

        outcome.evict, outcome.abandoned = steps.evict, steps.abandoned
        outcome.busy = sum(self._is_out(member) for member in self._members if member.state.slot)
        outcome.queued = sum(not member.state.slot for member in steps.queue)
        outcome.blocked = outcome.blocked or next((m.problem for m in busy if m.problem and m.node.up), None)
        outcome.good = self._is_good()
        return outcome

    def _note_proven(self) -> None:
        self._proven = {
            f"{loader}/{driver}" for loader, driver in {m.state[:2] for m in self._members if m.state.ready}
        }

    def _may_load(self, member: Member, target: Target) -> bool:
        if target.key in self._proven:
            return True
        if self._goal.halted:
            member.problem = member.problem or Problem("RolloutStopped", "The rollout has failed, so it waits.")
            return False
        if not member.state.slot or not self._goal.trial or member is self._canary:
            return True
        self._waiting_to_load.append((member, target))
        return False

    def _load_one_canary(self, busy: list[Member]) -> None:
        """After a second edit several nodes can be out at once; still only one of them tries a new driver."""
        if self._waiting_to_load and not any(
            m.state.phase == LOADING and _key(m.state) not in self._proven for m in busy
        ):
            self._canary = self._waiting_to_load[0][0]
            self._canary.state = self._steps.advance(self._canary)

    def _check_images(self, waiting: list[Member]) -> bool:
        goal, outcome = self._goal, self._outcome
        if goal.halted or not (goal.available or goal.recreating):
            return False
        by_kernel: dict[str, list[Member]] = defaultdict(list)
        for member in waiting:
            if member.differs and member.target and member.node.up:
                by_kernel[member.node.kernel].append(member)
        passed = True
        for members in by_kernel.values():
            if not (target := members[0].target) or target.key in self._proven:
                continue
            check = self._observer.check(target, members)
            passed &= check.passed
            for member in members if check.failure or check.waiting else ():
                member.problem = member.problem or check.failure or check.waiting
            if check.failure:
                failure = Problem("ImageCheckFailed", f"For kernel {target.driver.kernel}: {check.failure.message}")
                if goal.trial and goal.last_good:
                    outcome.failure = outcome.failure or failure
                else:
                    outcome.blocked = outcome.blocked or failure
        return passed

    def _end_drains(self, busy: list[Member]) -> None:
        drained = self._steps.drained
        draining = sum(member.state.phase == DRAINING for member in busy)
        # A Module is recreated only once every node is free, so that one blocked pod leaves no other node driverless.
        if self._outcome.failure or (self._goal.recreating and (self._steps.queue or len(drained) < draining)):
            return
        for member in drained:
            member.state = self._steps.stop(member)

    def _admit(self, busy: list[Member], checked: bool) -> None:
        goal = self._goal
        if not self._steps.queue or (goal.upgrade.paused and not goal.failure and not goal.deleting):
            return
        queue = sorted(self._steps.queue, key=lambda member: member.node.name)
        out = sum(map(self._is_out, self._members))
        free = goal.upgrade.budget(len(self._members)) - out
        loads = [m for m in queue if m.differs and m.target]
        untried = [m for m in loads if m.target and m.target.key not in self._proven]
        admitted = [] if goal.halted else [m for m in queue if not (m.differs and m.target)]
        if checked:
            # The admin's label is its own budget.
            at_once = loads if goal.recreating else [m for m in loads if self._moved_by_label(m)]
            if at_once:
                admitted, free = at_once, len(at_once)
            elif not untried:
                admitted += loads
            elif not any(map(self._is_out, busy)):
                admitted = untried[:1]
        for member in admitted[: max(free, 0)]:
            member.state = self._steps.enter(member.state._replace(slot=True, heading=heading(member)), DRAINING)

    def _moved_by_label(self, member: Member) -> bool:
        return self._goal.revision.manual and member.state.manual and member.state.version != self._goal.version

    def _is_out(self, member: Member) -> bool:
        """A node that died in its slot, or cannot reload after a reboot, does not hold up the others for ever."""
        state = member.state
        if state.slot and member.node.up:
            return True
        reloading = state.phase == LOADING and state.proven and state.vacant and member.node.up
        if not state.slot and not (reloading and not member.evidence.failure and not self._goal.deleting):
            return False
        return not self._clock.overdue(state.since, seconds(self._goal.upgrade.load_timeout))

    def _stage(self) -> None:
        """KMM checks only the images of nodes that its Module selects, so a node is selected ahead of its turn."""
        goal = self._goal
        wanted = goal.revision.loader == KMM and not goal.revision.manual and not goal.recreating
        queued = {id(member) for member in self._steps.queue if wanted}
        for member in self._members:
            state = member.state
            if state.staged or (wanted and goal.available and (state.slot or id(member) in queued)):
                if state.loader == KMM:
                    # With an admin's version label, being selected would keep it loaded.
                    harmless = state.phase == UNLOADING and (not state.manual or member.evidence.released)
                else:
                    harmless = goal.revision.names.kmm_version not in member.node.labels
                staged = wanted and harmless and member.differs and bool(member.target)
                newly = staged and not state.staged and state.phase == STEADY
                member.state = state._replace(staged=staged, since=self._clock.now if newly else state.since)

    def _is_good(self) -> bool:
        goal, tried = self._goal, not self._goal.revision.spec
        for member in self._members:
            state, target = member.state, member.target
            if not member.node.up and not self._is_out(member):
                # A driver that no node has tried waits a while for its only nodes to return, but not for ever.
                untried = member.differs and target and target.key not in self._proven
                if untried and goal.trial and not self._clock.passed(member.node.down_since + _UNTRIED_SECONDS):
                    return False
                continue
            if state.slot or (member.differs and member.selected):
                return False
            if target and state.phase != STEADY and not state.proven and goal.can_fall_back(target):
                return False
            tried = tried or (state.ready and target is not None)
        return tried
