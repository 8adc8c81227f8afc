"""Keeps the wording of a version that nodes already run, where someone else wrote it.

KMM reloads every node of a version at once if the Module so much as words their driver differently. So our wording
waits for the next version.
"""

from collections.abc import Iterable

import orjson

from api import Json
from api.v1alpha1.kernel_module import canonical
from controller.drivers.resolve import find_mapping
from controller.drivers.revision import Revision
from controller.loaders.kmm.module import REMOVE, present
from controller.loaders.kmm.reading import Entry


def _is_of(revision: Revision, entry: Entry) -> bool:
    """Whether KMM's entry has the revision's driver. If not, someone has edited the Module, and that is repaired."""
    if not (driver := revision.driver(entry.kernel)):
        return False
    ours = driver.image, driver.module, driver.order, driver.parameters, driver.firmware
    theirs = entry.image, entry.module, entry.order, entry.parameters, entry.absolute_firmware
    return ours == theirs and set(map(canonical, driver.remove)) == set(map(canonical, (entry.module, *entry.remove)))


def worded_as_running(loader: Json, revision: Revision, entries: Iterable[Entry]) -> Json:
    """The revision's moduleLoader section, reworded to match the `entries` that nodes on its version have."""
    running = {entry.kernel: entry for entry in sorted(set(entries), key=repr) if _is_of(revision, entry)}
    if not running:
        return loader
    container, example = dict(loader["container"]), next(iter(running.values()))
    if example.has_no_pull_policy and container["imagePullPolicy"] == "IfNotPresent":
        del container["imagePullPolicy"]
    if example.modprobe and (modprobe := present(**orjson.loads(example.modprobe))) != container["modprobe"]:
        container["modprobe"] = modprobe
    return loader | {"container": _with_running_removal_lists(container, revision, running.values())}


def _with_running_removal_lists(container: Json, revision: Revision, entries: Iterable[Entry]) -> Json:
    """The container, with a mapping of its own for each kernel whose nodes run with another inTreeModulesToRemove."""
    assert revision.spec
    mappings, default, pinned = container["kernelMappings"], container[REMOVE], []
    for entry in entries:
        mapping = mappings[revision.spec.mappings.index(find_mapping(revision.spec, entry.kernel))]  # type: ignore[arg-type]
        if mapping.get(REMOVE, default) != list(entry.remove):
            rest = {key: value for key, value in mapping.items() if key not in ("regexp", REMOVE)}
            pinned.append(rest | {"literal": entry.kernel} | present(**{REMOVE: list(entry.remove)}))
    if not pinned:
        return container
    # A mapping cannot say "none" over the container's list, so that moves into the other mappings.
    rest = {key: value for key, value in container.items() if key != REMOVE}
    return rest | {"kernelMappings": pinned + [{REMOVE: default} | mapping for mapping in mappings]}
