"""Intel's DRA kubelet plugin, its rights and its DeviceClasses."""

from api import Json, kinds
from controller.objects.manifests import Builder, HostPath, binding, field_env, rule
from controller.operands import images
from controller.operands.access import add_account
from controller.operands.plugin import XPUMD_SOCKETS, Plugin
from controller.snapshot.pod import DRA_PLUGIN
from controller.snapshot.workload import GPU_DRIVER

_HEALTH_PORT = 51516
# KMM always probes this one.
_KMM_HEALTH_PORT = 51515
_KUBELET_PATHS = (
    HostPath("kubelet-registry", "/var/lib/kubelet/plugins_registry"),
    HostPath("kubelet-plugins", "/var/lib/kubelet/plugins"),
    HostPath("cdi-static", "/etc/cdi", create=True),
    HostPath("cdi-dynamic", "/var/run/cdi", create=True),
)
_RULES = [
    rule("", "nodes", "get"),
    rule(kinds.CLAIM.group, "resourceclaims", "get"),
    rule(kinds.CLAIM.group, "resourceslices", "get list watch create update patch delete"),
]


def plugin(builder: Builder, health_port: int | None = None) -> Plugin:
    spec, dra = builder.policy.spec, builder.policy.spec.dra
    container: Json = {
        "name": "kubelet-plugin",
        "image": images.image(builder, images.DRA, dra.image),
        "command": ["/kubelet-gpu-plugin"],
        "args": [
            f"-v={max(spec.log_level, dra.log_level, 0)}",
            *(["--health-monitoring=true"] if spec.health else []),
            f"--healthcheck-port={health_port or (_HEALTH_PORT if dra.pod_health_check else -1)}",
            f"--manage-binding={str(dra.manage_binding).lower()}",
        ],
        "env": [
            field_env("NODE_NAME", "spec.nodeName"),
            field_env("POD_NAMESPACE", "metadata.namespace"),
            {"name": "SYSFS_ROOT", "value": "/sysfs"},
        ],
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
    }
    if dra.pod_health_check:
        probe = {"grpc": {"port": _HEALTH_PORT, "service": "liveness"}, "timeoutSeconds": 10}
        container["ports"] = [{"name": "healthcheck", "containerPort": _HEALTH_PORT, "protocol": "TCP"}]
        container["startupProbe"] = probe | {"periodSeconds": 10, "failureThreshold": 60}
        container["livenessProbe"] = probe | {"periodSeconds": 30, "failureThreshold": 3}
    paths = [*_KUBELET_PATHS, XPUMD_SOCKETS, HostPath("sysfs", "/sys", "/sysfs")]
    selector = {"app": "intel-gpu-resource-driver-kubelet-plugin"}
    return Plugin(DRA_PLUGIN, selector, builder.names.child(DRA_PLUGIN), container, paths, "spc_t", token=True)


def _device_classes(builder: Builder) -> dict[str, list[Json]]:
    ours = {"cel": {"expression": f'device.driver == "{GPU_DRIVER}"'}}
    on_vfio = {"cel": {"expression": f"device.attributes[\"{GPU_DRIVER}\"].driver in ['vfio-pci', 'xe-vfio-pci']"}}
    # A plugin that does not rebind can give a VM only the GPUs that are on VFIO already.
    return {
        GPU_DRIVER: [ours],
        "gpu-vfio.intel.com": [ours] if builder.policy.spec.dra.manage_binding else [ours, on_vfio],
    }


def module_section(builder: Builder) -> Json:
    section = plugin(builder, _KMM_HEALTH_PORT).module_section({"NODE_NAME", *(path.path for path in _KUBELET_PATHS)})
    classes = [{"name": name, "selectors": selectors} for name, selectors in _device_classes(builder).items()]
    return {"dra": {**section, "driverName": GPU_DRIVER, "deviceClasses": classes}}


def _own_node_only(user: str) -> Json:
    """Both sides of an update are checked, and every API version."""
    resources = {"apiGroups": [kinds.CLAIM.group], "apiVersions": ["*"], "resources": ["resourceslices"]}
    node = "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')"
    return {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [resources | {"operations": ["CREATE", "UPDATE", "DELETE"]}]},
        "matchConditions": [{"name": "from-the-plugin", "expression": f"request.userInfo.username == '{user}'"}],
        "variables": [{"name": "node", "expression": node}],
        "validations": [
            {
                "expression": f"{side} == null || (variables.node != ''"
                f" && {side}.spec.?nodeName.orValue('') == variables.node)",
                "message": "the GPU plugin may write only the ResourceSlices of the node that its token is bound to",
            }
            for side in ("object", "oldObject")
        ],
    }


def add_support(builder: Builder, *, by_kmm: bool, frozen: bool) -> None:
    name, namespace = builder.names.child(DRA_PLUGIN), builder.names.namespace
    add_account(builder, DRA_PLUGIN, name, privileged=by_kmm, frozen=frozen)
    for kind, fields in (
        (kinds.ADMISSION_POLICY, {"spec": _own_node_only(f"system:serviceaccount:{namespace}:{name}")}),
        (kinds.ADMISSION_BINDING, {"spec": {"policyName": name, "validationActions": ["Deny"]}}),
        (kinds.CLUSTER_ROLE, {"rules": _RULES}),
        (kinds.CLUSTER_ROLE_BINDING, binding(kinds.CLUSTER_ROLE, name, name, namespace)),
    ):
        builder.add(builder.make(kind, name, owned=False, **fields), frozen=frozen)
    for class_name, selectors in () if by_kmm else _device_classes(builder).items():
        spec = {
            "selectors": selectors,
            **({"extendedResourceName": "intel.com/gpu"} if class_name == GPU_DRIVER else {}),
        }
        builder.add(builder.make(kinds.DEVICE_CLASS, class_name, shared=True, spec=spec), frozen=frozen)
