"""Keeps the host from loading its own copies of a driver's modules while ours go in.

Inserting one module can make a device, for which udev would load the host's copy of the next.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from controller.agent import devices, host, system

# A power cut takes both away. udev 252 reads modprobe.d again only if its rules have changed too.
_FENCE, _RULES = f"/run/modprobe.d/{host.FENCE}", "/run/udev/rules.d/00-kmod-operator-fence.rules"


def _reload() -> None:
    """udev would notice by itself only after some seconds. A host with none has no udevadm either."""
    system.run("udevadm", "control", "--reload")


def lift_fence() -> None:
    """Also one that a killed agent has left."""
    if (path := system.path(_FENCE)).exists():
        system.path(_RULES).unlink(missing_ok=True)
        path.unlink()
        _reload()


@contextmanager
def fenced(names: Iterable[str]) -> Iterator[None]:
    """`blacklist` stops a load by a device's alias, and `install` one by name or as a dependency."""
    before = set(devices.driverless())
    lines = "".join(f"blacklist {name}\ninstall {name} /bin/false\n" for name in sorted(set(names)))
    for name, text in {_FENCE: lines, _RULES: f"# See {_FENCE}.\n"}.items():
        system.path(name).parent.mkdir(parents=True, exist_ok=True)
        system.path(name).write_text(text)
    _reload()
    try:
        yield
    finally:
        lift_fence()
        # udev has given up on these, if their driver is the host's and needed one of ours.
        for device in set(devices.driverless()) - before:
            with suppress(OSError):
                (device / "uevent").write_text("add")
