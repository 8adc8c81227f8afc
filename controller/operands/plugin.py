"""A plugin, described once and run either in our DaemonSet or by KMM."""

from typing import NamedTuple

from api import Json, kinds
from controller.objects.manifests import LOCKED_DOWN, Builder, HostPath, rolling

XPUMD_SOCKETS = HostPath("xpumd", "/run/xpumd", create=True)


class Plugin(NamedTuple):
    role: str
    selector: dict[str, str]
    account: str
    container: Json
    paths: list[HostPath]
    selinux_type: str
    token: bool = False

    def daemon_set(self, builder: Builder, gate: dict[str, str], *, config: str = "", **pod_fields: object) -> Json:
        security = {**LOCKED_DOWN, "runAsUser": 0, **self.container.get("securityContext", {})}
        if self.selinux_type != "spc_t" or builder.snapshot.served.get(kinds.SCC):
            security["seLinuxOptions"] = {"type": self.selinux_type}
        mounts = [*(path.volume_mount() for path in self.paths), *self.container.get("volumeMounts", ())]
        container = {**self.container, "imagePullPolicy": "IfNotPresent", "securityContext": security}
        pod = {
            "nodeSelector": gate,
            "tolerations": builder.tolerations,
            "serviceAccountName": self.account,
            "automountServiceAccountToken": self.token,
            "priorityClassName": "system-node-critical",
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            **builder.pull_secrets,
            "containers": [container | {"volumeMounts": mounts}],
            "volumes": [path.volume() for path in self.paths],
            **pod_fields,
        }
        name = builder.names.child(self.role)
        return builder.daemon_set(name, self.selector, pod, rolling(1), config=config, owned=not self.token)

    def module_section(self, left_to_kmm: set[str]) -> Json:
        """`left_to_kmm` names the paths and variables that KMM adds itself, or refuses."""
        paths = [path for path in self.paths if path.path not in left_to_kmm]
        container: Json = {
            key: self.container[key] for key in ("image", "command", "args", "resources") if key in self.container
        }
        container["env"] = [variable for variable in self.container["env"] if variable["name"] not in left_to_kmm]
        return {
            "container": container | {"volumeMounts": [path.volume_mount() for path in paths]},
            "volumes": [path.volume() for path in paths],
            "serviceAccountName": self.account,
            "automountServiceAccountToken": self.token,
        }
