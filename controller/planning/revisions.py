"""A policy's history as its ControllerRevisions."""

from api import kinds, labels
from controller.drivers.history import History, Record
from controller.drivers.revision import from_data
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect, Note
from controller.snapshot.problem import Problem
from controller.stored import revisions


def load_history(context: PlanContext) -> tuple[History, list[Effect]]:
    """With a note for each revision that cannot be read."""
    records, notes = [], list[Effect]()
    for obj in context.snapshot.objects.get(kinds.REVISION, {}).values():
        metadata = obj["metadata"]
        if metadata["labels"].get(labels.POLICY) != context.names.id:
            continue
        try:
            fate = revisions.decode_fate(metadata["annotations"])
            records.append(Record(from_data(context.names, obj["data"]), obj["revision"], fate))
        except revisions.DAMAGED:
            notes.append(Note(Problem("BadRevision", f"ControllerRevision {metadata['name']} is unreadable.")))
    return History(tuple(sorted(records, key=lambda record: record.number))), notes


def history_objects(context: PlanContext, history: History) -> list[Child]:
    children = []
    for revision, number, fate in history.records:
        obj = context.make(kinds.REVISION, revision.name, owned=False, revision=number, data=revision.data)
        obj["metadata"]["annotations"] = revisions.encode_fate(fate)
        children.append(Child(obj))
    return children
