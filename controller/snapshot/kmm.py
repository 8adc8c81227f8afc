"""All reading of KMM's internal objects: NodeModulesConfig and ModuleImagesConfig."""

from sys import intern
from typing import NamedTuple

from api import Json, labels

FINALIZER = labels.KMM_PREFIX + "module-finalizer"
EXISTS = "Exists"


class Entry(NamedTuple):
    """A module as KMM wants it on a node (spec), or last loaded it there (status)."""

    version: str
    kernel: str
    image: str
    module: str
    remove: tuple[str, ...]
    order: tuple[str, ...]
    parameters: tuple[str, ...]
    firmware: str


class NodeModule(NamedTuple):
    wanted: Entry | None = None
    loaded: Entry | None = None
    boot: str = ""


NodeModules = dict[tuple[str, str], NodeModule]


def _entry(item: Json) -> Entry:
    config = item.get("config", {})
    modprobe = config.get("modprobe", {})
    return Entry(
        intern(item.get("version", "")),
        intern(config.get("kernelVersion", "")),
        intern(config.get("containerImage", "")),
        intern(modprobe.get("moduleName", "")),
        tuple(map(intern, config.get("inTreeModulesToRemove") or ())),
        tuple(map(intern, modprobe.get("modulesLoadingOrder") or ())),
        tuple(map(intern, modprobe.get("parameters") or ())),
        intern(modprobe.get("firmwarePath", "")),
    )


def trim_node_modules(obj: Json) -> NodeModules:
    modules: NodeModules = {}
    for item in obj.get("spec", {}).get("modules") or ():
        modules[intern(item["namespace"]), intern(item["name"])] = NodeModule(_entry(item))
    for item in obj.get("status", {}).get("modules") or ():
        key, loaded = (intern(item["namespace"]), intern(item["name"])), _entry(item)
        wanted = modules.get(key, NodeModule()).wanted
        modules[key] = NodeModule(wanted, wanted if wanted == loaded else loaded, intern(item.get("bootId", "")))
    return modules


def trim_image_states(obj: Json) -> dict[str, str]:
    return {item["image"]: item["status"] for item in obj.get("status", {}).get("imagesStates") or ()}


def supports_dra(module_crd: Json) -> bool:
    return any(
        "dra" in version["schema"]["openAPIV3Schema"]["properties"]["spec"].get("properties", {})
        for version in module_crd["spec"]["versions"]
        if version["name"] == "v1beta1"
    )
