"""The objects that a policy settles on, worked out with no cluster."""

from api import Json, kinds
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.revision import Revision
from controller.loaders.daemonset.loader import loader_pods
from controller.loaders.kmm import module, plugin
from controller.loaders.kmm.proof import Proof
from controller.loaders.kmm.reading import KMM
from controller.objects.accounts import loader_account_objects
from controller.objects.context import PlanContext
from controller.objects.effects import Effects
from controller.objects.manifests import identity
from controller.operands.interface import Wanted
from controller.operands.own.driver import DriverOperands
from controller.operands.registry import Operands
from controller.snapshot.clock import Clock
from controller.snapshot.policy import Policy
from controller.snapshot.snapshot import Settings, Snapshot
from controller.virtualization.plan import plan_virtualization


def render(policy: Policy, settings: Settings, loader: str, kernels: list[str]) -> list[Json]:
    """The policy's objects, for a cluster that is not OpenShift and has every API that the policy asks for."""
    spec, driver, mode = policy.spec, policy.spec.kernel_module, policy.spec.resource_registration or ""
    # With no ConfigMap to copy, templates keep the names that they have.
    snapshot = Snapshot(settings, served={kind: kind not in (kinds.SCC, kinds.CONFIG_MAP) for kind in kinds.CHILDREN})
    if spec.xpu.config_map_override:
        snapshot.objects[kinds.CONFIG_MAP] = {spec.xpu.config_map_override: {"data": {"config.yaml": "{}"}}}
    context = PlanContext(policy, snapshot, Clock(0))

    objects = loader_account_objects(context) if driver or spec.virtualization else []
    settings_asked, driver_operands, _, _ = Operands(context).asked([], Revision(context.names))
    operands = Operands(context, [settings_asked])
    kmm_can_run_it = mode == "dp" or (mode == "dra" and not spec.moved_kubelet_root)
    is_delegated = kmm_can_run_it and not spec.needs_setting_up and loader == spec.operands_managed_by == KMM
    wanted = Wanted(settings_asked.as_delegated() if is_delegated else settings_asked, loader_has_classes=is_delegated)
    children = Effects.of(operands.objects(wanted._replace(own=frozenset({settings_asked.own})), [])).children
    revision = Revision(context.names, driver, loader, bool(driver and driver.manual), wanted.settings, driver_operands)
    drivers = list(filter(None, map(revision.driver, dict.fromkeys(kernels))))
    children += DriverOperands(context).objects({each.digest: each for each in drivers})
    objects += {identity(child.obj): child.obj for child in children}.values()
    sections = plugin.section(operands.plugins[mode], wanted.settings, with_classes=True) if is_delegated else {}
    if driver:
        if loader == KMM:
            version = plugin.version_of(DesiredRevision(revision, spec.upgrade), [])
            section = module.with_every_spelling(module.module_loader(context, driver, version))
            sections = {"moduleLoader": section, **sections}
        resident = Proof(context).pods if loader == KMM else loader_pods(context)
        objects += map(resident.daemon_set, drivers)
    if sections:
        objects.append(module.module(context, sections))
    virtualization = plan_virtualization(context, [], DesiredRevision(revision, spec.upgrade))
    return objects + [child.obj for child in Effects.of(virtualization.effects).children]
