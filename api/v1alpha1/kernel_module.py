"""spec.kernelModule."""

from functools import lru_cache
from typing import Annotated, Literal

import re2
from pydantic import AfterValidator, Field

from api.v1alpha1.base import Model, Rule, Text, compile_re2, distinct, is_set, not_defaulted_by_the_server
from api.v1alpha1.common import Labels, LabelValue, OptionalName, Reference
from api.v1alpha1.upgrade import UpgradePolicy

_KERNEL_VARIABLES = "KERNEL_(FULL_VERSION|VERSION|XYZ|X|Y|Z)"
_KERNEL_VARIABLE_NAMES = "KERNEL_FULL_VERSION, KERNEL_VERSION, KERNEL_XYZ, KERNEL_X, KERNEL_Y, KERNEL_Z"
_FROM_HOST = "(has(self.source) && self.source == 'Host')"
_SEGMENT = r"\.?[A-Za-z0-9_+][-A-Za-z0-9_.+]*"
_SIGNED_SEGMENT = rf"(\.?([-A-Za-z0-9_+*?]|\$\{{{_KERNEL_VARIABLES}\}}|\${_KERNEL_VARIABLES}\b))+"


def _image(variables: str, names: str) -> Text:
    return Text(
        512,
        (
            ("^([a-zA-Z0-9$][-a-zA-Z0-9._:/@${}]*)?$", "is not an image reference"),
            (
                rf"^([^${{}}]|\$\{{({variables})\}}|\$({variables})\b)*$",
                f"has an unknown template variable; the known ones are {names}",
            ),
            ("^$|:[^/:@]+$", "must end in a tag or digest; a registry port is not a tag"),
        ),
    )


def _valid_re2(pattern: str) -> str:
    try:
        compile_re2(pattern)
    except re2.error as error:
        raise ValueError(f"is not an RE2 pattern: {error.args[0].decode(errors='replace')}") from None
    if r"\C" in pattern.replace("\\\\", ""):
        raise ValueError(r"has \C, which Go's RE2 lacks")
    return pattern


Image = Annotated[
    str, _image(f"{_KERNEL_VARIABLES}|MOD_NAME(SPACE)?", f"{_KERNEL_VARIABLE_NAMES}, MOD_NAME, MOD_NAMESPACE")
]
ModuleName = Annotated[str, Text(55, (("^[A-Za-z0-9_][-A-Za-z0-9_]*$", "is not a kernel module name"),), cel=False)]
KernelVersion = Annotated[str, Text(128, (("^[0-9][-A-Za-z0-9_.+~]*$", "is not a kernel version"),), cel=False)]
Unit = Annotated[
    str, Text(255, ((r"^[A-Za-z0-9_][-A-Za-z0-9:_.@\\]*$", "is not the name of a systemd unit"),), cel=False)
]
Size = Annotated[
    str, Text(8, (("^[1-9]([0-9]{2,5}M|[0-9]{0,5}G)i$", "must be 100Mi or more, as in 512Mi or 8Gi"),), cel=False)
]
ModuleNames = Annotated[list[ModuleName], Field(max_length=64)]
# The kernel has no escape for a quote, and ends a parameter at a space outside quotes. So a value must be one word as
# it is written, or become one when quotes are put around it.
_BARE, _QUOTABLE = "[!#-~]", r'[^"\x00-\x08\x0a-\x1f\x7f]'
_PARAMETER = (
    f'^[A-Za-z0-9_][-A-Za-z0-9_]*(=(({_BARE}|"{_QUOTABLE}*")*|({_QUOTABLE}|"{_BARE}*")*))?$',
    "must be name or name=value on one line, with double quotes in pairs and spaces all inside or all outside them",
)
Parameter = Annotated[str, Text(1024, (_PARAMETER,))]
SignedFile = Annotated[
    str,
    Text(512, ((f"^/opt(/{_SIGNED_SEGMENT})+$", "must be a plain path under /opt, with known variables"),), cel=False),
]


class RegistryTLS(Model):
    insecure: bool = False
    """Let builds reach the registry over plain HTTP."""
    insecure_skip_tls_verify: bool = Field(False, alias="insecureSkipTLSVerify")
    """Let builds accept any certificate from the registry."""


