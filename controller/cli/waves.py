"""A forecast of the groups in which nodes will change, for the commands. The operator itself does not act on it.

It takes every node to need the same time. In truth one starts whenever a place is free.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from controller.drivers.desired_revision import DesiredRevision
from controller.node.handlers import next_boot
from controller.planning.neighbours import Neighbour
from controller.planning.policy import PolicyPlan
from controller.rollout.exposure import lanes, needs_canary, width
from controller.rollout.gate import Account
from controller.rollout.managed_node import ManagedNode
from controller.rollout.order import in_order


class Kind(Enum):
    UNDER_WAY = "UnderWay"
    CANARY = "Canary"
    CANARY_GROUP = "CanaryGroup"
    # As many as the budget and the waves allow.
    BATCH = "Batch"
    # First loads that need no place, or a reload that the admin has allowed everywhere at once.
    ALL_AT_ONCE = "AllAtOnce"
    ON_NEXT_BOOT = "OnNextBoot"
    WHEN_UP = "WhenUp"


class Wave(NamedTuple):
    kind: Kind
    nodes: list[ManagedNode]
    # None if zones do not matter to it.
    zone: str | None = None
    # In seconds: the longest soak of any of its nodes. 0 for nodes whose time is not the rollout's to choose.
    soak: int = 0


class Neighbours(NamedTuple):
    """The other policies, as far as they slow one policy's rollout.

    Say a GPU policy has a budget of 4, and a NIC policy on the same nodes has a budget of 1. A node that is out is out
    for both, so the GPU driver goes to one node at a time.
    """

    accounts: Sequence[Account] = ()
    # By policy. A driver that depends on this one is loaded again with it, and soaks too.
    soaks: Mapping[str, int] = {}

    @classmethod
    def of(cls, plan: PolicyPlan, plans: Iterable[PolicyPlan]) -> "Neighbours":
        others = [each for each in plans if each is not plan]
        # The operator counts a policy that cannot be planned by what it has stored on its nodes.
        accounts = [
            each.result.rollout.account if each.result else Neighbour.before_its_plan(each.context, None).account
            for each in others
        ]
        return cls(accounts, {each.policy.name: each.result.revision.soak for each in others if each.result})

    def budget(self, own: int, nodes: Set[str]) -> int:
        """How many of those nodes may be out at once."""
        return min([own, *(each.limit + len(nodes - each.served) for each in self.accounts)])


def _loses_nothing(managed: ManagedNode) -> bool:
    facts = managed.facts
    return managed.is_bare and not facts.would_lose_a_module and not facts.is_in_use


class _Forecast:
    """Plays the rollout on a ledger of its own, so that the real order and widths rule each stage."""

    def __init__(
        self, revision: DesiredRevision, fleet: list[ManagedNode], waiting: list[ManagedNode], neighbours: Neighbours
    ) -> None:
        self._revision, self._neighbours = revision, neighbours
        self._fleet = {managed.node.name: managed for managed in fleet}
        self._waiting = {managed.node.name: managed for managed in waiting}
        self._time = max((managed.state.since for managed in fleet), default=0.0)
        changed = (each for each in fleet if each.node.uid in revision.fate.ledger.changed and each.serves_its_build)
        self._soaked = Counter(each.desired.build for each in changed if each.node.name not in self._waiting)

    def _in_order(self, wanted: Callable[[ManagedNode], object]) -> list[ManagedNode]:
        return in_order(self._revision, filter(wanted, self._waiting.values()), self._fleet.values())

    def _passed(self, kind: Kind, nodes: list[ManagedNode], zone: str | None = None) -> Wave:
        self._time += 1
        soak = max(map(self._soak, nodes))
        for managed in nodes:
            del self._waiting[managed.node.name]
            self._fleet[managed.node.name] = replace(managed, state=managed.state._replace(since=self._time))
        self._soaked.update(managed.desired.build for managed in nodes)
        fate, changed = self._revision.fate, (managed.node.uid for managed in nodes)
        proven = fate.ledger.proven.union(managed.key for managed in nodes)
        ledger = fate.ledger._replace(changed=(*fate.ledger.changed, *changed), proven=proven)
        self._revision = replace(self._revision, fate=fate._replace(ledger=ledger))
        return Wave(kind, nodes, zone, soak)

    def _soak(self, managed: ManagedNode) -> int:
        """The longest soak that the node's change waits for. A node that leaves the policy has none."""
        if not managed.selected or self._revision.deleting:
            return 0
        above = managed.facts.stack.above if managed.desired.driver_differs else ()
        build = managed.desired.build
        own = self._revision.soak if build is None else self._revision.soak_of(managed.node, build)
        return max([own, *(self._neighbours.soaks.get(each.policy, 0) for each in above)])

    def set_apart(self, kind: Kind, wanted: Callable[[ManagedNode], object]) -> list[Wave]:
        """Nodes whose time is not the rollout's to choose."""
        nodes = [self._waiting.pop(name) for name in sorted(self._waiting) if wanted(self._waiting[name])]
        return [Wave(kind, nodes)] if nodes else []

    def together(self, kind: Kind, wanted: Callable[[ManagedNode], object]) -> Iterator[Wave]:
        if nodes := self._in_order(wanted):
            yield self._passed(kind, nodes)

    def canaries(self, wanted: Callable[[ManagedNode], object], budget: int) -> Iterator[Wave]:
        while untried := self._in_order(lambda each: wanted(each) and needs_canary(self._revision, each)):
            nodes = self._next(untried, budget)
            yield self._passed(Kind.CANARY, nodes, self._zone(nodes[0]))

    def batches(self, kind: Kind, wanted: Callable[[ManagedNode], object], budget: int) -> Iterator[Wave]:
        queue = self._in_order(wanted)
        while queue := [managed for managed in queue if managed.node.name in self._waiting]:
            nodes = self._next(queue, budget)
            yield self._passed(kind, nodes, self._zone(nodes[0]))

    def _next(self, queue: list[ManagedNode], budget: int) -> list[ManagedNode]:
        """As many of the first node's zone as their lanes allow, and the budget of each policy that is on them."""
        nodes, on_trial, out = list[ManagedNode](), Counter[str | None](), Counter[str]()
        for managed in (each for each in queue if self._zone(each) == self._zone(queue[0])):
            its_lanes = lanes(self._revision, managed)
            shared = [each for each in self._neighbours.accounts if managed.node.name in each.served]
            has_room = not nodes or all(out[each.policy] < each.limit for each in shared)
            if has_room and max(on_trial[each] for each in its_lanes) < width(self._revision, managed, self._soaked):
                on_trial.update(its_lanes)
                out.update(each.policy for each in shared)
                nodes.append(managed)
            if len(nodes) == budget:
                break
        return nodes

    def _zone(self, managed: ManagedNode) -> str | None:
        has_zones = self._revision.upgrade.topology_key and not _loses_nothing(managed)
        return self._revision.zone_of(managed.node) if has_zones else None


