"""operandsManagedBy: KMM, which puts the device plugin or DRA plugin into the Module.

KMM changes a plugin on all of its nodes at once. So the part of the Module that nodes use is never changed: they move
to a new version that has the change or, where the Module has no versions, go by way of the operator's own plugin.
"""

from dataclasses import replace

from api import Json, kinds, labels
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.history import History
from controller.drivers.revision import OperandSettings, Revision
from controller.loaders.interface import Fleet
from controller.loaders.kmm.live import LiveKMM
from controller.loaders.kmm.reading import KMM, PLUGIN_POD
from controller.objects.agent_pod import SLEEP
from controller.objects.effects import Effect, Note
from controller.operands.plugin import Delegation, PluginOperand
from controller.rollout.managed_node import FoundNode
from controller.snapshot.problem import Problem
from controller.stored import digests

SECTION_OF_MODE = {"dp": "devicePlugin", "dra": "dra"}
# KMM always probes a DRA plugin on this port.
_HEALTH_PORT = 51515
# The paths and variables that KMM adds itself, or refuses.
_LEFT_TO_KMM = {
    "dp": {"/var/lib/kubelet/device-plugins"},
    "dra": {"NODE_NAME", "/var/lib/kubelet/plugins_registry", "/var/lib/kubelet/plugins", "/etc/cdi", "/var/run/cdi"},
}


def _is_in_the_spec(kmm: LiveKMM, mode: str) -> bool:
    return bool(mode) and kmm.context.policy.spec.operands_managed_by == KMM and not kmm.unreadable


def is_asked_for(kmm: LiveKMM, mode: str) -> bool:
    """Whether the spec asks KMM to run the plugin, and this KMM could."""
    if kmm.context.policy.spec.settings_beyond_kmm or kmm.context.policy.spec.needs_setting_up:
        return False
    has_dra = "dra" in kmm.context.snapshot.spec_fields.get(kinds.MODULE, ())
    can_run_it = mode == "dp" or (has_dra and not _has_another_root(kmm))
    return _is_in_the_spec(kmm, mode) and kmm.served and not kmm.name_is_taken and can_run_it


def _has_another_root(kmm: LiveKMM) -> bool:
    return bool(kmm.context.policy.spec.moved_kubelet_root)


def fallback_notes(kmm: LiveKMM, mode: str) -> list[Effect]:
    if not _is_in_the_spec(kmm, mode):
        return []
    if beyond := kmm.context.policy.spec.settings_beyond_kmm:
        cause = f"KMM cannot load a driver with {beyond[0].field}"
    elif kmm.context.policy.spec.needs_setting_up:
        cause = "KMM would start it before postLoad and the Driver operands"
    elif is_asked_for(kmm, mode):
        return []
    elif not kmm.served:
        cause = "KMM is not installed"
    elif kmm.name_is_taken:
        cause = f"Module {kmm.context.names.module} is someone else's"
    elif _has_another_root(kmm):
        cause = "KMM cannot follow kubeletRootDir"
    else:
        cause = "this KMM is too old to run DRA drivers"
    return [Note(Problem("OperandFallback", f"operandsManagedBy is KMM, but {cause}; the operator runs the plugin."))]


def _live_section(kmm: LiveKMM) -> Json:
    return {} if kmm.is_being_deleted else {key: kmm.spec[key] for key in SECTION_OF_MODE.values() if key in kmm.spec}


def delegation(kmm: LiveKMM) -> Delegation:
    section = _live_section(kmm)
    return Delegation(
        is_set_up=bool(section),
        is_known=not kmm.unreadable,
        pods=kmm.pods_by_node(PLUGIN_POD),
        pod_identity=(PLUGIN_POD, kmm.context.names.module),
        follows_run_label=not kmm.container,
        has_device_classes=bool(section.get("dra", {}).get("deviceClasses")),
        refusal=_why_no_plugin_pod(kmm) if section else None,
    )


def _why_no_plugin_pod(kmm: LiveKMM) -> Problem | None:
    snapshot, label = kmm.context.snapshot, (labels.KMM_PREFIX + "module.name", kmm.context.names.module)
    daemon_sets = snapshot.objects.get(kinds.DAEMON_SET, {})
    its_own = (name for name, obj in daemon_sets.items() if label in obj["metadata"].get("labels", {}).items())
    return next(filter(None, map(snapshot.why_no_pod, its_own)), None)


def _is_in_use(nodes: list[FoundNode]) -> bool:
    return any(found.state.delegated for found in nodes)


def is_to_run_it(kmm: LiveKMM, wanted: Revision, history: History, nodes: list[FoundNode]) -> bool:
    """Whether the next revision has KMM run its plugin. Where that cannot be yet, ours runs for a revision first."""
    mode, latest = wanted.operands.mode, history.latest
    if not mode:
        return False
    in_use, was_delegated = _is_in_use(nodes), latest is not None and latest.revision.operands.delegated
    if kmm.unreadable:
        return was_delegated or (in_use and not (latest and latest.revision.operands))
    if _has_a_fixed_version(kmm, wanted, nodes):
        return in_use and SECTION_OF_MODE[mode] in _live_section(kmm)
    if not is_asked_for(kmm, mode) or wanted.loader not in ("", KMM) or (kmm.container and not wanted.loader):
        return False
    has_operands = any(found.state.operands or found.state.stopped_operands for found in nodes)
    if not kmm.is_working:
        return not has_operands and not kmm.is_being_deleted and kmm.may_yet_answer()
    if in_use:
        return _fits_the_module(kmm, wanted, history)
    return not has_operands or was_delegated or latest is None or latest.fate.good or latest.fate.is_complete


