"""Keeps what was worked out of a resting node from one plan to the next, since a rollout leaves most nodes alone.

Say 10 of 5,000 nodes are changing. The others serve, or work on while they are queued. Each would be observed and
stepped to the same end as in the last plan, so that is taken over until the node, one of its pods, or something that
all nodes share has changed. The rollout still decides afresh whose turn it is.

A rule for a resting node must therefore read nothing but what `_shared` and `_touched` compare. The simulation asserts
that a plan is the same with nothing kept. `cohorts.py` goes further, and leaves most resting nodes out of the plan.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from api import kinds
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.proposal import RevisionDecision
from controller.node.desired import Desired
from controller.node.evidence import shortfall_at_rest
from controller.node.facts import (
    LOADED,
    NO_HANDOVER,
    Devices,
    Facts,
    LoaderObservation,
    LoaderTraits,
    NodePods,
    OperandObservation,
)
from controller.node.transitions import Permit, Transition
from controller.objects.context import PlanContext
from controller.operands.interface import Operand
from controller.planning import cohorts
from controller.planning.cohorts import NOTHING_FOLDED, Cohort, Traits
from controller.rollout.managed_node import FoundNode, ManagedNode, is_ours_alone
from controller.rollout.plan import Rollout
from controller.snapshot.changes import replaced
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod
from controller.stored.ledger import Ledger
from controller.stored.phases import Serving
from controller.stored.revisions import Fate

_Object = TypeVar("_Object")


@dataclass(slots=True)
class _Kept:
    """A resting node's observations and its step."""

    observation: LoaderObservation
    loader: LoaderTraits
    operands: OperandObservation
    desired: Desired
    transitions: tuple[Transition, ...]
    # Set once it has rested through a further plan.
    cohort: Cohort | None = None

    def leave_its_cohort(self, name: str) -> None:
        if self.cohort:
            del self.cohort.members[name]
            self.cohort = None


class _Objects(NamedTuple):
    """The objects of a pass that each belong to one node."""

    nodes: Mapping[str, Node]
    pods: Mapping[str, Pod]
    slices: Mapping[str, Any]
    node_modules: Mapping[str, Any]


class _Left(NamedTuple):
    """What one plan leaves for the next: its resting nodes by name, and what they were worked out from."""

    nodes: dict[str, _Kept]
    objects: _Objects
    # By their traits.
    cohorts: dict[Traits, Cohort]
    shared: object = None
    # The policy's budget.
    limit: int = 0
    # The spec was not being acted on. What was refused is in no cohort's traits, so each node must be asked about it.
    was_stalled: bool = False


def _without_its_nodes(fate: Fate) -> Fate:
    """The fate, less the ledger's lists of nodes. Those change in most passes, and no resting node's step does."""
    return fate._replace(ledger=Ledger(proven=fate.ledger.proven, group_has_passed=fate.ledger.group_has_passed))


def _shared(context: PlanContext, decision: RevisionDecision) -> object:
    """All that a resting node's observation and step depend on, besides its own objects."""
    snapshot, revision = context.snapshot, decision.desired
    good, newer = (
        tuple(record._replace(fate=_without_its_nodes(record.fate)) for record in records)
        for records in (revision.good, revision.after_the_good)
    )
    objects = (obj for kind in (kinds.DAEMON_SET, kinds.MODULE) for obj in snapshot.objects.get(kind, {}).values())
    return (
        context.bare,
        [(policy.name, policy.spec) for policy in snapshot.policies.values()],
        replace(revision, fate=_without_its_nodes(revision.fate), good=good, after_the_good=newer),
        decision.revisions,
        decision.adopted_operands,
        decision.stalled,
        [(obj["metadata"]["name"], obj["metadata"].get("annotations"), obj["spec"]) for obj in objects],
    )


def _differing(before: Mapping[str, _Object], after: Mapping[str, _Object]) -> Iterator[tuple[str, _Object]]:
    """The objects that have come, gone or changed, with their keys. One that has changed is given in both forms."""
    for key in replaced(before, after):
        if before.get(key) != after.get(key):
            yield from ((key, side[key]) for side in (before, after) if key in side)


def _touched(before: _Objects, after: _Objects) -> set[str]:
    """The names of the nodes whose Node, pods, ResourceSlices or NodeModulesConfig have changed."""
    return {
        *replaced(before.nodes, after.nodes),
        *(pod.node for _, pod in _differing(before.pods, after.pods)),
        *(found.node for _, found in _differing(before.slices, after.slices)),
        *(name for name, _ in _differing(before.node_modules, after.node_modules)),
    }


