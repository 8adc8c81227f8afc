"""Intel's GPU device plugin."""

from api import Json
from controller.objects.manifests import Builder, HostPath, field_env
from controller.operands import images
from controller.operands.access import add_account
from controller.operands.plugin import XPUMD_SOCKETS, Plugin
from controller.snapshot.pod import DEVICE_PLUGIN

_KUBELET_SOCKETS = "/var/lib/kubelet/device-plugins"


def plugin(builder: Builder) -> Plugin:
    spec, dp = builder.policy.spec, builder.policy.spec.dp
    options = {
        "v": max(spec.log_level, dp.log_level, 0),
        "bypath": dp.by_path_mode,
        "allow-ids": ",".join(dp.allow_ids),
        "deny-ids": ",".join(dp.deny_ids),
    }
    monitoring = ["-enable-monitoring", f"-xpumd-endpoint={XPUMD_SOCKETS.path}/intelxpuinfo.sock"]
    container = {
        "name": "intel-gpu-plugin",
        "image": images.image(builder, images.DEVICE_PLUGIN, dp.plugin),
        "args": monitoring * spec.resource_monitoring
        + [f"-{name}={value}" for name, value in options.items() if value],
        "env": [field_env("NODE_NAME", "spec.nodeName"), field_env("HOST_IP", "status.hostIP")],
        "resources": {"requests": {"cpu": "40m", "memory": "45Mi"}, "limits": {"cpu": "100m", "memory": "90Mi"}},
    }
    paths = [
        HostPath("dri", "/dev/dri", read_only=True),
        HostPath("drm", "/sys/class/drm", read_only=True),
        HostPath("kubelet-sockets", _KUBELET_SOCKETS),
        HostPath("cdi-specs", "/var/run/cdi", create=True),
        *[XPUMD_SOCKETS] * spec.resource_monitoring,
    ]
    account = builder.names.child("gpu-dp-sa")
    return Plugin(DEVICE_PLUGIN, {"app": "intel-gpu-plugin"}, account, container, paths, "container_device_plugin_t")


def module_section(builder: Builder) -> Json:
    return {"devicePlugin": plugin(builder).module_section({_KUBELET_SOCKETS})}


def add_support(builder: Builder, *, by_kmm: bool, frozen: bool) -> None:
    add_account(builder, "gpu-dp", plugin(builder).account, privileged=by_kmm, frozen=frozen)
