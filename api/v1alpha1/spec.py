"""spec."""

from typing import Annotated, Literal

from pydantic import Field, ValidationError

from api import labels
from api.v1alpha1 import beyond_kmm
from api.v1alpha1.base import Model, Rule, distinct, is_set
from api.v1alpha1.common import Labels, LogLevel, ObjectName, Reference, Toleration, label_keys
from api.v1alpha1.kernel_module import KernelModule
from api.v1alpha1.operands import DRA, DevicePlugin, Health, Kueue, XPUManager
from api.v1alpha1.own_operands import KUBELET_ROOT, KubeletRoot, Operand
from api.v1alpha1.upgrade import UpgradePolicy
from api.v1alpha1.virtualization import Virtualization

_DEFAULT_UPGRADE = UpgradePolicy()


class Spec(Model):
    resource_registration: Literal["dp", "dra"] | None = None
    """Run Intel's GPU device plugin (dp) or its Dynamic Resource Allocation plugin (dra). Omit it for neither."""
    operands_managed_by: Literal["Operator", "KMM"] = "Operator"
    """Who runs Intel's device plugin or DRA plugin."""
    node_selector: Labels = {}
    """Labels that a node must have. Only Linux nodes count, and with resourceRegistration by default only amd64."""
    tolerations: Annotated[list[Toleration], Field(max_length=64)] = []
    """Node taints that the policy tolerates. A taint that is added later never takes a driver or an operand away."""
    pull_secret: Reference | None = None
    """Pull secret for every image of the policy."""
    log_level: LogLevel = 0
    """Lowest log verbosity of Intel's plugins and XPU Manager."""
    kernel_module: KernelModule | None = None
    """The driver to load. Omit it to keep the kernel's own."""
    depends_on: Annotated[list[ObjectName], Field(max_length=16)] = []
    """Policies whose drivers must load before this one, and unload after it."""
    upgrade_policy: UpgradePolicy | None = None
    """How changes are rolled out, in a policy with no kernelModule."""
    operands: Annotated[list[Operand], Field(max_length=16)] = []
    """Pods to run beside the driver on each node: any vendor's device plugins, exporters and driver containers."""
    kubelet_root_dir: KubeletRoot = ""
    """The kubelet's --root-dir, where that is not /var/lib/kubelet."""
    dp: DevicePlugin = DevicePlugin.model_validate({})
    """Intel's GPU device plugin."""
    dra: DRA = DRA()
    """Intel's GPU DRA plugin."""
    resource_monitoring: bool = False
    """Run XPU Manager, Intel's GPU monitor."""
    xpu: XPUManager = XPUManager()
    """XPU Manager."""
    health: Health | None = None
    """GPU health limits, which XPU Manager checks and the plugins act on."""
    use_nfd_labeling: bool = Field(False, alias="useNFDLabeling")
    """Have Node Feature Discovery label the nodes with an Intel GPU, and select only those."""
    prometheus_integration: bool = False
    """Give XPU Manager a Service and a ServiceMonitor."""
    enable_kueue: bool = False
    """Create the queues of spec.kueue."""
    kueue: Kueue | None = None
    """Kueue queues."""
    virtualization: Virtualization | None = None
    """Prepare the nodes for virtual machines."""

    rules = (
        label_keys("nodeSelector", "node_selector"),
        Rule(
            "operandsManagedBy",
            "cannot be KMM when kernelModule.loader is DaemonSet",
            "self.operandsManagedBy != 'KMM' || !has(self.kernelModule) || self.kernelModule.loader != 'DaemonSet'",
            lambda s: s.operands_managed_by != "KMM" or not s.kernel_module or s.kernel_module.loader != "DaemonSet",
        ),
        Rule(
            "dependsOn",
            "needs a kernelModule",
            f"!{is_set('self.dependsOn')} || has(self.kernelModule)",
            lambda s: not s.depends_on or s.kernel_module,
        ),
        *(setting.refusal for setting in beyond_kmm.SETTINGS),
        Rule(
            "operands",
            "names must be distinct",
            "!has(self.operands) || self.operands.all(a, self.operands.exists_one(b, a.name == b.name))",
            lambda s: distinct([operand.name for operand in s.operands]),
        ),
        Rule(
            "upgradePolicy",
            "belongs in kernelModule when there is one",
            "!has(self.upgradePolicy) || !has(self.kernelModule)",
            lambda s: s.upgrade_policy is None or s.kernel_module is None,
        ),
        Rule(
            "upgradePolicy",
            "must have strategy Live with a Driver operand and no kernelModule, since that unloads whenever it stops",
            "!has(self.upgradePolicy) || !has(self.upgradePolicy.strategy) || self.upgradePolicy.strategy == 'Live' || "
            "!has(self.operands) || !self.operands.exists(each, has(each.role))",
            lambda s: not s.upgrade_policy or s.upgrade_policy.strategy == "Live" or not s.driver_operands,
        ),
        Rule(
            "resourceMonitoring",
            "needs resourceRegistration",
            "!has(self.resourceMonitoring) || !self.resourceMonitoring || has(self.resourceRegistration)",
            lambda s: not s.resource_monitoring or s.resource_registration,
        ),
    )

    @property
    def upgrade(self) -> UpgradePolicy:
        return (self.kernel_module or self).upgrade_policy or _DEFAULT_UPGRADE

    @property
    def settings_beyond_kmm(self) -> list[beyond_kmm.Setting]:
        """Those of its driver's settings that KMM cannot express."""
        return [setting for setting in beyond_kmm.SETTINGS if self.kernel_module and setting.is_in(self)]

    @property
    def runs_operands(self) -> bool:
        """Besides those that are part of the driver."""
        return bool(self.resource_registration or self.plain_operands)

    @property
    def plain_operands(self) -> list[Operand]:
        """Those of `operands` that the operator runs, and that are no part of the driver."""
        return [each for each in self.operands if each.template is not None and not each.role]

    @property
    def driver_operands(self) -> list[Operand]:
        return [each for each in self.operands if each.role]

    @property
    def has_driver(self) -> bool:
        """A kernelModule, or a vendor's container that loads by itself."""
        return self.kernel_module is not None or bool(self.driver_operands)

    @property
    def needs_setting_up(self) -> bool:
        """Whether something must come between the load and the plugin."""
        return bool(self.driver_operands or (self.kernel_module and self.kernel_module.post_load))

    @property
    def moved_kubelet_root(self) -> str:
        """Empty where the kubelet has its usual one."""
        root = self.kubelet_root_dir.rstrip("/")
        return "" if root == KUBELET_ROOT else root

    @property
    def selector(self) -> dict[str, str]:
        return {
            **({"kubernetes.io/arch": "amd64"} if self.resource_registration else {}),
            **self.node_selector,
            **({labels.NFD_GPU: "true"} if self.use_nfd_labeling else {}),
            "kubernetes.io/os": "linux",
        }


def describe_errors(error: ValidationError) -> list[str]:
    """One "field: cause" line for each fault in a spec."""
    lines = []
    for fault in error.errors(include_url=False):
        path = [*fault["loc"], *filter(None, [fault.get("ctx", {}).get("field")])]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
        cause = {
            "extra_forbidden": "unknown field",
            "model_type": "must be a mapping",
            "string_type": "must be a string; quote it",
        }.get(fault["type"], fault["msg"].removeprefix("Value error, "))
        lines.append(f"spec{field}: {cause[:300]}")
    return lines
