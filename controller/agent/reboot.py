"""Takes a driver that cannot be unloaded out of the kernel, by a reboot."""

import os
from pathlib import Path

from controller.agent import boot, kernel
from controller.agent.kernel import Failure, Json, canonical

_MODULES_DISABLED = Path("/proc/sys/kernel/modules_disabled")


def seal(request: Json) -> str:
    """The kernel then refuses every load and unload, and only a reboot undoes that."""
    if request["boot"] != kernel.boot_id():
        return "The node has rebooted since, so nothing is sealed."
    _MODULES_DISABLED.write_text("1")
    return "No module can be loaded or unloaded until the next boot."


def reboot(request: Json) -> str:
    """The host's own command has its init stop every service first. A kubelet may run this pod again afterwards."""
    if request["boot"] != kernel.boot_id():
        return "The node has rebooted already."
    boot.carry_over(but_for=canonical(request.get("module", "")))
    os.sync()
    result = kernel.run("nsenter", "--target=1", "--mount", "--root", "--wd", "--", "/sbin/reboot")
    if result.returncode:
        raise Failure("RebootStuck", f"The host's /sbin/reboot failed: {result.stderr.strip()}")
    return "The host is rebooting."
