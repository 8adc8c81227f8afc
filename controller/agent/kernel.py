"""The running kernel: its modules, and kmod's tools."""

import os
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

from controller.agent import host

Json = dict[str, Any]

HOST = Path("/host")
STATE = Path("/var/lib/kmod-operator")
MODULES = Path("/sys/module")
# The pod's emptyDir.
WORK = Path("/work")
_CAP_SYS_MODULE = 16


class Failure(Exception):
    def __init__(self, reason: str, message: str, *, details: Json | None = None, final: bool = False) -> None:
        """A `final` one cannot change before the next boot, so the pod must not crash-loop on it."""
        super().__init__(message)
        self.reason, self.details, self.final = reason, details, final


def release() -> str:
    return os.uname().release


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def canonical(module: str) -> str:
    return module.replace("-", "_")


def module_name(path: str | Path) -> str:
    return canonical(Path(path).name.partition(".ko")[0])


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)


def modprobe(*arguments: str) -> subprocess.CompletedProcess[str]:
    """With the host's options, softdeps and blacklist."""
    return run("modprobe", f"--config={host.modprobe_d(HOST).name}", *arguments)


@cache
def host_configuration() -> str:
    """From modprobe.d and the kernel's command line, both of which insmod ignores."""
    # Given a folder with an index, it would print every alias as well.
    return modprobe("--showconfig", "--dirname=/nonexistent").stdout


def host_options() -> dict[str, list[str]]:
    return host.options_in(host_configuration())


def command_line_options() -> dict[str, list[str]]:
    return host.options_in(run("modprobe", f"--config={os.devnull}", "--showconfig", "--dirname=/nonexistent").stdout)


def host_chain(module: str) -> list[str] | None:
    """The files to load for a module of the host's: none if it is built in, and None if it does not exist."""
    return chain_in(modprobe("--show-depends", "--", module))


def chain_in(shown: subprocess.CompletedProcess[str]) -> list[str] | None:
    return (
        None
        if shown.returncode
        else [line.split()[1] for line in shown.stdout.splitlines() if line.startswith("insmod ")]
    )


def is_loaded(module: str) -> bool:
    return (MODULES / module / "initstate").exists()


def is_starting(module: str) -> bool:
    """A module whose init crashed stays so until a reboot."""
    return read(MODULES / module / "initstate") == "coming"


def is_out_of_tree(module: str) -> bool:
    return "O" in read(MODULES / module / "taint")


def holders(module: str) -> list[str]:
    return sorted(path.name for path in (MODULES / module / "holders").glob("*"))


def users(module: str) -> int:
    """References other than those of its holders: open devices, mounts, and modules that pin it."""
    return int(read(MODULES / module / "refcnt") or 0) - len(holders(module))


def identity_file(module: str) -> Path:
    """The build ID tells builds apart even where there is no MODULE_VERSION, and so no srcversion."""
    candidates = (MODULES / module / name for name in ("notes/.note.gnu.build-id", "srcversion"))
    return next((path for path in candidates if path.exists()), MODULES / module / "coresize")


def identity(module: str) -> bytes:
    return identity_file(module).read_bytes() if is_loaded(module) else b""


def instance(module: str) -> int:
    """Greater for each later load, even of the same build, since sysfs numbers its inodes in sequence."""
    return (MODULES / module).stat().st_ino if is_loaded(module) else 0


def refuse_if_modules_disabled() -> None:
    status = dict(line.partition(":")[::2] for line in read(Path("/proc/self/status")).splitlines())
    if not Path("/proc/modules").exists():
        raise Failure("ModulesDisabled", "This kernel was built without support for modules.")
    if read(Path("/proc/sys/kernel/modules_disabled")) == "1":
        raise Failure("ModulesDisabled", "kernel.modules_disabled is 1, so no module loads or unloads until a reboot.")
    if not int(status["CapEff"], 16) >> _CAP_SYS_MODULE & 1:
        raise Failure("ModulesDisabled", "This node denies CAP_SYS_MODULE even to privileged pods, as Talos does.")
