"""The guests' one root disk: Debian with systemd and udev, both kernels' modules, and a stock initramfs for each."""

import shutil
from pathlib import Path

from hack.lab import tools
from hack.vm import debian, kernels
from hack.vm.debian import cached, run
from hack.vm.kernels import Kernel

SERIES = ("6.12", "6.1")
_SHELL_UNIT = """[Unit]
RequiresMountsFor=/shared
After=network.target
[Service]
ExecStart=/usr/bin/python3 /usr/sbin/lab-shell
KillMode=process
Restart=always
"""
# Pods take addresses in QEMU's own emulated network, so the guest needs no NAT.
_NETWORK = """[Match]
Name=en*
[Network]
Address=10.0.2.15/24
Gateway=10.0.2.2
LinkLocalAddressing=no
IPForward=yes
IPv4ProxyARP=yes
"""
_FILES = {
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\nshared /shared 9p trans=virtio,ro,msize=512000 0 0\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/machine-id": f"{0xAB:032x}\n",
    "etc/systemd/system/lab-shell.service": _SHELL_UNIT,
    "etc/systemd/network/lab.network": _NETWORK,
    "etc/systemd/system.conf.d/emulated.conf": "[Manager]\nDefaultTimeoutStartSec=900\nDefaultDeviceTimeoutSec=900\n",
    "etc/systemd/journald.conf.d/emulated.conf": "[Journal]\nStorage=volatile\nReadKMsg=no\n",
}
# These only cost time under emulation. A node starts containerd by a unit of its own.
_MASKED = (
    "containerd.service getty.target serial-getty@.service systemd-logind.service timers.target ldconfig.service "
    "systemd-journal-catalog-update.service systemd-hwdb-update.service systemd-binfmt.service e2scrub_reap.service "
    "systemd-update-utmp.service systemd-update-utmp-runlevel.service systemd-random-seed.service modprobe@.service "
    "systemd-networkd-wait-online.service systemd-pstore.service systemd-network-generator.service"
)


def _configure(tree: Path) -> None:
    for name, text in _FILES.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        # It may be a link to the root that images are made from.
        (tree / name).unlink(missing_ok=True)
        (tree / name).write_text(text)
    for folder in ("shared", "usr/lib/firmware"):
        (tree / folder).mkdir(exist_ok=True)
    for command in (f"mask {_MASKED}", "enable systemd-networkd", "add-wants multi-user.target lab-shell.service"):
        run("chroot", tree, "systemctl", *command.split())


def _install(kernel: Kernel, tree: Path, folder: Path) -> None:
    """As the kernel's package would."""
    (tree / "usr/lib/modules").mkdir(exist_ok=True)
    run("cp", "-al", kernel.modules / kernel.release, tree / "usr/lib/modules")
    shutil.copy(kernel.folder / f"boot/config-{kernel.release}", tree / "boot")
    run("chroot", tree, "mkinitramfs", "-o", "/initramfs", kernel.release)
    (tree / "initramfs").rename(folder / f"initramfs-{kernel.release}")


def _made() -> Path:
    here, root, installed = Path(__file__).parent, debian.root(), list(map(kernels.kernel, SERIES))
    programs = {
        "lab-init": here / "init.sh",
        "lab-shell": here / "shell.py",
        "kubelet": tools.programs(tools.KUBELET) / "kubelet",
    }

    def make(folder: Path) -> None:
        run("cp", "-al", root, tree := folder / "tree")
        for name, source in programs.items():
            shutil.copy(source, tree / "usr/sbin" / name)
        _configure(tree)
        for kernel in installed:
            _install(kernel, tree, folder)
        run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0", "-d", tree, folder / "disk", "6G")
        shutil.rmtree(tree)

    sources = [root.stat().st_ino, *(source.stat().st_size for source in programs.values())]
    return cached("disk", [sources, _FILES, _MASKED, [each.initramfs().stat().st_mtime for each in installed]], make)


def disk() -> Path:
    return _made() / "disk"


def stock_initramfs(kernel: Kernel) -> Path:
    return _made() / f"initramfs-{kernel.release}"
