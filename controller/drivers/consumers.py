"""Which pods use a policy's device, and so must leave before its driver does."""

from api.v1alpha1.spec import Spec
from api.v1alpha1.upgrade import UpgradePolicy
from controller.snapshot.state import State
from controller.snapshot.workload import GPU_DRIVER, Workload

_GPU_MODULES = ("xe", "i915")
_GPU_RESOURCES = (f"{GPU_DRIVER}/", "intel.com/gpu", f"deviceclass.resource.kubernetes.io/{GPU_DRIVER}")


def _uses_gpus(spec: Spec, state: State) -> bool:
    modules = (state.module, spec.kernel_module.module_name if spec.kernel_module else "")
    return bool(spec.resource_registration or state.plugin) or any(module in _GPU_MODULES for module in modules)


def is_changing_gpu_driver(state: State) -> bool:
    return state.module in _GPU_MODULES and not state.ready


def consumers(spec: Spec, upgrade: UpgradePolicy, state: State, workloads: list[Workload]) -> list[Workload]:
    gpus, selector = _uses_gpus(spec, state), upgrade.pod_selector
    passed_through = spec.virtualization.passthrough if spec.virtualization else []
    resources = {*upgrade.resources, *(entry.resource_name for entry in passed_through)}
    return [
        workload
        for workload in workloads
        if not workload.own
        and (
            workload.resources & resources
            or (selector and selector.matches(workload.labels))
            or (gpus and GPU_DRIVER in workload.claim_drivers)
            or (gpus and any(name.startswith(_GPU_RESOURCES) for name in workload.resources))
        )
    ]
