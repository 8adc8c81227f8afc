"""The GPU operands' settings. These fields are those of Intel's ClusterPolicy."""

from typing import Annotated, Literal

from pydantic import Field

from api.v1alpha1.base import Model, Rule, Text, distinct, is_set
from api.v1alpha1.common import LogLevel, NamespaceName, ObjectName, OptionalName, PlainImage

DeviceIDs = Annotated[
    list[Annotated[str, Text(6, (("^0x[0-9a-f]{4}$", "must be a PCI device ID such as 0xe20b"),))]],
    Field(max_length=256),
]


class DevicePlugin(Model):
    plugin: PlainImage = ""
    """Image of the device plugin. Defaults to the release's pinned image."""
    levelzero: PlainImage = ""
    """Deprecated by Intel, whose operator ignores it too. Setting it gives a warning Event."""
    allow_ids: DeviceIDs = Field([], alias="allowIDs")
    """Offer only GPUs with these PCI device IDs."""
    deny_ids: DeviceIDs = Field([], alias="denyIDs")
    """Do not offer GPUs with these PCI device IDs."""
    by_path_mode: Literal["single", "all", "none"] | None = None
    """Which /dev/dri/by-path links a container gets."""
    log_level: LogLevel = 0
    """Verbosity, where it exceeds spec.logLevel."""

    rules = (
        Rule(
            "denyIDs",
            "cannot be set together with allowIDs",
            f"!({is_set('self.allowIDs')} && {is_set('self.denyIDs')})",
            lambda dp: not (dp.allow_ids and dp.deny_ids),
        ),
    )


class DRA(Model):
    image: PlainImage = ""
    """Image of the DRA kubelet plugin. Defaults to the release's pinned image."""
    log_level: LogLevel = 0
    """Verbosity, where it exceeds spec.logLevel."""
    manage_binding: bool = False
    """Let the plugin move GPUs between their driver and VFIO as claims need."""
    pod_health_check: bool = True
    """Give the plugin start-up and liveness probes."""


class XPUManager(Model):
    image: PlainImage = ""
    """Image of XPU Manager. Defaults to the release's pinned image."""
    log_level: LogLevel = 0
    """Verbosity, where it exceeds spec.logLevel: 0 error, 1 warn, 2 info, 3 debug."""
    config_map_override: OptionalName = ""
    """ConfigMap in the operator's namespace whose key config.yaml replaces the collector's configuration."""
    monitoring_resource: Literal["i915_monitoring", "xe_monitoring", "monitoring"] = "monitoring"
    """The gpu.intel.com resource through which it sees the GPUs, with the device plugin."""


class Health(Model):
    check_interval_seconds: Annotated[int, Field(ge=1, le=3600)] = 5
    """How often XPU Manager collects."""
    core_temperature_threshold: Annotated[int, Field(ge=1, le=130)] = 100
    """Core temperature, in degrees Celsius, at which a GPU is critical."""
    memory_temperature_threshold: Annotated[int, Field(ge=1, le=130)] = 100
    """Memory temperature, in degrees Celsius, at which a GPU is critical."""


class LocalQueue(Model):
    name: ObjectName
    """Name of the LocalQueue."""
    namespace: NamespaceName
    """Its namespace, which must exist."""


class ClusterQueue(Model):
    name: ObjectName
    """Name of the ClusterQueue."""
    local_queues: Annotated[list[LocalQueue], Field(max_length=256)]
    """LocalQueues that feed it."""


class Kueue(Model):
    equal_resources: Annotated[list[ClusterQueue], Field(max_length=64)]
    """ClusterQueues that share the GPU nodes' GPUs, CPU and memory equally."""

    rules = (
        Rule(
            "equalResources",
            "names must be distinct",
            "self.equalResources.all(a, self.equalResources.exists_one(b, a.name == b.name))",
            lambda k: distinct([queue.name for queue in k.equal_resources]),
        ),
    )
