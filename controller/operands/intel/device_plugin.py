"""Intel's GPU device plugin."""

from api import Json
from controller.drivers.revision import OperandSettings
from controller.objects.accounts import account_objects
from controller.objects.manifests import HostPath, field_env
from controller.operands.daemon_set import OperandPod
from controller.operands.intel import gpus, images
from controller.operands.intel.gpus import XPUMD_SOCKETS
from controller.operands.plugin import PluginOperand
from controller.snapshot.workload import Workload
from controller.stored.state import NodeState


class DevicePlugin(PluginOperand):
    role, column, mode = gpus.DEVICE_PLUGIN, "devicePluginStatus", "dp"
    offers = gpus.PLUGIN_RESOURCES

    @property
    def _account(self) -> str:
        return self.context.names.child("gpu-dp-sa")

    def plugin(self, settings: OperandSettings, health_port: int | None = None) -> OperandPod:
        spec, dp = settings.spec, settings.spec.dp
        options = {
            "v": dp.log_level,
            "bypath": dp.by_path_mode,
            "allow-ids": ",".join(dp.allow_ids),
            "deny-ids": ",".join(dp.deny_ids),
        }
        arguments = [f"-{name}={value}" for name, value in options.items() if value]
        paths = [
            HostPath("dri", "/dev/dri", read_only=True),
            HostPath("drm", "/sys/class/drm", read_only=True),
            # The kubelet keeps this here, whatever its --root-dir.
            HostPath("kubelet-sockets", "/var/lib/kubelet/device-plugins"),
            HostPath("cdi-specs", "/var/run/cdi", create=True),
        ]
        if spec.resource_monitoring:
            arguments = ["-enable-monitoring", f"-xpumd-endpoint={XPUMD_SOCKETS.path}/intelxpuinfo.sock", *arguments]
            paths.append(XPUMD_SOCKETS)
        container = {
            "name": gpus.CONTAINER_OF[self.role],
            "image": images.image(self.context, images.DEVICE_PLUGIN, dp.plugin),
            "args": arguments,
            "env": [field_env("NODE_NAME", "spec.nodeName"), field_env("HOST_IP", "status.hostIP")],
            "resources": {"requests": {"cpu": "40m", "memory": "45Mi"}, "limits": {"cpu": "100m", "memory": "90Mi"}},
        }
        selector = {"app": "intel-gpu-plugin"}
        return OperandPod(self.role, selector, self._account, container, paths, "container_device_plugin_t")

    def support(self, *, delegated: bool) -> list[Json]:
        return account_objects(self.context, "gpu-dp", self._account, privileged=delegated)

    def device_filter(self, settings: OperandSettings) -> object:
        return settings.spec.dp.allow_ids, settings.spec.dp.deny_ids

    def is_consumer(self, workload: Workload, state: NodeState) -> bool:
        return gpus.concerns_gpus(self.context.policy.spec, state) and gpus.requests_a_gpu(workload)
