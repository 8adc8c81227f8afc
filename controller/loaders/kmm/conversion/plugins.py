"""A Module's devicePlugin and dra, as operands whose pods are those that KMM would run.

The operator itself gives every operand its nodes, tolerations and the policy's pull secret.
"""

from collections.abc import Sequence
from typing import NamedTuple

from api import Json
from api.v1alpha1.own_operands import KUBELET_ROOT
from controller.loaders.kmm.conversion.source import Source
from controller.loaders.kmm.module import present

_CONTAINER_FIELDS = ("image", "imagePullPolicy", "command", "args", "env", "resources", "volumeMounts")
_POD_FIELDS = ("container", "initContainer", "serviceAccountName", "volumes", "automountServiceAccountToken")
_PLUGINS, _REGISTRY, _CDI = f"{KUBELET_ROOT}/plugins/", f"{KUBELET_ROOT}/plugins_registry/", "/var/run/cdi"
_HEALTH_PORT = 51515


class HostFolder(NamedTuple):
    name: str
    path: str
    type: str


class Preset(NamedTuple):
    """What KMM adds to the pods of one section."""

    field: str
    # Of the container, and so of the operand.
    name: str
    folders: tuple[HostFolder, ...]
    env: tuple[Json, ...] = ()
    liveness_probe: Json | None = None
    host_network: bool = False


_DEVICE_PLUGIN = Preset(
    "devicePlugin",
    "device-plugin",
    (HostFolder("kubelet-device-plugins", f"{KUBELET_ROOT}/device-plugins", "Directory"),),
)
_DRA = Preset(
    "dra",
    "dra",
    (
        HostFolder("kubelet-plugins", _PLUGINS, "DirectoryOrCreate"),
        HostFolder("kubelet-plugins-registry", _REGISTRY, "Directory"),
        HostFolder("cdi", _CDI, "DirectoryOrCreate"),
    ),
    env=(
        {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
        {"name": "CDI_ROOT", "value": _CDI},
        {"name": "KUBELET_REGISTRAR_DIRECTORY_PATH", "value": _REGISTRY},
        {"name": "KUBELET_PLUGINS_DIRECTORY_PATH", "value": _PLUGINS},
        {"name": "HEALTHCHECK_PORT", "value": str(_HEALTH_PORT)},
    ),
    liveness_probe={
        "grpc": {"port": _HEALTH_PORT, "service": "liveness"},
        "initialDelaySeconds": 30,
        "periodSeconds": 10,
        "timeoutSeconds": 5,
        "failureThreshold": 3,
    },
    host_network=True,
)


def _last_of_each(key: str, *lists: Sequence[Json] | None) -> list[Json]:
    """Joins the lists, and keeps the last entry for each key. Server-side apply refuses a list that has one twice."""
    return list({entry[key]: entry for entries in lists for entry in entries or ()}.values())


def _container(source: Source, given: Json, name: str, path: str) -> Json:
    if not given.get("image"):
        raise source.refusal(f"{path}.image is needed")
    source.lose_all_but(_CONTAINER_FIELDS, given, path)
    fields = {field: given.get(field) for field in _CONTAINER_FIELDS}
    fields["env"] = _last_of_each("name", fields["env"])
    return {"name": name, **present(**fields), "securityContext": {"privileged": True}}


def _operand(source: Source, preset: Preset) -> Json:
    section, path = source.spec[preset.field], f"spec.{preset.field}"
    mounts = [{"name": each.name, "mountPath": each.path} for each in preset.folders]
    volumes = [{"name": each.name, "hostPath": {"path": each.path, "type": each.type}} for each in preset.folders]
    main = _container(source, section.get("container") or {}, preset.name, f"{path}.container")
    main |= present(
        env=_last_of_each("name", preset.env, main.get("env")),
        volumeMounts=_last_of_each("mountPath", mounts, main.get("volumeMounts")),
        livenessProbe=preset.liveness_probe,
    )
    init = section.get("initContainer")
    pod = present(
        priorityClassName="system-node-critical",
        hostNetwork=preset.host_network,
        serviceAccountName=section.get("serviceAccountName"),
        initContainers=init and [_container(source, init, f"{preset.name}-init", f"{path}.initContainer")],
        containers=[main],
        volumes=_last_of_each("name", volumes, section.get("volumes")),
    )
    if (mounts_token := section.get("automountServiceAccountToken")) is not None:
        pod["automountServiceAccountToken"] = mounts_token
    return {"template": {"spec": pod}}


def _device_plugin(source: Source, resources: Sequence[str]) -> Json:
    source.lose_all_but(_POD_FIELDS, source.spec["devicePlugin"], "spec.devicePlugin")
    if not resources:
        source.say(
            "fill in spec.operands[0].resources, or import with --resource: a Module does not say which extended "
            "resources its plugin offers, and without them the pods that use its devices are not drained"
        )
    return {"name": _DEVICE_PLUGIN.name, **present(resources=list(resources)), **_operand(source, _DEVICE_PLUGIN)}


def _dra(source: Source) -> Json:
    section = source.spec["dra"]
    if not section.get("driverName"):
        raise source.refusal("spec.dra.driverName is needed")
    source.lose_all_but((*_POD_FIELDS, "driverName", "deviceClasses"), section, "spec.dra")
    if classes := ", ".join(each["name"] for each in section.get("deviceClasses") or ()):
        source.lose("spec.dra.deviceClasses", f"KMM deletes them with the Module, so create them yourself: {classes}")
    return {"name": _DRA.name, "draDriver": section["driverName"], **_operand(source, _DRA)}


def operands_of(source: Source, resources: Sequence[str]) -> list[Json]:
    """The operands for the Module's devicePlugin and dra. `resources` are those that its device plugin offers."""
    operands = [_device_plugin(source, resources)] if source.spec.get("devicePlugin") else []
    return [*operands, _dra(source)] if source.spec.get("dra") else operands
