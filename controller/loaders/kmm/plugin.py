"""operandsManagedBy: KMM, which puts the device plugin or DRA plugin into the Module."""

from api import Json, kinds
from controller.drivers.desired_revision import DesiredRevision
from controller.loaders.kmm.live import LiveKMM
from controller.loaders.kmm.reading import KMM, PLUGIN_POD
from controller.objects.effects import Effect, Note
from controller.operands.plugin import Delegation, PluginOperand
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem

_SECTION_OF_MODE = {"dp": "devicePlugin", "dra": "dra"}
SECTIONS = tuple(_SECTION_OF_MODE.values())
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
    has_dra = "dra" in kmm.context.snapshot.spec_fields.get(kinds.MODULE, ())
    return _is_in_the_spec(kmm, mode) and kmm.served and (mode == "dp" or has_dra)


def fallback_notes(kmm: LiveKMM, mode: str) -> list[Effect]:
    if not _is_in_the_spec(kmm, mode) or is_asked_for(kmm, mode):
        return []
    cause = "this KMM is too old to run DRA drivers" if kmm.served else "KMM is not installed"
    return [Note(Problem("OperandFallback", f"operandsManagedBy is KMM, but {cause}; the operator runs the plugin."))]


def _is_in_the_module(kmm: LiveKMM) -> bool:
    return not kmm.is_being_deleted and any(name in kmm.spec for name in SECTIONS)


def delegation(kmm: LiveKMM, revision: DesiredRevision, nodes: list[ManagedNode]) -> Delegation:
    mode = kmm.context.policy.spec.resource_registration or ""
    status = kmm.module.get("status", {}).get(_SECTION_OF_MODE.get(mode), {})
    return Delegation(
        mode=mode if mode and _is_to_run_it(kmm, revision, nodes, mode) else "",
        is_running=_is_in_the_module(kmm) or bool(kmm.pods_by_node(PLUGIN_POD)),
        counts=(status.get("availableNumber", 0), status.get("desiredNumber", 0)),
        pods=kmm.pods_by_node(PLUGIN_POD),
    )


def _is_to_run_it(kmm: LiveKMM, revision: DesiredRevision, nodes: list[ManagedNode], mode: str) -> bool:
    """KMM's plugin reaches only the nodes that KMM serves, so until that is all of them, ours runs."""
    running, loader = _is_in_the_module(kmm), revision.revision.loader
    served = [managed for managed in nodes if managed.state.operands]
    # While KMM cannot be read, and while the policy is on its way out, the plugin stays where it is.
    if running and (kmm.unreadable or (revision.deleting and not revision.keep_drivers)):
        return any(managed.state.operands == mode for managed in served)
    if not is_asked_for(kmm, revision.operands) or loader not in ("", KMM):
        return False
    is_awaited = (running or not served) and not kmm.is_being_deleted and kmm.may_yet_answer()
    if not kmm.is_working and not is_awaited:
        return False
    if running and bool(kmm.container) != (loader == KMM):
        # A driver is being added or removed.
        return False
    return all(
        state.operands == mode
        and state.driver.loader == loader
        and (running or state.driver.version == revision.version)
        for state in (managed.state for managed in served if managed.node.up)
    )


def section(operand: PluginOperand | None) -> Json:
    """The part of the Module's spec that runs this plugin."""
    if operand is None:
        return {}
    plugin, left_to_kmm = operand.plugin(health_port=_HEALTH_PORT), _LEFT_TO_KMM[operand.mode]
    paths = [path for path in plugin.paths if path.path not in left_to_kmm]
    container: Json = {
        key: plugin.container[key] for key in ("image", "command", "args", "resources") if key in plugin.container
    }
    container["env"] = [variable for variable in plugin.container["env"] if variable["name"] not in left_to_kmm]
    container["volumeMounts"] = [path.volume_mount() for path in paths]
    fields: Json = {
        "container": container,
        "volumes": [path.volume() for path in paths],
        "serviceAccountName": plugin.account,
        "automountServiceAccountToken": plugin.token,
    }
    if operand.dra_driver:
        classes = [{"name": name, "selectors": selectors} for name, selectors in operand.device_classes().items()]
        fields |= {"driverName": operand.dra_driver, "deviceClasses": classes}
    return {_SECTION_OF_MODE[operand.mode]: fields}
