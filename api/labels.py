"""Every label, annotation, taint and object name. Users' clusters hold these, so none may change."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

OPERATOR = "kmod-operator"
PREFIX = "kmod.intel.com/"

MANAGED_BY = "app.kubernetes.io/managed-by"
POLICY = PREFIX + "policy"
COMPONENT = PREFIX + "component"
DRIVER = PREFIX + "driver"
APPLIED = PREFIX + "applied"
CONFIG_HASH = PREFIX + "config-hash"
OPERANDS = PREFIX + "operands"
OPERAND = PREFIX + "operand"
CONTAINERS = PREFIX + "containers"
RECORD = PREFIX + "record"
PERMITTED = PREFIX + "permitted"

FINALIZER = PREFIX + "unload"
INTEL_FINALIZER = "gpu.intel.com/clusterpolicy-protection"
RETRY = PREFIX + "retry"
REBUILD = PREFIX + "rebuild"
URGENT = PREFIX + "urgent"
ALLOW_RECREATE = PREFIX + "allow-recreate"
KEEP_DRIVERS = PREFIX + "keep-drivers"
ALLOW_LEAVE = PREFIX + "allow-leave"
TAKE_OVER = PREFIX + "take-over"

UPGRADING_TAINT = PREFIX + "upgrading"
STARTUP_TAINT = PREFIX + "not-ready"
# An autoscaler whose flags are not the user's to set, as on GKE and AKS, knows a startup taint by this prefix alone.
STARTUP_TAINTS = (STARTUP_TAINT, "startup-taint.cluster-autoscaler.kubernetes.io/kmod-not-ready")
KVM = PREFIX + "kvm"
KVM_BOOT = PREFIX + "kvm-boot"
# By key, the value with which each autoscaler is asked not to remove a node.
DO_NOT_REMOVE = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true",
}
# Says which of those are ours, and what they were before.
PINNED = PREFIX + "pinned"
# Ends the value of someone else's node label while upgradePolicy.pauseLabels has it.
PAUSED = "_paused-by-kmod"
STATE_SUFFIX = ".state"
OLD_SUFFIX = ".old"
NFD_GPU = "intel.feature.node.kubernetes.io/gpu"

KMM_PREFIX = "kmm.node.kubernetes.io/"
# KMM builds label names from a Module's name and namespace, so its webhook limits their sum.
KMM_NAME_LIMIT = 40
NAMESPACE_LIMIT = 30


def short_hash(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def _shorten(name: str, limit: int, separator: str = "-") -> str:
    prefix = name.replace(".", "-")[: max(limit - 9, 0)].rstrip("-")
    return prefix + separator + short_hash(name) if prefix else short_hash(name)


@dataclass(frozen=True)
class Names:
    """The names that belong to one policy."""

    policy: str
    namespace: str

    @cached_property
    def id(self) -> str:
        # No policy name holds "_", so a shortened id cannot equal another policy's name.
        fits = len(self.policy) <= 57 and "." not in self.policy
        return self.policy if fits else _shorten(self.policy, 40, "_")

    def child(self, suffix: str) -> str:
        return f"{self.policy if len(self.policy) <= 200 else _shorten(self.policy, 40)}-{suffix}"

    @cached_property
    def module(self) -> str:
        name, limit = f"{self.policy}-gpu", KMM_NAME_LIMIT - len(self.namespace)
        return name if len(name) <= limit and "." not in name else _shorten(name, limit)

    @cached_property
    def ready(self) -> str:
        return f"{PREFIX}{self.id}.ready"

    @cached_property
    def state(self) -> str:
        return f"{PREFIX}{self.id}{STATE_SUFFIX}"

    @cached_property
    def hold(self) -> str:
        return f"{PREFIX}{self.id}.hold"

    @cached_property
    def reload(self) -> str:
        # An id may have 57 characters, and a label's name 63.
        return f"{PREFIX}{self.id}.redo"

    @cached_property
    def load(self) -> str:
        return f"{PREFIX}{self.id}.load"

    @cached_property
    def proof(self) -> str:
        return f"{PREFIX}{self.id}.proof"

    @cached_property
    def kmm(self) -> str:
        return f"{PREFIX}{self.id}.kmm"

    @cached_property
    def old(self) -> str:
        """On the nodes that a Module which is being taken over is to keep, and on that Module."""
        return f"{PREFIX}{self.id}{OLD_SUFFIX}"

    @cached_property
    def plugin(self) -> str:
        return f"{PREFIX}{self.id}.gpu"

    @cached_property
    def monitor(self) -> str:
        return f"{PREFIX}{self.id}.xpu"

    @cached_property
    def own_plugins(self) -> str:
        return f"{PREFIX}{self.id}.plug"

    @cached_property
    def own_others(self) -> str:
        return f"{PREFIX}{self.id}.aux"

    @cached_property
    def driver_operands(self) -> str:
        return f"{PREFIX}{self.id}.drv"

    def operand_gate(self, version: str) -> str:
        """A label's name has no room for both the id and a version."""
        return f"{PREFIX}{short_hash(self.id)}-{version}.run"

    @cached_property
    def delegated(self) -> str:
        return f"{PREFIX}{self.id}.delegated"

    @cached_property
    def passthrough(self) -> str:
        return f"{PREFIX}{self.id}.vfio"

    @cached_property
    def kmm_version(self) -> str:
        return f"{KMM_PREFIX}version-module.{self.namespace}.{self.module}"

    @cached_property
    def kmm_worker_version(self) -> str:
        return f"beta.{KMM_PREFIX}version-worker-pod.{self.namespace}.{self.module}"
