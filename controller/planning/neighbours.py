"""What the policies must know of each other's changes, since they share nodes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from controller.node.evidence import DOWN
from controller.objects.context import PlanContext
from controller.planning.revisions import load_history
from controller.rollout.gate import Account, Member, account
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.ledger import Ledger
from controller.stored.state import NodeState


class _Stored(NamedTuple):
    """A node of a policy that cannot be planned, known only by its stored state."""

    node: Node
    state: NodeState
    represents: Sequence[str] = ()
    is_served: bool = True
    is_starting_up: bool = False

    @property
    def why_not_serving(self) -> Problem | None:
        return None if self.node.up else DOWN


class Neighbour(NamedTuple):
    """Another policy's budget and changes."""

    account: Account
    # Its state on each node that it is changing.
    changing: Mapping[str, NodeState]

    @classmethod
    def before_its_plan(cls, context: PlanContext, nodes: list[ManagedNode] | None) -> "Neighbour":
        """The policy as the pass finds it. `nodes` is None for one that cannot be planned."""
        names, snapshot = context.names, context.snapshot
        stored = [_Stored(node, state) for node in snapshot.nodes.values() if (state := node.state(names)).is_taken_on]
        members: Sequence[Member] = stored if nodes is None else nodes
        upgrade = nodes[0].facts.revision.upgrade if nodes else context.policy.spec.upgrade
        latest = load_history(context)[0].latest
        found = account(names, upgrade, members, latest.fate.ledger if latest else Ledger(), snapshot.nodes_by_uid)
        held = {each.node.name for each in stored if each.state.holds_a_place and not each.node.is_held(names)}
        changing = {each.node.name: each.state for each in stored if each.state.is_changing}
        return cls(found._replace(places=found.places | held), changing)

    @property
    def nodes_out(self) -> set[str]:
        """The nodes that it is changing, or that count against its budget."""
        return {*self.changing, *self.account.places, *self.account.ailing}

    def after(self, nodes: list[ManagedNode], planned: Account) -> "Neighbour":
        """The policy with the changes that it has just planned to start.

        A place that it frees counts only once that is stored.
        """
        changing = {**self.changing, **{each.node.name: each.state for each in nodes if each.state.is_changing}}
        places, passing = planned.places | self.account.places, planned.passing | self.account.passing
        return Neighbour(planned._replace(places=places, passing=passing | (places - self.account.places)), changing)
