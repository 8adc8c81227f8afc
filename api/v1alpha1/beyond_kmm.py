"""The settings that KMM cannot express. With one, loader: Auto means the DaemonSets and loader: KMM is refused."""

from collections.abc import Callable
from typing import Any, NamedTuple

import re2

from api.v1alpha1.base import Rule, is_set

# The kernel takes the byte 0xA0 for a space too, and UTF-8 has it in many letters.
_SPLITS = "[^!-~]"


class Setting(NamedTuple):
    field: str
    # Each completes a sentence about the field: "it cannot ...", and "KMM ...".
    use: str
    why: str
    # Whether a spec that has a kernelModule uses it, in CEL and in Python.
    cel: str
    is_in: Callable[[Any], object]

    @property
    def refusal(self) -> Rule:
        return Rule(
            self.field,
            f"cannot {self.use} when kernelModule.loader is KMM, which {self.why}",
            f"!has(self.kernelModule) || self.kernelModule.loader != 'KMM' || !({self.cel})",
            lambda s: not s.kernel_module or s.kernel_module.loader != "KMM" or not self.is_in(s),
        )


SETTINGS = (
    Setting("dependsOn", "be set", "loads in no order at boot", is_set("self.dependsOn"), lambda s: s.depends_on),
    Setting(
        "kernelModule.source",
        "be Host",
        "loads only from an image",
        "has(self.kernelModule.source) && self.kernelModule.source == 'Host'",
        lambda s: s.kernel_module.from_host,
    ),
    Setting(
        "kernelModule.kernelMappings",
        "have dkms",
        "compiles nothing on a node",
        "has(self.kernelModule.kernelMappings) && self.kernelModule.kernelMappings.exists(m, has(m.dkms))",
        lambda s: any(mapping.dkms for mapping in s.kernel_module.kernel_mappings),
    ),
    Setting(
        "kernelModule.modules",
        "be set",
        "loads one module with parameters, and only what that needs",
        is_set("self.kernelModule.modules"),
        lambda s: s.kernel_module.modules,
    ),
    Setting(
        "kernelModule.parameters",
        "hold white space or non-ASCII text",
        "leaves quoting to modprobe, so that such a value may be split",
        f"has(self.kernelModule.parameters) && self.kernelModule.parameters.exists(p, p.matches('{_SPLITS}'))",
        lambda s: any(re2.search(_SPLITS, parameter) for parameter in s.kernel_module.parameters),
    ),
    Setting(
        "kernelModule.blacklist",
        "be set",
        "writes nothing to a node's modprobe.d",
        is_set("self.kernelModule.blacklist"),
        lambda s: s.kernel_module.blacklist,
    ),
    Setting(
        "kernelModule.hostNetwork",
        "be true",
        "loads from a pod with a network of its own",
        "has(self.kernelModule.hostNetwork) && self.kernelModule.hostNetwork",
        lambda s: s.kernel_module.host_network,
    ),
    Setting(
        "kernelModule.loadAtBoot",
        "be true",
        "loads only once the kubelet has started",
        "has(self.kernelModule.loadAtBoot) && self.kernelModule.loadAtBoot",
        lambda s: s.kernel_module.load_at_boot,
    ),
)