class BuildArg(Model):
    name: Annotated[str, Text(256, (("^[A-Za-z_][-A-Za-z0-9_.]*$", "is not a build argument name"),), cel=False)]
    """Name of the Dockerfile's ARG."""
    value: Annotated[str, Text(4096)]
    """Its value."""


class Build(Model):
    dockerfile_config_map: Reference
    """ConfigMap whose key "dockerfile" holds the Dockerfile."""
    build_args: Annotated[list[BuildArg], Field(max_length=64)] = []
    """Arguments for the build."""
    secrets: Annotated[list[Reference], Field(max_length=32)] = []
    """Secrets mounted during the build."""
    base_image_registry_tls: RegistryTLS | None = Field(None, alias="baseImageRegistryTLS")
    """TLS settings for the registries of the Dockerfile's base images."""


class Sign(Model):
    key_secret: Reference
    """Secret with the private key."""
    cert_secret: Reference
    """Secret with the certificate."""
    files_to_sign: Annotated[list[SignedFile], Field(min_length=1, max_length=64)]
    """Module files in the image, under /opt."""
    unsigned_image: Annotated[str, _image(_KERNEL_VARIABLES, _KERNEL_VARIABLE_NAMES)] = ""
    """Image to sign, where the mapping has no build."""


class BuildLimits(Model):
    memory: Size = Field("4Gi", json_schema_extra=not_defaulted_by_the_server)
    """The most memory that one build or compile may use. By default 4Gi."""
    storage: Size = Field("50Gi", json_schema_extra=not_defaulted_by_the_server)
    """The most of its node's disk that it may use. By default 50Gi."""
    jobs: Annotated[int, Field(ge=1, le=1024)] = Field(4, json_schema_extra=not_defaulted_by_the_server)
    """How many compilers make runs at once, and how many CPUs they may use. By default 4."""


class Dkms(Model):
    image: Annotated[Image, Field(min_length=1)]
    """Image with dkms, a compiler that fits the nodes' headers, and one driver's source in /usr/src."""


class KernelMapping(Model):
    regexp: Annotated[str, Text(1024), AfterValidator(_valid_re2)] = Field(
        "", json_schema_extra={"x-kubernetes-validations": [{"rule": "''.find(self) == ''"}]}
    )
    """Unanchored RE2 pattern for the node's kernel version."""
    literal: Annotated[str, Text(128)] = ""
    """Exact kernel version, with no trailing "+"."""
    container_image: Image = ""
    """Driver image for these kernels. Defaults to kernelModule.image."""
    in_tree_modules_to_remove: ModuleNames | None = None
    """Overrides kernelModule.inTreeModulesToRemove."""
    registry_tls: RegistryTLS | None = Field(None, alias="registryTLS")
    """Overrides kernelModule.registryTLS."""
    build: Build | None = None
    """Build the image in the cluster if the registry lacks it."""
    sign: Sign | None = None
    """Sign the modules in the cluster if the registry lacks the image."""
    dkms: Dkms | None = None
    """Compile the driver on each node, against its own headers, in place of a driver image."""

    rules = (
        Rule(
            "regexp",
            "set exactly one of regexp and literal",
            f"{is_set('self.regexp')} != {is_set('self.literal')}",
            lambda m: bool(m.regexp) != bool(m.literal),
        ),
        Rule(
            "dkms",
            "cannot be set beside containerImage, build or sign",
            f"!has(self.dkms) || !({is_set('self.containerImage')} || has(self.build) || has(self.sign))",
            lambda m: not m.dkms or not (m.container_image or m.build or m.sign),
        ),
    )


class FurtherModule(Model):
    name: ModuleName
    """The module."""
    parameters: Annotated[list[Annotated[str, Text(1024, (_PARAMETER,), cel=False)]], Field(max_length=64)] = []
    """Its parameters, as name=value."""


