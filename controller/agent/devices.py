"""Devices on any bus, and the drivers that have them. The kernel drops a probe's error, so only sysfs tells."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from controller.agent import kernel

SYS = Path("/sys")


class Device(NamedTuple):
    bus: str
    address: str
    modalias: str
    # The module that had it when it was last seen bound.
    module: str

    @property
    def path(self) -> Path:
        return SYS / "bus" / self.bus / "devices" / self.address

    @property
    def is_present(self) -> bool:
        return self.path.exists() and kernel.read(self.path / "modalias") == self.modalias

    @property
    def is_virtual_function(self) -> bool:
        return (self.path / "physfn").exists()

    @property
    def driver(self) -> str:
        return self._link("driver")

    @property
    def is_set_aside(self) -> bool:
        """Whether someone has given it to VFIO, or named another driver for it."""
        if "vfio" in self.driver or self.driver == "pci-stub":
            return True
        override = kernel.read(self.path / "driver_override")
        return override not in ("", "(null)")

    def is_bound_to(self, modules: Collection[str]) -> bool:
        """The driver's link appears as a probe starts, so this is also true during one."""
        return self._link("driver/module") in modules

    def await_probe(self) -> None:
        """A probe holds the device's lock until it ends, or for ever if it crashes. Nothing interrupts the wait.

        On every bus, the kernel takes that lock before it refuses this write, which so changes nothing.
        """
        with suppress(OSError):
            (self.path / "power/control").write_text("unchanged")

    def _link(self, name: str) -> str:
        link = self.path / name
        return link.resolve().name if link.exists() else ""


def all_bound_to(modules: Iterable[str]) -> list[Device]:
    return [
        Device(driver.name.partition(":")[0], link.name, kernel.read(link / "modalias"), module)
        for module in modules
        for driver in sorted((SYS / "module" / module / "drivers").glob("*"))
        for link in sorted(driver.glob("*"))
        if link.is_symlink() and link.name != "module"
    ]


def bound_to(modules: Iterable[str]) -> list[Device]:
    """Without the virtual functions and children of those devices, which come and go with their driver."""
    found = all_bound_to(modules)
    places = {device.path.resolve() for device in found}
    return [
        device
        for device in found
        if places.isdisjoint([*device.path.resolve().parents, (device.path / "physfn").resolve()])
    ]


def _matching(devices: list[Device], aliases: list[str]) -> list[Device]:
    return [device for device in devices if any(fnmatchcase(device.modalias, alias) for alias in aliases)]


def driverless() -> list[Path]:
    return [path for path in SYS.glob("bus/*/devices/*") if not (path / "driver").exists()]


def is_any_waiting_for(aliases: list[str]) -> bool:
    """Whether a device that has no driver matches one of a module's aliases."""
    waiting = [Device("", path.name, kernel.read(path / "modalias"), "") for path in driverless()]
    return bool(_matching(waiting, aliases))


def owed(known: list[Device], modules: Collection[str], aliases: list[str], displaced: Collection[str]) -> list[Device]:
    """Which of the known devices a driver with these modules and aliases must take.

    A displaced module of another name may be a rival (i915, for xe) or only in the way (snd_hda_intel), and the aliases
    tell which. If they claim nothing, the build lacks an ID, and that vendor's devices of that class are owed.
    """
    others = [device for device in known if device.module in displaced and device.module not in modules]
    claimed = [device for device in known if device.module in modules] + _matching(others, aliases)
    any_model = [re.sub(r"^(pci:v[0-9A-F]{8})d.*?(?=bc)", r"\1d*", alias) for alias in aliases]
    return claimed or _matching(others, any_model)
