"""The objects that no policy wants any more."""

from typing import NamedTuple

from api import Json, kinds, labels
from controller.loaders.registry import Loaders
from controller.objects.accounts import grants_an_scc
from controller.objects.context import SHARED
from controller.objects.effects import Child
from controller.objects.manifests import identity
from controller.operands.registry import former_owner
from controller.planning.policy import PolicyPlan
from controller.snapshot.clock import Clock, parse_time
from controller.snapshot.snapshot import Snapshot

# How long a deleted policy waits for another controller's finalizer on one of its objects.
_FINALIZER_SECONDS = 10


class Pruning(NamedTuple):
    unwanted: list[Json]
    # The ids of the policies that cannot end yet, because objects of theirs remain.
    remaining: set[str]


def _owner(obj: Json, plans: list[PolicyPlan]) -> str:
    """The id of the policy that an object belongs to, if any; also for what another operator made for it."""
    metadata = obj["metadata"]
    found = metadata.get("labels", {})
    if found.get(labels.MANAGED_BY) == labels.OPERATOR:
        return str(found.get(labels.POLICY, ""))
    owners = {reference["uid"] for reference in metadata.get("ownerReferences", ())}
    for plan in plans:
        if plan.policy.uid in owners or former_owner(obj) == plan.policy.name:
            return plan.context.names.id
    return ""


def _has_orphans(plans: list[PolicyPlan], snapshot: Snapshot) -> bool:
    """Whether the operands of an orphaned policy still run. They need the objects that policies share."""
    ids = {plan.context.names.id for plan in plans}
    templates = ((obj, obj["spec"]["template"]) for obj in snapshot.objects.get(kinds.DAEMON_SET, {}).values())
    return any(
        labels.OPERANDS in template["metadata"].get("annotations", {}) and _owner(obj, plans) not in ids
        for obj, template in templates
        if "deletionTimestamp" not in obj["metadata"]
    )


def find_unwanted(plans: list[PolicyPlan], wanted: list[Child], snapshot: Snapshot, clock: Clock) -> Pruning:
    children = {identity(child.obj): child for child in wanted}
    planned = {plan.context.names.id for plan in plans if plan.result}
    if len(planned) == len(plans) and not _has_orphans(plans, snapshot):
        planned.add(SHARED)
    # What depends on an API that cannot be read may well be wanted.
    loaders = Loaders(plans[0].context) if plans and None in snapshot.served.values() else ()
    in_doubt = {kind for loader in loaders if not loader.is_readable() for kind in loader.own_kinds}
    sccs_in_doubt = snapshot.served.get(kinds.SCC, False) is None

    pruning = Pruning([], set())
    for kind in filter(snapshot.served.get, kinds.CHILDREN):
        for key, obj in snapshot.objects.get(kind, {}).items():
            if (owner := _owner(obj, plans)) not in planned:
                continue
            metadata, child = obj["metadata"], children.get((kind, key))
            if deleted := metadata.get("deletionTimestamp"):
                remains = not clock.passed(parse_time(deleted) + _FINALIZER_SECONDS)
            elif child is None and kind not in in_doubt and not (sccs_in_doubt and grants_an_scc(obj)):
                pruning.unwanted.append(obj)
                remains = True
            else:
                is_left_behind = child is not None and child.outlives_policy and not metadata.get("ownerReferences")
                remains = owner != SHARED and not is_left_behind
            if remains:
                pruning.remaining.add(owner)
    return pruning
