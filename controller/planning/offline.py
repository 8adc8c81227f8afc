"""The objects that a policy settles on, worked out with no cluster."""

from api import Json, kinds, labels
from controller.drivers.history import Revision
from controller.loaders import daemonset, module
from controller.objects.manifests import Builder
from controller.operands.access import add_loader_account
from controller.operands.plan import plan_operands
from controller.snapshot.clock import Clock
from controller.snapshot.policy import Policy
from controller.snapshot.snapshot import Settings, Snapshot
from controller.snapshot.state import KMM
from controller.virtualization.plan import plan_virtualization


def render(policy: Policy, settings: Settings, loader: str, kernels: list[str]) -> list[Json]:
    """For a cluster that is not OpenShift, and has every API that the policy asks for."""
    spec, names = policy.spec, labels.Names(policy.name, settings.namespace)
    snapshot = Snapshot(settings, served={kind: kind != kinds.SCC for kind in kinds.CHILDREN})
    builder, driver, mode = Builder(policy, snapshot, names), spec.kernel_module, spec.resource_registration or ""
    if spec.xpu.config_map_override:
        snapshot.objects[kinds.CONFIG_MAP] = {spec.xpu.config_map_override: {"data": {"config.yaml": "{}"}}}
    if driver or spec.virtualization:
        add_loader_account(builder)
    sections = plan_operands(builder, [], mode, by_kmm=bool(mode) and loader == spec.operands_managed_by == KMM).section
    if driver:
        revision = Revision(names, driver, loader, driver.manual)
        if loader == KMM:
            sections = {"moduleLoader": module.module_loader(builder, driver, revision.version), **sections}
        else:
            for resolved in filter(None, map(revision.driver, dict.fromkeys(kernels))):
                builder.add(daemonset.daemon_set(builder, resolved))
    if sections:
        builder.add(module.module(builder, sections))
    plan_virtualization(builder, [], Clock(0), needs_driver=bool(driver))
    return [child.obj for child in builder.children]
