"""What the guests are made from: Debian's tools, kernels and a root file system. Slow things are made once."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from api.labels import short_hash
from hack.lab.tools import CACHE

VM_CACHE = CACHE / "vm"
_HOST_PACKAGES = (
    "qemu-system-x86 mmdebstrap buildah kmod cpio e2fsprogs busybox-static xz-utils zstd gcc-12 make libelf1 openssl "
    "iproute2"
)
_ROOT_PACKAGES = (
    "python3-venv,mount,kmod,zstd,ca-certificates,iproute2,containerd,crun,containernetworking-plugins,"
    "systemd,systemd-sysv,udev,dbus,initramfs-tools"
)


def run(*command: str | Path, cwd: Path | None = None, stdin: str = "") -> str:
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "DEBIAN_FRONTEND": "noninteractive"}
    result = subprocess.run(
        command, cwd=cwd, input=stdin, capture_output=True, text=True, errors="replace", env=environment
    )
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return result.stdout


def cached(name: str, inputs: object, make: Callable[[Path], object]) -> Path:
    """A folder that is made again, in place of the old one, when its inputs change."""
    folder, stamp, digest = VM_CACHE / name, VM_CACHE / f"{name}.made", short_hash(repr(inputs))
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"Making {name} ...", file=sys.stderr, flush=True)
        stamp.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        stamp.write_text(digest)
    return folder


def install_host_packages() -> None:
    if os.geteuid() or not shutil.which("apt-get"):
        raise SystemExit(
            "The kernel tests need root on Debian 12, to install packages and to run mmdebstrap and buildah."
        )
    run("apt-get", "update")
    run("apt-get", "install", "-y", "--no-install-recommends", *_HOST_PACKAGES.split())


def dependencies(package: str, pattern: str) -> list[str]:
    return re.findall(rf"Depends: ({pattern}\S*)", run("apt-cache", "depends", package))


def unpack(packages: list[str], folder: Path) -> None:
    """Never installed: a kernel package would change this machine's boot."""
    run("apt-get", "download", *packages, cwd=folder)
    for package in folder.glob("*.deb"):
        run("dpkg-deb", "--extract", package, folder)
        package.unlink()


def bootstrap(packages: str, folder: Path) -> None:
    run("mmdebstrap", "--variant=essential", f"--include={packages}", "bookworm", folder)
    for unneeded in ("usr/share/doc", "usr/share/locale", "usr/share/man"):
        shutil.rmtree(folder / unneeded)


def root() -> Path:
    return cached("root", _ROOT_PACKAGES, lambda folder: bootstrap(_ROOT_PACKAGES, folder))
