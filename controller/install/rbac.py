"""The operator's rights. It can read no Secret."""

from collections import defaultdict

from api import Json, kinds
from controller.install import downgrades
from controller.objects.build_limits import PRIORITY_CLASS
from controller.objects.manifests import rule

_READ, _WRITE = "get list watch", "create patch delete"
_MANAGE = f"{_READ} {_WRITE}"
# The children whose names are known beforehand. They are made by an apply, so the names limit `create` too.
_FIXED_NAMES = {
    kinds.DEVICE_CLASS: ["gpu.intel.com", "gpu-vfio.intel.com"],
    kinds.PRIORITY_CLASS: [PRIORITY_CLASS],
    kinds.NFD_RULE: ["intel-gpu-devices"],
    kinds.FLAVOR: ["gpu.intel.com-kueue-flavor"],
}


def _for_children(*, namespaced: bool) -> list[Json]:
    plurals = defaultdict(list)
    for kind in kinds.CHILDREN:
        # LocalQueues are made in their users' namespaces.
        if (kind.namespaced and kind != kinds.LOCAL_QUEUE) == namespaced and kind not in _FIXED_NAMES:
            plurals[kind.group].append(kind.plural)
    return [rule(group, " ".join(names), _MANAGE) for group, names in plurals.items()]


CLUSTER_RULES = [
    rule(kinds.POLICY.group, "clusterpolicies", f"{_READ} patch"),
    rule(kinds.POLICY.group, "clusterpolicies/status", "patch"),
    rule("", "nodes", f"{_READ} patch"),
    rule("", "pods", "list watch"),
    rule("", "pods/eviction events", "create"),
    # The kubelets' Leases. An OLM bundle cannot hold a Role for their namespace.
    rule(kinds.LEASE.group, kinds.LEASE.plural, "get"),
    rule(kinds.CRD.group, kinds.CRD.plural, _READ),
    rule(kinds.MODULE.group, kinds.NODE_MODULES.plural, "list watch"),
    # Someone else's Module is patched only to take it over.
    rule(kinds.MODULE.group, kinds.MODULE.plural, "list watch patch"),
    rule(kinds.CLAIM.group, kinds.CLAIM.plural, "get"),
    # For OpenShift's Driver Toolkit.
    rule(kinds.IMAGE_STREAM.group, kinds.IMAGE_STREAM.plural, "list watch"),
    rule(kinds.KUBEVIRT.group, kinds.KUBEVIRT.plural, "list watch patch"),
    rule(kinds.HYPERCONVERGED.group, kinds.HYPERCONVERGED.plural, "list watch patch"),
    *_for_children(namespaced=False),
    *(rule(kind.group, kind.plural, _READ) for kind in _FIXED_NAMES),
    *(rule(kind.group, kind.plural, _WRITE, resourceNames=names) for kind, names in _FIXED_NAMES.items()),
    # Kubernetes lets the operator grant its operands only what it holds itself.
    rule(kinds.CLAIM.group, kinds.RESOURCE_SLICE.plural, f"{_MANAGE} update"),
    rule(kinds.SCC.group, kinds.SCC.plural, "use"),
    downgrades.rule_stamp(kinds.CRD),
]

# What Prometheus needs in order to find its targets in our namespace.
DISCOVERY_RULES = [rule("", "services endpoints pods", _READ), rule("discovery.k8s.io", "endpointslices", _READ)]

NAMESPACE_RULES = [
    rule("", "pods", "list watch create delete"),
    rule("", "events", "list watch"),
    rule(kinds.MODULE.group, kinds.MODULE_IMAGES.plural, "list watch"),
    rule(kinds.LEASE.group, kinds.LEASE.plural, f"{_READ} create update"),
    *_for_children(namespaced=True),
    # Held only so that they can be granted.
    *DISCOVERY_RULES,
    downgrades.rule_stamp(kinds.LEASE),
]
