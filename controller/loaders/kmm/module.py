"""From a policy's kernelModule to KMM's Module."""

from collections.abc import Sequence

from api import Json, kinds
from api.v1alpha1.kernel_module import KernelMapping, KernelModule
from controller.drivers.resolve import trimmed
from controller.loaders.kmm.spelling import in_every_spelling
from controller.objects.context import PlanContext, memoized
from controller.objects.manifests import EVERY_TAINT

REMOVE = "inTreeModulesToRemove"


def present(**fields: object) -> Json:
    """The fields that are not empty."""
    return {name: value for name, value in fields.items() if value}


def _mapping(context: PlanContext, spec: KernelModule, mapping: KernelMapping) -> Json:
    # KMM's CRD requires the key; empty means the fallback image.
    result = {**mapping.dump(), "containerImage": mapping.container_image}
    if mapping.in_tree_modules_to_remove is not None:
        result[REMOVE] = spec.removal_order(mapping)
    else:
        result.pop(REMOVE, None)
    if context.push_secret:
        # KMM would hand the secret that pushes to every node.
        return {key: value for key, value in result.items() if key not in ("build", "sign")}
    if mapping.build:
        # A build may need the headers and architecture of the nodes that it is for.
        result["build"]["selector"] = context.build_node_selector or context.policy.spec.selector
    return result


@memoized
def module_loader(
    context: PlanContext, spec: KernelModule, version: str, uncovered: Sequence[tuple[str, str]] = ()
) -> Json:
    """The Module's moduleLoader section.

    `uncovered` has a kernel and an image for nodes that hold our driver and no longer have a mapping. Each gets one, or
    KMM would unload them.
    """
    modprobe = present(
        moduleName=spec.module_name,
        dirName="/opt",
        parameters=spec.parameters,
        firmwarePath=spec.firmware_path,
        modulesLoadingOrder=spec.modules_loading_order,
    )
    mappings = [_mapping(context, spec, mapping) for mapping in spec.mappings]
    container = present(
        version=version,
        containerImage=spec.kernel_mappings and spec.image,
        imagePullPolicy=spec.image_pull_policy,
        inTreeModulesToRemove=spec.removal_order(),
        registryTLS=spec.tls.dump(),
        modprobe=modprobe,
        kernelMappings=mappings + [{"literal": trimmed(k), "containerImage": image} for k, image in sorted(uncovered)],
    )
    return {"container": container, "serviceAccountName": context.loader_account}


@memoized
def module(context: PlanContext, sections: Json) -> Json:
    """The policy's Module. It tolerates every taint, since KMM unloads the driver and stops the plugin on any other."""
    names, secret = context.names, context.policy.spec.pull_secret
    mode = "dra" if "dra" in sections else "dp"
    spec = {
        "selector": {names.kmm: "true"}
        if "moduleLoader" in sections
        else {names.plugin: mode, names.delegated: "true"},
        "tolerations": EVERY_TAINT,
        **present(imageRepoSecret=secret and secret.dump()),
        # KMM never looks again for an image that it has set out to build, unless this changes.
        **present(imageRebuildTriggerGeneration=int(bool(context.push_secret))),
        **sections,
    }
    return context.make(kinds.MODULE, context.names.module, spec=spec)


def container_of(live: Json | None) -> Json:
    container: Json = (live or {}).get("spec", {}).get("moduleLoader", {}).get("container", {})
    return container


def removal_lists(container: Json) -> list[list[str]]:
    """The container's own list, and those of its mappings."""
    return [each[REMOVE] for each in (container, *container.get("kernelMappings", ())) if each.get(REMOVE)]


def with_every_spelling(loader: Json) -> Json:
    def spelled(holder: Json) -> Json:
        return holder | ({REMOVE: in_every_spelling(holder[REMOVE])} if REMOVE in holder else {})

    container = spelled(loader["container"])
    return loader | {"container": container | {"kernelMappings": list(map(spelled, container["kernelMappings"]))}}
