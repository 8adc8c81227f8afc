"""A QEMU guest, the only place where modules are ever loaded. It is emulated, so the host needs no KVM."""

import json
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from hack.lab.process import Process
from hack.vm.debian import run
from hack.vm.disk import disk, stock_initramfs
from hack.vm.kernels import Kernel

# One CPU: a second can run code that the kernel has since patched, and the guest then panics on a stale int3.
_QEMU = "qemu-system-x86_64 -M q35 -accel tcg -smp 1 -m 2048 -nodefaults -display none -serial stdio"
# Without address randomisation, QEMU can reuse the code that it has translated for each new process.
_FOR_SPEED = "norandmaps mitigations=off cryptomgr.notests init_on_alloc=0 apparmor=0 audit=0"
DISK = "format=raw,if=virtio,cache=unsafe"
IOMMU = "-device intel-iommu,intremap=on,caching-mode=on"
SRIOV = (
    "-device pcie-root-port,id=rp,slot=3 -device nvme-subsys,id=s0 -device nvme,bus=rp,serial=x,subsys=s0,"
    "sriov_max_vfs=4,sriov_vq_flexible=8,sriov_vi_flexible=4,max_ioqpairs=10,msix_qsize=6"
)
SRIOV_ID = "1b36:0010"
NVME = "-device nvme-subsys,id=s1 -device nvme,addr=11.0,serial=y,subsys=s1"
NVME_ADDRESS = "0000:00:11.0"
EDU = "-device edu,addr=10.0"
EDU_ADDRESS = "0000:00:10.0"


class Rebooted(OSError):
    """The guest has started again by itself."""


class Guest:
    """It has no init system, and so boots in seconds. It sees `folder`/shared at /shared, read-only."""

    def __init__(
        self, folder: Path, kernel: Kernel, *, svm: bool = True, hardware: str = "", arguments: str = ""
    ) -> None:
        self._folder, self.shared, self._arguments = folder, folder / "shared", arguments
        self._machine = f"-cpu qemu64,{'+' if svm else '-'}svm {hardware}"
        self._commands = 0
        self.shared.mkdir(exist_ok=True)
        run("cp", "--sparse=always", disk(), folder / "disk")
        self._boot(kernel)

    def _initramfs(self) -> Path:
        return self.kernel.initramfs()

    def _boot(self, kernel: Kernel) -> None:
        self.kernel, folder, port = kernel, self._folder, self._folder / "port"
        port.unlink(missing_ok=True)
        command = [
            *f"{_QEMU} -drive file={folder}/disk,{DISK} {self._machine}".split(),
            *("-kernel", str(kernel.folder / f"boot/vmlinuz-{kernel.release}"), "-initrd", str(self._initramfs())),
            *("-append", f"console=ttyS0 root=/dev/vda quiet panic=-1 intel_iommu=on {_FOR_SPEED} {self._arguments}"),
            *f"-device virtio-serial -chardev socket,id=port,path={port} -device virtserialport,chardev=port".split(),
            *("-virtfs", f"local,path={self.shared},mount_tag=shared,security_model=none,readonly=on,multidevs=remap"),
        ]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(port))
            listener.listen()
            listener.settimeout(30)
            self._process = Process(command, folder / "console.log")
            try:
                with listener.accept()[0] as connection:
                    connection.settimeout(400)
                    self._port = connection.makefile("rwb")
                self._await_boot()
            except BaseException:
                self._process.stop()
                raise

    def _reply(self) -> list[Any] | None:
        """None is the shell's greeting. A crash can leave half a line."""
        while line := self._port.readline():
            with suppress(ValueError):
                reply: list[Any] | None = json.loads(line)
                return reply
        raise RuntimeError(f"the guest is gone:\n{self.console[-3000:]}")

    def _await_boot(self) -> None:
        while self._reply() is not None:
            pass

    def attempt(self, script: str) -> tuple[int, str]:
        """Raises Rebooted if the guest has booted since the last command, or does so during this one."""
        self._commands += 1
        self._port.write(json.dumps([self._commands, script]).encode() + b"\n")
        self._port.flush()
        while reply := self._reply():
            if reply[0] == self._commands:
                return reply[1], reply[2].strip()
        raise Rebooted

    def run(self, script: str) -> str:
        code, output = self.attempt(script)
        if code:
            raise RuntimeError(f"in the guest, {script!r} gave {code}:\n{output[-3000:]}")
        return output

    def boot_by(self, script: str) -> None:
        """Runs a command that ends this boot, and returns once the next has begun."""
        with suppress(Rebooted):
            self.run(script)
            self._await_boot()

    def modules(self) -> list[str]:
        """In the order in which they were loaded."""
        return [line.split()[0] for line in reversed(self.run("cat /proc/modules").splitlines())]

    def parameter(self, name: str, module: str = "kt_main") -> str | None:
        code, output = self.attempt(f"cat /sys/module/{module}/parameters/{name}")
        return None if code else output

    def reboot(self, kernel: Kernel | None = None) -> None:
        self.run("sync")
        self.cut_power(kernel)

    def cut_power(self, kernel: Kernel | None = None) -> None:
        """It boots again, and has lost whatever it had not written to its disk."""
        self.stop()
        self._boot(kernel or self.kernel)

    @property
    def console(self) -> str:
        """Of all its boots."""
        return self._process.log.read_text(errors="replace")

    def stop(self) -> None:
        self._process.stop()
        self._port.close()


def only_link(folder: Path, forwards: dict[str, int]) -> str:
    """QEMU's options for an e1000e that reaches nothing but these ports of loopback, each as port 443 of an address."""
    network = "-netdev user,id=net,restrict=on"
    for address, port in forwards.items():
        relay = folder / f"relay-{port}"
        relay.write_text(f"#!/bin/sh\nexec /bin/busybox nc 127.0.0.1 {port}\n")
        relay.chmod(0o755)
        network += f",guestfwd=tcp:{address}:443-cmd:{relay}"
    return f"{network} -device e1000e,netdev=net,addr=3.0,romfile="


class Host(Guest):
    """An ordinary host: it boots through Debian's own initramfs into systemd and udev."""

    def _initramfs(self) -> Path:
        return stock_initramfs(self.kernel)
