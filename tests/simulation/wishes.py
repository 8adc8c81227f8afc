"""What the admin has asked for, read from the specs with none of the planner's help.

A service is something that a host gives its workloads, named by a kind and a device.
"""

import re

from api import labels
from api.v1alpha1.common import seconds
from controller.operands.intel.gpus import DEVICE_PLUGIN, DRA_PLUGIN, MONITOR
from tests.simulation.host import DEVICE_OF, FROM_HOST, Build
from tests.simulation.operator import NAMESPACE
from tests.simulation.order import parts_of

# A driver that a policy loaded; GPUs that pods can ask for; XPU Manager.
DRIVER = "driver"
GPUS, MONITORING = ("plugin", "gpu"), ("monitor", "gpu")
_FOREIGN_TAINTS = ("dedicated",)


def is_yes(policy, annotation):
    return policy.annotations.get(annotation, "").lower() in ("true", "yes")


def share(amount, nodes):
    return amount if isinstance(amount, int) else nodes * int(amount[:-1]) // 100


class Wish:
    """One generation of one policy."""

    def __init__(self, policy, before=None):
        spec, module = policy.spec, policy.spec.kernel_module
        self.policy, self.spec, self.selector = policy, spec, spec.selector
        self.services = {
            *([(DRIVER, DEVICE_OF[module.module_name])] if module else []),
            *([(DRIVER, "gpu")] if spec.driver_operands and not module else []),
            *([GPUS] if spec.resource_registration else []),
            *([MONITORING] if spec.resource_monitoring else []),
        }
        self.ever_wanted = self.services | (before.ever_wanted if before else set())
        self.constant_parts = parts_of(spec) & (before.constant_parts if before else parts_of(spec))
        self.is_manual = bool(module and module.manual)
        # Removing kernelModule removes its upgradePolicy, by which its nodes still leave.
        self.upgrades = [spec.upgrade, *(before.upgrades if before and not spec.has_driver else ())]
        soaks = (soak for each in self.upgrades for soak in (each.soak, each.canary and each.canary.soak))
        self.soak = min(map(seconds, filter(None, soaks)))
        # A deleted policy soaks nothing, whether its load came before the deletion or just after.
        self.soak_owed = 0 if policy.deleting else self.soak
        self.grace = min(seconds(upgrade.leave_grace_period) for upgrade in self.upgrades)
        self.may_leave = is_yes(policy, labels.PREFIX + "allow-leave")

    def budget(self, nodes):
        return max(1, self.largest("max_unavailable", nodes))

    def largest(self, name, nodes):
        return max(share(getattr(upgrade, name), nodes) for upgrade in self.upgrades)

    @property
    def has_a_canary_group(self):
        return any(upgrade.canary and upgrade.canary.node_selector for upgrade in self.upgrades)

    def term(self, name):
        """A field of the upgradePolicy. None where those that may be in force differ."""
        first, *others = (getattr(upgrade, name) for upgrade in self.upgrades)
        return first if all(other == first for other in others) else None

    def may_have(self, name, value):
        return any(getattr(upgrade, name) == value for upgrade in self.upgrades)

    def matches(self, host):
        return self.selector.items() <= host.node.labels.items()

    def tolerates(self, host):
        taints = [taint for taint in host.node.taints if taint.key in _FOREIGN_TAINTS]
        return all(any(each.tolerates(*taint[:3]) for each in self.spec.tolerations) for taint in taints)

    def takes_on(self, host):
        return not self.policy.deleting and self.matches(host) and self.tolerates(host)

    def has_labelled(self, host):
        label = labels.Names(self.policy.name, NAMESPACE).kmm_version
        return host.node.labels.get(label) == self.spec.kernel_module.version

    def driver(self, kernel):
        """As Build.content. None if there is none for this kernel."""
        module = self.spec.kernel_module
        if self.spec.driver_operands and not module:
            image = self.spec.driver_operands[0].template["spec"]["containers"][0]["image"]
            return Build("xe", image.replace("$KERNEL_VERSION", kernel)).content
        for mapping in module.mappings if module else ():
            if mapping.literal == kernel or (mapping.regexp and re.search(mapping.regexp, kernel)):
                image = mapping.dkms.image if mapping.dkms else mapping.container_image or module.image or FROM_HOST
                image = image.replace("$KERNEL_VERSION", kernel)
                settings = tuple(module.parameters), tuple(module.modules_loading_order), module.firmware_path
                modules = tuple((each.name, *each.parameters) for each in module.modules)
                return module.module_name, image, *settings, (modules, tuple(module.blacklist), module.host_network)
        return None

    def operands(self):
        """Their images, by role. Empty for a default one."""
        spec = self.spec
        plugin = {"dp": {DEVICE_PLUGIN: spec.dp.plugin}, "dra": {DRA_PLUGIN: spec.dra.image}, None: {}}
        return plugin[spec.resource_registration] | ({MONITOR: spec.xpu.image} if spec.resource_monitoring else {})

    def driver_settings(self):
        module = self.spec.kernel_module
        settings = module and (module.model_copy(update={"upgrade_policy": None}), module.manual)
        return settings, self.spec.driver_operands

    def images_of_its_parts(self):
        """Those of its hooks, and of spec.operands."""
        module = self.spec.kernel_module
        hooks = [hook.image for hook in (module.post_load, module.pre_unload) if hook] if module else []
        return hooks + [each.template["spec"]["containers"][0]["image"] for each in self.spec.operands if each.template]

    def operand_settings(self):
        spec = self.spec
        shared = spec.resource_registration, spec.resource_monitoring, spec.log_level, spec.operands_managed_by
        return *shared, spec.dp, spec.dra, spec.xpu, spec.health, spec.pull_secret, spec.kubelet_root_dir, spec.operands
