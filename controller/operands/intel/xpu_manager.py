"""XPU Manager, and its Service and ServiceMonitor."""

from collections.abc import Iterator

import yaml

from api import Json, kinds
from controller.node.facts import Stops
from controller.node.labels import NodeLabels, device_is_usable
from controller.objects.accounts import account_objects
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect, Error
from controller.operands.daemon_set import LiveDaemonSet, OperandPod
from controller.operands.intel import collector, gpus, images
from controller.operands.intel.gpus import GPU_DRIVER, XPUMD_SOCKETS
from controller.operands.interface import Wanted
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.snapshot.workload import Workload
from controller.stored.digests import content_hash
from controller.stored.state import NodeState

_APP = {"app": "intel-xpumanager"}
_KEY = "config.yaml"


class XPUManager:
    role, column = gpus.MONITOR, "xpuManagerStatus"
    # It holds a claim or a device, and crashes if the driver goes first.
    stops = Stops.BEFORE_THE_PLUGIN
    outlives_consumers = False

    def __init__(self, context: PlanContext) -> None:
        self._context, self._spec, self._names = context, context.policy.spec, context.names
        self._live = LiveDaemonSet(context, self.role, context.names.monitor)
        self._account, self._own_map = self._names.child("xpu-manager-sa"), self._names.child("xpumanager-otel-config")

    def runs_in(self, mode: str) -> bool:
        return bool(mode) and self._spec.resource_monitoring

    def node_labels(self, node: Node, state: NodeState) -> NodeLabels:
        others = (node.state(names) for names in self._context.other_policies)
        may_run = state.operands and device_is_usable(state) and not any(map(gpus.lacks_gpu_driver, others))
        return {self._names.monitor: state.operands if may_run else None}

    def owners_to_stop(self, node: Node) -> list[str]:
        """It cannot outlive a GPU driver, whichever policy it belongs to."""
        others = self._context.other_policies if gpus.lacks_gpu_driver(node.state(self._names)) else []
        return [self._live.name, *(names.child(self.role) for names in others)]

    def is_consumer(self, workload: Workload, state: NodeState) -> bool:
        return False

    def is_serving(self, node: Node) -> bool:
        return self._live.is_ready_on(node)

    def objects(self, wanted: Wanted) -> Iterator[Effect]:
        context, spec, mode = self._context, self._spec, self._spec.resource_registration or ""
        is_winding_down = mode in wanted.open_modes and bool(self._live.obj)
        if not self.runs_in(mode) or not (wanted.mode or is_winding_down):
            return
        override, own_config = spec.xpu.config_map_override, collector.configuration(spec)
        config = self._read_override(override) if override else own_config
        if config is None:
            message = (
                f"xpu.configMapOverride: ConfigMap {override} is missing, or its key {_KEY} is not a YAML mapping."
            )
            yield Error(Problem("BadConfigMapOverride", message))
        support = []
        # Ours stays while an override is unusable, since the running pods may still mount it.
        if not override or config is None:
            support.append(context.make(kinds.CONFIG_MAP, self._own_map, data={_KEY: own_config}))
        if mode == "dra":
            support.append(self._claim_template())
        support += account_objects(context, self.role, self._account, capabilities=("SYS_ADMIN",))
        yield from (Child(obj, frozen=self._live.awaits_labels) for obj in support)
        if config is not None or self._live.obj:
            yield Child(self._daemon_set(mode, config), frozen=self._live.awaits_labels or config is None)

    def _read_override(self, name: str) -> str | None:
        """None if it is unusable."""
        text = (self._context.snapshot.get(kinds.CONFIG_MAP, name) or {}).get("data", {}).get(_KEY, "")
        try:
            return str(text) if isinstance(yaml.load(text, yaml.CSafeLoader), dict) else None
        except yaml.YAMLError:
            return None

    def _claim_template(self) -> Json:
        """Its spec is immutable, and the server drops the tolerations where their feature gate is off."""
        everything = {"deviceClassName": GPU_DRIVER, "adminAccess": True, "allocationMode": "All"}
        unhealthy_too = {"tolerations": [{"effect": "NoSchedule"}, {"effect": "NoExecute"}]}
        claim = {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": everything | unhealthy_too}]}}}
        return self._context.make(kinds.CLAIM_TEMPLATE, self._names.child("monitor-claim"), spec=claim)

    def _daemon_set(self, mode: str, config: str | None) -> Json:
        xpu = self._spec.xpu
        resources: Json = {"requests": {"cpu": "10m", "memory": "128Mi"}, "limits": {"cpu": "100m", "memory": "512Mi"}}
        config_volume = {"name": "config", "configMap": {"name": xpu.config_map_override or self._own_map}}
        fields: Json = {"volumes": [XPUMD_SOCKETS.volume(), config_volume]}
        if mode == "dra":
            template = self._names.child("monitor-claim")
            fields["resourceClaims"] = [{"name": "monitor-claim", "resourceClaimTemplateName": template}]
            resources["claims"] = [{"name": "monitor-claim"}]
        else:
            resources["limits"][f"{GPU_DRIVER}/{xpu.monitoring_resource}"] = "1"
        container = {
            "name": "xpumd",
            "image": images.image(self._context, images.XPU_MANAGER, xpu.image),
            "args": [f"--config=/etc/xpumd/{_KEY}"],
            "ports": [{"name": "http", "containerPort": collector.PORT, "protocol": "TCP"}],
            "resources": resources,
            # Engine utilisation cannot be read without it.
            "securityContext": {"capabilities": {"drop": ["ALL"], "add": ["SYS_ADMIN"]}},
            "volumeMounts": [{"name": "config", "mountPath": "/etc/xpumd", "readOnly": True}],
        }
        selector = {"app.kubernetes.io/name": "xpumd", **_APP}
        pod = OperandPod(self.role, selector, self._account, container, [XPUMD_SOCKETS], "spc_t")
        return pod.daemon_set(self._context, {self._names.monitor: mode}, config=content_hash(config), **fields)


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
