"""The ConfigMaps that a template names are part of it.

A revision holds the hash of each, and its pods are given an immutable copy. So an edit goes out like any other, and a
pod that restarts, or is rolled back, gets what its revision was tried with.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy

from api import Json, kinds, labels
from controller.objects.context import PlanContext
from controller.objects.effects import Child
from controller.snapshot.mirror import at
from controller.snapshot.snapshot import Snapshot
from controller.stored.digests import config_map_hash

_IN_A_CONTAINER = ("envFrom.configMapRef", "env.valueFrom.configMapKeyRef")
_REFERENCES = (
    *("volumes.configMap", "volumes.projected.sources.configMap"),
    *(f"{containers}.{path}" for containers in ("initContainers", "containers") for path in _IN_A_CONTAINER),
)
# The cluster keeps these up to date in every namespace, and a copy would miss its next certificate.
_OF_THE_CLUSTER = ("kube-root-ca.crt", "openshift-service-ca.crt")


def _references(template: Json) -> Iterator[Json]:
    found = (each for path in _REFERENCES for each in at(template, "spec", *path.split(".")))
    return (each for each in found if isinstance(each.get("name"), str) and each["name"] not in _OF_THE_CLUSTER)


def names_in(template: Json) -> set[str]:
    return {each["name"] for each in _references(template)}


def content_of(config_map: Json) -> Json:
    return {key: config_map[key] for key in ("data", "binaryData") if config_map.get(key)}


def present_hash(snapshot: Snapshot, name: str) -> str:
    """Empty if there is no such ConfigMap."""
    found = snapshot.get(kinds.CONFIG_MAP, name)
    return "" if found is None else config_map_hash(content_of(found))


def hashes(snapshot: Snapshot, template: Json) -> dict[str, str]:
    """By name, as they are now. With no cluster to read they are not known, and the template stays as it is."""
    names = names_in(template) if snapshot.served.get(kinds.CONFIG_MAP) else ()
    return {name: present_hash(snapshot, name) for name in sorted(names)}


def missing(template: Json, found: Mapping[str, str]) -> list[str]:
    """Those that a pod could not start without."""
    return [
        each["name"] for each in _references(template) if found.get(each["name"]) == "" and not each.get("optional")
    ]


def name_of_copy(names: labels.Names, content_hash: str) -> str:
    return names.child(f"config-{content_hash or 'absent'}")


def with_copies(names: labels.Names, template: Json, found: Mapping[str, str]) -> Json:
    template = deepcopy(template) if found else template
    for reference in _references(template) if found else ():
        if reference["name"] in found:
            reference["name"] = name_of_copy(names, found[reference["name"]])
    return template


def copies(context: PlanContext, found: Mapping[str, str]) -> Iterator[Child]:
    """Each is made while its original still has that content. None is owned, since a pod may outlast the policy."""
    for name, content_hash in found.items():
        copy = name_of_copy(context.names, content_hash)
        if source := context.snapshot.get(kinds.CONFIG_MAP, copy):
            yield Child(source, frozen=True)
        elif content_hash and present_hash(context.snapshot, name) == content_hash:
            content = content_of(context.snapshot.objects[kinds.CONFIG_MAP][name])
            yield Child(context.make(kinds.CONFIG_MAP, copy, owned=False, immutable=True, **content), frozen=True)
