"""A policy's spec.virtualization as a whole."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import orjson
from kubernetes.utils.quantity import parse_quantity

from api import Json, kinds
from api.v1alpha1.virtualization import Passthrough, Virtualization
from controller.drivers.desired_revision import DesiredRevision
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect, Error
from controller.rollout.managed_node import ManagedNode
from controller.snapshot import pod as pods
from controller.snapshot.problem import Problem
from controller.virtualization import kubevirt, kvm
from controller.virtualization.kvm import KVMNode
from controller.virtualization.passthrough import NO_DEVICE, PassthroughPlan, plan_passthrough
from controller.virtualization.reports import replace_skipped


@dataclass(frozen=True)
class VirtualizationPlan:
    # By node. None if the policy does not ask for KVM.
    kvm: dict[str, KVMNode] | None
    passthrough: PassthroughPlan
    # As in status.
    resources: list[Json]
    kubevirt: str
    # Resource names for KubeVirt to permit, by physical function, and how many it does not permit yet.
    permit: dict[str, str]
    unpermitted: int
    effects: list[Effect]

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


_NOTHING = VirtualizationPlan(None, PassthroughPlan(), [], "", {}, 0, [])


class _InKubeVirt(NamedTuple):
    """How the bound functions compare with what KubeVirt permits."""

    summary: str
    permitted: set[str]
    unpermitted: int
    errors: list[Effect]


def _function(entry: Passthrough) -> str:
    return entry.physical_function.lower()


def _bound(spec: Virtualization, by_function: dict[str, int], resource: str) -> int:
    return sum(by_function.get(_function(entry), 0) for entry in spec.passthrough if entry.resource_name == resource)


def _compare_with_kubevirt(context: PlanContext, spec: Virtualization, device_ids: dict[str, str]) -> _InKubeVirt:
    found, errors = kubevirt.find(context.snapshot), list[Effect]()
    if not found and spec.permit_in_kube_virt and spec.passthrough:
        missing = Problem("KubeVirtNotInstalled", "permitInKubeVirt is set, but KubeVirt is not installed.")
        errors.append(Error(context.lacks(kinds.KUBEVIRT, missing) or missing))
    lacking, permitted = [], set()
    for entry in spec.passthrough:
        if not (device := device_ids.get(_function(entry))):
            continue
        name = found.permits(device) if found else None
        if name == entry.resource_name:
            permitted.add(entry.resource_name)
            continue
        lacking.append({found.selector if found else "pciVendorSelector": device, "resourceName": entry.resource_name})
        if name and spec.permit_in_kube_virt:
            errors.append(Error(Problem("KubeVirtConflict", f"KubeVirt already offers {device} as {name}.")))
    summary = "Permitted" if permitted else ""
    if lacking:
        where = ".".join(found.parent) + f" of the {found.kind.name} object" if found else "KubeVirt's configuration"
        summary = f"Add to permittedHostDevices.pciHostDevices in {where}: {orjson.dumps(lacking).decode()}"
    return _InKubeVirt(summary, permitted, len(lacking) if found and spec.permit_in_kube_virt else 0, errors)


def _unadvertised(
    context: PlanContext, spec: Virtualization, passthrough: PassthroughPlan, permitted: set[str]
) -> dict[str, Problem]:
    problems: dict[str, Problem] = {}
    for node, by_function in passthrough.bound.items():
        advertised = dict(context.snapshot.nodes[node].allocatable)
        for name in sorted(permitted):
            count, offered = _bound(spec, by_function, name), int(parse_quantity(advertised.get(name, "0")))
            if offered < count:
                message = (
                    f"{count} of {name} are bound but the node advertises {offered}; restart its virt-handler pod."
                )
                problems.setdefault(node, Problem("NotAdvertised", message))
    return problems


def plan_virtualization(
    context: PlanContext, nodes: list[ManagedNode], revision: DesiredRevision
) -> VirtualizationPlan:
    policy, effects, with_kvm = context.policy, list[Effect](), None
    spec = None if policy.deleting else policy.spec.virtualization
    if not spec and not any(context.names.passthrough in managed.node.labels for managed in nodes):
        return _NOTHING
    spec = spec or Virtualization()
    if spec.kvm:
        selected = [managed.node for managed in nodes if managed.selected]
        if revision.leaving_is_blocked:
            have_pods = context.snapshot.pods_by_node(pods.KVM, context.names.id)
            selected = [node for node in context.snapshot.nodes.values() if node.name in have_pods]
        with_kvm = {node.name: kvm.observe(context, node) for node in selected}
        effects += [Child(kvm.daemon_set(context), frozen=revision.leaving_is_blocked)]
        effects += replace_skipped(context, pods.KVM, selected)
    passthrough = plan_passthrough(context, spec.passthrough, nodes, revision)
    resources: list[Json] = []
    for name in sorted({entry.resource_name for entry in spec.passthrough}):
        counts = [_bound(spec, by_function, name) for by_function in passthrough.bound.values()]
        resources.append({"resourceName": name, "nodes": sum(map(bool, counts)), "functions": sum(counts)})
    compared = _compare_with_kubevirt(context, spec, passthrough.device_ids)
    unadvertised = _unadvertised(context, spec, passthrough, compared.permitted)
    problems = passthrough.problems | {
        node: each for node, each in unadvertised.items() if node not in passthrough.problems
    }
    return VirtualizationPlan(
        kvm=with_kvm,
        passthrough=replace(passthrough, problems=problems),
        resources=resources,
        kubevirt=compared.summary,
        permit={_function(entry): entry.resource_name for entry in spec.passthrough if spec.permit_in_kube_virt},
        unpermitted=compared.unpermitted,
        effects=[*effects, *passthrough.effects, *compared.errors],
    )