class Hook(Model):
    image: Image = ""
    """Image with the command. May hold ${KERNEL_FULL_VERSION}. With none, the command is one of the host's own."""
    command: Annotated[list[Annotated[str, Text(4096)]], Field(max_length=64)] = []
    """The command and its arguments, with no shell. By default the image's own."""

    rules = (
        Rule(
            "command",
            "is needed unless image is set",
            f"{is_set('self.image')} || {is_set('self.command')}",
            lambda hook: hook.image or hook.command,
        ),
    )


def _needs_an_image(field: str, attribute: str) -> Rule:
    return Rule(
        field,
        "cannot be set when source is Host, which uses no image",
        f"!{_FROM_HOST} || !{is_set(f'self.{field}')}",
        lambda k: not k.from_host or not getattr(k, attribute),
    )


@lru_cache(maxsize=64)
def _for_every_kernel(image: str) -> KernelMapping:
    return KernelMapping.model_construct(regexp="^.+$", container_image=image)


class KernelModule(Model):
    module_name: ModuleName = "xe"
    """The module to load."""
    loader: Literal["Auto", "KMM", "DaemonSet"] = "Auto"
    """Who loads it. Auto uses KMM where that is working, and otherwise the operator's DaemonSets."""
    source: Literal["Image", "Host"] = Field("Image", json_schema_extra=not_defaulted_by_the_server)
    """Where the modules come from: a driver image, which is the default, or the node's own /lib/modules."""
    image: Image = ""
    """Driver image for mappings that name none; with no mappings, for every kernel. May hold ${KERNEL_FULL_VERSION}."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    """Pull policy for driver images."""
    kernel_mappings: Annotated[list[KernelMapping], Field(max_length=256)] = []
    """Which image each kernel gets. The first match wins."""
    upcoming_kernels: Annotated[list[KernelVersion], Field(max_length=16)] = []
    """Kernels that nodes will boot later, as uname -r prints them. UpcomingKernelsReady says if each has a driver."""
    in_tree_modules_to_remove: ModuleNames = []
    """Modules to unload first, in this order. moduleName goes first unless this list places it."""
    modules_loading_order: ModuleNames = []
    """A chain of modules that begins with moduleName. The last entry loads first."""
    parameters: Annotated[list[Parameter], Field(max_length=64)] = []
    """Parameters for moduleName, as name=value. Each entry is one parameter, whatever its value holds."""
    modules: Annotated[list[FurtherModule], Field(max_length=64)] = []
    """Further modules of the same driver. They load in this order and before moduleName, each after what it needs."""
    blacklist: ModuleNames = []
    """Modules to unload, and to keep from loading at boot by a file in the node's /etc/modprobe.d."""
    host_network: bool = False
    """Load in the node's network namespace, for a module that binds to its interfaces as it loads."""
    load_at_boot: bool = Field(False, json_schema_extra=not_defaulted_by_the_server)
    """The host loads the last good build itself at each boot, before its network and kubelet start. Needs systemd."""
    post_load: Hook | None = None
    """Runs after each load and in each boot, privileged. The node is ready only once it has succeeded."""
    pre_unload: Hook | None = None
    """Runs after the drain and before each unload, privileged. If it fails the node keeps its driver."""
    host_services: Annotated[list[Unit], Field(max_length=32)] = Field(
        default=[], json_schema_extra=not_defaulted_by_the_server
    )
    """systemd units that hold the module. Those that are active stop for an unload, and start again afterwards."""
    firmware_path: Annotated[
        str, Text(256, ((f"^((/{_SEGMENT})+/?)?$", "must be an absolute path of letters, digits and _ - . +"),))
    ] = ""
    """Folder in the image whose contents the kernel must find as firmware."""
    require_devices: bool | None = None
    """Unset: the old driver's devices must be bound again. True: there must also be at least one. False: no check."""
    skip_tls_verify: bool = Field(False, alias="skipTLSVerify")
    """The same as registryTLS.insecureSkipTLSVerify."""
    registry_tls: RegistryTLS | None = Field(None, alias="registryTLS")
    """TLS settings for builds and signing. Nodes pull with their container runtime's own settings."""
    push_secret: Reference | None = None
    """Credentials with which the operator's Jobs push. With it they build for KMM too, which then only loads."""
    build_node_selector: Labels = Field(default={}, json_schema_extra=not_defaulted_by_the_server)
    """Labels of the nodes on which images are built, and so which are trusted with pushSecret and the signing key."""
    build_limits: BuildLimits | None = None
    """What a build Job, or a node's DKMS compile, may use."""
    service_account_name: OptionalName = ""
    """ServiceAccount of the loading pods. By default the operator makes one, with no rights."""
    version: LabelValue = ""
    """With no upgradePolicy, a node moves only once an admin sets KMM's version label on it to this value."""
    upgrade_policy: UpgradePolicy | None = None
    """How changes are rolled out. Its defaults apply when it is omitted."""

    rules = (
        Rule(
            "image",
            "is required unless there are kernelMappings and each has a containerImage or dkms",
            f"{_FROM_HOST} || {is_set('self.image')} || ({is_set('self.kernelMappings')}"
            f" && self.kernelMappings.all(m, has(m.dkms) || {is_set('m.containerImage')}))",
            lambda k: k.from_host or all(k.image or mapping.container_image or mapping.dkms for mapping in k.mappings),
        ),
        _needs_an_image("image", "image"),
        _needs_an_image("kernelMappings", "kernel_mappings"),
        _needs_an_image("firmwarePath", "firmware_path"),
        Rule(
            "loadAtBoot",
            "cannot be set with strategy OnNextBoot, under which a host must boot without the old driver",
            "!has(self.loadAtBoot) || !self.loadAtBoot || !has(self.upgradePolicy) || !has(self.upgradePolicy.strategy)"
            " || self.upgradePolicy.strategy != 'OnNextBoot'",
            lambda k: not (k.load_at_boot and k.upgrade_policy and k.upgrade_policy.strategy == "OnNextBoot"),
        ),
        Rule(
            "modules",
            "must name each module once, and not moduleName",
            "!has(self.modules) || self.modules.all(a, a.name.replace('-', '_') != self.moduleName.replace('-', '_')"
            " && self.modules.exists_one(b, a.name.replace('-', '_') == b.name.replace('-', '_')))",
            lambda k: distinct([canonical(name) for name in (k.module_name, *(each.name for each in k.modules))]),
        ),
        Rule(
            "modulesLoadingOrder",
            "must have two or more distinct entries and begin with moduleName",
            f"!{is_set('self.modulesLoadingOrder')} || (size(self.modulesLoadingOrder) > 1"
            " && self.modulesLoadingOrder[0] == self.moduleName"
            " && self.modulesLoadingOrder.all(a, self.modulesLoadingOrder.exists_one(b, a == b)))",
            lambda k: (
                not (order := k.modules_loading_order)
                or (len(order) > 1 and order[0] == k.module_name and distinct(order))
            ),
        ),
    )

    @property
    def from_host(self) -> bool:
        return self.source == "Host"

    @property
    def module_names(self) -> list[str]:
        """Every module that the policy asks for by name."""
        return [self.module_name, *self.modules_loading_order, *(each.name for each in self.modules)]

    @property
    def manual(self) -> bool:
        """Whether the admin's labels, and not the operator, decide when a node moves."""
        return bool(self.version) and self.upgrade_policy is None

    @property
    def mappings(self) -> list[KernelMapping]:
        return self.kernel_mappings or [_for_every_kernel(self.image)]

    @property
    def makes_images(self) -> bool:
        return any(mapping.build or mapping.sign for mapping in self.kernel_mappings)

    @property
    def tls(self) -> RegistryTLS:
        tls = self.registry_tls or RegistryTLS.model_validate({})
        return tls.model_copy(update={"insecure_skip_tls_verify": True}) if self.skip_tls_verify else tls

    def removal_order(self, mapping: KernelMapping | None = None) -> list[str]:
        own = mapping.in_tree_modules_to_remove if mapping else None
        listed = list(dict.fromkeys(self.in_tree_modules_to_remove if own is None else own))
        placed = canonical(self.module_name) in map(canonical, listed)
        # The node's own module is the very one that is wanted, so it goes only if it is listed.
        return listed if placed or self.from_host else [self.module_name, *listed]


def canonical(module: str) -> str:
    """The kernel does not tell "-" from "_" in a module's name."""
    return module.replace("-", "_")
