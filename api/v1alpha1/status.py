"""status."""

from typing import Literal

from pydantic import Field

from api.v1alpha1.base import Model


class Condition(Model):
    type: str
    """Ready; Reconciling or Stalled, which appear only while they are true; or UpcomingKernelsReady."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in a sentence."""
    observed_generation: int | None = None
    """The generation that this describes."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When status last changed."""


class Problem(Model):
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in a sentence."""
    count: int
    """Nodes that have this problem."""
    nodes: list[str] = []
    """The first five of them."""


class RunningImage(Model):
    image: str
    """The driver image, or "(host modules)"."""
    nodes: int
    """Nodes that have it loaded."""


class KernelStatus(Model):
    kernel: str
    """Kernel version."""
    image: str = ""
    """The image that it resolves to, which its nodes may not run yet. Absent with no mapping."""
    nodes: int
    """Selected nodes that run it."""
    ready: int
    """Those with a driver loaded."""
    running: list[RunningImage] = []
    """What those run: the three most common images."""


class KernelModuleStatus(Model):
    loader: str = ""
    """KMM or DaemonSet."""
    loader_reason: str = ""
    """The settings because of which loader: Auto does not use KMM."""
    selected: int
    """Nodes that the policy selects."""
    ready: int
    """Those that are up, with a driver confirmed loaded in this boot."""
    updated: int
    """Those whose driver is the one that the spec asks for."""
    revision: str = ""
    """Hash of the driver settings being rolled out; after a rollback, of the last good ones."""
    kernels: list[KernelStatus] = []
    """The 50 most common kernels."""
    problems: list[Problem] = []
    """Why nodes are not ready or not updated: the 20 most common causes."""


class PassthroughStatus(Model):
    resource_name: str
    """Name of the resource."""
    nodes: int
    """Nodes that have functions bound."""
    functions: int
    """Functions bound on all of them."""


class VirtualizationStatus(Model):
    passthrough: list[PassthroughStatus] = []
    """Bound functions, for each resource."""
    problems: list[Problem] = []
    """Why nodes lack KVM or functions: the 20 most common causes."""
    kube_virt: str = ""
    """Whether KubeVirt permits the functions, or the entry to add."""


class OperandStatus(Model):
    name: str
    """Its name in spec.operands."""
    ready: int
    """Nodes on which its pod is ready."""
    desired: int
    """Nodes on which it should run now."""
    excluded: int = 0
    """Further nodes, which its own nodeSelector or affinity keeps it off."""


class StatusWarning(Model):
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in a sentence."""
    subject: str
    """The field, operand, resource or DRA driver that it is about."""


class Status(Model):
    observed_generation: int | None = None
    """The generation that this status describes."""
    kmm_status: str = ""
    """Nodes with the driver loaded / nodes selected, on either loader. N/A with no kernelModule."""
    device_plugin_status: str = ""
    """Device plugin pods, ready/desired."""
    dra_status: str = ""
    """DRA plugin pods, ready/desired."""
    xpu_manager_status: str = ""
    """XPU Manager pods, ready/desired."""
    kvm_status: str = ""
    """Nodes where /dev/kvm opens / nodes selected."""
    operands_status: str = ""
    """Pods of all of spec.operands, ready/desired."""
    operands: list[OperandStatus] = []
    """Each of spec.operands that has a template."""
    next_window: str = ""
    """When the next of upgradePolicy.windows opens, while none is open."""
    errors: list[str] = []
    """What is wrong with the policy as a whole."""
    warnings: list[StatusWarning] = []
    """What may be a mistake, and does not keep the policy from being Ready."""
    conditions: list[Condition] = Field(
        [], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """Ready, Reconciling and Stalled; and with upcomingKernels, UpcomingKernelsReady."""
    kernel_module: KernelModuleStatus | None = None
    """The driver across the fleet."""
    virtualization: VirtualizationStatus | None = None
    """KVM and passthrough across the fleet."""
