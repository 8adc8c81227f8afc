"""A plan that the guard has passed."""

from collections.abc import Callable
from dataclasses import replace

from controller import guard
from controller.guard import Refused
from controller.planning.cluster import Plan
from controller.snapshot.snapshot import Snapshot


def passed_by_the_guard(plan: Plan, snapshot: Snapshot, plan_again: Callable[[], Plan]) -> tuple[Plan, list[Refused]]:
    """A refused taint is planned again without that node's place, since dropping the edit would leave untrue labels.

    Evictions and removals change no label, and are just left out. So is an edit that is refused a second time.
    """
    refused: dict[Refused, None] = {}
    while True:
        evictions = (pod for each in plan.policies for pod in each.evictions)
        found = guard.refusals(snapshot, plan.edits, evictions, plan.prune)
        refused |= dict.fromkeys(found)
        if (nodes := {each.subject for each in found if each.write == guard.TAINT}) <= snapshot.guarded_nodes:
            break
        snapshot.guarded_nodes |= nodes
        plan = plan_again()
    if not found:
        return plan, list(refused)
    subjects = {each.subject for each in found}
    return replace(
        plan,
        policies=[
            replace(each, evictions=[pod for pod in each.evictions if pod.uid not in subjects])
            for each in plan.policies
        ],
        prune=[obj for obj in plan.prune if obj["metadata"]["uid"] not in subjects],
        edits={name: edit for name, edit in plan.edits.items() if name not in subjects},
    ), list(refused)
