"""Hands out the permits of one pass: to load, to end a drain, and to start."""

from collections.abc import Container, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from controller.drivers.desired_revision import DesiredRevision
from controller.node.desired import AWAITS_LEAVE
from controller.node.facts import BUILD_PENDING
from controller.node.handlers.change import is_withheld
from controller.node.transitions import Move, Permit, Place
from controller.rollout import survey
from controller.rollout.admission import Admission, has_just_rebooted, is_held_back
from controller.rollout.exposure import Exposure, loads_at_once, needs_canary
from controller.rollout.gate import Account, Gate
from controller.rollout.image_checks import ImageChecker, ImageChecks
from controller.rollout.managed_node import ManagedNode
from controller.rollout.order import in_order
from controller.rollout.pulls import Puller, Pulls
from controller.rollout.terms import Terms, is_under_way
from controller.rollout.verdict import Verdict
from controller.snapshot.clock import Clock
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.phases import Draining, Failed, Stopping
from controller.stored.state import NodeState


class Surroundings(NamedTuple):
    """What a rollout needs from outside its own policy's nodes."""

    check_image: ImageChecker
    pull_image: Puller
    # At least the nodes that have a pod of either.
    with_pods: Container[str]
    image_access: str
    # Every Node of the cluster, by UID.
    present: Mapping[str, Node]
    other_accounts: Sequence[Account]
    # By node, and then by policy: the state of each other policy that is changing it.
    changing_elsewhere: Mapping[str, Mapping[str, NodeState]]
    # The API server would not let us write them or read their pods, so they would hold up a lane for ever.
    refused: Set[str]
    # The guard has refused to let them be tainted.
    guarded: Set[str]
    clock: Clock
    # By node, why it has not compiled its new driver yet.
    unready: Mapping[str, Problem] = {}


class Permits:
    """The permits of one pass, and the queue of the nodes that want one."""

    def __init__(
        self,
        revision: DesiredRevision,
        nodes: list[ManagedNode],
        working: list[ManagedNode],
        checks: ImageChecks,
        verdict: Verdict,
        gate: Gate,
        around: Surroundings,
    ) -> None:
        self._revision, self._checks, self._around, self.gate = revision, checks, around, gate
        self._changing = [managed for managed in working if managed.state.change]
        self._rebooted = list(filter(has_just_rebooted, working)) if revision.upgrade.strategy == "OnNextBoot" else []
        self._at_once, waiting = list[ManagedNode](), list[ManagedNode]()
        for managed in working:
            if managed.wants is Permit.START or (managed.wants is Permit.LOAD and not managed.state.holds_a_place):
                is_free = managed.wants is Permit.LOAD and loads_at_once(revision, managed)
                (self._at_once if is_free else waiting).append(managed)
        loading = (each for each in self._changing if each.wants is Permit.LOAD and each.state.holds_a_place)
        self._loading = list(loading)
        self.held_back = {
            each.node.name for each in waiting + self._loading if is_held_back(revision, each, verdict.stall)
        }
        waiting = [managed for managed in waiting if managed.node.name not in self.held_back]
        self.pulls = Pulls(around.pull_image, () if revision.orphaning else waiting, around.with_pods)
        self._doubtful = checks.doubtful_nodes | self.pulls.doubtful_nodes | around.refused
        self.queue = in_order(revision, waiting, nodes, self._doubtful)
        self._exposure = Exposure(revision, self._changing, self.queue, nodes)
        terms = Terms(revision, self._changing, nodes, _out_for_a_predecessor(self.queue, around))
        self.admission = Admission(revision, terms, checks, self.pulls, self._exposure, gate)
        self._permits: dict[str, Permit | Place] = {}

    def hand_out_permits(self, limit: int) -> None:
        """Decides which nodes may load, stop their operands, and start.

        Those that are further along come first, so that they keep their turn in their lane.
        """
        revision, around = self._revision, self._around
        for managed in in_order(revision, self._loading, (), self._doubtful):
            is_checked = not needs_canary(revision, managed) or self._checks.allow(managed)
            if not is_checked or is_withheld(revision, managed.desired):
                continue
            if managed.may_boot_with_its_build:
                # It has had its room in the lane since before its reboot.
                self._permits[managed.node.name] = Permit.LOAD
            else:
                self._permit_if_room(managed, Permit.LOAD)
        for managed in _drained(revision, self._changing, self.queue):
            self._permit_if_room(managed, Permit.STOP)
        self._permits |= {each.node.name: Permit.LOAD for each in self._at_once if self._is_free_to_load(each)}
        queue = [
            managed
            for managed in self.queue
            if managed.node.name not in around.guarded and not self._is_unsurveyed(managed)
        ]
        shared = (each for each in queue if each.node.name in around.changing_elsewhere)
        busy = {each.node.name: other for each in shared if (other := _changed_by_another(each, around))}
        self.admission.admit(queue, busy, around.refused, limit)
        if not self._checks.are_pending:
            refused = (each for each in self._rebooted if not _is_compiling(each, around))
            self._permits |= {each.node.name: Permit.REFUSED for each in refused}
        self._permits |= self.admission.places

    @property
    def chosen(self) -> frozenset[str]:
        """The nodes that have a permit or a turn, or whose images, pods or Leases are being asked about."""
        admission, checked = self.admission, (each.node.name for check in self._checks.checked for each in check.nodes)
        turns = *self._permits, *admission.imminent, *self.pulls.nodes
        return frozenset((*turns, *admission.to_read, *admission.to_hear, *checked))

    def _permit_if_room(self, managed: ManagedNode, permit: Permit) -> None:
        """Gives the permit if the node's lane has room.

        A node that is out already needs no room to stop, and nor do nodes that must all unload together.
        """
        is_free = permit is Permit.STOP and (managed.state.is_disrupted or self._revision.all_at_once)
        if is_free or self._exposure.has_room(managed, permit):
            self._exposure.enter(managed, permit)
            self._permits[managed.node.name] = permit

    def _is_unsurveyed(self, managed: ManagedNode) -> bool:
        is_due = managed.wants is Permit.LOAD and survey.is_due(self._revision, managed.key)
        return (
            is_due and survey.is_long_standing(managed) and (self._revision.halted or not self._checks.allow(managed))
        )

    def _is_free_to_load(self, managed: ManagedNode) -> bool:
        if self._is_unsurveyed(managed) or managed.node.name in self._around.unready:
            return False
        return bool(managed.state.change) or not (
            self._revision.orphaning or _changed_by_another(managed, self._around)
        )

    def stepped(self, managed: ManagedNode, problems: Mapping[str, Problem], let_go: Container[str]) -> ManagedNode:
        """The node after its step with any permit that it got, and with what keeps it waiting.

        Its own problem comes first.
        """
        name = managed.node.name
        if (permit := self._permits.get(name)) is not None:
            managed = managed.stepped(permit)
        if managed.problem is AWAITS_LEAVE and managed.node.uid in let_go:
            managed = replace(managed, problem=None)
        if name in problems or name in self.admission.waits:
            return replace(
                managed, problem=managed.problem or problems.get(name), waits_for=self.admission.waits.get(name)
            )
        return managed


