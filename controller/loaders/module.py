"""From a policy's kernelModule to KMM's Module, and back."""

from collections.abc import Iterable

from api import Json, kinds
from api.v1alpha1.kernel_module import KernelMapping, KernelModule
from controller.drivers.resolve import trimmed
from controller.objects.manifests import EVERY_TAINT, Builder


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _mapping(spec: KernelModule, mapping: KernelMapping, build_on: dict[str, str]) -> Json:
    # KMM's CRD requires the key; empty means the fallback image.
    result = {**mapping.dump(), "containerImage": mapping.container_image}
    if mapping.in_tree_modules_to_remove is not None:
        result["inTreeModulesToRemove"] = spec.removal_order(mapping)
    else:
        result.pop("inTreeModulesToRemove", None)
    if mapping.build:
        # A build may need the headers and architecture of the nodes that it is for.
        result["build"]["selector"] = build_on
    return result


def module_loader(
    builder: Builder, spec: KernelModule, version: str, uncovered: Iterable[tuple[str, str]] = ()
) -> Json:
    """`uncovered` is (kernel, image) for nodes that hold our driver and have no mapping, which KMM would unload."""
    modprobe = _present(
        moduleName=spec.module_name,
        dirName="/opt",
        parameters=spec.parameters,
        firmwarePath=spec.firmware_path,
        modulesLoadingOrder=spec.modules_loading_order,
    )
    mappings = [_mapping(spec, mapping, builder.policy.spec.selector) for mapping in spec.mappings]
    container = _present(
        version=version,
        containerImage=spec.kernel_mappings and spec.image,
        imagePullPolicy=spec.image_pull_policy,
        inTreeModulesToRemove=spec.removal_order(),
        registryTLS=spec.tls.dump(),
        modprobe=modprobe,
        kernelMappings=mappings + [{"literal": trimmed(k), "containerImage": image} for k, image in sorted(uncovered)],
    )
    return {"container": container, "serviceAccountName": builder.loader_account}


def module(builder: Builder, sections: Json) -> Json:
    """With a driver it tolerates every taint, since KMM unloads on any that it does not."""
    names, secret, mode = builder.names, builder.policy.spec.pull_secret, builder.policy.spec.resource_registration
    spec = {
        "selector": {names.kmm: "true"} if "moduleLoader" in sections else {names.plugin: mode or ""},
        "tolerations": EVERY_TAINT if "moduleLoader" in sections else builder.tolerations,
        **_present(imageRepoSecret=secret and secret.dump()),
        **sections,
    }
    return builder.make(kinds.MODULE, builder.names.module, spec=spec)


def container_of(live: Json | None) -> Json:
    container: Json = (live or {}).get("spec", {}).get("moduleLoader", {}).get("container", {})
    return container


def _carry(source: Json, fields: str, path: str, dropped: list[str]) -> Json:
    dropped += [f"{path}.{name}" for name, value in source.items() if value and name not in fields.split()]
    return {name: source[name] for name in fields.split() if source.get(name)}


def _in_tree(source: Json) -> Json:
    single = source.pop("inTreeModuleToRemove", "")
    return {**source, "inTreeModulesToRemove": source.get("inTreeModulesToRemove") or ([single] if single else None)}


def _combined(parent: Json, own: Json, lists: tuple[str, ...]) -> Json:
    """KMM lays a mapping's build or sign over the container's; a policy has only the mapping's."""
    return {**parent, **_present(**own), **{name: (parent.get(name) or []) + (own.get(name) or []) for name in lists}}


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
    return {
        **result,
        **_present(image=carried.pop("containerImage", "")),
        **carried,
        "kernelMappings": mappings,
    }, dropped
