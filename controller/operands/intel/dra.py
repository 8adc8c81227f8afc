"""Intel's DRA kubelet plugin, its rights and its DeviceClasses."""

from api import Json, kinds
from api.v1alpha1.own_operands import KUBELET_ROOT
from controller.drivers.revision import OperandSettings
from controller.objects.accounts import account_objects
from controller.objects.manifests import HostPath, binding, field_env, rule
from controller.operands.daemon_set import OperandPod
from controller.operands.intel import gpus, images
from controller.operands.intel.gpus import GPU_DRIVER, XPUMD_SOCKETS
from controller.operands.plugin import PluginOperand
from controller.snapshot.workload import Workload
from controller.stored.state import NodeState

_HEALTH_PORT = 51516
_CDI_PATHS = (
    HostPath("cdi-static", "/etc/cdi", create=True),
    HostPath("cdi-dynamic", "/var/run/cdi", create=True),
)
_RULES = [
    rule("", "nodes", "get"),
    rule(kinds.CLAIM.group, "resourceclaims", "get"),
    rule(kinds.CLAIM.group, "resourceslices", "get list watch create update patch delete"),
]


class DRAPlugin(PluginOperand):
    role, column, mode = gpus.DRA_PLUGIN, "draStatus", "dra"
    dra_driver = GPU_DRIVER
    offers = (GPU_DRIVER,)

    def plugin(self, settings: OperandSettings, health_port: int | None = None) -> OperandPod:
        spec, dra = settings.spec, settings.spec.dra
        # With no XPU Manager to ask, the plugin exits after five minutes. Without the flag it reports no memory.
        monitored = ("--health-monitoring=true",) if spec.resource_monitoring else ()
        container: Json = {
            "name": gpus.CONTAINER_OF[self.role],
            "image": images.image(self.context, images.DRA, dra.image),
            "command": ["/kubelet-gpu-plugin"],
            "args": [
                f"-v={dra.log_level}",
                *monitored,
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
        paths = [
            *_kubelet_paths(spec.kubelet_root_dir),
            *_CDI_PATHS,
            XPUMD_SOCKETS,
            HostPath("sysfs", "/sys", "/sysfs"),
        ]
        selector = {"app": "intel-gpu-resource-driver-kubelet-plugin"}
        return OperandPod(
            self.role, selector, self.live.name, container, paths, "spc_t", token=True, optional_args=monitored
        )

    def device_classes(self, settings: OperandSettings) -> list[Json]:
        ours = {"cel": {"expression": f'device.driver == "{GPU_DRIVER}"'}}
        on_vfio = {"cel": {"expression": f"device.attributes[\"{GPU_DRIVER}\"].driver in ['vfio-pci', 'xe-vfio-pci']"}}
        # A plugin that does not rebind can give a VM only the GPUs that are on VFIO already.
        specs = {
            GPU_DRIVER: {"selectors": [ours], "extendedResourceName": "intel.com/gpu"},
            "gpu-vfio.intel.com": {"selectors": [ours] if settings.spec.dra.manage_binding else [ours, on_vfio]},
        }
        return [self.context.make(kinds.DEVICE_CLASS, name, shared=True, spec=spec) for name, spec in specs.items()]

    def support(self, *, delegated: bool) -> list[Json]:
        context, name, namespace = self.context, self.live.name, self.context.names.namespace
        rights = (
            (kinds.ADMISSION_POLICY, {"spec": _own_node_only(f"system:serviceaccount:{namespace}:{name}")}),
            (kinds.ADMISSION_BINDING, {"spec": {"policyName": name, "validationActions": ["Deny"]}}),
            (kinds.CLUSTER_ROLE, {"rules": _RULES}),
            (kinds.CLUSTER_ROLE_BINDING, binding(kinds.CLUSTER_ROLE, name, name, namespace)),
        )
        objects = account_objects(context, self.role, name, privileged=delegated, host_network=delegated)
        return [*objects, *(context.make(kind, name, owned=False, **fields) for kind, fields in rights)]

    def is_consumer(self, workload: Workload, state: NodeState) -> bool:
        uses_a_gpu = GPU_DRIVER in workload.claim_drivers or gpus.requests_a_gpu(workload)
        return uses_a_gpu and gpus.concerns_gpus(self.context.policy.spec, state)


def _kubelet_paths(moved_root: str) -> list[HostPath]:
    """The kubelet looks for plugins under its --root-dir, and then dials the path that each one gives it.

    This plugin always gives the usual path, so its socket must stay there on the host too.
    """
    registry = f"{KUBELET_ROOT}/plugins_registry"
    return [
        HostPath("kubelet-registry", f"{moved_root or KUBELET_ROOT}/plugins_registry", registry),
        HostPath("kubelet-plugins", f"{KUBELET_ROOT}/plugins", create=bool(moved_root)),
    ]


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
