"""The pod of a postLoad or preUnload hook."""

import math

from api import Json
from controller.objects.agent_pod import INIT_RESOURCES, UNPRIVILEGED
from controller.objects.context import PlanContext
from controller.objects.manifests import EVERY_TAINT, HostPath, literal
from controller.snapshot.pod import BOOT_CONTAINER, HOOK_CONTAINER

_ON_THE_HOST = ["nsenter", "--target=1", "--mount", "--uts", "--root", "--wd", "--"]
# The container's own /sys can be read-only, privileged or not.
_SYS = HostPath("sys", "/sys")
_GRACE_SECONDS = 5
# The kubelet stops a hook somewhat before the operator gives up on it, so that its last words are there to be told.
_SHARE_OF_THE_TIME = 0.9
_IS_THAT_BOOT = 'read -r boot < /proc/sys/kernel/random/boot_id && [ "$boot" = "$1" ]'


def _boot_check(context: PlanContext, boot: str) -> Json:
    """A container that fails in any boot but that one.

    A pod is bound to its node's name, so one that has not started would also run after a reboot, or on a new machine.
    """
    return {
        "name": BOOT_CONTAINER,
        "image": context.snapshot.settings.agent_image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["/bin/sh", "-c", _IS_THAT_BOOT, BOOT_CONTAINER, *literal([boot])],
        "resources": INIT_RESOURCES,
        "securityContext": UNPRIVILEGED,
    }


def hook_pod(context: PlanContext, image: str, command: list[str], timeout: int, boot: str) -> Json:
    """It mounts none of the host's file systems, since its copy of a mount would keep that in use after an umount."""
    command = command if image else [*_ON_THE_HOST, *command]
    container = {
        "name": HOOK_CONTAINER,
        "image": image or context.snapshot.settings.agent_image,
        "imagePullPolicy": "IfNotPresent",
        **({"command": literal(command)} if command else {}),
        "resources": INIT_RESOURCES,
        "securityContext": {"privileged": True, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [_SYS.volume_mount()],
    }
    return {
        "serviceAccountName": context.loader_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "activeDeadlineSeconds": math.ceil(timeout * _SHARE_OF_THE_TIME),
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "tolerations": EVERY_TAINT,
        **dict.fromkeys(("hostPID", "hostNetwork", "hostIPC"), True),
        **context.pull_secrets,
        "initContainers": [_boot_check(context, boot)],
        "containers": [container],
        "volumes": [_SYS.volume()],
    }
