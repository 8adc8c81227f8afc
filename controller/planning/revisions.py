"""A policy's history as its ControllerRevisions."""

from functools import partial
from typing import NamedTuple

from pydantic import ValidationError

from api import VERSION, Json, kinds, labels
from controller.drivers.history import History, Record
from controller.drivers.revision import from_data
from controller.objects.context import PlanContext, memoized
from controller.objects.effects import Child, Effect, Note
from controller.snapshot.problem import Problem
from controller.stored import revisions
from controller.stored.newer import NewerError, unknown_in

_NAMED_FIELDS = 10


class _Reading(NamedTuple):
    """What one ControllerRevision holds."""

    # None if it is damaged, or from a newer release.
    record: Record | None
    # The fields and values that this release does not know.
    unknown: tuple[str, ...] = ()


def _read(names: labels.Names, obj: Json) -> _Reading:
    record = None
    try:
        revision = from_data(names, obj["data"])
        record = Record(revision, obj["revision"], revisions.decode_fate(obj["metadata"]["annotations"]))
        # A Driver operand's settings are otherwise validated only once they are used.
        _ = record.revision.driver_operands.spec
    except NewerError as error:
        return _Reading(record, error.args)
    except ValidationError as error:
        return _Reading(record, unknown_in(error))
    except revisions.DAMAGED:
        pass
    return _Reading(record)


def _readings(context: PlanContext) -> dict[str, _Reading]:
    """The policy's revisions, by name. Each is decoded again only when it has changed."""
    names, snapshot = context.names, context.snapshot
    return {
        name: snapshot.memo.get((_read, name), (obj,), partial(_read, names, obj))
        for name, obj in snapshot.objects.get(kinds.REVISION, {}).items()
        if obj["metadata"]["labels"].get(labels.POLICY) == names.id
    }


def written_by_a_newer_release(context: PlanContext) -> list[Problem]:
    """A problem for the spec, and for each revision, that has something which this release does not know."""
    found = {f"ControllerRevision {name}": each.unknown for name, each in _readings(context).items() if each.unknown}
    found["The spec"] = context.policy.unknown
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
    """The policy's stored revisions, and a note for each that cannot be read."""
    readings = _readings(context)
    records = sorted((each.record for each in readings.values() if each.record), key=lambda record: record.number)
    damaged = (name for name, each in readings.items() if not each.record)
    notes: list[Effect] = [
        Note(Problem("BadRevision", f"ControllerRevision {name} is unreadable.")) for name in damaged
    ]
    return History(tuple(records)), notes


@memoized
def revision_object(context: PlanContext, record: Record) -> Child:
    revision = record.revision
    obj = context.make(kinds.REVISION, revision.name, owned=False, revision=record.number, data=revision.data)
    obj["metadata"]["annotations"] = revisions.encode_fate(record.fate)
    return Child(obj)
