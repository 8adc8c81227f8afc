"""Intel's GPUs: their drivers, the names under which pods ask for them, and what is watched for their sake."""

from api import Json, labels
from api.v1alpha1.spec import Spec
from controller.objects.manifests import HostPath
from controller.snapshot.pod import Identity
from controller.snapshot.workload import Workload
from controller.stored.lineup import mode_of
from controller.stored.state import NodeState

GPU_DRIVER = "gpu.intel.com"
DEVICE_PLUGIN, DRA_PLUGIN, MONITOR = "device-plugin", "gpu-dra", "xpu-manager"
CONTAINER_OF = {DEVICE_PLUGIN: "intel-gpu-plugin", DRA_PLUGIN: "kubelet-plugin", MONITOR: "xpumd"}
PLUGIN_RESOURCES = (f"{GPU_DRIVER}/i915", f"{GPU_DRIVER}/xe")
# What a node's GPUs are counted as, under a device plugin and under DRA.
NAMES = (PLUGIN_RESOURCES[1], GPU_DRIVER)
XPUMD_SOCKETS = HostPath("xpumd", "/run/xpumd", create=True)

_MODULES = ("xe", "i915")
_RESOURCES = (f"{GPU_DRIVER}/", "intel.com/gpu", f"deviceclass.resource.kubernetes.io/{GPU_DRIVER}")


def is_for_gpus(spec: Spec) -> bool:
    return bool(spec.resource_registration or (spec.kernel_module and spec.kernel_module.module_name in _MODULES))


def concerns_gpus(spec: Spec, state: NodeState) -> bool:
    """Whether a change that the policy makes on this node would take its GPUs away."""
    has_offered_them = bool(mode_of(state.operands)) or any(map(is_a_gpu, state.driver.once_offered.split()))
    return is_for_gpus(spec) or has_offered_them or state.driver.module in _MODULES


def lacks_gpu_driver(spec: Spec, state: NodeState) -> bool:
    """Whether a policy is taking the node's GPU driver away, its own or the in-tree one, or has yet to load it."""
    if state.driver:
        return state.driver.module in _MODULES and not state.driver.loaded
    return state.phase.removes_driver and spec.kernel_module is not None and spec.kernel_module.module_name in _MODULES


def is_a_gpu(name: str) -> bool:
    """Of a resource or a DRA driver."""
    return name == GPU_DRIVER or name.startswith(_RESOURCES)


def counted_as(name: str) -> str:
    """The name under which a resource's devices are counted. Empty for one that only describes the GPUs.

    A change from i915 to xe renames the same GPUs.
    """
    if name in PLUGIN_RESOURCES:
        return NAMES[0]
    return "" if name.startswith(f"{GPU_DRIVER}/") else name


def requests_a_gpu(workload: Workload) -> bool:
    return any(name.startswith(_RESOURCES) for name in workload.resources)


def recognise_pod(metadata: Json, spec: Json) -> Identity | None:
    """By owner and not by label, since pods that Intel's operator started count too."""
    for owner in metadata.get("ownerReferences", ()):
        for role, container in CONTAINER_OF.items():
            if owner["kind"] == "DaemonSet" and owner["name"].endswith(f"-{role}"):
                config = metadata.get("annotations", {}).get(labels.OPERANDS, "")
                return Identity(role, owner["name"], config, (container,))
    return None
