"""XPU Manager, and its Service and ServiceMonitor."""

from collections.abc import Iterator

from api import Json, kinds
from api.labels import Names
from controller.drivers.revision import OperandSettings
from controller.node.facts import Stops
from controller.node.labels import NodeLabels, lineup_for
from controller.objects.accounts import account_objects
from controller.objects.context import PlanContext, memoized
from controller.objects.effects import Child, Effect, Error
from controller.operands.daemon_set import LiveDaemonSet, OperandPod, node_affinity
from controller.operands.intel import collector, gpus, images
from controller.operands.intel.gpus import GPU_DRIVER, XPUMD_SOCKETS
from controller.operands.intel.settings import CONFIG_KEY, read_override
from controller.operands.interface import Wanted
from controller.operands.own.config_maps import content_of
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.snapshot.workload import Workload
from controller.stored.digests import content_hash
from controller.stored.lineup import mode_of
from controller.stored.state import NodeState

_APP = {"app": "intel-xpumanager"}


class XPUManager:
    role, column = gpus.MONITOR, "xpuManagerStatus"
    # It holds a claim or a device, and crashes if the driver goes first.
    stops = Stops.BEFORE_THE_PLUGIN
    has_its_own_run_label = True

    def __init__(self, context: PlanContext) -> None:
        self._context, self._names = context, context.names
        self.live = LiveDaemonSet(context, self.role)
        self._account, self._own_map = self._names.child("xpu-manager-sa"), self._names.child("xpumanager-otel-config")

    def runs_in(self, operands: str, settings: OperandSettings) -> bool:
        return mode_of(operands) == settings.mode and settings.spec.resource_monitoring

    def may_run_on(self, node: Node) -> bool:
        return True

    def mark(self, settings: OperandSettings) -> str:
        return settings.config

    def part_of(self, settings: OperandSettings) -> str:
        return settings.hash_without("dp", "dra", "kubeletRootDir", "operands") + settings.outside

    def pod_spec(self, settings: OperandSettings) -> Json:
        return {"containers": [self.pod(settings).container]}

    def node_labels(self, node: Node, state: NodeState) -> NodeLabels:
        lacks_driver = any(self._lacks_gpu_driver(node, names) for names in self._context.other_policies)
        lineup = "" if lacks_driver else lineup_for(self.role, state, uses_the_device=True)
        return {self._names.monitor: mode_of(lineup) or None}

    def _lacks_gpu_driver(self, node: Node, names: Names) -> bool:
        return gpus.lacks_gpu_driver(self._context.snapshot.policies[names.policy].spec, node.state(names))

    def owners_to_stop(self, node: Node) -> list[str]:
        """It cannot outlive a GPU driver, whichever policy it belongs to."""
        others = self._context.other_policies if self._lacks_gpu_driver(node, self._names) else []
        return [self.live.name, *(names.child(self.role) for names in others)]

    def is_consumer(self, workload: Workload, state: NodeState) -> bool:
        return False

    def objects(self, wanted: Wanted) -> Iterator[Effect]:
        context, modes = self._context, wanted.own_modes | wanted.delegated_modes
        is_current = wanted.settings.spec.resource_monitoring
        # Plugins that were started with it may need it, so it stays until the last of those has gone.
        is_outgoing = bool(self.live.obj and modes) and (wanted.in_transition or not wanted.settings.mode)
        known = [each for each in (wanted.settings, *wanted.earlier) if each.spec.resource_monitoring]
        if not known or not (is_current or is_outgoing):
            return
        settings, frozen = known[0], self.live.awaits_labels or not is_current
        support = [*account_objects(context, self.role, self._account, capabilities=("SYS_ADMIN",))]
        # Pods with earlier settings may still mount ours, or have a claim from the template.
        if not settings.spec.xpu.config_map_override or wanted.in_transition:
            support.append(_configuration(context, self._own_map, settings))
        if "dra" in (settings.mode, *modes):
            support.append(_claim_template(context))
        yield from (Child(obj, frozen=frozen) for obj in support)
        yield from self._copies_of_overrides(known)
        in_both_modes = bool(modes - {settings.mode})
        yield Child(_daemon_set(context, settings, self._config_map(settings), in_both_modes), frozen=frozen)

    def _is_as_it_was(self, settings: OperandSettings) -> bool:
        """Whether the admin's ConfigMap still has the content that those settings were made with."""
        return content_hash(read_override(self._context, settings.spec.xpu.config_map_override)) == settings.outside

    def _name_of_copy(self, settings: OperandSettings) -> str:
        return self._names.child(f"xpumanager-config-{settings.outside}")

    def _copies_of_overrides(self, known: list[OperandSettings]) -> Iterator[Child]:
        """One for each content that a revision has had, made while the original has it. A rollback mounts that."""
        snapshot = self._context.snapshot
        by_name = {self._name_of_copy(each): each for each in known if each.spec.xpu.config_map_override}
        for name, settings in by_name.items():
            if copy := snapshot.get(kinds.CONFIG_MAP, name):
                yield Child(copy, frozen=True)
            elif self._is_as_it_was(settings):
                content = content_of(snapshot.objects[kinds.CONFIG_MAP][settings.spec.xpu.config_map_override])
                yield Child(self._context.make(kinds.CONFIG_MAP, name, immutable=True, **content), frozen=True)

    def _config_map(self, settings: OperandSettings) -> str:
        if not (override := settings.spec.xpu.config_map_override):
            return self._own_map
        has_a_copy = self._context.snapshot.get(kinds.CONFIG_MAP, copy := self._name_of_copy(settings))
        return copy if has_a_copy and not self._is_as_it_was(settings) else override

    def pod(self, settings: OperandSettings) -> OperandPod:
        xpu = settings.spec.xpu
        resources: Json = {"requests": {"cpu": "10m", "memory": "128Mi"}, "limits": {"cpu": "100m", "memory": "512Mi"}}
        if settings.mode == "dra":
            resources["claims"] = [{"name": "monitor-claim"}]
        else:
            resources["limits"][f"{GPU_DRIVER}/{xpu.monitoring_resource}"] = "1"
        container = {
            "name": gpus.CONTAINER_OF[self.role],
            "image": images.image(self._context, images.XPU_MANAGER, xpu.image),
            "args": [f"--config=/etc/xpumd/{CONFIG_KEY}"],
            "ports": [{"name": "http", "containerPort": collector.PORT, "protocol": "TCP"}],
            "resources": resources,
            # Engine utilisation cannot be read without it.
            "securityContext": {"capabilities": {"drop": ["ALL"], "add": ["SYS_ADMIN"]}},
            "volumeMounts": [{"name": "config", "mountPath": "/etc/xpumd", "readOnly": True}],
        }
        selector = {"app.kubernetes.io/name": "xpumd", **_APP}
        return OperandPod(self.role, selector, self._account, container, [XPUMD_SOCKETS], "spc_t", is_critical=False)


