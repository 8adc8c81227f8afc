"""XPU Manager, and its Service and ServiceMonitor."""

import yaml

from api import Json, kinds
from controller.objects.manifests import Builder, content_hash
from controller.operands import collector, images
from controller.operands.access import add_account
from controller.operands.plugin import XPUMD_SOCKETS, Plugin
from controller.snapshot.pod import MONITOR
from controller.snapshot.problem import Problem
from controller.snapshot.workload import GPU_DRIVER

_APP = {"app": "intel-xpumanager"}
_KEY = "config.yaml"


def _override(builder: Builder, name: str) -> str | None:
    text = (builder.snapshot.get(kinds.CONFIG_MAP, name) or {}).get("data", {}).get(_KEY)
    try:
        if text and isinstance(yaml.load(text, yaml.CSafeLoader), dict):
            return str(text)
    except yaml.YAMLError:
        pass
    message = f"xpu.configMapOverride: ConfigMap {name} is missing, or its key {_KEY} is not a YAML mapping."
    builder.errors.append(Problem("BadConfigMapOverride", message))
    return None


def add(builder: Builder, mode: str, *, frozen: bool) -> None:
    spec, names = builder.policy.spec, builder.names
    own_map = names.child("xpumanager-otel-config")
    config_map = spec.xpu.config_map_override or own_map
    own_config = collector.configuration(spec)
    config = _override(builder, config_map) if spec.xpu.config_map_override else own_config
    # Ours stays while an override is unusable, since the running pods may still mount it.
    if not spec.xpu.config_map_override or not config:
        builder.add(builder.make(kinds.CONFIG_MAP, own_map, data={_KEY: own_config}), frozen=frozen)
    resources: Json = {"requests": {"cpu": "10m", "memory": "128Mi"}, "limits": {"cpu": "100m", "memory": "512Mi"}}
    pod: Json = {"volumes": [XPUMD_SOCKETS.volume(), {"name": "config", "configMap": {"name": config_map}}]}
    if mode == "dra":
        template = names.child("monitor-claim")
        everything = {"deviceClassName": GPU_DRIVER, "adminAccess": True, "allocationMode": "All"}
        unhealthy_too = {"tolerations": [{"effect": "NoSchedule"}, {"effect": "NoExecute"}]}
        claim = {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": everything | unhealthy_too}]}}}
        # Its spec is immutable, and the server drops the tolerations where their feature gate is off.
        builder.add(builder.make(kinds.CLAIM_TEMPLATE, template, spec=claim), frozen=frozen)
        pod["resourceClaims"] = [{"name": "monitor-claim", "resourceClaimTemplateName": template}]
        resources["claims"] = [{"name": "monitor-claim"}]
    else:
        resources["limits"][f"{GPU_DRIVER}/{spec.xpu.monitoring_resource}"] = "1"
    container = {
        "name": "xpumd",
        "image": images.image(builder, images.XPU_MANAGER, spec.xpu.image),
        "args": [f"--config=/etc/xpumd/{_KEY}"],
        "ports": [{"name": "http", "containerPort": collector.PORT, "protocol": "TCP"}],
        "resources": resources,
        # Engine utilisation cannot be read without it.
        "securityContext": {"capabilities": {"drop": ["ALL"], "add": ["SYS_ADMIN"]}},
        "volumeMounts": [{"name": "config", "mountPath": "/etc/xpumd", "readOnly": True}],
    }
    account, selector = names.child("xpu-manager-sa"), {"app.kubernetes.io/name": "xpumd", **_APP}
    add_account(builder, MONITOR, account, capabilities=("SYS_ADMIN",), frozen=frozen)
    plugin = Plugin(MONITOR, selector, account, container, [XPUMD_SOCKETS], "spc_t")
    daemon_set = plugin.daemon_set(builder, {names.monitor: mode}, config=content_hash(config), **pod)
    if config or builder.snapshot.get(kinds.DAEMON_SET, names.child(MONITOR)):
        builder.add(daemon_set, frozen=frozen or not config)


def add_prometheus(builder: Builder) -> None:
    missing = Problem(
        "PrometheusNotInstalled", "prometheusIntegration is set, but the cluster has no ServiceMonitor API."
    )
    port = {"name": "http", "port": collector.PORT, "targetPort": "http", "protocol": "TCP"}
    service = builder.make(kinds.SERVICE, _APP["app"], shared=True, spec={"selector": _APP, "ports": [port]})
    service["metadata"]["labels"] |= _APP
    builder.add(service)
    if builder.served(kinds.SERVICE_MONITOR, missing):
        spec = {
            "selector": {"matchLabels": _APP},
            "endpoints": [{"port": "http", "path": "/metrics", "interval": "5s"}],
        }
        monitor = builder.make(kinds.SERVICE_MONITOR, _APP["app"], shared=True, spec=spec)
        monitor["metadata"]["labels"] |= _APP
        builder.add(monitor)
