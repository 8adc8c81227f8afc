"""What is kept of a ClusterPolicy."""

from dataclasses import dataclass
from functools import lru_cache

import orjson
from pydantic import ValidationError

from api import Json, kinds
from api.v1alpha1.spec import Spec, describe_errors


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
