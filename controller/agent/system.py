"""The host's own files and programs, which the agent reaches through the host's process 1."""

import subprocess
from pathlib import Path

from controller.agent import host, kernel
from controller.agent.kernel import HOST

PROCESSES = HOST / "proc"
# Unlike the pod's own mount of the host, this is as writable as the host has it.
_ROOT = PROCESSES / "1/root"
NETWORK = PROCESSES / "1/ns/net"


def path(on_the_host: str | Path) -> Path:
    """Links are followed as the host would, but for one that the path ends in."""
    wanted = _ROOT / Path(on_the_host).relative_to("/")
    return host.resolve(_ROOT, wanted.parent) / wanted.name


def resolved(on_the_host: str | Path) -> Path:
    """Where the path leads in the end, as the host would write it."""
    return "/" / host.resolve(_ROOT, path(on_the_host)).relative_to(_ROOT)


def run(*command: str | Path, network: Path = NETWORK) -> subprocess.CompletedProcess[str]:
    return kernel.run("nsenter", f"--mount={PROCESSES}/1/ns/mnt", f"--net={network}", "--", *command)


def has_systemd() -> bool:
    return path("/run/systemd/system").is_dir()


def systemctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    """By D-Bus, since systemd's own socket serves only processes that can see its process 1."""
    return run("env", "SYSTEMCTL_FORCE_BUS=1", "systemctl", *arguments)
