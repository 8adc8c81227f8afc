"""A vendor's DaemonSet, such as a device plugin's, as a policy with one operand."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import ValidationError

from api import Json, kinds
from api.v1alpha1.spec import Spec, describe_errors
from controller.loaders.kmm.conversion.advice import has_reference
from controller.loaders.kmm.conversion.source import Refusal
from controller.loaders.kmm.module import present
from controller.objects.manifests import manifest
from controller.operands.own.daemon_sets import names_an_account

_LONGEST_OPERAND_NAME = 63


class Imported(NamedTuple):
    policy: Json
    notes: list[str]


def _spec(daemon_set: Json, resources: Sequence[str]) -> Json:
    """The policy chooses the nodes, so the template's selector and tolerations move there."""
    template = daemon_set["spec"]["template"]
    pod, metadata = dict(template["spec"]), template.get("metadata") or {}
    if not pod["containers"]:
        raise ValueError("it has no container")
    placement = present(nodeSelector=pod.pop("nodeSelector", None), tolerations=pod.pop("tolerations", None))
    operand = present(
        name=daemon_set["metadata"]["name"].replace(".", "-")[:_LONGEST_OPERAND_NAME].rstrip("-"),
        resources=list(resources),
        template=present(
            metadata=present(labels=metadata.get("labels"), annotations=metadata.get("annotations")), spec=pod
        ),
    )
    return placement | {"operands": [operand]}


def _notes(daemon_set: Json, spec: Json, namespace: str) -> list[str]:
    metadata, (operand,) = daemon_set["metadata"], spec["operands"]
    template, notes = operand["template"], []
    if "resources" not in operand:
        notes.append(
            "if it offers devices, fill in spec.operands[0].resources or draDriver, or import with --resource: "
            "without them the pods that use its devices are not drained"
        )
    if has_reference(template) and metadata.get("namespace") != namespace:
        notes.append(
            "the Secrets, ConfigMaps and ServiceAccounts that it names must be in the operator's namespace, "
            + namespace
        )
    if "nodeSelector" not in spec:
        notes.append("it has no nodeSelector, so the policy selects every Linux node")
    if not (names_an_account(template) or "automountServiceAccountToken" in template["spec"]):
        notes.append("it names no ServiceAccount, so its pods get no token")
    notes.append(
        "if a policy loads its driver, move spec.operands there, so that it stops and starts with that driver; "
        "it then runs on that policy's nodes"
    )
    owners = [each for each in metadata.get("ownerReferences") or () if each.get("controller")]
    removal = f"have {owners[0]['kind']} {owners[0]['name']} remove" if owners else "delete"
    return [*notes, f"once the policy is applied, {removal} the DaemonSet, since a node should not run both"]


def _imported(daemon_set: Json, namespace: str, resources: Sequence[str]) -> Imported:
    name = daemon_set["metadata"]["name"]
    try:
        Spec.model_validate(spec := _spec(daemon_set, resources))
        return Imported(manifest(kinds.POLICY, name, spec=spec), _notes(daemon_set, spec, namespace))
    except ValidationError as error:
        raise Refusal(f"{name}: as a policy: {'; '.join(describe_errors(error)[:10])}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Refusal(f"{name}: it does not have the shape of a DaemonSet ({error})") from None


def convert(daemon_sets: list[Json], namespace: str, resources: Sequence[str]) -> list[Imported]:
    """`namespace` is the operator's, and `resources` are those of the one device plugin. Raises Refusal."""
    if resources and len(daemon_sets) != 1:
        raise Refusal(f"--resource needs exactly one DaemonSet, and there are {len(daemon_sets)}")
    names = [each["metadata"]["name"] for each in daemon_sets]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise Refusal(f"two DaemonSets would give the policy {twice}")
    return [_imported(each, namespace, resources) for each in daemon_sets]