def step_alone(managed: ManagedNode, around: Surroundings) -> ManagedNode:
    """Takes the step for which the node needs no permit.

    Taking a driver off a node with no consumers needs no place, but still waits for another policy's change of that
    node.
    """
    after = managed.stepped(Permit.NONE)
    if after.transitions[-1].move not in (Move.REDIRECTED, Move.UNLOAD) or managed.facts.is_claimed:
        return after
    other = None if managed.state.is_changing else _changed_by_another(managed, around, to_load=True)
    return managed.waiting(f"it waits for the change of policy {other} to end") if other else after


def _out_for_a_predecessor(queue: list[ManagedNode], around: Surroundings) -> list[Node]:
    """The nodes that are out for a policy which is handing queued nodes over, as in a rename.

    Its changes and ours are one rollout to the admin. It may still be at work on a node that we took and have left.
    """
    if not around.changing_elsewhere or not (
        predecessors := {each.facts.handover.predecessor for each in queue} - {""}
    ):
        return []
    changes = ((node, around.changing_elsewhere.get(node.name, {})) for node in around.present.values())
    return [node for node, by in changes if any(is_under_way(node, by[name]) for name in by.keys() & predecessors)]


def _is_compiling(managed: ManagedNode, around: Surroundings) -> bool:
    """Whether the node is compiling its driver.

    It checks its build again after each boot, and must not miss its turn for that.
    """
    unready = around.unready.get(managed.node.name)
    return unready is not None and unready.reason == BUILD_PENDING


def _changed_by_another(managed: ManagedNode, around: Surroundings, *, to_load: bool = False) -> str | None:
    """The other policy whose change of the node this one must wait for. A node changes for one policy at a time.

    The policy that is handing the node over is not waited for. Nor does a change that has failed keep a node from a
    load, which may be all that it lacks. Where both policies have a change, as when one fault has failed both, the
    first to start afresh goes first.
    """
    others = around.changing_elsewhere.get(managed.node.name, {})
    if managed.state.is_changing:
        awaited = [name for name, state in others.items() if _is_taking_down(state) and _would_take_down(managed)]
    elif to_load or managed.wants is Permit.LOAD or _has_no_working_driver(managed):
        awaited = [name for name, state in others.items() if not isinstance(state.phase, Failed)]
    else:
        awaited = list(others)
    return min((name for name in awaited if name != managed.facts.handover.predecessor), default=None)


def _has_no_working_driver(managed: ManagedNode) -> bool:
    """Whether the node lacks its driver, or the policy that is handing it over has failed there or lacks its own."""
    theirs = managed.facts.handover.predecessor_state
    return managed.state.lacks_its_driver or theirs.lacks_its_driver or theirs.failure is not None


def _is_taking_down(state: NodeState) -> bool:
    """Whether a policy is evicting or stopping pods for a change of its own, and not to make way for another's."""
    is_its_own = state.change is not None and not state.change.stepped_aside
    return is_its_own and state.is_tainted and isinstance(state.phase, Draining | Stopping)


def _would_take_down(managed: ManagedNode) -> bool:
    """Whether starting the node's change again would stop a driver or operand that still works.

    If they are dead, the node need not wait. The other policy's drain may be stuck until they have been repaired.
    """
    return managed.wants is Permit.START and managed.facts.operands.ready and not managed.state.lacks_its_driver


def _drained(revision: DesiredRevision, changing: list[ManagedNode], queue: list[ManagedNode]) -> Iterable[ManagedNode]:
    """The drained nodes that may stop their operands.

    Where all must unload together, none may until all are drained, or one blocked pod would leave every other node with
    no driver.
    """
    draining = [managed for managed in changing if isinstance(managed.state.phase, Draining)]
    drained = [managed for managed in draining if managed.wants is Permit.STOP]
    is_incomplete = len(drained) < len(draining) or any(managed.wants is Permit.START for managed in queue)
    return [] if revision.all_at_once and is_incomplete else drained
