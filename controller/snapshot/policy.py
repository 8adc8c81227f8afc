"""What is kept of a ClusterPolicy."""

from dataclasses import dataclass
from functools import lru_cache

import orjson
from pydantic import ValidationError

from api import Json, kinds, labels
from api.v1alpha1.spec import Spec, describe_errors

_ON = ("true", "t", "yes", "y", "on", "1")
_OFF = ("false", "f", "no", "n", "off", "0", "")
_IF_UNCLEAR = {labels.ALLOW_RECREATE: False, labels.ALLOW_LEAVE: False, labels.KEEP_DRIVERS: True}


@dataclass(frozen=True)
class Policy:
    name: str
    spec: Spec
    uid: str
    generation: int
    created: str
    deleting: bool
    finalizers: list[str]
    annotations: dict[str, str]
    status: Json
    # Why the stored spec is not valid; `spec` is then empty.
    faults: list[str]
    # It is being deleted with --cascade=orphan, so all that it has made is to stay.
    orphaning: bool = False

    def is_on(self, annotation: str) -> bool:
        """Reads a switch as people write it. A value that is unclear means whatever unloads nothing."""
        value = self.annotations.get(annotation, "").strip().lower()
        return value in _ON or (value not in _OFF and _IF_UNCLEAR[annotation])

    @property
    def unclear_switches(self) -> list[str]:
        return [name for name in _IF_UNCLEAR if self.annotations.get(name, "").strip().lower() not in (*_ON, *_OFF)]

    @property
    def retry(self) -> str:
        """Each new value asks for one more attempt."""
        value = self.annotations.get(labels.RETRY, "")
        return "" if value.strip().lower() in _OFF else value

    @property
    def owner(self) -> Json:
        return {"apiVersion": kinds.POLICY.api_version, "kind": kinds.POLICY.name, "name": self.name, "uid": self.uid}


@lru_cache(maxsize=64)
def _parse(spec: bytes) -> tuple[Spec, list[str]]:
    try:
        return Spec.model_validate(orjson.loads(spec)), []
    except ValidationError as error:
        return Spec.model_validate({}), describe_errors(error)[:10]


def trim_policy(obj: Json) -> Policy:
    metadata = obj["metadata"]
    spec, faults = _parse(orjson.dumps({} if obj.get("spec") is None else obj["spec"]))
    return Policy(
        name=metadata["name"],
        spec=spec,
        uid=metadata.get("uid", ""),
        generation=metadata.get("generation", 1),
        created=metadata.get("creationTimestamp", "~"),
        deleting="deletionTimestamp" in metadata,
        finalizers=metadata.get("finalizers", []),
        annotations=metadata.get("annotations", {}),
        status=obj.get("status", {}),
        faults=faults,
    )
