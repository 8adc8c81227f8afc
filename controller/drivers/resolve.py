"""From a kernel version to a driver. Every loader chooses by these rules, so a kernel gets the same image on each."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from api import Json, labels
from api.v1alpha1.base import compile_re2
from api.v1alpha1.kernel_module import KernelMapping, KernelModule, canonical
from controller.snapshot.problem import Problem
from controller.stored import digests

_compile = lru_cache(maxsize=1024)(compile_re2)
_NO_IMAGE = "(host modules)"


@dataclass(frozen=True)
class Driver:
    """What is loaded on the nodes of one kernel."""

    kernel: str
    # Empty for the node's own modules.
    image: str
    module: str
    remove: tuple[str, ...] = ()
    order: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    firmware: str = ""
    # Each name with its parameters.
    modules: tuple[tuple[str, tuple[str, ...]], ...] = ()
    blacklist: tuple[str, ...] = ()
    host_network: bool = False
    # These say how the image is got and not what is loaded, so they stay out of the digest.
    pull_policy: str = "IfNotPresent"
    insecure: bool = False
    built: bool = False
    # Nor does this, which says when a load counts.
    require_devices: bool | None = None
    # Nor this, which has the host load it by itself.
    at_boot: bool = False
    # Its image holds source, which each node compiles.
    dkms: bool = False

    @property
    def origin(self) -> str:
        """Its image, as users are shown it."""
        return self.image or _NO_IMAGE

    @property
    def further_settings(self) -> Json:
        """As a spec has them. One that is unset is left out, so that it changes no digest and no pod."""
        settings = {
            "source": "" if self.image else "Host",
            "modules": [{"name": name, "parameters": [*parameters]} for name, parameters in self.modules],
            "blacklist": [*self.blacklist],
            "hostNetwork": self.host_network,
        }
        return {name: value for name, value in settings.items() if value}

    @cached_property
    def digest(self) -> str:
        settings = self.remove, self.order, self.parameters, self.firmware
        further = self.further_settings | ({"dkms": True} if self.dkms else {})
        return digests.driver_digest(self.kernel, self.image, self.module, *settings, further)


def trimmed(kernel: str) -> str:
    return kernel.removesuffix("+")


def find_mapping(spec: KernelModule, kernel: str) -> KernelMapping | None:
    kernel = trimmed(kernel)
    for mapping in spec.mappings:
        if mapping.literal == kernel if mapping.literal else _compile(mapping.regexp).search(kernel):
            return mapping
    return None


def _as_tag(kernel: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "_", kernel)


def expand(template: str, kernel: str, names: labels.Names, *, as_tag: bool = True) -> str:
    version = _as_tag(trimmed(kernel)) if as_tag else trimmed(kernel)
    parts = re.split(r"[.-]", version)
    variables = {
        "KERNEL_FULL_VERSION": version,
        "KERNEL_VERSION": version,
        "KERNEL_XYZ": ".".join(parts[:3]),
        "KERNEL_X": parts[0],
        "KERNEL_Y": parts[1],
        "KERNEL_Z": parts[2],
        "MOD_NAME": names.module,
        "MOD_NAMESPACE": names.namespace,
    }
    return re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda m: variables[m[1] or m[2]], template)


def resolve(spec: KernelModule, kernel: str, names: labels.Names) -> Driver | None:
    """None if no mapping covers the kernel."""
    mapping = find_mapping(spec, kernel)
    if mapping is None or not _is_whole(kernel):
        return None
    tls = mapping.registry_tls or spec.tls
    return Driver(
        kernel=kernel,
        image=expand(mapping.dkms.image if mapping.dkms else mapping.container_image or spec.image, kernel, names),
        module=spec.module_name,
        remove=tuple(spec.removal_order(mapping)),
        order=tuple(spec.modules_loading_order),
        parameters=tuple(spec.parameters),
        firmware=spec.firmware_path,
        modules=tuple((each.name, tuple(each.parameters)) for each in spec.modules),
        blacklist=tuple(sorted(set(map(canonical, spec.blacklist)))),
        host_network=spec.host_network,
        pull_policy=spec.image_pull_policy,
        insecure=tls.insecure or tls.insecure_skip_tls_verify,
        built=bool(mapping.build or mapping.sign),
        require_devices=spec.require_devices,
        at_boot=spec.load_at_boot,
        dkms=mapping.dkms is not None,
    )


def _is_whole(kernel: str) -> bool:
    return len(re.split(r"[.-]", kernel)) >= 3


def takes_no_modules(kernel: str) -> bool:
    """Talos gives no pod the right to load a module."""
    return kernel.endswith("-talos")


def unmapped(kernel: str) -> Problem:
    """Why a kernel gets no driver."""
    if takes_no_modules(kernel):
        return Problem("ModulesDisabled", f"Kernel {kernel} is Talos's, where drivers come only as system extensions.")
    if kernel and not _is_whole(kernel):
        return Problem("NoKernelMapping", f"{kernel} is not a whole kernel release, as uname -r prints it.")
    return Problem("NoKernelMapping", f"No kernel mapping matches {kernel}.")
