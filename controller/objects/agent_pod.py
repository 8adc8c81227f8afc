"""The shape of every pod that runs the agent."""

import orjson

from api import Json
from controller.objects.context import PlanContext
from controller.objects.manifests import EVERY_TAINT, LOCKED_DOWN, HostPath
from controller.snapshot.pod import AGENT_CONTAINER, MAIN_CONTAINER

UNPRIVILEGED = {**LOCKED_DOWN, "runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}}
SLEEP = ["/bin/sh", "-c", "trap 'exit 0' TERM; sleep infinity & wait"]
# Small, since what an init container requests stays reserved for the life of its pod.
INIT_RESOURCES = {"requests": {"cpu": "10m", "memory": "8Mi"}}
_AGENT_PATHS = (
    HostPath("host", "/", "/host", read_only=True),
    # The container's own /sys can be read-only, privileged or not.
    HostPath("sys", "/sys"),
    HostPath("host-modules", "/lib/modules", read_only=True),
    HostPath("state", "/var/lib/kmod-operator", create=True),
)
WORK_MOUNT = {"name": "work", "mountPath": "/work"}


def as_argument(request: Json) -> str:
    """In a command the kubelet would expand $(NAME), and halve $$."""
    return orjson.dumps(request).decode().replace("$", r"\u0024")


def agent_pod(
    context: PlanContext, action: str, request: Json, *, before: Json | None = None, stays: bool = True
) -> Json:
    """The agent is the last init container, so the pod is privileged only while that runs."""
    image = {"image": context.snapshot.settings.agent_image, "imagePullPolicy": "IfNotPresent"}
    agent = {
        "name": AGENT_CONTAINER,
        **image,
        "command": ["kmod-agent", action, as_argument(request)],
        "resources": INIT_RESOURCES,
        "securityContext": {"privileged": True, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [WORK_MOUNT, *(path.volume_mount() for path in _AGENT_PATHS)],
    }
    main = {
        "name": MAIN_CONTAINER,
        **image,
        "command": SLEEP if stays else ["/bin/true"],
        "resources": {**INIT_RESOURCES, "limits": {"memory": "32Mi"}},
        "securityContext": UNPRIVILEGED,
        "volumeMounts": [WORK_MOUNT | {"readOnly": True}],
    }
    return {
        "serviceAccountName": context.loader_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # The kubelet ends other pods to make room for a critical one, which only a node's driver is worth.
        **({"priorityClassName": "system-node-critical"} if stays else {}),
        "terminationGracePeriodSeconds": 120,
        "tolerations": EVERY_TAINT,
        **context.pull_secrets,
        "initContainers": [*([before] if before else []), agent],
        "containers": [main],
        "volumes": [{"name": "work", "emptyDir": {}}, *(path.volume() for path in _AGENT_PATHS)],
    }
