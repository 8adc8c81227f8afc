"""What is kept of every Module in the cluster, whoever made it."""

from functools import lru_cache
from typing import NamedTuple

import re2

from api import Json, kinds, labels
from api.v1alpha1.base import compile_re2
from api.v1alpha1.kernel_module import canonical
from controller.drivers.resolve import trimmed
from controller.loaders.kmm.module import container_of
from controller.snapshot.clock import first_seen
from controller.snapshot.node import Node

# Under a name of its own, since the Modules of the operator's namespace are also watched whole.
ANY_MODULE = kinds.MODULE._replace(name="AnyModule")


class Module(NamedTuple):
    namespace: str
    name: str
    uid: str
    selector: dict[str, str]
    tolerations: list[Json]
    # The kernel modules that it names.
    loads: frozenset[str]
    # Of each mapping, the literal and the regexp.
    kernels: tuple[tuple[str, str], ...]
    runs_a_plugin: bool
    # The kind and name of what would undo a change to it.
    controller: str
    # Our annotations, one for each policy that is taking it over.
    marks: frozenset[str]
    # When this process first saw its present spec and marks.
    changed: float

    @property
    def key(self) -> tuple[str, str]:
        return self.namespace, self.name

    @property
    def own_selector(self) -> dict[str, str]:
        """The selector as it was before any policy narrowed it."""
        return {label: value for label, value in self.selector.items() if label not in self.marks}

    @property
    def tolerates_our_taint(self) -> bool:
        return any(
            each.get("key", "") in ("", labels.UPGRADING_TAINT)
            and each.get("effect", "") in ("", "NoSchedule")
            and not each.get("value")
            for each in self.tolerations
        )

    def is_selected_on_by(self, other: "Module") -> bool:
        """Whether the other Module selects on this one's ready label."""
        prefix = f"{labels.KMM_PREFIX}{self.namespace}.{self.name}"
        return not other.selector.keys().isdisjoint((f"{prefix}.ready", f"{prefix}.version.ready"))

    def would_load_on(self, node: Node) -> bool:
        return self.selector.items() <= node.labels.items() and _covers(self.kernels, trimmed(node.kernel))


@lru_cache(maxsize=256)
def _covers(mappings: tuple[tuple[str, str], ...], kernel: str) -> bool:
    try:
        return any(literal == kernel or (regexp and compile_re2(regexp).search(kernel)) for literal, regexp in mappings)
    except re2.error:
        # Nor can KMM match it.
        return False


def runs_a_plugin(module: Json) -> bool:
    return any(module.get("spec", {}).get(section) for section in ("devicePlugin", "dra"))


def controller_of(module: Json) -> str:
    owners = module["metadata"].get("ownerReferences", ())
    return next((f"{owner['kind']} {owner['name']}" for owner in owners if owner.get("controller")), "")


def kernel_modules_of(module: Json) -> frozenset[str]:
    modprobe = container_of(module).get("modprobe", {})
    raw = (word for word in (modprobe.get("rawArgs") or {}).get("load") or () if not word.startswith("-"))
    names = modprobe.get("moduleName", ""), *(modprobe.get("modulesLoadingOrder") or ()), *raw
    return frozenset(map(canonical, filter(None, names)))


def trim_module(obj: Json) -> Module:
    metadata, spec = obj["metadata"], obj.get("spec", {})
    annotations = metadata.get("annotations", {})
    marks = frozenset(key for key in annotations if key.startswith(labels.PREFIX) and key.endswith(labels.OLD_SUFFIX))
    mappings = container_of(obj).get("kernelMappings") or ()
    return Module(
        metadata["namespace"],
        metadata["name"],
        metadata["uid"],
        spec.get("selector") or {},
        spec.get("tolerations") or [],
        kernel_modules_of(obj),
        tuple((each.get("literal", ""), each.get("regexp", "")) for each in mappings),
        runs_a_plugin(obj),
        controller_of(obj),
        marks,
        first_seen(metadata["uid"], metadata.get("generation"), marks),
    )
