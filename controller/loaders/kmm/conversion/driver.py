"""A Module's moduleLoader, as a policy's kernelModule."""

import re

from api import Json
from api.v1alpha1.kernel_module import canonical
from controller.loaders.kmm.conversion.modprobe import plain_modprobe
from controller.loaders.kmm.conversion.source import Source
from controller.loaders.kmm.importing import kernel_module_of
from controller.loaders.kmm.module import present

_MODULE_VARIABLE = re.compile(r"\$\{(MOD_NAME(?:SPACE)?)\}|\$(MOD_NAME(?:SPACE)?)\b")


def _keep_image_names(source: Source, driver: Json) -> None:
    """Fills in MOD_NAME and MOD_NAMESPACE, where the policy's Module would make them name other images."""
    was = {"MOD_NAME": source.name, "MOD_NAMESPACE": source.namespace}
    will_be = {"MOD_NAME": source.names.module, "MOD_NAMESPACE": source.names.namespace}
    changed: set[str] = set()

    def as_it_was(found: re.Match[str]) -> str:
        variable = found[1] or found[2]
        if was[variable] == will_be[variable]:
            return found[0]
        changed.add(variable)
        return was[variable] or found[0]

    def written_out(text: str) -> str:
        return _MODULE_VARIABLE.sub(lambda found: was[found[1] or found[2]] or found[0], text)

    for holder, field in ((driver, "image"), *((each, "containerImage") for each in driver["kernelMappings"])):
        if field in holder:
            holder[field] = _MODULE_VARIABLE.sub(as_it_was, holder[field])
    for sign in (each["sign"] for each in driver["kernelMappings"] if "sign" in each):
        # A policy has no such variables there.
        if "unsignedImage" in sign:
            sign["unsignedImage"] = written_out(sign["unsignedImage"])
        sign["filesToSign"] = list(map(written_out, sign.get("filesToSign", ())))
    for variable in sorted(changed):
        if was[variable]:
            source.say(f"{variable} is written out as {was[variable]}, so that the images keep their names")
        else:
            source.say(f"{variable} becomes {will_be[variable]}; write it out if the Module ran in another namespace")


def _from_host(source: Source, driver: Json) -> Json:
    source.say("rawArgs with no -d load the node's own modules under KMM 2, so the policy has source: Host")
    source.lose("spec.moduleLoader.container.kernelMappings", "source: Host has no image, and covers every kernel")
    if "firmwarePath" in driver:
        source.lose("spec.moduleLoader.container.modprobe.firmwarePath", "source: Host has no image")
    kept = ("moduleName", "parameters", "inTreeModulesToRemove", "version")
    further = [{"name": name} for name in reversed(driver.get("modulesLoadingOrder", [])[1:])]
    return {"source": "Host", **{name: driver[name] for name in kept if name in driver}, **present(modules=further)}


def _removes_its_namesake(driver: Json) -> bool:
    shared = driver.get("inTreeModulesToRemove", ())
    lists = [mapping.get("inTreeModulesToRemove", shared) for mapping in driver["kernelMappings"]]
    return all(canonical(driver["moduleName"]) in map(canonical, names) for names in lists)


def _build_selector(container: Json) -> Json:
    """The one node selector that a policy has for all of its builds. Empty unless the Module's builds agree."""
    shared = container.get("build") or {}
    builds = [shared | (each.get("build") or {}) for each in container.get("kernelMappings", ())]
    first, *others = [build.get("selector") or {} for build in builds if build] or [{}]
    return first if all(each == first for each in others) else {}


def driver_of(source: Source) -> Json:
    loader = source.spec["moduleLoader"]
    source.lose_all_but(("container", "serviceAccountName"), loader, "spec.moduleLoader")
    modprobe, from_host = plain_modprobe(source)
    driver, dropped = kernel_module_of(source.container | {"modprobe": modprobe})
    build_on = _build_selector(source.container)
    driver |= present(buildNodeSelector=build_on)
    for path in (path for path in dropped if not (build_on and path.endswith(".build.selector"))):
        source.lose(path)
    account = present(serviceAccountName=loader.get("serviceAccountName"))
    if from_host:
        return _from_host(source, driver) | account
    if (firmware := driver.get("firmwarePath")) and firmware != modprobe["firmwarePath"]:
        source.say(f"firmwarePath became {firmware}; if the image has a WORKDIR, put that in front")
    if not _removes_its_namesake(driver):
        source.say(f"a policy always unloads an in-tree {driver['moduleName']} first")
    _keep_image_names(source, driver)
    return driver | account
