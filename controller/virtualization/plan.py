"""A policy's spec.virtualization as a whole."""

from dataclasses import dataclass, field

import orjson
from kubernetes.utils.quantity import parse_quantity

from api import Json, kinds
from api.v1alpha1.virtualization import Passthrough, Virtualization
from controller.drivers.member import Member
from controller.objects.manifests import Builder
from controller.snapshot.clock import Clock
from controller.snapshot.problem import Problem
from controller.virtualization import kubevirt
from controller.virtualization.kvm import KVMNode, plan_kvm
from controller.virtualization.passthrough import NO_DEVICE, PassthroughPlan, plan_passthrough


@dataclass
class VirtualizationPlan:
    kvm: dict[str, KVMNode] | None = None
    passthrough: PassthroughPlan = field(default_factory=PassthroughPlan)
    resources: list[Json] = field(default_factory=list)
    # Resource names for KubeVirt to permit, by physical function.
    permit: dict[str, str] = field(default_factory=dict)
    kubevirt: str = ""
    unpermitted: int = 0

    @property
    def pending(self) -> int:
        return self.unpermitted + self.passthrough.pending + sum(node.pending for node in (self.kvm or {}).values())

    @property
    def failures(self) -> list[Problem]:
        """A node with no KVM, or with no such device, is not a failure."""
        stuck = [node.problem for node in (self.kvm or {}).values() if node.pending and node.problem]
        return stuck + [
            p for p in self.passthrough.problems.values() if p.reason not in (NO_DEVICE, "TaintNotTolerated")
        ]


def _function(entry: Passthrough) -> str:
    return entry.physical_function.lower()


def _compare_with_kubevirt(builder: Builder, spec: Virtualization, plan: VirtualizationPlan) -> None:
    found, passthrough = kubevirt.find(builder.snapshot), plan.passthrough
    if not found and spec.permit_in_kube_virt:
        missing = Problem("KubeVirtNotInstalled", "permitInKubeVirt is set, but KubeVirt is not installed.")
        if builder.served(kinds.KUBEVIRT, missing):
            builder.errors.append(missing)
    lacking, permitted = [], set()
    for entry in spec.passthrough:
        if device := passthrough.device_ids.get(_function(entry)):
            name = found and found.permits(device)
            if name == entry.resource_name:
                permitted.add(name)
                continue
            lacking.append(
                {found.selector if found else "pciVendorSelector": device, "resourceName": entry.resource_name}
            )
            if name and spec.permit_in_kube_virt:
                builder.errors.append(Problem("KubeVirtConflict", f"KubeVirt already offers {device} as {name}."))
    plan.unpermitted = len(lacking) if found and spec.permit_in_kube_virt else 0
    if lacking:
        where = ".".join(found.parent) + f" of the {found.kind.name} object" if found else "KubeVirt's configuration"
        plan.kubevirt = f"Add to permittedHostDevices.pciHostDevices in {where}: {orjson.dumps(lacking).decode()}"
    elif permitted:
        plan.kubevirt = "Permitted"
    for node, bound in passthrough.bound.items():
        advertised = dict(builder.snapshot.nodes[node].allocatable)
        for name in sorted(permitted):
            count = sum(bound.get(_function(entry), 0) for entry in spec.passthrough if entry.resource_name == name)
            if (offered := int(parse_quantity(advertised.get(name, "0")))) < count:
                message = (
                    f"{count} of {name} are bound but the node advertises {offered}; restart its virt-handler pod."
                )
                passthrough.problems.setdefault(node, Problem("NotAdvertised", message))


def plan_virtualization(
    builder: Builder, members: list[Member], clock: Clock, *, needs_driver: bool
) -> VirtualizationPlan:
    policy, plan = builder.policy, VirtualizationPlan()
    spec = (not policy.deleting and policy.spec.virtualization) or Virtualization()
    if spec.kvm:
        plan.kvm = plan_kvm(builder, [member.node for member in members if member.selected])
    plan.passthrough = plan_passthrough(builder, spec.passthrough, members, clock, needs_driver=needs_driver)
    for name in sorted({entry.resource_name for entry in spec.passthrough}):
        functions = [_function(entry) for entry in spec.passthrough if entry.resource_name == name]
        counts = [sum(bound.get(function, 0) for function in functions) for bound in plan.passthrough.bound.values()]
        plan.resources.append({"resourceName": name, "nodes": sum(map(bool, counts)), "functions": sum(counts)})
    if spec.permit_in_kube_virt:
        plan.permit = {_function(entry): entry.resource_name for entry in spec.passthrough}
    if spec.passthrough:
        _compare_with_kubevirt(builder, spec, plan)
    return plan
