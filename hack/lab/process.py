"""Child processes, free ports and waiting."""

import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from controller.kube.client import ApiError

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], what: str = "", timeout: float = 60, every: float = 0.1) -> T:
    """Polls the condition until it is true, and returns its value.

    An error that comes of looking into an object which is not there yet counts as false. Any other is raised at once.
    """
    deadline, last = time.monotonic() + timeout, ""
    while True:
        try:
            if result := condition():
                return result
        except (ApiError, OSError, LookupError, TypeError) as error:
            if isinstance(error, TypeError) and "'NoneType'" not in str(error):
                raise
            last = f" (last error: {error!r})"
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or condition}{last}")
        time.sleep(every)


def free_port() -> int:
    """From below the ephemeral range, so that no outgoing connection takes it before its server does."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def clean_environment() -> dict[str, str]:
    """With nothing that could point a child at a cluster or proxy of the machine's own."""
    kept = {name: value for name, value in os.environ.items() if name in ("PATH", "LANG", "TMPDIR")}
    return kept | {"KUBECONFIG": os.devnull, "HOME": "/nonexistent"}


class Process:
    def __init__(self, command: Sequence[str | Path], log: Path, environment: Mapping[str, str] = {}) -> None:
        self.command, self.log, self.environment = list(command), log, dict(environment)
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.child = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=clean_environment() | self.environment,
                # Ctrl-C must reach only the lab, which stops its children in order.
                start_new_session=True,
            )

    def stop(self, how: signal.Signals = signal.SIGKILL) -> int:
        self.child.send_signal(how)
        return self.child.wait(30)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.child.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def status(self, field: str) -> int:
        """A number from /proc/PID/status; memory is in KiB."""
        return int(Path(f"/proc/{self.child.pid}/status").read_text().partition(f"\n{field}:")[2].split()[0])
