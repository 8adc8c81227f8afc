"""An operand's pod, and the DaemonSet that runs it on the nodes whose gate label is open."""

from typing import NamedTuple

from api import Json, kinds
from controller.objects.context import PlanContext
from controller.objects.manifests import LOCKED_DOWN, HostPath, rolling
from controller.snapshot.node import Node


class OperandPod(NamedTuple):
    role: str
    selector: dict[str, str]
    account: str
    container: Json
    paths: list[HostPath]
    selinux_type: str
    # It talks to the API server.
    token: bool = False

    def daemon_set(self, context: PlanContext, gate: dict[str, str], *, config: str = "", **pod_fields: object) -> Json:
        security = {**LOCKED_DOWN, "runAsUser": 0, **self.container.get("securityContext", {})}
        if self.selinux_type != "spc_t" or context.snapshot.served.get(kinds.SCC):
            security["seLinuxOptions"] = {"type": self.selinux_type}
        mounts = [*(path.volume_mount() for path in self.paths), *self.container.get("volumeMounts", ())]
        container = {**self.container, "imagePullPolicy": "IfNotPresent", "securityContext": security}
        pod = {
            "nodeSelector": gate,
            "tolerations": context.tolerations,
            "serviceAccountName": self.account,
            "automountServiceAccountToken": self.token,
            "priorityClassName": "system-node-critical",
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            **context.pull_secrets,
            "containers": [container | {"volumeMounts": mounts}],
            "volumes": [path.volume() for path in self.paths],
            **pod_fields,
        }
        name = context.names.child(self.role)
        return context.daemon_set(name, self.selector, pod, rolling(1), config=config, owned=not self.token)


class LiveDaemonSet:
    """An operand's DaemonSet and pods, as they are in the cluster."""

    def __init__(self, context: PlanContext, role: str, gate: str) -> None:
        self._context, self._gate = context, gate
        self.name = context.names.child(role)
        # Empty if there is none.
        self.obj: Json = context.snapshot.get(kinds.DAEMON_SET, self.name) or {}
        self.pods = context.snapshot.pods_by_node(role, self.name)

    @property
    def is_ungated(self) -> bool:
        """Another operator made it, and it does not yet select on our label."""
        return bool(self.obj) and self._gate not in self.obj["spec"]["template"]["spec"].get("nodeSelector", {})

    @property
    def awaits_labels(self) -> bool:
        """It gets our node selector only once its nodes have our label, or its pods would all stop."""
        nodes, annotation = self._context.snapshot.nodes, self._context.names.state
        return self.is_ungated and any(name in nodes and annotation not in nodes[name].states for name in self.pods)

    def is_ready_on(self, node: Node) -> bool:
        return any(pod.ready for pod in self.pods.get(node.name, ()))
