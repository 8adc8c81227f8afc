"""Rule 4, the gate: the one place that lets a change begin.

*Places* are the nodes that hold a stored change. *Ailing* nodes are changed ones that hold none and do not serve.

Say maxUnavailable is 2, node a is being changed, and b and c were changed earlier and have lost their plugins. That is
one place and two ailing nodes. Node a goes on. Node b may start, since 1 place is fewer than 2 and b costs nothing
more. Then c may not, for there are 2 places. A healthy node may not either way, since 1 + 2 is not fewer than 2.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from api.labels import Names
from api.v1alpha1.upgrade import UpgradePolicy
from controller.node.transitions import Place
from controller.rollout.verdict import untolerated
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.ledger import Ledger
from controller.stored.phases import Reloading
from controller.stored.state import Exemption, NodeState


class Member(Protocol):
    """What the gate needs to know of a node, as one policy sees it."""

    @property
    def node(self) -> Node: ...
    @property
    def state(self) -> NodeState: ...
    @property
    def represents(self) -> Sequence[str]: ...
    @property
    def is_served(self) -> bool: ...
    @property
    def is_starting_up(self) -> bool: ...
    @property
    def why_not_serving(self) -> Problem | None: ...


class Account(NamedTuple):
    """One policy's budget. Nodes are known by name."""

    policy: str = ""
    limit: int = 1
    served: Set[str] = frozenset()
    places: Set[str] = frozenset()
    ailing: Mapping[str, Problem] = {}
    # Places that deleted nodes keep, since their loss was not tolerated.
    vanished: int = 0
    # Those of the places and the ailing that are on their way back, or out of the cluster, without anyone's help.
    passing: Set[str] = frozenset()
    # How the last of the deleted nodes failed.
    last_vanished: str = ""


def account(
    names: Names, upgrade: UpgradePolicy, members: Iterable[Member], ledger: Ledger, present: Mapping[str, Node]
) -> Account:
    """Counts one policy's places and ailing nodes.

    `present` is every Node of the cluster, by UID. A node with the hold label costs nothing once it is left alone.
    """
    served, passing, ailing, changed = set[str](), set[str](), dict[str, Problem](), set(ledger.changed)
    # A deletion forgets its state on a node that stays down.
    failed = filter(None, map(present.get, ledger.failed_nodes))
    places = {node.name for node in failed if not (node.up or node.is_held(names))}
    for member in members:
        node, state = member.node, member.state
        if member.is_served:
            served.add(node.name)
            served.update(member.represents)
        if not (state.change or node.uid in changed or isinstance(state.phase, Reloading)):
            continue
        if node.is_held(names) and (state.failure or not state.change):
            continue
        if state.holds_a_place:
            places.add(node.name)
        elif why := _why_ailing(member, node.uid in changed):
            ailing[node.name] = why
        is_moving = state.change and not state.failure and (node.up or node.is_marked_for_removal)
        if is_moving or (node.name in ailing and member.is_starting_up):
            passing.add(node.name)
    vanished = untolerated(ledger, upgrade).difference(present) if ledger.failed else set()
    last = next((entry.told for (uid, _), entry in reversed(ledger.failed.items()) if uid in vanished), "")
    return Account(names.policy, upgrade.budget(len(served)), served, places, ailing, len(vanished), passing, last)


def _why_ailing(member: Member, is_changed: bool) -> Problem | None:
    """Why a node that holds no place is ailing, or None.

    Besides changed nodes, that covers one that is reloading after someone else's reboot, and one whose change has an
    exemption.
    """
    if change := member.state.change:
        soaking = Problem("Loading", "It has not finished its soak yet.")
        return None if change.exemption is Exemption.FREED else member.why_not_serving or soaking
    return member.why_not_serving if is_changed or member.is_starting_up else None


class Gate:
    """Gives out the places that are free in one pass. A node needs one in every policy that serves it."""

    def __init__(self, own: Account, others: Sequence[Account]) -> None:
        self.accounts = [own, *others]
        self._places = {name for each in self.accounts for name in each.places}
        self._ailing = {name for each in self.accounts for name in each.ailing} - self._places
        # The accounts that had no room for some node, by policy.
        self.full: dict[str, Account] = {}

    def out_of(self, each: Account) -> tuple[set[str], set[str]]:
        """The places and the ailing nodes that count against that account, whichever policy's change they come from."""
        places = {name for name in self._places if name in each.served or name in each.places}
        return places, {name for name in self._ailing if name in each.served}

    def counts(self, name: str) -> bool:
        """Whether the node counts against the budget already, since it holds a place or is ailing."""
        return name in self._places or name in self._ailing

    def is_shut_to(self, name: str) -> bool:
        """Whether the policy's own budget has been found full, and the node would need more of it."""
        return self.accounts[0].policy in self.full and not self.counts(name)

    def has_room(self, name: str, *, is_healthy: bool) -> bool:
        counts_the_ailing = is_healthy and name not in self._ailing
        for each in (self.accounts[0], *(other for other in self.accounts[1:] if name in other.served)):
            if counts_the_ailing and each.policy in self.full:
                # Granting frees nothing, so a long queue is not counted again for each node.
                return False
            places, ailing = self.out_of(each)
            if len(places) + each.vanished + (len(ailing) if counts_the_ailing else 0) >= each.limit:
                self.full[each.policy] = each
                return False
        return True

    def grant(self, name: str, *, is_healthy: bool, exemption: Exemption = Exemption.NONE) -> Place | None:
        """Gives the node a place, or returns None.

        A node that holds one keeps it, and an exemption is used only where there is no room.
        """
        if name in self._places or self.has_room(name, is_healthy=is_healthy):
            exemption = Exemption.NONE
        elif not exemption:
            return None
        self._places.add(name)
        self._ailing.discard(name)
        return Place(exemption)
