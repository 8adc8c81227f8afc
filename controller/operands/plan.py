"""Which operands a policy has, and whether we or KMM run its plugin."""

from typing import NamedTuple

from api import Json, kinds
from controller.drivers.member import Member
from controller.objects.manifests import Builder
from controller.operands import device_plugin, dra, kueue, nfd, xpu_manager
from controller.snapshot import pod as pods
from controller.snapshot.problem import Problem

NOT_APPLICABLE = "N/A"
_PLUGINS = {"dp": device_plugin, "dra": dra}
ROLES = {"dp": pods.DEVICE_PLUGIN, "dra": pods.DRA_PLUGIN}
_SECTIONS = {"dp": "devicePlugin", "dra": "dra"}
_COLUMNS = {"dp": "devicePluginStatus", "dra": "draStatus"}


class Operands(NamedTuple):
    section: Json  # for the Module, where KMM runs the plugin
    columns: dict[str, str]
    pending: list[str]  # operands with fewer pods ready than nodes open to them


def usable_mode(builder: Builder, members: list[Member]) -> str:
    """The policy's resourceRegistration, unless the cluster cannot serve it."""
    mode = builder.policy.spec.resource_registration or ""
    missing = Problem(
        "DRANotAvailable", "Dynamic Resource Allocation (resource.k8s.io/v1) is not enabled in the cluster."
    )
    absent = mode == "dra" and not builder.served(kinds.DEVICE_CLASS, missing)
    # Where the plugin runs, a wrong answer from one API server must not drain the fleet.
    return "" if absent and not any(member.state.plugin == mode for member in members) else mode


def kmm_has_plugin(live_module: Json | None) -> bool:
    return bool(live_module and "deletionTimestamp" not in live_module["metadata"]) and any(
        name in (live_module or {}).get("spec", {}) for name in _SECTIONS.values()
    )


def _not_yet_gated(builder: Builder, role: str, gate: str) -> bool:
    """A DaemonSet of Intel's gets our node selector only once its nodes have our label, or its pods would all stop."""
    snapshot, name = builder.snapshot, builder.names.child(role)
    live = snapshot.get(kinds.DAEMON_SET, name)
    if not live or gate in live["spec"]["template"]["spec"].get("nodeSelector", {}):
        return False
    nodes = (snapshot.nodes.get(node) for node in snapshot.pods_by_node(role, name))
    return any(node and builder.names.state not in node.states for node in nodes)


def _add_plugins(builder: Builder, mode: str, open_modes: set[str], by_kmm: bool) -> Json:
    """Never both at once: each side starts only when the other's pods are gone."""
    snapshot, names = builder.snapshot, builder.names
    live_module = snapshot.get(kinds.MODULE, names.module)
    kmm_runs_it = kmm_has_plugin(live_module) or bool(snapshot.pods_of(pods.KMM_PLUGIN, names.module))
    we_run_it = False
    for each, plugin in _PLUGINS.items():
        role = ROLES[each]
        ours = snapshot.get(kinds.DAEMON_SET, names.child(role)) or snapshot.pods_of(role, names.child(role))
        we_run_it |= bool(ours)
        if each != mode and each not in open_modes and not snapshot.pods_of(role, names.child(role)):
            continue
        # The outgoing plugin stays as it is until the last node has closed to it.
        frozen = each != mode
        plugin.add_support(builder, by_kmm=by_kmm or kmm_runs_it, frozen=frozen)
        if not by_kmm and not kmm_runs_it and (each == mode or each in open_modes):
            daemon_set = plugin.plugin(builder).daemon_set(builder, {names.plugin: each})
            adopting = _not_yet_gated(builder, role, names.plugin)
            live = snapshot.get(kinds.DAEMON_SET, names.child(role))
            gated = not live or names.plugin in live["spec"]["template"]["spec"].get("nodeSelector", {})
            builder.add(daemon_set, frozen=adopting or (frozen and gated))
    section: Json = _PLUGINS[mode].module_section(builder) if by_kmm and not we_run_it else {}
    return section


def _counts(builder: Builder, role: str) -> tuple[int, int]:
    status = (builder.snapshot.get(kinds.DAEMON_SET, builder.names.child(role)) or {}).get("status", {})
    return status.get("numberReady", 0), status.get("desiredNumberScheduled", 0)


def _note_idle_fields(builder: Builder, mode: str) -> None:
    spec = builder.policy.spec
    for idle, message in (
        (spec.dp.levelzero, "dp.levelzero is deprecated: the device plugin no longer has that container."),
        (
            spec.prometheus_integration and not spec.resource_monitoring,
            "prometheusIntegration needs resourceMonitoring.",
        ),
        (spec.health and not spec.resource_monitoring, "The limits in health need resourceMonitoring."),
        (spec.enable_kueue and not (spec.kueue and mode), "enableKueue needs kueue and resourceRegistration."),
    ):
        if idle:
            builder.notes.append(Problem("NoEffect", message))


def plan_operands(builder: Builder, members: list[Member], mode: str, *, by_kmm: bool) -> Operands:
    spec, names, snapshot = builder.policy.spec, builder.names, builder.snapshot
    open_modes = {m.state.plugin for m in members} | {m.node.labels.get(names.plugin, "") for m in members}
    section = _add_plugins(builder, mode, open_modes, by_kmm)
    monitored = spec.resource_registration if spec.resource_monitoring else None
    if monitored and (mode or (monitored in open_modes and snapshot.get(kinds.DAEMON_SET, names.child(pods.MONITOR)))):
        xpu_manager.add(builder, monitored, frozen=_not_yet_gated(builder, pods.MONITOR, names.monitor))
    if spec.use_nfd_labeling and not builder.policy.deleting:
        nfd.add(builder)
    if mode and monitored and spec.prometheus_integration:
        xpu_manager.add_prometheus(builder)
    if mode and spec.enable_kueue:
        kueue.add(builder, mode, [member.node for member in members if member.selected])
    _note_idle_fields(builder, mode)

    counts: dict[str, tuple[str, int, int]] = {}
    if mode:
        status = (snapshot.get(kinds.MODULE, names.module) or {}).get("status", {}).get(_SECTIONS[mode], {})
        from_kmm: tuple[int, int] = status.get("availableNumber", 0), status.get("desiredNumber", 0)
        counts[_COLUMNS[mode]] = (ROLES[mode], *(from_kmm if by_kmm else _counts(builder, ROLES[mode])))
        if monitored:
            counts["xpuManagerStatus"] = (pods.MONITOR, *_counts(builder, pods.MONITOR))
    columns = dict.fromkeys((*_COLUMNS.values(), "xpuManagerStatus"), NOT_APPLICABLE)
    columns |= {column: f"{ready}/{desired}" for column, (_, ready, desired) in counts.items()}
    expected = sum(member.state.plugin == mode and member.node.up for member in members)
    return Operands(section, columns, [role for role, ready, _ in counts.values() if ready < expected])
