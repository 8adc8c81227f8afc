"""The running kernel: its modules, its log, and kmod's tools."""

import os
import subprocess
from pathlib import Path
from typing import Any

Json = dict[str, Any]

HOST = Path("/host")
STATE = Path("/var/lib/kmod-operator")
MODULES = Path("/sys/module")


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
    """With the host's options and blacklist, but none of its install commands, whose programs are not here."""
    folders = [HOST / folder / "modprobe.d" for folder in ("etc", "run", "usr/lib")]
    return run(
        "modprobe", *(f"--config={folder}" for folder in folders if folder.is_dir()), "--ignore-install", *arguments
    )


def host_chain(module: str) -> list[str] | None:
    """The files to load for a module of the host's: none if it is built in, and None if it does not exist."""
    shown = modprobe("--show-depends", "--", module)
    return (
        None
        if shown.returncode
        else [line.split()[1] for line in shown.stdout.splitlines() if line.startswith("insmod ")]
    )


def is_loaded(module: str) -> bool:
    return (MODULES / module / "initstate").exists()


def holders(module: str) -> list[str]:
    return sorted(path.name for path in (MODULES / module / "holders").glob("*"))


def users(module: str) -> int:
    """References other than those of modules: open devices, mounts and the like."""
    return int(read(MODULES / module / "refcnt") or 0) - len(holders(module))


def identity_file(module: str) -> Path:
    """The build ID tells builds apart even where there is no MODULE_VERSION, and so no srcversion."""
    candidates = (MODULES / module / name for name in ("notes/.note.gnu.build-id", "srcversion"))
    return next((path for path in candidates if path.exists()), MODULES / module / "coresize")


def identity(module: str) -> bytes:
    return identity_file(module).read_bytes() if is_loaded(module) else b""


class Log:
    """The kernel's messages from now on, or since boot."""

    def __init__(self, *, since_boot: bool = False) -> None:
        self._descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        if not since_boot:
            os.lseek(self._descriptor, 0, os.SEEK_END)

    def lines(self) -> list[str]:
        lines = []
        while True:
            try:
                lines.append(
                    os.read(self._descriptor, 8192).decode(errors="replace").partition(";")[2].partition("\n")[0]
                )
            except BrokenPipeError:
                continue
            except BlockingIOError:
                os.close(self._descriptor)
                return lines
