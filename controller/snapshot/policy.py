"""What is kept of a ClusterPolicy."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

import orjson
from pydantic import ValidationError

from api import Json, kinds, labels
from api.v1alpha1.kernel_module import KernelModule
from api.v1alpha1.spec import Spec, describe_errors
from controller.snapshot.mirror import move_images
from controller.stored.newer import unknown_in

_ON = ("true", "t", "yes", "y", "on", "1")
_OFF = ("false", "f", "no", "n", "off", "0", "")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_IF_UNCLEAR = {labels.ALLOW_RECREATE: False, labels.ALLOW_LEAVE: False, labels.KEEP_DRIVERS: True}
# The same object in every pass, so that each of a policy's names is put together once.
names_of = lru_cache(maxsize=1024)(labels.Names)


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
    # kernelModule.moduleName has its default, and nothing shows that anyone wrote it.
    module_is_defaulted: bool = False
    # The fields and values that this release does not know. The API server stored them, so its CRD is newer.
    unknown: tuple[str, ...] = ()

    def is_on(self, annotation: str) -> bool:
        """Reads a switch as people write it. A value that is unclear means whatever unloads nothing."""
        value = self.annotations.get(annotation, "").strip().lower()
        return value in _ON or (value not in _OFF and _IF_UNCLEAR[annotation])

    @property
    def unclear_switches(self) -> list[str]:
        return [name for name in _IF_UNCLEAR if self.annotations.get(name, "").strip().lower() not in (*_ON, *_OFF)]

    def takes_over(self, namespace: str, name: str) -> bool:
        """The annotation lists Modules, each as NAMESPACE/NAME, or as NAME for any namespace."""
        listed = self.annotations.get(labels.TAKE_OVER, "").replace(",", " ").split()
        return name in listed or f"{namespace}/{name}" in listed

    @property
    def retry(self) -> str:
        """Each new value asks for one more attempt."""
        value = self.annotations.get(labels.RETRY, "")
        return "" if value.strip().lower() in _OFF else value

    @property
    def rebuild(self) -> int:
        """When the admin asked for the images to be built again, or 0. The annotation is GENERATION@MILLISECONDS.

        It lapses with the next edit, which may name images that the admin did not mean.
        """
        asked = re.fullmatch(rf"{self.generation}@([0-9]{{1,18}})", self.annotations.get(labels.REBUILD, ""))
        return int(asked[1]) if asked else 0

    def urgency(self, revision_number: int, revision_name: str = "") -> str:
        """The value of the annotation that lets a revision go out with no window.

        With a name, the number is the highest that it may get. So the request lapses with the next revision, and it
        means nothing to a policy that is made again from a copy.
        """
        return "@".join(filter(None, (str(revision_number), self.uid, revision_name)))

    def is_urgent(self, revision_number: int, revision_name: str) -> bool:
        asked = self.annotations.get(labels.URGENT, "")
        highest = re.fullmatch(rf"([0-9]{{1,18}})@{re.escape(f'{self.uid}@{revision_name}')}", asked)
        return revision_number <= int(highest[1]) if highest else asked == self.urgency(revision_number)

    @property
    def owner(self) -> Json:
        return {"apiVersion": kinds.POLICY.api_version, "kind": kinds.POLICY.name, "name": self.name, "uid": self.uid}


@lru_cache(maxsize=64)
def _parse(spec: bytes) -> tuple[Spec, list[str], tuple[str, ...]]:
    try:
        return Spec.model_validate(orjson.loads(spec)), [], ()
    except ValidationError as error:
        return Spec.model_validate({}), describe_errors(error)[:10], unknown_in(error)


def _has_the_default_module(spec: Spec) -> bool:
    default = KernelModule.model_fields["module_name"].default
    return spec.kernel_module is not None and spec.kernel_module.module_name == default


def _names_its_module(obj: Json) -> bool:
    """The API server stores a default as if it had been written. Only an apply leaves a record of what was."""
    metadata = obj["metadata"]
    if "managedFields" not in metadata:
        return bool(obj["spec"]["kernelModule"].get("moduleName"))
    applied = (each.get("fieldsV1", {}) for each in metadata["managedFields"] if each["operation"] == "Apply")
    if any("f:moduleName" in fields.get("f:spec", {}).get("f:kernelModule", {}) for fields in applied):
        return True
    return '"moduleName":' in metadata.get("annotations", {}).get(_LAST_APPLIED, "")


def trim_policy(obj: Json) -> Policy:
    metadata = obj["metadata"]
    spec, faults, unknown = _parse(orjson.dumps({} if obj.get("spec") is None else obj["spec"]))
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
        module_is_defaulted=_has_the_default_module(spec) and not _names_its_module(obj),
        unknown=unknown,
    )


def with_mirror(policy: Policy, mirror: str) -> Policy:
    """As if its images had been written with the mirror's name, so that nothing else need know of mirrors."""
    if not mirror or policy.faults:
        return policy
    fields = policy.spec.model_dump(by_alias=True, exclude_unset=True)
    move_images(fields, mirror)
    spec, faults, _ = _parse(orjson.dumps(fields))
    return replace(policy, spec=spec, faults=faults)
