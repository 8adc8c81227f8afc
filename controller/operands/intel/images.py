"""The pinned operand images, by the variable that replaces each."""

from controller.objects.context import PlanContext

DEVICE_PLUGIN = "RELATED_IMAGE_DEVICE_PLUGIN"
DRA = "RELATED_IMAGE_DRA"
XPU_MANAGER = "RELATED_IMAGE_XPU_MANAGER"

DEFAULTS = {
    DEVICE_PLUGIN: "docker.io/intel/intel-gpu-plugin:0.36.0"
    "@sha256:2db679be62b52ac985169084ca711cab6e6c59fe543ab2ddee58163d6f8d29e0",
    DRA: "ghcr.io/intel/intel-resource-drivers-for-kubernetes/intel-gpu-resource-driver:v0.11.0"
    "@sha256:49f38fcbee4f98d748b537b1a728a12f39e56fd208c86dc3fa32ab2162c21197",
    XPU_MANAGER: "ghcr.io/intel/xpumanager/xpumd:v2.0.0"
    "@sha256:bd6bad4f95274832ce6863c6f7744fc73a610903617d9def2932588138be0b85",
}


def image(context: PlanContext, variable: str, from_policy: str) -> str:
    return from_policy or context.snapshot.settings.operand_images.get(variable) or DEFAULTS[variable]
