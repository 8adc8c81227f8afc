"""loadAtBoot: has the host load a kept build by itself, and takes over what it has loaded."""

import os
from contextlib import suppress
from pathlib import Path

from controller.agent import attempts, boot_entries, firmware, kept, kernel, storage, system
from controller.agent.kernel import STATE, Failure
from controller.agent.module_file import ModuleFile
from controller.agent.record import Record

UNAVAILABLE = "CannotLoadAtBoot"
_SCRIPT = boot_entries.FOLDER / "load"
_UNITS, _UNIT_NAME = Path("/etc/systemd/system"), "kmod-operator-boot.service"
_WANTED = _UNITS / "sysinit.target.wants" / _UNIT_NAME
# Where the script says what it has done in this boot.
_RUN = "/run/kmod-operator"
_PROGRAMS = "insmod rmmod modprobe udevadm systemd-run grep sed tac sync"
_UNIT = f"""# Written by kmod-operator, and removed with the last policy that has loadAtBoot.
[Unit]
Description=Load the drivers that kmod-operator keeps
DefaultDependencies=no
RequiresMountsFor={STATE}
ConditionPathExists={_SCRIPT}
After=systemd-remount-fs.service systemd-udevd.service
Wants=network-pre.target
Before=network-pre.target sysinit.target
{{order}}

[Service]
Type=oneshot
RemainAfterExit=yes
TimeoutStartSec=10min
ExecStart=/bin/sh {_SCRIPT}
"""
# Where the root file system holds the builds, they load before udev could load the host's own, or a disk be mounted.
_EARLY = (
    "Wants=local-fs-pre.target\nBefore=local-fs-pre.target systemd-udev-trigger.service systemd-modules-load.service"
)
_LATE = "After=systemd-udev-trigger.service systemd-modules-load.service"


def _why_unavailable() -> str:
    if not system.has_systemd():
        return "The node does not run systemd"
    if not os.access(system.path(_UNITS), os.W_OK):
        return f"The node's {_UNITS} is read-only"
    for folder in (_UNITS, STATE):
        if system.run("stat", "--file-system", "--format=%T", folder).stdout.strip() in ("tmpfs", "ramfs"):
            return f"The node's {folder} does not outlast a reboot"
    lacking = system.run(
        "sh", "-c", 'for name; do command -v "$name" > /dev/null || echo "$name"; done', "-", *_PROGRAMS.split()
    )
    return f"The node has no {', '.join(lacking.stdout.split())}" if lacking.stdout else ""


def refuse_if_unavailable() -> None:
    if why := _why_unavailable():
        raise Failure(UNAVAILABLE, f"{why}, so it cannot load a driver at boot.")


def _install() -> None:
    storage.write(_SCRIPT, Path(__file__).with_name("load-at-boot.sh").read_text())
    is_on_the_root = system.run("findmnt", "--noheadings", "--output=TARGET", "--target", STATE).stdout.split() == ["/"]
    storage.write(system.path(_UNITS / attempts.UNIT_NAME), attempts.UNIT)
    storage.write(system.path(_UNITS / _UNIT_NAME), _UNIT.format(order=_EARLY if is_on_the_root else _LATE))
    if not (link := system.path(_WANTED)).is_symlink():
        storage.make_folder(link.parent)
        link.symlink_to(f"../{_UNIT_NAME}")
        storage.sync(link.parent)


def _uninstall_if_unused() -> None:
    if _SCRIPT.exists() and not any(path.suffix in (".good", ".next") for path in boot_entries.FOLDER.iterdir()):
        for unit in (_WANTED, _UNITS / _UNIT_NAME, _UNITS / attempts.UNIT_NAME):
            storage.delete(system.path(unit), with_folder=False)
        storage.delete(_SCRIPT)


def _label_as_modules(files: list[ModuleFile]) -> None:
    """SELinux lets the host's insmod load only files of the type that its own modules have."""
    for file in files if Path("/sys/fs/selinux/enforce").exists() else ():
        with suppress(OSError):
            os.setxattr(file.path, "security.selinux", b"system_u:object_r:modules_object_t:s0")


def enter(entry: Path, build: Record, remove: list[str], beneath: list[str]) -> None:
    """For a build whose files are kept already."""
    refuse_if_unavailable()
    plan = kept.plan_of(build)
    _label_as_modules(plan.files)
    # An earlier release did not sync them.
    for path in (build.files, *build.files.rglob("*")):
        storage.sync(path)
    _install()
    storage.write(entry, boot_entries.text(build, plan, remove, beneath))


def withdraw(*entries: Path) -> None:
    for entry in entries:
        storage.delete(entry)
    _uninstall_if_unused()


def forget(module: str) -> None:
    _confirmed(module).unlink(missing_ok=True)
    withdraw(boot_entries.for_next_boot(module), boot_entries.good(module))


def _confirmed(module: str) -> Path:
    """The entry by which the host has loaded a new build in this boot."""
    return system.path(_RUN) / f"{module}.confirmed"


def carry_over(but_for: str) -> None:
    """Before we reboot for one driver: each other comes back with the build that it has, even if that is not good yet.

    Otherwise two drivers that change together would each undo the other's reboot.
    """
    for record in (each for each in Record.all() if each.module != but_for and each.intact and not each.swap):
        good = boot_entries.good(record.module)
        entry = next((each for each in (_confirmed(record.module), good) if each.exists()), None)
        if entry and not (good.exists() and boot_entries.build_in(good).fingerprint == record.fingerprint):
            remove, beneath = (boot_entries.field(entry, name).split() for name in ("remove", "beneath"))
            enter(boot_entries.for_next_boot(record.module), record, remove, beneath)


def take_over() -> None:
    """Makes a record of each driver that the host has loaded in this boot, as if the agent had."""
    for awaited in list((run := system.path(_RUN)).glob("*.awaited")):
        awaited.unlink()
    for entry in list(run.glob("*.loaded")):
        build = boot_entries.build_in(entry)
        running = (file.name for file in kept.files_of(build) if file.is_running)
        build.loaded = {name: kernel.identity(name).hex() for name in running}
        build.shared = {name: kernel.identity(name).hex() for name in build.shared}
        kept.note_previous(build)
        build.save()
        if (unconfirmed := entry.with_suffix(".unconfirmed")).exists():
            attempts.strike_off(build)
            attempts.note(build)
            attempts.strike_off_in_time(build)
            unconfirmed.rename(entry.with_suffix(".confirmed"))
        entry.unlink()
    if (theirs := run / "search-path").exists():
        firmware.note_replaced_path(kernel.read(theirs))
        theirs.unlink()


def complaint(module: str) -> str:
    """Why the host did not load the driver in this boot, if it was meant to."""
    run, entry = system.path(_RUN), boot_entries.good(module)
    if entry.exists() and boot_entries.field(entry, "boot") != kernel.boot_id() and not run.exists():
        return f"It did not load at boot, since the node did not run {_UNIT_NAME}."
    return " ".join(kernel.read(run / f"{module}.complaint").split())
