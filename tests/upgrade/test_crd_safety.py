"""OLM v1's check of a CRD's upgrade, restated from the source of operator-controller 1.11 and its library, crdify."""

import copy

import pytest

from api import crd, kinds
from hack.lab.lab import AGENT_IMAGE
from hack.lab.released import COMMITS, FORMAT_2, read_manifests

# By release: where the check refuses its upgrade to this one. docs/install.md names each. Add none.
REFUSED = {
    FORMAT_2: {
        ".spec: x-kubernetes-validations",
        ".spec.kernelModule: x-kubernetes-validations",
        ".spec.operands[]: x-kubernetes-validations",
    }
}


def schema_of(definition):
    (version,) = definition["spec"]["versions"]
    return version["schema"]["openAPIV3Schema"]


def is_accepted(key, old, new):
    if old == new or key in ("description", "properties", "items"):
        return True
    if key == "required":
        return set(new or ()) <= set(old or ())
    if key == "enum":
        return bool(old) and set(old) <= set(new or ())
    if key.startswith(("min", "max")):
        return new is None or (old is not None and (new < old) == key.startswith("min"))
    return False


def refusals(old, new, path=""):
    """Only what the old schema has is compared, so a new field may have any rule."""
    if new is None:
        return {f"{path}: removed"}
    found = {f"{path}: {key}" for key in old.keys() | new.keys() if not is_accepted(key, old.get(key), new.get(key))}
    for name, field in old.get("properties", {}).items():
        found |= refusals(field, new.get("properties", {}).get(name), f"{path}.{name}")
    return found | (refusals(old["items"], new.get("items"), f"{path}[]") if "items" in old else set())


@pytest.mark.parametrize("commit", COMMITS[-1:])
def test_the_crd_changes_only_as_olm_accepts_or_as_the_manual_says(release, commit):
    objects = read_manifests(release.command, AGENT_IMAGE, release.environment)
    (old,), new = (obj for obj in objects if obj["kind"] == kinds.CRD.name), crd.definition()
    assert refusals(schema_of(old), schema_of(new)) == REFUSED.get(commit, set())
    assert [(each["spec"]["scope"], each["spec"]["versions"][0]["name"]) for each in (old, new)] == [
        ("Cluster", "v1alpha1")
    ] * 2


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        ({"description": "Other.", "maxLength": 9, "enum": ["a", "b"]}, set()),
        ({"maxLength": 3}, {".a: maxLength"}),
        ({"minLength": 1}, {".a: minLength"}),
        ({"enum": ["b"]}, {".a: enum"}),
        ({"default": "a", "pattern": "a"}, {".a: default", ".a: pattern"}),
    ],
)
def test_the_restated_check_tells_safe_from_unsafe(change, refused):
    old = {"properties": {"a": {"type": "string", "maxLength": 5, "enum": ["a"]}}}
    new = copy.deepcopy(old)
    new["properties"] |= {"a": old["properties"]["a"] | change, "b": {"x-kubernetes-validations": [{"rule": "true"}]}}
    assert refusals(old, new) == refused
    assert ".b: removed" in refusals(new, old)
