"""A driver's own file in the host's modprobe.d, which keeps modules from loading at boot."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from controller.agent import devices, host, kernel, storage, system
from controller.agent.kernel import Failure

_FOLDER = Path("/etc/modprobe.d")
# A file is ours by this, and not by its name alone.
_MARK = "# Written by kmod-operator"


def _name(module: str) -> str:
    return f"kmod-operator-{module}.conf"


def _path(module: str) -> Path:
    return system.path(_FOLDER / _name(module))


def _text(policy: str, names: list[str]) -> str:
    head = f"{_MARK} for the ClusterPolicy {policy}, and removed with it.\n# Edit its kernelModule.blacklist instead.\n"
    return head + "".join(f"blacklist {name}\n" for name in names)


def _failure(module: str, cause: str) -> Failure:
    return Failure("BlacklistFailed", f"The node's {_FOLDER / _name(module)} {cause}.")


def refuse_if_unwritable(module: str) -> None:
    path = _path(module)
    if os.path.lexists(path) and not kernel.read(path).startswith(_MARK):
        raise _failure(module, "is someone else's")
    if not os.access(path.parent if path.parent.is_dir() else path.parent.parent, os.W_OK):
        raise _failure(module, "cannot be written: the file system is read-only")


def keep_out(module: str, names: list[str], policy: str = "") -> list[str]:
    """Makes the driver's file list these, or removes it for none. Returns those that it lists no more."""
    path, text = _path(module), _text(policy, names)
    ours = found if (found := kernel.read(path)).startswith(_MARK) else ""
    try:
        if names and ours != text.strip():
            refuse_if_unwritable(module)
            storage.write(path, text)
        elif ours and not names:
            storage.delete(path, with_folder=False)
    except OSError as error:
        raise _failure(module, f"cannot be written: {error.strerror}") from None
    host.modprobe_d.cache_clear()
    return [name for name in re.findall(r"^blacklist (\w+)", ours, re.MULTILINE) if name not in names]


def let_in(names: Collection[str]) -> None:
    """Loads those that udev would have loaded at boot, unless the admin has blacklisted them too."""
    for name in names:
        if devices.is_any_waiting_for(kernel.run("modinfo", "--field=alias", "--", name).stdout.splitlines()):
            kernel.modprobe("--use-blacklist", "--", name)
