"""Events on a node, so that `kubectl describe node` tells its story: two for a change, and one for each fault.

A load that needs no place gets none, which keeps a joiner, and an install with no soak, at two writes for each node.
"""

from collections.abc import Iterator, Set
from typing import NamedTuple

from controller.node.facts import BUILD_PENDING
from controller.node.transitions import Move
from controller.planning.policy import PolicyPlan
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem
from controller.status.nodes import image_of
from controller.status.result import PolicyResult
from controller.stored.phases import Rebooting, WaitingForJobs

_STARTING_MOVES = (Move.ADMITTED, Move.RESTARTED, Move.CLAIMED, Move.REDIRECTED)
_NO_FAULT_OF_THE_NODE = (BUILD_PENDING, "RolloutStopped")
# A fault that comes back within this time is the same one.
_MEMORY_SECONDS = 600
_FAULTS_A_PASS = 50


class NodeEvent(NamedTuple):
    node: str
    reason: str
    message: str
    is_warning: bool = False


def _purpose(result: PolicyResult, managed: ManagedNode) -> str:
    had, target = image_of(result, managed.found.driver), managed.desired.target
    if target is None:
        return f"to unload {had}" if had and managed.desired.driver_differs else "to change its operands"
    if target.driver.digest != managed.found.driver.digest:
        going = "to roll back" if result.revision.direction == "back" else "to go"
        return f"{going} from {had} to {target.driver.origin}" if had else f"to load {target.driver.origin}"
    keeps_its_driver = managed.state.driver.loaded and not managed.desired.driver_differs
    return "to change its operands" if keeps_its_driver else f"to load {had} again"


def _story(result: PolicyResult, managed: ManagedNode) -> Iterator[NodeEvent]:
    """What the write of this pass has done to the node."""
    name, before, after = managed.node.name, managed.found, managed.state
    moves = [each for each in managed.transitions if each.move]
    if any(each.move is Move.LOST for each in moves):
        yield NodeEvent(
            name, "DriverLost", f"{image_of(result, before.driver)} is gone from the kernel.", is_warning=True
        )
    if after.change and (
        (not before.change and not after.failure) or any(each.move in _STARTING_MOVES for each in moves)
    ):
        taken = "It is tainted" if after.is_tainted else "It has its turn"
        yield NodeEvent(name, "ChangeStarted", f"{taken} {_purpose(result, managed)}.")
    for each in moves:
        phase = each.state.phase
        if isinstance(phase, WaitingForJobs):
            yield NodeEvent(name, phase.name, f"It waits for pod {phase.job} to end, and takes no new work.")
        elif each.move is Move.WAITED_OUT:
            yield NodeEvent(
                name, "JobsTimedOut", "waitFor.timeout has passed, so its jobs are evicted.", is_warning=True
            )
        elif isinstance(phase, Rebooting):
            yield NodeEvent(name, phase.name, "It is drained, and is being rebooted.")
    if before.change and not after.change and moves:
        if before.is_disrupted and not after.set_aside:
            driver = image_of(result, after.driver) or "no driver of the policy's"
            yield NodeEvent(name, "ChangeFinished", f"It is back in service, with {driver}.")
        else:
            yield NodeEvent(name, "ChangeCalledOff", f"It keeps what it had, since {moves[-1].reason}.")


def _fault(managed: ManagedNode) -> Problem | None:
    """What a whole fleet can share without any node having failed, such as a missing mapping, is told on the policy."""
    problem, state = managed.problem, managed.state
    if state.failure and (not problem or problem.reason in _NO_FAULT_OF_THE_NODE):
        return Problem(state.failure.reason, state.failure.message)
    if not problem or problem.reason in _NO_FAULT_OF_THE_NODE:
        return None
    if not state.at_rest:
        return problem
    is_shared = not state.is_taken_on or problem is managed.desired.problem or not managed.node.up
    return None if is_shared or managed.desired.differs else problem


class NodeEvents:
    def __init__(self) -> None:
        # When each fault was last seen, by policy, node and reason.
        self._told: dict[tuple[str, str, str], float] = {}
        self._has_looked = False

    def of_pass(self, plans: list[PolicyPlan], unwritten: Set[str]) -> list[NodeEvent]:
        events = []
        for plan in plans:
            for event in self._of_policy(plan, plan.result, unwritten) if plan.result else ():
                message = f"Node {event.node}, policy {plan.policy.name}: {event.message}"
                events.append(event._replace(message=message))
        now = plans[0].context.clock.now if plans else float("inf")
        self._told = {key: seen for key, seen in self._told.items() if now - seen < _MEMORY_SECONDS}
        self._has_looked = True
        return events

    def _of_policy(self, plan: PolicyPlan, result: PolicyResult, unwritten: Set[str]) -> Iterator[NodeEvent]:
        status, allowance = plan.policy.status, _FAULTS_A_PASS
        # The operator before this one has told of what is in status already.
        causes = (*status.get("kernelModule", {}).get("problems", ()), *status.get("conditions", ()))
        old_news = set() if self._has_looked else {cause["reason"] for cause in causes}
        for managed in result.nodes:
            name = managed.node.name
            if name in unwritten or not (managed.problem or managed.state.change or name in plan.edits):
                continue
            if name in plan.edits:
                yield from _story(result, managed)
            if fault := _fault(managed):
                key = plan.policy.name, name, fault.reason
                has_just_failed = managed.state.failure is not None and managed.found.failure is None
                if has_just_failed or (key not in self._told and fault.reason not in old_news):
                    if not has_just_failed and (allowance := allowance - 1) < 0:
                        continue
                    yield NodeEvent(name, fault.reason, fault.message, is_warning=True)
                self._told[key] = plan.context.clock.now