def _is_resting(managed: ManagedNode) -> bool:
    """Whether the node serves in full, and its step has changed nothing and waits for nothing but its turn."""
    state, facts = managed.state, managed.facts
    if not managed.selected or managed.obstacle:
        return False
    if state is not managed.found or not isinstance(state.phase, Serving) or len(managed.transitions) != 1:
        return False
    (step,) = managed.transitions
    has_notes = state.change or state.quarantined or state.set_aside or state.returning or state.driver.set_up
    is_faltering = state.watch is not None and state.watch.faltering_since
    is_loaded = facts.observation is LOADED if facts.revision.has_driver else not state.driver
    has_a_problem = (
        step.problem or managed.desired.problem or managed.why_not_serving or shortfall_at_rest(state, facts)
    )
    return is_loaded and not (has_notes or is_faltering or step.actions or has_a_problem)


class RestingNodes:
    """One policy's resting nodes: those that the last plan left and are still the same, and those to leave in turn."""

    def __init__(self, context: PlanContext, *, may_fold: bool) -> None:
        snapshot, self._context, self._topic = context.snapshot, context, (RestingNodes, context.policy.name)
        by_node = (snapshot.kept.get(kind, {}) for kind in (kinds.RESOURCE_SLICE, kinds.NODE_MODULES))
        objects = _Objects(snapshot.nodes, snapshot.pods, *by_node)
        before: _Left = snapshot.memo.take(self._topic) or _Left({}, objects, {})
        self._left = before._replace(objects=objects)
        for name in _touched(before.objects, objects) if before.nodes else ():
            self._forget(name)
        folds = may_fold and any(len(each.members) > 1 for each in before.cohorts.values()) and not before.was_stalled
        self.folding = cohorts.fold(context, before.cohorts.values(), before.limit) if folds else NOTHING_FOLDED

    def _forget(self, name: str) -> None:
        if kept := self._left.nodes.pop(name, None):
            kept.leave_its_cohort(name)

    def hold_under(self, decision: RevisionDecision) -> bool:
        """Whether the nodes that were folded still rest under the decision. If not, it must be made with every node.

        All nodes are forgotten once anything that they share has changed.
        """
        if (shared := _shared(self._context, decision)) == self._left.shared:
            return True
        was_folded = bool(self.folding.hidden)
        self._left = _Left({}, self._left.objects, {}, shared, was_stalled=decision.stalled is not None)
        self.folding = NOTHING_FOLDED
        return not was_folded

    def recall(
        self, found: FoundNode, revision: DesiredRevision, pods: NodePods, devices: Devices
    ) -> ManagedNode | None:
        """The node as it will be after its step, if that has been kept. Otherwise None."""
        node, state, context = found.node, found.state, self._context
        kept = self._left.nodes.get(node.name)
        if not kept or found.obstacle or not (found.selected and is_ours_alone(found)):
            return None
        if (step := kept.transitions[0]).state is not state:
            return None
        seen, heartbeat = (kept.observation, kept.loader, kept.operands), context.snapshot.heartbeats.get(node.name)
        facts = Facts(node, True, *seen, NO_HANDOVER, revision, pods, devices, context.clock, heartbeat)
        managed = ManagedNode(node, state, state, True, None, facts, kept.desired, None, kept.transitions, step.needs)
        managed.is_kept, managed.represents = True, self.folding.by_representative.get(node.name, ())
        return managed

    def leave(self, rollout: Rollout, edited: Set[str], chosen: Set[str], operands: Sequence[Operand]) -> None:
        """Leaves the resting nodes for the next plan.

        `edited` names the nodes that this one writes to. Those in `chosen` are not to be represented in the next.
        """
        resting = self._left.nodes
        for managed in rollout.nodes:
            name, facts = managed.node.name, managed.facts
            if managed.is_kept:
                kept = resting[name]
                if len(resting) > 1 and cohorts.is_left_alone(managed, chosen):
                    kept.cohort = kept.cohort or self._join_a_cohort(managed, operands)
                else:
                    kept.leave_its_cohort(name)
                continue
            self._forget(name)
            if name not in edited and is_ours_alone(facts) and _is_resting(managed):
                seen = facts.observation, facts.loader, facts.operands
                resting[name] = _Kept(*seen, managed.desired, managed.transitions)
        inhabited = {traits: cohort for traits, cohort in self._left.cohorts.items() if cohort.members}
        left = self._left._replace(cohorts=inhabited, limit=rollout.account.limit)
        self._context.snapshot.memo.leave(self._topic, left)

    def _join_a_cohort(self, managed: ManagedNode, operands: Sequence[Operand]) -> Cohort | None:
        if (traits := cohorts.traits_of(managed, self._context, operands)) is None:
            return None
        cohort = self._left.cohorts.setdefault(traits, Cohort(is_queued=managed.wants is not Permit.NONE, members={}))
        cohort.members[managed.node.name] = managed.state.since
        return cohort
