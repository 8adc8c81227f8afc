"""Counts the boots that ended badly with a build, as a boot loader does. After two in a row the build is barred.

An attempt is noted before anything is unloaded. It is struck off when the driver is put back, when the host shuts down
cleanly, or when it has lasted with the build: for ten minutes the first time, and for one after that. A crash, a hang
or a power cut before then leaves it standing. The files are plain, since the host's boot script counts in them too.
"""

from pathlib import Path

from controller.agent import kernel, storage, system
from controller.agent.kernel import STATE
from controller.agent.record import Record

FOLDER = STATE / "attempts"
MOST = 2
UNIT_NAME = "kmod-operator-attempt@.service"
UNIT = f"""[Unit]
Description=Wait for the host to last with driver %i
DefaultDependencies=no
RequiresMountsFor={STATE}
Conflicts=shutdown.target
Before=shutdown.target

[Service]
ExecStart=/bin/sh -c 'if [ -e "$$0" ]; then sleep 60; else sleep 600 && touch "$$0"; fi' {FOLDER}/%i.lasted
ExecStopPost=/bin/rm -f {FOLDER}/%i
"""


def file_of(build: Record) -> Path:
    """It has a line for each attempt, with the ID of its boot."""
    return FOLDER / f"{build.module}.{build.fingerprint[:16]}"


def _boots(build: Record) -> list[str]:
    return kernel.read(file_of(build)).split()


def are_spent(build: Record) -> bool:
    return sum(boot != kernel.boot_id() for boot in _boots(build)) >= MOST


def note(build: Record) -> None:
    if kernel.boot_id() not in (boots := _boots(build)):
        storage.write(file_of(build), "".join(f"{boot}\n" for boot in (*boots, kernel.boot_id())))


def strike_off(build: Record) -> None:
    storage.delete(file_of(build))


def _unit_of(instance: str) -> str:
    return UNIT_NAME.replace("@", f"@{instance}")


def strike_off_in_time(build: Record) -> None:
    """For a load that has succeeded. With no systemd to tell a crash from a shutdown, that is at once."""
    if system.has_systemd():
        system.path(f"/run/systemd/system/{UNIT_NAME}").write_text(UNIT)
        if system.systemctl("start", "--no-block", _unit_of(file_of(build).name)).returncode == 0:
            return
    strike_off(build)


def allow_again(module: str, retry: str) -> None:
    """Once for each value of the policy's retry annotation."""
    if retry and kernel.read(seen := FOLDER / f"{module}.retry") != retry:
        for path in FOLDER.glob(f"{module}.*"):
            if path.suffix != ".lasted":
                path.unlink()
        storage.write(seen, retry)


def forget(module: str) -> None:
    if system.has_systemd():
        system.systemctl("stop", _unit_of(f"{module}.*"))
    for path in list(FOLDER.glob(f"{module}.*")):
        storage.delete(path)
    storage.delete(FOLDER / module)
