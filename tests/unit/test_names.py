"""Users' clusters and manifests hold these names. Each is spelled out here, so that renaming one fails a test."""

from functools import cached_property

import pytest

from api import labels

CONSTANTS = {
    "OPERATOR": "kmod-operator",
    "PREFIX": "kmod.intel.com/",
    "MANAGED_BY": "app.kubernetes.io/managed-by",
    "POLICY": "kmod.intel.com/policy",
    "COMPONENT": "kmod.intel.com/component",
    "DRIVER": "kmod.intel.com/driver",
    "APPLIED": "kmod.intel.com/applied",
    "CONFIG_HASH": "kmod.intel.com/config-hash",
    "RECORD": "kmod.intel.com/record",
    "PERMITTED": "kmod.intel.com/permitted",
    "FINALIZER": "kmod.intel.com/unload",
    "INTEL_FINALIZER": "gpu.intel.com/clusterpolicy-protection",
    "RETRY": "kmod.intel.com/retry",
    "REBUILD": "kmod.intel.com/rebuild",
    "ALLOW_RECREATE": "kmod.intel.com/allow-recreate",
    "KEEP_DRIVERS": "kmod.intel.com/keep-drivers",
    "ALLOW_LEAVE": "kmod.intel.com/allow-leave",
    "TAKE_OVER": "kmod.intel.com/take-over",
    "OPERANDS": "kmod.intel.com/operands",
    "OPERAND": "kmod.intel.com/operand",
    "CONTAINERS": "kmod.intel.com/containers",
    "UPGRADING_TAINT": "kmod.intel.com/upgrading",
    "STARTUP_TAINT": "kmod.intel.com/not-ready",
    "STARTUP_TAINTS": ("kmod.intel.com/not-ready", "startup-taint.cluster-autoscaler.kubernetes.io/kmod-not-ready"),
    "KVM": "kmod.intel.com/kvm",
    "KVM_BOOT": "kmod.intel.com/kvm-boot",
    "DO_NOT_REMOVE": {
        "karpenter.sh/do-not-disrupt": "true",
        "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true",
    },
    "PINNED": "kmod.intel.com/pinned",
    "URGENT": "kmod.intel.com/urgent",
    "PAUSED": "_paused-by-kmod",
    "STATE_SUFFIX": ".state",
    "OLD_SUFFIX": ".old",
    "NFD_GPU": "intel.feature.node.kubernetes.io/gpu",
    "KMM_PREFIX": "kmm.node.kubernetes.io/",
    "KMM_NAME_LIMIT": 40,
    "NAMESPACE_LIMIT": 30,
}
# For the policy "arc", with the operator in the namespace "drivers".
OF_A_POLICY = {
    "id": "arc",
    "module": "arc-gpu",
    "ready": "kmod.intel.com/arc.ready",
    "state": "kmod.intel.com/arc.state",
    "load": "kmod.intel.com/arc.load",
    "kmm": "kmod.intel.com/arc.kmm",
    "hold": "kmod.intel.com/arc.hold",
    "reload": "kmod.intel.com/arc.redo",
    "proof": "kmod.intel.com/arc.proof",
    "plugin": "kmod.intel.com/arc.gpu",
    "monitor": "kmod.intel.com/arc.xpu",
    "own_plugins": "kmod.intel.com/arc.plug",
    "own_others": "kmod.intel.com/arc.aux",
    "driver_operands": "kmod.intel.com/arc.drv",
    "old": "kmod.intel.com/arc.old",
    "passthrough": "kmod.intel.com/arc.vfio",
    "delegated": "kmod.intel.com/arc.delegated",
    "kmm_version": "kmm.node.kubernetes.io/version-module.drivers.arc-gpu",
    "kmm_worker_version": "beta.kmm.node.kubernetes.io/version-worker-pod.drivers.arc-gpu",
}


def test_every_constant_is_pinned():
    assert {name: value for name, value in vars(labels).items() if name.isupper()} == CONSTANTS


def test_every_name_of_a_policy_is_pinned():
    names = labels.Names("arc", "drivers")
    properties = [name for name, member in vars(labels.Names).items() if isinstance(member, cached_property | property)]
    assert {name: getattr(names, name) for name in properties} == OF_A_POLICY
    assert names.child("device-plugin") == "arc-device-plugin"
    assert names.operand_gate("1a2b3c4d") == "kmod.intel.com/404fcfb3-1a2b3c4d.run"


def test_the_labels_of_a_policy_with_dots_use_its_shortened_names():
    names = labels.Names("arc.example.com", "drivers")
    assert names.child("device-plugin") == "arc.example.com-device-plugin"
    assert names.ready == "kmod.intel.com/arc-example-com_d6ed1318.ready"
    assert names.kmm_version == "kmm.node.kubernetes.io/version-module.drivers.arc-example-com-gpu-87793d9b"


@pytest.mark.parametrize(
    ("name_of", "longest", "whole", "shortened"),
    [
        (lambda names: names.id, 57, "a" * 57, "a" * 31 + "_d5c039b7"),
        (lambda names: names.module, 29, "a" * 29 + "-gpu", "a" * 24 + "-43322d6f"),
        (lambda names: names.child("x"), 200, "a" * 200 + "-x", "a" * 31 + "-a92efd82-x"),
    ],
    ids=["id", "module", "child"],
)
def test_where_and_how_a_long_name_is_shortened(name_of, longest, whole, shortened):
    assert name_of(labels.Names("a" * longest, "drivers")) == whole
    assert name_of(labels.Names("a" * (longest + 1), "drivers")) == shortened
