"""The order in which queued nodes go."""

from collections.abc import Iterable, Set

from controller.drivers.desired_revision import DesiredRevision
from controller.node.disruption import needs_a_drain
from controller.node.evidence import shortfall_at_rest
from controller.node.facts import Occupancy
from controller.rollout.managed_node import ManagedNode


def occupancy(managed: ManagedNode) -> Occupancy:
    """How much work the node's change would disturb. One that needs no drain counts as idle."""
    if not needs_a_drain(managed.state, managed.facts, managed.desired):
        return Occupancy.IDLE
    return managed.facts.pods.occupancy(managed.node)


def needs_reading(managed: ManagedNode) -> bool:
    """Whether the node's occupancy is unknown, or out of date.

    An old one still gives the node its rank. A busy fleet could otherwise take longer to read than a reading lasts, and
    no node would ever have its turn.
    """
    return occupancy(managed) is not Occupancy.IDLE and not managed.facts.pods.was_busy_lately(managed.node)


def _last_changes(revision: DesiredRevision, nodes: Iterable[ManagedNode]) -> dict[str, float]:
    """By zone, when this rollout last moved a node there."""
    if not revision.upgrade.topology_key:
        return {}
    latest, changed = dict[str, float](), set(revision.fate.ledger.changed)
    for managed in nodes:
        if managed.state.change or managed.node.uid in changed:
            zone = revision.zone_of(managed.node)
            latest[zone] = max(latest.get(zone, 0.0), managed.state.since)
    return latest


def in_order(
    revision: DesiredRevision,
    waiting: Iterable[ManagedNode],
    fleet: Iterable[ManagedNode],
    doubtful: Set[str] = frozenset(),
) -> list[ManagedNode]:
    """The waiting nodes in the order in which they should go.

    `doubtful` names nodes that would make poor canaries, besides those that the revision knows.
    """
    last_changes = _last_changes(revision, fleet)

    def rank(managed: ManagedNode) -> tuple[object, ...]:
        node, state, build, zone = managed.node, managed.state, managed.desired.build, revision.zone_of(managed.node)
        is_canary, by_zone = build is not None and revision.needs_canary(build), (-last_changes.get(zone, 0.0), zone)
        is_poor = node.name in doubtful or node.is_marked_for_removal or node.uid in revision.poor_canaries
        return (
            # A node that is out already is fixed first.
            not state.holds_a_place,
            not revision.is_in_canary_group(node),
            # A zone that has begun is finished, but a canary is the idlest node of any.
            (0.0, "") if is_canary else by_zone,
            # It would say nothing of an operand that is kept off it.
            revision.operands_are_new and managed.facts.devices.leaves_one_out(node, revision.operands),
            # No work comes to a cordoned node, and one with no devices cannot show that it loses them.
            is_poor or (is_canary and (node.cordoned or bool(shortfall_at_rest(state, managed.facts)))),
            occupancy(managed),
            # One that nobody serves goes before one that another policy still does.
            bool(managed.facts.handover.predecessor),
            by_zone,
            node.name,
        )

    return sorted(waiting, key=rank)