@memoized
def _configuration(context: PlanContext, name: str, settings: OperandSettings) -> Json:
    return context.make(kinds.CONFIG_MAP, name, data={CONFIG_KEY: collector.configuration(settings.spec)})


@memoized
def _claim_template(context: PlanContext) -> Json:
    """Its spec is immutable, and the server drops the tolerations where their feature gate is off."""
    everything = {"deviceClassName": GPU_DRIVER, "adminAccess": True, "allocationMode": "All"}
    unhealthy_too = {"tolerations": [{"effect": "NoSchedule"}, {"effect": "NoExecute"}]}
    claim = {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": everything | unhealthy_too}]}}}
    return context.make(kinds.CLAIM_TEMPLATE, context.names.child("monitor-claim"), spec=claim)


@memoized
def _daemon_set(context: PlanContext, settings: OperandSettings, config_map: str, in_both_modes: bool) -> Json:
    run_label, manager = context.names.monitor, XPUManager(context)
    fields: Json = {"volumes": [XPUMD_SOCKETS.volume(), {"name": "config", "configMap": {"name": config_map}}]}
    # While the mode is being switched, nodes that are still in the other one keep their pods.
    fields |= (
        {"affinity": node_affinity(run_label, "Exists")}
        if in_both_modes
        else {"nodeSelector": {run_label: settings.mode}}
    )
    if settings.mode == "dra":
        template = context.names.child("monitor-claim")
        fields["resourceClaims"] = [{"name": "monitor-claim", "resourceClaimTemplateName": template}]
    return manager.pod(settings).daemon_set(context, settings, manager.part_of(settings), **fields)


def prometheus_objects(context: PlanContext) -> Iterator[Effect]:
    port = {"name": "http", "port": collector.PORT, "targetPort": "http", "protocol": "TCP"}
    service = context.make(kinds.SERVICE, _APP["app"], shared=True, spec={"selector": _APP, "ports": [port]})
    service["metadata"]["labels"] |= _APP
    yield Child(service)
    message = "prometheusIntegration is set, but the cluster has no ServiceMonitor API."
    if problem := context.lacks(kinds.SERVICE_MONITOR, Problem("PrometheusNotInstalled", message)):
        yield Error(problem)
        return
    spec = {"selector": {"matchLabels": _APP}, "endpoints": [{"port": "http", "path": "/metrics", "interval": "5s"}]}
    monitor = context.make(kinds.SERVICE_MONITOR, _APP["app"], shared=True, spec=spec)
    monitor["metadata"]["labels"] |= _APP
    yield Child(monitor)