def waves(
    revision: DesiredRevision,
    fleet: Iterable[ManagedNode],
    waiting: Iterable[ManagedNode],
    budget: int,
    neighbours: Neighbours,
) -> list[Wave]:
    """`waiting` are the nodes that have yet to change or to finish. All have their stored states."""
    forecast = _Forecast(revision, list(fleet), list(waiting), neighbours)
    last = [
        *forecast.set_apart(Kind.WHEN_UP, lambda each: not each.node.up and not each.state.change),
        *forecast.set_apart(
            Kind.ON_NEXT_BOOT, lambda each: next_boot.waits_for_it(each.state, each.facts, each.desired)
        ),
    ]

    def is_in_group(managed: ManagedNode) -> bool:
        return revision.is_in_canary_group(managed.node)

    def needs_no_place(managed: ManagedNode) -> bool:
        has_proof_off = not revision.soak or revision.revision.manual
        # While a new policy's loader has yet to be chosen there is no rollout that a node could have joined.
        has_joined = managed.facts.is_joiner and bool(revision.fate.attempt)
        return _loses_nothing(managed) and (has_proof_off or has_joined)

    return [
        *forecast.together(Kind.UNDER_WAY, lambda each: each.state.change),
        *forecast.together(Kind.ALL_AT_ONCE, lambda each: revision.all_at_once),
        *forecast.canaries(is_in_group, budget),
        *forecast.batches(Kind.CANARY_GROUP, is_in_group, budget),
        *forecast.canaries(lambda each: each.is_first, budget),
        *forecast.together(Kind.ALL_AT_ONCE, lambda each: each.is_first and needs_no_place(each)),
        *forecast.canaries(lambda each: True, budget),
        *forecast.together(Kind.ALL_AT_ONCE, needs_no_place),
        *forecast.batches(Kind.BATCH, lambda each: True, budget),
        *last,
    ]
