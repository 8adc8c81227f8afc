"""From a kernel version to a driver. Every loader chooses by these rules, so a kernel gets the same image on each."""

import re
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from api import Json, labels
from api.v1alpha1.base import compile_re2
from api.v1alpha1.kernel_module import Hook, KernelMapping, KernelModule, canonical
from controller.snapshot.mirror import at, template_images
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.lineup import Entry

_compile = lru_cache(maxsize=1024)(compile_re2)
_NO_IMAGE = "(host modules)"


class Command(NamedTuple):
    """A hook's image and command, with the variables of one kernel filled in."""

    # Empty for a command of the host's own.
    image: str
    command: tuple[str, ...]

    def dump(self) -> Json:
        return {"image": self.image, "command": [*self.command]}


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
    post_load: Command | None = None
    pre_unload: Command | None = None
    host_services: tuple[str, ...] = ()
    # Those with role: Driver, each with its images for this kernel.
    operands: tuple[Entry, ...] = field(default=(), hash=False)

    @property
    def origin(self) -> str:
        """The driver's image, as users are shown it."""
        return self.image or _NO_IMAGE

    @property
    def further_settings(self) -> Json:
        """The settings that were added after the first release, under their names in a spec.

        One that is unset is left out, so that it changes no digest and no pod.
        """
        settings = {
            "source": "" if self.image else "Host",
            "modules": [{"name": name, "parameters": [*parameters]} for name, parameters in self.modules],
            "blacklist": [*self.blacklist],
            "hostNetwork": self.host_network,
            "postLoad": self.post_load and self.post_load.dump(),
            "preUnload": self.pre_unload and self.pre_unload.dump(),
            "hostServices": [*self.host_services],
        }
        return {name: value for name, value in settings.items() if value}

    @cached_property
    def digest(self) -> str:
        settings = self.remove, self.order, self.parameters, self.firmware
        further = self.further_settings | ({"dkms": True} if self.dkms else {})
        further |= {"operands": sorted(each.version for each in self.operands)} if self.operands else {}
        return digests.driver_digest(self.kernel, self.image, self.module, *settings, further)

    def with_the_set_up_of(self, other: "Driver") -> "Driver":
        """This driver with the other's hooks, services and Driver operands, none of which a loader's objects show."""
        return replace(
            self,
            post_load=other.post_load,
            pre_unload=other.pre_unload,
            host_services=other.host_services,
            operands=other.operands,
        )


def trimmed(kernel: str) -> str:
    """The kernel release with no trailing plus, as KMM matches it."""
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
    """The template with KMM's variables, such as ${KERNEL_FULL_VERSION}, filled in."""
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
    return re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda m: variables.get(m[1] or m[2], m[0]), template)


def resolve(spec: KernelModule, kernel: str, names: labels.Names) -> Driver | None:
    """The driver that a kernelModule gives that kernel. None if no mapping covers it."""
    mapping = find_mapping(spec, kernel)
    if mapping is None or not is_whole(kernel):
        return None
    if (mapping.build or mapping.sign or mapping.dkms) and not is_plain(kernel):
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
        post_load=_command(spec.post_load, kernel, names),
        pre_unload=_command(spec.pre_unload, kernel, names),
        host_services=tuple(sorted(set(spec.host_services))),
    )


def _command(hook: Hook | None, kernel: str, names: labels.Names) -> Command | None:
    return Command(expand(hook.image, kernel, names), tuple(hook.command)) if hook else None


def for_kernel(entry: Entry, kernel: str, names: labels.Names) -> Entry:
    template = deepcopy(entry.template)
    for holder, key in template_images({"operands": {"template": template}}):
        holder[key] = expand(holder[key], kernel, names)
    return entry._replace(template=template)


def _main_image(template: Json) -> str:
    return str(next(at(template, "spec", "containers"), {}).get("image", ""))


def name_of_container(template: Json) -> str:
    """What a driver that loads by itself is called, in place of a module's name: its image, less the tag."""
    return re.sub(r"(:[^/:@]+)?(@.*)?$", "", _main_image(template), count=1)


def resolve_whole(
    spec: KernelModule | None, entries: Iterable[Entry], kernel: str, names: labels.Names
) -> Driver | None:
    """The driver for that kernel, with its Driver operands. With no kernelModule, those are the whole driver."""
    entries = list(entries)
    if not is_whole(kernel):
        return None
    operands = tuple(for_kernel(each, kernel, names) for each in entries)
    if spec:
        driver = resolve(spec, kernel, names)
        return replace(driver, operands=operands) if driver and operands else driver
    if not operands:
        return None
    return Driver(kernel, _main_image(operands[0].template), name_of_container(entries[0].template), operands=operands)


def is_whole(kernel: str) -> bool:
    """Whether the text has the three parts of a kernel release."""
    return len(re.split(r"[.-]", kernel)) >= 3


def is_plain(kernel: str) -> bool:
    """Whether the kernel release is safe to hand to make and to a Dockerfile's shell. A node may report any text."""
    return re.fullmatch(r"[0-9][-A-Za-z0-9_.+~]{0,63}", kernel) is not None


def takes_no_modules(kernel: str) -> bool:
    """Whether no pod can load a module into that kernel, as on Talos."""
    return kernel.endswith("-talos")


def unmapped(kernel: str) -> Problem:
    """Why a kernel gets no driver."""
    if takes_no_modules(kernel):
        return Problem("ModulesDisabled", f"Kernel {kernel} is Talos's, where drivers come only as system extensions.")
    if kernel and not is_whole(kernel):
        return Problem("NoKernelMapping", f"{kernel} is not a whole kernel release, as uname -r prints it.")
    if kernel and not is_plain(kernel):
        return Problem("NoKernelMapping", f"{kernel[:80]!a} is not a kernel release for which anything is built.")
    return Problem("NoKernelMapping", f"No kernel mapping matches {kernel}.")
