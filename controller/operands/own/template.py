"""From the admin's pod template to the one in our DaemonSet, and from a pod back to its operand."""

from collections.abc import Sequence
from typing import Any

from api import Json, labels
from controller.objects.manifests import EVERY_TAINT
from controller.snapshot.pod import DRIVER_OPERAND, Identity

COMPONENT = "operand"


def role_of(name: str) -> str:
    """It has a space, so that it is no role of the operator's own pods."""
    return f"{name} operand"


def _with(theirs: Any, ours: Json) -> Any:
    """What is not a mapping is left for the API server to refuse."""
    return (theirs or {}) | ours if isinstance(theirs, dict | None) else theirs


def _without(theirs: Any, *prefixes: str) -> Any:
    if not isinstance(theirs, dict):
        return theirs
    return {key: value for key, value in theirs.items() if not key.startswith(prefixes)}


def _container_names(pod: Json) -> str:
    lists = (each for key in ("initContainers", "containers") if isinstance(each := pod.get(key), list))
    return ",".join(str(each.get("name")) for containers in lists for each in containers if isinstance(each, dict))


def confined(
    template: Json,
    *,
    selector: Json,
    run_label: Json,
    not_on: Sequence[str],
    defaults: Json,
    pull_secret: Json | None,
    own: str,
) -> Json:
    """Only the run label starts or stops its pods, and no label of the template's makes them pass for others of ours.

    `not_on` has the node labels that it may not select on.
    """
    pod, metadata = template.get("spec") or {}, template.get("metadata") or {}
    if not isinstance(pod, dict) or not isinstance(metadata, dict):
        return template
    pod = defaults | {key: value for key, value in pod.items() if value is not None and key != "nodeName"}
    pod["nodeSelector"] = _with(_without(pod.get("nodeSelector"), *not_on), run_label)
    pod["tolerations"] = EVERY_TAINT
    if pull_secret and isinstance(secrets := pod.get("imagePullSecrets", []), list) and pull_secret not in secrets:
        pod["imagePullSecrets"] = [*secrets, pull_secret]
    marks = {labels.OPERANDS: own, labels.CONTAINERS: _container_names(pod)}
    ours = {
        "labels": _with(_without(metadata.get("labels"), labels.PREFIX), selector),
        "annotations": _with(_without(metadata.get("annotations"), labels.PREFIX), marks),
    }
    return template | {"metadata": ours, "spec": pod}


def recognise_pod(metadata: Json, spec: Json) -> Identity | None:
    found = metadata.get("labels", {})
    if labels.OPERAND not in found:
        return None
    containers = tuple(metadata.get("annotations", {}).get(labels.CONTAINERS, "").split(","))
    role, policy = role_of(found[labels.OPERAND]), found.get(labels.POLICY, "")
    if labels.DRIVER in found:
        return Identity(DRIVER_OPERAND, policy, found[labels.DRIVER], containers)
    return Identity(role, policy, found.get(labels.OPERANDS, ""), containers)
