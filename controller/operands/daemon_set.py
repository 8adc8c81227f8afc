"""An operand's pod, and the DaemonSet that runs it on the nodes that have its run label."""

from typing import NamedTuple

from api import Json, kinds, labels
from controller.drivers.revision import OperandSettings
from controller.objects.context import PlanContext
from controller.objects.manifests import EVERY_TAINT, LOCKED_DOWN, HostPath


class OperandPod(NamedTuple):
    role: str
    selector: dict[str, str]
    account: str
    container: Json
    paths: list[HostPath]
    selinux_type: str
    # It talks to the API server.
    token: bool = False
    # New pods get these, but they are not worth restarting a pod that an earlier release started without them.
    optional_args: tuple[str, ...] = ()
    # Other pods are ended to make room for it, since no pod gets a device without it.
    is_critical: bool = True

    def can_keep(self, running_args: list[str]) -> bool:
        args = self.container.get("args", [])
        return running_args in (args, [each for each in args if each not in self.optional_args])

    def daemon_set(self, context: PlanContext, settings: OperandSettings, part: str, **pod_fields: object) -> Json:
        """Only the run label, which is in `pod_fields`, ever starts or stops a pod: no edit does, and no taint."""
        security = {**LOCKED_DOWN, "runAsUser": 0, **self.container.get("securityContext", {})}
        if self.selinux_type != "spc_t" or context.snapshot.served.get(kinds.SCC):
            security["seLinuxOptions"] = {"type": self.selinux_type}
        mounts = [*(path.volume_mount() for path in self.paths), *self.container.get("volumeMounts", ())]
        container = {**self.container, "imagePullPolicy": "IfNotPresent", "securityContext": security}
        secret = settings.spec.pull_secret
        pod = {
            "tolerations": EVERY_TAINT,
            "serviceAccountName": self.account,
            "automountServiceAccountToken": self.token,
            **({"priorityClassName": "system-node-critical"} if self.is_critical else {}),
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            **({"imagePullSecrets": [secret.dump()]} if secret else {}),
            "containers": [container | {"volumeMounts": mounts}],
            "volumes": [path.volume() for path in self.paths],
            **pod_fields,
        }
        name = context.names.child(self.role)
        obj = context.daemon_set(name, self.selector, pod, {"type": "OnDelete"}, owned=not self.token)
        obj["spec"]["template"]["metadata"]["annotations"] = {
            labels.OPERANDS: settings.config,
            labels.CONFIG_HASH: part,
        }
        return obj


def node_affinity(label: str, operator: str) -> Json:
    terms = [{"matchExpressions": [{"key": label, "operator": operator}]}]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


class LiveDaemonSet:
    """An operand's DaemonSet and pods, as they are in the cluster."""

    def __init__(self, context: PlanContext, role: str, name: str = "", *, owner: str = "") -> None:
        """`owner` is that in its pods' identity, where that is not the DaemonSet."""
        self._context = context
        self.name = name or context.names.child(role)
        # Empty if there is none.
        self.obj: Json = context.snapshot.get(kinds.DAEMON_SET, self.name) or {}
        self.pods = context.snapshot.pods_by_node(role, owner or self.name)
        self.refusal = context.snapshot.why_no_pod(self.name)
        self._template: Json = self.obj["spec"]["template"] if self.obj else {}

    @property
    def config(self) -> str:
        """The settings that a new pod would get."""
        return str(self._template.get("metadata", {}).get("annotations", {}).get(labels.OPERANDS, ""))

    @property
    def part(self) -> str:
        """Those of them that are the operand's own."""
        return str(self._template.get("metadata", {}).get("annotations", {}).get(labels.CONFIG_HASH, ""))

    @property
    def is_foreign(self) -> bool:
        """Another operator made it, and it does not yet select on our label."""
        return bool(self.obj) and self.obj["metadata"].get("labels", {}).get(labels.MANAGED_BY) != labels.OPERATOR

    @property
    def awaits_labels(self) -> bool:
        """It gets our node selector only once its nodes have our label, or its pods would all stop."""
        nodes, annotation = self._context.snapshot.nodes, self._context.names.state
        return self.is_foreign and any(name in nodes and annotation not in nodes[name].states for name in self.pods)

    def runs_otherwise_than(self, pod: OperandPod) -> bool:
        """Whether we last wrote it with another image or other arguments."""
        if not self.obj or self.is_foreign:
            return False
        containers = self._template["spec"]["containers"]
        container: Json = next((each for each in containers if each["name"] == pod.container["name"]), {})
        return container["image"] != pod.container["image"] or not pod.can_keep(container.get("args", []))
