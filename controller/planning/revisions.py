"""A policy's history as its ControllerRevisions."""

from collections.abc import Iterator

from pydantic import ValidationError

from api import VERSION, Json, kinds, labels
from controller.drivers.history import History, Record
from controller.drivers.revision import from_data
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect, Note
from controller.snapshot.problem import Problem
from controller.stored import revisions
from controller.stored.newer import NewerError, unknown_in

_NAMED_FIELDS = 10


def _stored(context: PlanContext) -> Iterator[Json]:
    for obj in context.snapshot.objects.get(kinds.REVISION, {}).values():
        if obj["metadata"]["labels"].get(labels.POLICY) == context.names.id:
            yield obj


def _record(context: PlanContext, obj: Json) -> Record:
    revision = from_data(context.names, obj["data"])
    return Record(revision, obj["revision"], revisions.decode_fate(obj["metadata"]["annotations"]))


def _unknown(context: PlanContext, obj: Json) -> tuple[str, ...]:
    try:
        # A Driver operand's settings are otherwise validated only once they are used.
        _ = _record(context, obj).revision.driver_operands.spec
    except NewerError as error:
        return error.args
    except ValidationError as error:
        return unknown_in(error)
    except revisions.DAMAGED:
        pass
    return ()


def written_by_a_newer_release(context: PlanContext) -> list[Problem]:
    """One for the spec, and for each revision, that has something which this release does not know."""
    found = {"The spec": context.policy.unknown}
    found |= {f"ControllerRevision {obj['metadata']['name']}": _unknown(context, obj) for obj in _stored(context)}
    return [
        Problem(
            "NewerRelease",
            f"{what} is from a release after {VERSION}, which does not know {', '.join(unknown[:_NAMED_FIELDS])}. "
            "The policy's nodes are left as they are.",
        )
        for what, unknown in sorted(found.items())
        if unknown
    ]


def load_history(context: PlanContext) -> tuple[History, list[Effect]]:
    """With a note for each revision that cannot be read."""
    records, notes = [], list[Effect]()
    for obj in _stored(context):
        try:
            records.append(_record(context, obj))
        except revisions.DAMAGED:
            notes.append(Note(Problem("BadRevision", f"ControllerRevision {obj['metadata']['name']} is unreadable.")))
    return History(tuple(sorted(records, key=lambda record: record.number))), notes


def history_objects(context: PlanContext, history: History) -> list[Child]:
    children = []
    for revision, number, fate in history.records:
        obj = context.make(kinds.REVISION, revision.name, owned=False, revision=number, data=revision.data)
        obj["metadata"]["annotations"] = revisions.encode_fate(fate)
        children.append(Child(obj))
    return children
