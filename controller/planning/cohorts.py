"""Lets one resting node represent all that are like it, so that the rules are run on few besides those that change.

A *cohort* is resting nodes that no rule can tell apart, but by name. Say 4,000 nodes are queued, 990 are updated, and
10 may change at once. The plan is shown the 10, about 20 at the head of the queue, and one updated node. The last
of those 20 represents the rest of the queue, and the updated one the other 989, which are then *hidden*, or *folded*.
Whatever counts nodes goes by `ManagedNode.count`. A pass still looks up each hidden node, to see that it is the same.

That is right only while nothing befalls a representative, since it might have befallen those behind it too. A plan in
which something does is thrown away, and made again with every node. So a rule may read of a resting node only what
`traits_of` and `singled_out` cover. `tests/unit/test_cohorts.py` asserts that a plan is the same with every node.
"""

from collections.abc import Hashable, Iterable, Mapping, Set
from itertools import filterfalse
from typing import NamedTuple

from api import kinds, labels
from controller.drivers.history import History
from controller.node.transitions import Permit
from controller.objects import one_shot_pods
from controller.objects.context import PlanContext
from controller.operands.interface import Operand
from controller.planning.revisions import load_history
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.node import Node
from controller.stored.state import NodeState

_STEERING_LABELS = (labels.PREFIX, labels.KMM_PREFIX, f"beta.{labels.KMM_PREFIX}")
# One wave may start, or pull ahead, while the pods of the next are read.
_WAVES_SHOWN = 2
Traits = tuple[object, ...]


class Cohort(NamedTuple):
    is_queued: bool
    # When each last moved, by name.
    members: dict[str, float]


class Folding(NamedTuple):
    """The nodes that a plan is not shown, all by name."""

    by_representative: Mapping[str, list[str]] = {}
    hidden: Set[str] = frozenset()


NOTHING_FOLDED = Folding()


def _has_its_own_story(managed: ManagedNode, context: PlanContext) -> bool:
    """Whether a rule may wait for a time that is this resting node's own, or name the node in status."""
    node, watch = managed.node, managed.state.watch
    is_watched = watch is not None and context.clock.now < watch.until
    is_changing_elsewhere = not all(state and state.at_rest for state in node.states.values())
    has_a_request = node.is_held(context.names) or context.names.passthrough in node.labels
    return is_watched or node.is_starting or is_changing_elsewhere or has_a_request


def _without_times(state: NodeState, node: Node) -> Hashable:
    driver, watch = state.driver, state.watch
    boots = driver.boot == node.boot, watch and watch.boot == node.boot
    timeless = watch and watch._replace(until=0.0, boot="")
    return state._replace(since=0.0, driver=driver._replace(boot="", runs=""), watch=timeless), boots


def traits_of(managed: ManagedNode, context: PlanContext, operands: Iterable[Operand]) -> Traits | None:
    """All that a rule may read of a resting node, besides its name. None for one that can be in no cohort."""
    if _has_its_own_story(managed, context):
        return None
    node, desired, revision = managed.node, managed.desired, managed.facts.revision
    return (
        (node.kernel, node.architecture, node.cordoned, node.deleting, tuple(taint[:3] for taint in node.taints)),
        frozenset(label for label in node.labels.items() if label[0].startswith(_STEERING_LABELS)),
        frozenset((key, state and _without_times(state, node)) for key, state in node.states.items()),
        (type(desired), desired.operands, desired.driver_differs, desired.operands_differ, desired.delegated),
        (managed.key, desired.build, desired.is_safe, desired.is_interim, managed.wants, managed.facts.operands),
        (revision.zone_of(node), revision.is_in_canary_group(node)),
        tuple(operand.may_run_on(node) for operand in operands),
        tuple(policy.spec.selector.items() <= node.labels.items() for policy in context.snapshot.policies.values()),
        frozenset(context.snapshot.kept.get(kinds.NODE_MODULES, {}).get(node.name, ())),
    )


def singled_out(context: PlanContext, history: History) -> set[str]:
    """The nodes of which this pass knows more than their own objects say, or which a revision lists."""
    snapshot, uids = context.snapshot, set[str]()
    for fate in (record.fate for record in history.records):
        ledger = fate.ledger
        uids.update(
            ledger.changing, ledger.failed_nodes, ledger.watched, fate.failed_on, fate.still_watched, fate.let_go
        )
    return {
        *(snapshot.nodes_by_uid[uid].name for uid in uids if uid in snapshot.nodes_by_uid),
        *(*snapshot.heartbeats, *snapshot.refused_nodes, *snapshot.guarded_nodes),
        *one_shot_pods.nodes_with_any(context),
    }


def fold(context: PlanContext, cohorts: Iterable[Cohort], limit: int) -> Folding:
    """Chooses the representatives. `limit` is the budget, and says only how much of the queue is worth showing.

    The node of each cohort that moved last is always shown, since some rules go by the latest such time.
    """
    snapshot, (history, _) = context.snapshot, load_history(context)
    if not history.latest or history.latest.fate.ledger.lost_joiners:
        return NOTHING_FOLDED
    apart = singled_out(context, history)
    changed = {node.name for node in map(snapshot.nodes_by_uid.get, history.latest.fate.ledger.changed) if node}
    # A queued node's turn depends on its pods.
    apart_if_queued = apart.union(snapshot.workloads, snapshot.busy.get(context.policy.name, ()))

    by_representative = {}
    for is_queued, members in cohorts:
        alike = list(filterfalse((apart_if_queued if is_queued else apart).__contains__, members))
        for names in filter(None, _split(alike, changed)):
            names.remove(representative := max(names, key=members.__getitem__))
            if is_queued and len(names) > (shown := _WAVES_SHOWN * limit):
                representative, *names = sorted(names)[shown:]
            elif is_queued:
                continue
            if names:
                by_representative[representative] = names
    return Folding(by_representative, set[str]().union(*by_representative.values()))


def _split(names: list[str], by: Set[str]) -> tuple[list[str], list[str]]:
    return list(filter(by.__contains__, names)), list(filterfalse(by.__contains__, names))


def is_left_alone(managed: ManagedNode, chosen: Set[str]) -> bool:
    """Whether a plan has done nothing to a node that rested. `chosen` has those that it writes to or asks about."""
    is_as_it_was = managed.is_kept and managed.state is managed.found and not managed.problem
    return is_as_it_was and managed.node.name not in chosen


def represents_truly(folding: Folding, nodes: list[ManagedNode], chosen: Set[str], out_elsewhere: Set[str]) -> bool:
    """Whether the plan would have been the same with every node.

    `out_elsewhere` has the nodes that other policies count against a budget, which bears on a queued node's turn.
    """
    representatives = [each for each in nodes if each.represents and is_left_alone(each, chosen)]
    queued = (each for each in representatives if each.wants is not Permit.NONE)
    is_told_apart = any(not out_elsewhere.isdisjoint((each.node.name, *each.represents)) for each in queued)
    return len(representatives) == len(folding.by_representative) and not is_told_apart
