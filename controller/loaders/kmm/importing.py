"""From KMM's Module to a policy's kernelModule."""

from api import Json
from controller.loaders.kmm.module import present
from controller.loaders.kmm.spelling import as_written


def _carry(source: Json, fields: str, path: str, dropped: list[str]) -> Json:
    dropped += [f"{path}.{name}" for name, value in source.items() if value and name not in fields.split()]
    return {name: source[name] for name in fields.split() if source.get(name)}


def _in_tree(source: Json) -> Json:
    single = source.pop("inTreeModuleToRemove", "")
    listed = as_written(source.get("inTreeModulesToRemove") or ())
    return {**source, "inTreeModulesToRemove": listed or ([single] if single else None)}


def _combined(parent: Json, own: Json, lists: tuple[str, ...]) -> Json:
    """A mapping's build or sign, laid over the container's as KMM does it. A policy has only the mapping's."""
    return {**parent, **present(**own), **{name: (parent.get(name) or []) + (own.get(name) or []) for name in lists}}


def kernel_module_of(container: Json) -> tuple[Json, list[str]]:
    """A kernelModule for a Module's container, and the paths of the fields that it cannot carry."""
    dropped: list[str] = []
    path, container = "spec.moduleLoader.container", _in_tree(dict(container))
    fields = (
        "version imagePullPolicy inTreeModulesToRemove registryTLS containerImage modprobe kernelMappings build sign"
    )
    carried = _carry(container, fields, path, dropped)
    modprobe = {k: v for k, v in carried.pop("modprobe", {}).items() if (k, v) != ("dirName", "/opt")}
    build, sign, mappings = carried.pop("build", {}), carried.pop("sign", {}), []
    for index, source in enumerate(carried.pop("kernelMappings", ())):
        at = f"{path}.kernelMappings[{index}]"
        fields = "regexp literal containerImage inTreeModulesToRemove registryTLS build sign"
        mapping = _carry(_in_tree(dict(source)), fields, at, dropped)
        if build or "build" in mapping:
            merged = _combined(build, mapping.get("build", {}), ("buildArgs", "secrets"))
            merged["buildArgs"] = list({argument["name"]: argument for argument in merged["buildArgs"]}.values())
            fields = "dockerfileConfigMap buildArgs secrets baseImageRegistryTLS"
            mapping["build"] = _carry(merged, fields, f"{at}.build", dropped)
        if sign or "sign" in mapping:
            merged = _combined(sign, mapping.get("sign", {}), ("filesToSign",))
            mapping["sign"] = _carry(merged, "keySecret certSecret filesToSign unsignedImage", f"{at}.sign", dropped)
        mappings.append(mapping)
    result = _carry(modprobe, "moduleName parameters firmwarePath modulesLoadingOrder", f"{path}.modprobe", dropped)
    if not result.get("firmwarePath", "/").startswith("/"):
        result["firmwarePath"] = "/" + result["firmwarePath"].removeprefix("./")
    return {
        **result,
        **present(image=carried.pop("containerImage", "")),
        **carried,
        "kernelMappings": mappings,
    }, dropped
