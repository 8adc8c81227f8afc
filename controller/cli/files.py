"""Reading the objects in a user's files, and writing YAML."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import BinaryIO, NamedTuple

import click
import re2
import yaml

from api import Json, kinds
from api.kinds import Kind
from api.v1alpha1.common import NAME_PATTERN
from controller.cli.yaml_reading import documents_in
from controller.drivers.windows import opening
from controller.snapshot.clock import now
from controller.snapshot.policy import Policy, trim_policy

_LARGEST_FILE, _LONGEST_MESSAGE = 4 * 2**20, 2000
# How alike two names must be for one to be a typo of the other: Modul is, and ModuleImagesConfig is not.
_ALIKE = 0.8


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


class Document(NamedTuple):
    """One object of a user's file."""

    file: str
    # Counts from 1 within its file. Each item of a List counts.
    number: int
    obj: Json

    def skip(self, why: str) -> None:
        """Says that it is not used, so that nothing in a file is dropped in silence."""
        metadata = self.obj.get("metadata")
        parts = self.obj.get("kind"), metadata.get("name") if isinstance(metadata, dict) else None
        what = " ".join(f"{part!a:.80}".strip("'") for part in parts if part)
        click.echo(f"note: {self.file}: skipped {what or f'document {self.number}'}: {why}", err=True)


def _quoted_line(data: bytes, index: int) -> str:
    """With escapes, since the fault is often a character that an editor does not show, such as a tab."""
    line = b"".join(data.splitlines()[index : index + 1])[:80]
    is_utf_16 = b"\0" in line
    return f", in the line {line.decode(errors='replace')!a}" if line and not is_utf_16 else ""


def _documents_of(file: BinaryIO) -> list[Document]:
    """Opens each List, and leaves out empty documents. One that is no mapping becomes an object with no fields."""
    data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise BadInput(f"{file.name}: larger than the limit of 4 MiB")
    try:
        documents = documents_in(data)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        raise BadInput(f"{file.name}:{line + 1}: {error.problem}{_quoted_line(data, line)}") from None
    except (yaml.YAMLError, RecursionError, UnicodeError) as error:
        raise BadInput(f"{file.name}: not readable as YAML: {str(error).splitlines()[0]}") from None
    listed = [d["items"] if isinstance(d, dict) and isinstance(d.get("items"), list) else [d] for d in documents]
    objects = (obj for items in listed for obj in items if obj is not None)
    return [Document(file.name, at, obj if isinstance(obj, dict) else {}) for at, obj in enumerate(objects, 1)]


def _refuse_a_misspelt_kind(document: Document, wanted: Iterable[Kind]) -> None:
    """kubectl would refuse it too, so a result without it would mislead."""
    given, api_version = document.obj.get("kind"), document.obj.get("apiVersion")
    for kind in (kind for kind in wanted if kind.api_version == api_version):
        if given is None or get_close_matches(f"{given!s:.80}".lower(), [kind.name.lower()], cutoff=_ALIKE):
            found = "has no kind" if given is None else f"has the kind {given!a:.80}"
            raise BadInput(f"{document.file}: document {document.number} {found}; write kind: {kind.name}")


def _check_header(document: Document, kind: Kind) -> None:
    obj, file = document.obj, document.file
    if obj.get("apiVersion") != kind.api_version:
        raise BadInput(f"{file}: apiVersion: must be {kind.api_version}, not {obj.get('apiVersion')}")
    name = obj["metadata"].get("name") if isinstance(obj.get("metadata"), dict) else None
    if name is None:
        raise BadInput(f"{file}: metadata.name: document {document.number} has none")
    if not isinstance(name, str) or len(name) > 253 or not re2.search(NAME_PATTERN, name):
        raise BadInput(f"{file}: metadata.name: {name!a:.80} is not 1 to 253 of a-z, 0-9, - and .")
    if unknown := obj.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        raise BadInput(f"{file}: {min(unknown)}: unknown field")


def file_names(files: Sequence[BinaryIO]) -> str:
    return ", ".join(file.name for file in files)


def read_documents(files: Sequence[BinaryIO], *wanted: Kind, optional: Kind | None = None) -> list[Document]:
    """The objects of those kinds in all the files. There must be one of a `wanted` kind. A note names each other."""
    by_name, missing = {kind.name: kind for kind in wanted}, " or ".join(kind.name for kind in wanted)
    by_file = [(file.name, _documents_of(file)) for file in files]
    found, extra, others = list[Document](), list[Document](), list[Document]()
    for document in (document for _, documents in by_file for document in documents):
        given = document.obj.get("kind")
        if isinstance(given, str) and given in by_name:
            _check_header(document, by_name[given])
            found.append(document)
        elif optional and given == optional.name:
            extra.append(document)
        else:
            _refuse_a_misspelt_kind(document, filter(None, (*wanted, optional)))
            others.append(document)
    if not found:
        seen = sorted({ascii(each.obj.get("kind")) for each in (*extra, *others)})
        raise BadInput(f"{file_names(files)}: holds no {missing}" + f", only kind {', '.join(seen[:5])}" * bool(seen))
    for name in (name for name, documents in by_file if not documents):
        click.echo(f"note: {name}: it is empty", err=True)
    for document in others:
        document.skip(f"it is not a {missing}")
    return found + extra


def checked(obj: Json, source: str) -> Policy:
    """What `kubectl get` added to the metadata belongs to another cluster or time, and is dropped."""
    metadata = obj["metadata"]
    annotations = metadata["annotations"] if isinstance(metadata.get("annotations"), dict) else {}
    policy = trim_policy({"metadata": {"name": metadata["name"], "annotations": annotations}, "spec": obj.get("spec")})
    if policy.faults:
        raise BadInput(f"{source}: {policy.name}: {'; '.join(policy.faults)}")
    return policy


def _policies_in(documents: list[Document]) -> list[Policy]:
    policies, first_in = list[Policy](), dict[str, str]()
    for document in (each for each in documents if each.obj["kind"] == kinds.POLICY.name):
        policy = checked(document.obj, document.file)
        if first := first_in.get(policy.name):
            elsewhere = f", also in {first}" * (first != document.file)
            raise BadInput(f"{document.file}: policy {policy.name} is given twice{elsewhere}")
        if fault := opening(policy.spec.upgrade.windows, now()).fault:
            raise BadInput(f"{document.file}: {policy.name}: {fault.message}")
        first_in[policy.name] = document.file
        policies.append(policy)
    return policies


def read_policies(files: Sequence[BinaryIO]) -> list[Policy]:
    return _policies_in(read_documents(files, kinds.POLICY))


def _is_a_valid_config_map(obj: Json) -> bool:
    try:
        content = {**(obj.get("data") or {}), **(obj.get("binaryData") or {})}
        texts = [obj["metadata"]["name"], *content, *content.values()]
    except (LookupError, TypeError):
        return False
    return all(isinstance(text, str) for text in texts)


def read_policies_and_config_maps(files: Sequence[BinaryIO]) -> tuple[list[Policy], list[Document]]:
    documents, config_maps = read_documents(files, kinds.POLICY, optional=kinds.CONFIG_MAP), []
    for document in (each for each in documents if each.obj["kind"] == kinds.CONFIG_MAP.name):
        if _is_a_valid_config_map(document.obj):
            config_maps.append(document)
        else:
            document.skip("the API server would refuse it; it needs a name, and each value must be a string")
    return _policies_in(documents), config_maps
