"""A policy's history as ControllerRevisions."""

from functools import lru_cache

import orjson

from api import Json, kinds, labels
from api.v1alpha1.kernel_module import KernelModule
from api.v1alpha1.upgrade import UpgradePolicy
from controller.drivers.history import History, Record, Revision
from controller.objects.manifests import Builder
from controller.snapshot.problem import Problem

_FORMAT = 1


@lru_cache(maxsize=256)
def _revision(names: labels.Names, data: bytes) -> Revision:
    """Cached, since a Revision remembers what each kernel resolves to."""
    stored = orjson.loads(data)
    spec = KernelModule.model_validate(stored["kernelModule"]) if stored["kernelModule"] else None
    return Revision(names, spec, stored["loader"], stored["manual"])


def _data(revision: Revision) -> Json:
    return {"format": _FORMAT, "kernelModule": revision.settings, "loader": revision.loader, "manual": revision.manual}


def shared(revision: Revision) -> Revision:
    return _revision(revision.names, orjson.dumps(_data(revision), option=orjson.OPT_SORT_KEYS))


def load(builder: Builder) -> History:
    records = []
    for obj in builder.snapshot.objects.get(kinds.REVISION, {}).values():
        if obj["metadata"]["labels"].get(labels.POLICY) != builder.names.id:
            continue
        try:
            revision = _revision(builder.names, orjson.dumps(obj["data"], option=orjson.OPT_SORT_KEYS))
            note = orjson.loads(obj["metadata"]["annotations"][labels.RECORD])
            record = Record(revision, obj["revision"], note["good"], note["attempt"], float(note["since"]))
            failure = Problem(*note["failure"]) if note["failure"] else None
            records.append(
                record._replace(failure=failure, upgrade=UpgradePolicy.model_validate(note["upgradePolicy"]))
            )
        except (ValueError, LookupError, TypeError):
            builder.notes.append(Problem("BadRevision", f"ControllerRevision {obj['metadata']['name']} is unreadable."))
    return History(tuple(sorted(records, key=lambda record: record.number)))


def store(builder: Builder, history: History) -> None:
    for record in history.records:
        obj = builder.make(
            kinds.REVISION, record.revision.name, owned=False, revision=record.number, data=_data(record.revision)
        )
        note = {
            "good": record.good,
            "attempt": record.attempt,
            "since": record.since,
            "failure": list(record.failure or ()),
            "upgradePolicy": record.upgrade.dump() if record.upgrade else {},
        }
        obj["metadata"]["annotations"] = {labels.RECORD: orjson.dumps(note).decode()}
        builder.add(obj)
