"""The order of a plan's writes, on which the budget depends if any of them fails or the operator is killed."""

from typing import Protocol

from api import Json, kinds, labels
from controller.objects.effects import Child
from controller.objects.manifests import identity
from controller.planning.cluster import Plan
from controller.planning.policy import PolicyPlan


class Writes(Protocol):
    def apply(self, plan: PolicyPlan, child: Child) -> bool:
        """Whether the object is now as it should be."""

    def prune(self, obj: Json) -> None: ...

    def edit_nodes(self, names: list[str]) -> set[str]:
        """Returns those that were written."""

    def run_pods(self, plan: PolicyPlan) -> None: ...

    def evict(self) -> None: ...


def carry_out(plan: Plan, writes: Writes) -> None:
    """Objects and ledgers, then the nodes that free a place, then those that take one, and then pods."""
    unwritten = {
        (identity(child.obj)[0], each.context.names.id)
        for each, child in plan.children
        if not writes.apply(each, child)
    }
    for obj in plan.prune:
        # The old object may be all that there is until its successor is written.
        if (identity(obj)[0], obj["metadata"].get("labels", {}).get(labels.POLICY)) not in unwritten:
            writes.prune(obj)

    taking, freeing, others = list[str](), list[str](), list[str]()
    for name, edit in sorted(plan.edits.items()):
        (taking if edit.takes_budget else freeing if edit.frees_budget else others).append(name)
    unfreed = set(freeing) - writes.edit_nodes(freeing + others)
    # A policy may spend a place that it also frees, so it takes nodes only once its others are given back.
    waiting = (
        each
        for each in plan.policies
        if (kinds.REVISION, each.context.names.id) in unwritten or not unfreed.isdisjoint(each.edits)
    )
    held = {name for each in waiting for name, edit in each.edits.items() if edit.takes_budget}
    writes.edit_nodes([name for name in taking if name not in held])

    for each in plan.policies:
        writes.run_pods(each)
    writes.evict()
