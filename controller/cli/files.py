"""Reading the objects in a user's file, and writing YAML."""

from collections import Counter
from collections.abc import Iterable
from typing import BinaryIO

import click
import re2
import yaml

from api import Json, kinds
from api.kinds import Kind
from api.v1alpha1.common import NAME_PATTERN
from controller.cli.yaml_reading import documents_in
from controller.snapshot.policy import Policy, trim_policy

_LARGEST_FILE, _LONGEST_MESSAGE = 4 * 2**20, 2000


class BadInput(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        # It may quote the input.
        super().__init__(message[:_LONGEST_MESSAGE])


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)
)


def to_yaml(objects: Iterable[object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=120)


def _objects_in(file: BinaryIO) -> list[Json]:
    """A List is opened."""
    data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise BadInput(f"{file.name}: larger than the limit of 4 MiB")
    try:
        documents = documents_in(data)
    except yaml.MarkedYAMLError as error:
        raise BadInput(
            f"{file.name}:{error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}"
        ) from None
    except (yaml.YAMLError, RecursionError, UnicodeError) as error:
        raise BadInput(f"{file.name}: not readable as YAML: {str(error).splitlines()[0]}") from None
    listed = [d["items"] if isinstance(d, dict) and isinstance(d.get("items"), list) else [d] for d in documents]
    return [obj for items in listed for obj in items if isinstance(obj, dict)]


def read_objects(file: BinaryIO, *wanted: Kind) -> list[Json]:
    """Objects of other kinds are passed over."""
    return _of_kinds(file, _objects_in(file), *wanted)


def _of_kinds(file: BinaryIO, objects: list[Json], *wanted: Kind) -> list[Json]:
    found = [(obj, kind) for obj in objects for kind in wanted if obj.get("kind") == kind.name]
    if not found:
        others = sorted({ascii(obj.get("kind")) for obj in objects})
        missing = " or ".join(kind.name for kind in wanted)
        raise BadInput(f"{file.name}: holds no {missing}" + f", only kind {', '.join(others[:5])}" * bool(others))
    for obj, kind in found:
        if obj.get("apiVersion") != kind.api_version:
            raise BadInput(f"{file.name}: apiVersion: must be {kind.api_version}, not {obj.get('apiVersion')}")
        name = obj["metadata"].get("name") if isinstance(obj.get("metadata"), dict) else None
        if not isinstance(name, str) or len(name) > 253 or not re2.search(NAME_PATTERN, name):
            raise BadInput(f"{file.name}: metadata.name: {name!a:.80} is not 1 to 253 of a-z, 0-9, - and .")
        if unknown := obj.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
            raise BadInput(f"{file.name}: {min(unknown)}: unknown field")
    return [obj for obj, _ in found]


def checked(obj: Json, source: str) -> Policy:
    """What `kubectl get` added to the metadata belongs to another cluster or time, and is dropped."""
    metadata = obj["metadata"]
    annotations = metadata["annotations"] if isinstance(metadata.get("annotations"), dict) else {}
    policy = trim_policy({"metadata": {"name": metadata["name"], "annotations": annotations}, "spec": obj.get("spec")})
    if policy.faults:
        raise BadInput(f"{source}: {policy.name}: {'; '.join(policy.faults)}")
    return policy


def read_policies(file: BinaryIO) -> list[Policy]:
    return read_policies_and_config_maps(file)[0]


def _is_a_config_map(obj: Json) -> bool:
    """One that the API server would refuse changes nothing."""
    try:
        content = {**(obj.get("data") or {}), **(obj.get("binaryData") or {})}
        texts = [obj["metadata"]["name"], *content, *content.values()]
    except (LookupError, TypeError):
        return False
    return obj.get("kind") == kinds.CONFIG_MAP.name and all(isinstance(text, str) for text in texts)


def read_policies_and_config_maps(file: BinaryIO) -> tuple[list[Policy], list[Json]]:
    objects = _objects_in(file)
    policies = [checked(obj, file.name) for obj in _of_kinds(file, objects, kinds.POLICY)]
    names = Counter(policy.name for policy in policies)
    if repeated := next((name for name, count in names.items() if count > 1), None):
        raise BadInput(f"{file.name}: policy {repeated} is given twice")
    return policies, list(filter(_is_a_config_map, objects))
