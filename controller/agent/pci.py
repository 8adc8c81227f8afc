"""PCI devices through sysfs, and the vfio-pci module."""

import errno
import os
from pathlib import Path

from controller.agent import kernel
from controller.agent.kernel import HOST, Failure

VFIO = "vfio-pci"


class Bus:
    def __init__(self, root: Path = Path("/sys")) -> None:
        self.root = root

    def path(self, device: str, name: str) -> Path:
        return self.root / "bus/pci/devices" / device / name

    def read(self, device: str, name: str) -> str:
        return kernel.read(self.path(device, name))

    def store(self, path: Path, value: str) -> None:
        path.write_text(f"{value}\n")

    def write(self, device: str, name: str, value: object) -> None:
        try:
            self.store(self.path(device, name), str(value))
        except OSError as error:
            reason = "DeviceBusy" if error.errno == errno.EBUSY else "DeviceRefused"
            raise Failure(reason, f"Writing {value} to {name} of {device}: {error.strerror}.") from None

    def pci_id(self, device: str) -> str:
        return f"{self.read(device, 'vendor')[2:]}:{self.read(device, 'device')[2:]}"

    def physical_functions(self, pci_id: str) -> list[str]:
        """Some virtual functions have their parent's ID, so the link to a parent tells them apart."""
        devices = sorted(path.name for path in (self.root / "bus/pci/devices").glob("*"))
        return [d for d in devices if self.pci_id(d) == pci_id and not self.path(d, "physfn").exists()]

    def virtual_functions(self, device: str) -> list[str]:
        links = sorted(self.path(device, "").glob("virtfn*"), key=lambda link: int(link.name.removeprefix("virtfn")))
        return [link.resolve().name for link in links]

    def driver(self, device: str) -> str:
        link = self.path(device, "driver")
        return link.resolve().name if link.exists() else ""

    def has_iommu(self, device: str) -> bool:
        return self.path(device, "iommu_group").exists() and self.read(device, "iommu_group/name") != "vfio-noiommu"

    def is_held(self, device: str) -> bool:
        """Whether a VM has it open. Unbinding it would then block until the VM ends."""
        if "vfio" not in self.driver(device):
            return False
        if self.read(device, "enable") not in ("", "0"):
            return True
        try:
            os.close(os.open(HOST / "dev/vfio" / self.path(device, "iommu_group").resolve().name, os.O_RDWR))
        except OSError as error:
            return error.errno == errno.EBUSY
        return False

    def rebind(self, device: str, override: str) -> None:
        """By address and never by ID, which would claim every such device. With no override the kernel chooses."""
        self.write(device, "driver_override", override)
        if self.driver(device):
            self.write(device, "driver/unbind", device)
        self.write(device, "subsystem/drivers_probe", device)

    def vfio_is_idle(self) -> bool:
        return not any((self.root / "bus/pci/drivers" / VFIO).glob("*:*"))

    def load_vfio(self, *, lift_denylist: bool) -> bool:
        """Returns whether this lifted the denylist, which can be done only as the module loads."""
        lift = lift_denylist and kernel.read(self.root / "module/vfio_pci/parameters/disable_denylist") != "Y"
        if lift and kernel.is_loaded("vfio_pci") and not (self.vfio_is_idle() and self.unload_vfio()):
            message = "vfio-pci is in use with its denylist on; boot the node with vfio-pci.disable_denylist=1."
            raise Failure("Denylisted", message, final=True)
        result = kernel.modprobe("--", VFIO, *["disable_denylist=1"] * lift)
        if not (self.root / "bus/pci/drivers" / VFIO).exists():
            raise Failure("VFIOUnavailable", f"vfio-pci did not load: {result.stderr.strip()}", final=True)
        return lift

    def unload_vfio(self) -> bool:
        return kernel.run("rmmod", "vfio_pci").returncode == 0