def _has_a_fixed_version(kmm: LiveKMM, wanted: Revision, nodes: list[FoundNode]) -> bool:
    """Whether nodes are on the admin's version, or on none.

    Who runs the plugin can then change only with the next version.
    """
    versions = {found.state.driver.version for found in nodes if found.state.driver.loader == KMM}
    return wanted.loader == KMM and ("" in versions or (wanted.manual and wanted.version in versions))


def _fits_the_module(kmm: LiveKMM, wanted: Revision, history: History) -> bool:
    """Whether the wanted plugin can go into the Module with no effect on the nodes that run its present one."""
    if SECTION_OF_MODE[wanted.operands.mode] not in _live_section(kmm) or bool(kmm.container) != bool(wanted.loader):
        return False
    earlier = (record.revision.operands for record in reversed(history.records))
    running = next((settings for settings in earlier if settings.delegated), None)
    return bool(kmm.container) or running is None or running == wanted.operands.as_delegated()


def keeps_driver_out(kmm: LiveKMM, wanted: Revision, nodes: list[FoundNode]) -> bool:
    """Whether the driver must wait, since the Module runs a plugin with no driver.

    Adding one would stop that plugin.
    """
    return wanted.loader == KMM and bool(kmm.module) and not kmm.container and _is_in_use(nodes)


def as_way_back(kmm: LiveKMM, desired: DesiredRevision, nodes: list[FoundNode], detour: str) -> DesiredRevision:
    """The revision on the `detour` loader and with our own plugin, if it is a rollback that the Module cannot take yet.

    Nodes get their driver back at once that way, and pass to KMM when the last has left the Module's plugin.
    """
    revision = desired.revision
    if desired.direction != "back" or not keeps_driver_out(kmm, revision, nodes):
        return desired
    driver = revision.driver_on(detour, manual=False)
    return replace(desired, revision=driver.with_operands(revision.operands.as_undelegated()))


def version_of(desired: DesiredRevision, nodes: list[FoundNode]) -> str:
    """The Module's version. It is the revision's own, unless a change to the plugin needs one that no node has yet."""
    revision, settings = desired.revision, desired.revision.operands
    if revision.manual:
        return revision.version
    if settings.delegated:
        version = digests.version_beside(revision.version, settings.config)
        was_adopted = settings.config == desired.fate.adopted_operands
        return revision.version if was_adopted and all(n.state.driver.version != version for n in nodes) else version
    version = digests.version_beside(revision.version, "no plugin")
    for state in (found.state for found in nodes if found.state.delegated or found.state.change):
        if state.driver.version == (revision.version if state.delegated else version):
            return version
    return revision.version


def sections(kmm: LiveKMM, fleet: Fleet, module_loader: Json) -> Json:
    """The part of the Module's spec that runs a plugin. Empty if it is to have none."""
    desired = fleet.decision.desired
    revision = desired.revision
    # The Module is being held at an earlier version, whose nodes would get another plugin at once.
    is_held = bool(module_loader) and module_loader["container"].get("version") not in (None, desired.version)
    if revision.operands.delegated:
        if is_held:
            return _live_section(kmm)
        operand = fleet.plugins[revision.operands.mode]
        wanted = section(operand, revision.operands, with_classes=fleet.operands.loader_has_classes)
        is_new_version = module_loader.get("container", {}).get("version") != kmm.container.get("version")
        return wanted if is_new_version else _with_running_args(wanted, kmm, operand, revision.operands)
    if not any(each.state.delegated or each.found.delegated for each in fleet.nodes):
        return {}
    live = _live_section(kmm)
    if not kmm.container or revision.loader != KMM or is_held:
        return live
    # Without the section KMM would stop the plugin of every version, so the new version gets one that does nothing.
    idle = {"image": kmm.context.snapshot.settings.agent_image, "command": SLEEP}
    return {key: fields | {"container": idle} for key, fields in live.items()}


def _with_running_args(wanted: Json, kmm: LiveKMM, operand: PluginOperand, settings: OperandSettings) -> Json:
    """The plugin's section, with the arguments that it runs with if those will do.

    KMM would restart every node's plugin to change them.
    """
    key = SECTION_OF_MODE[operand.mode]
    running = _live_section(kmm).get(key, {}).get("container", {}).get("args")
    if not running or not operand.plugin(settings, health_port=_HEALTH_PORT).can_keep(running):
        return wanted
    return {key: wanted[key] | {"container": wanted[key]["container"] | {"args": running}}}


def section(operand: PluginOperand, settings: OperandSettings, *, with_classes: bool) -> Json:
    """The Module's devicePlugin or dra section for that operand."""
    plugin, left_to_kmm = operand.plugin(settings, health_port=_HEALTH_PORT), _LEFT_TO_KMM[operand.mode]
    paths = [path for path in plugin.paths if (path.mount or path.path) not in left_to_kmm]
    carried = ("image", "command", "args", "resources")
    container: Json = {key: plugin.container[key] for key in carried if key in plugin.container}
    container["env"] = [variable for variable in plugin.container["env"] if variable["name"] not in left_to_kmm]
    container["volumeMounts"] = [path.volume_mount() for path in paths]
    fields: Json = {
        "container": container,
        "volumes": [path.volume() for path in paths],
        "serviceAccountName": plugin.account,
        "automountServiceAccountToken": plugin.token,
    }
    if operand.dra_driver:
        fields["driverName"] = operand.dra_driver
    if with_classes and (classes := operand.device_classes(settings)):
        fields["deviceClasses"] = [
            {"name": each["metadata"]["name"], "selectors": each["spec"]["selectors"]} for each in classes
        ]
    return {SECTION_OF_MODE[operand.mode]: fields}
