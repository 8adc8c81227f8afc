"""Installs etcd, Kubernetes and the other programs that the lab runs, from conda-forge into .cache."""

import asyncio
import fcntl
import sys
from functools import cache
from pathlib import Path

from rattler import VirtualPackage, install, solve

from api.labels import short_hash

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache"

CONTROL_PLANE = ("etcd", "kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "openssl")
PACKAGING = ("kubernetes-helm", "kustomize")
HELM_3 = ("kubernetes-helm 3.*",)
PUBLISHING = ("oras", "syft")
KUBELET = ("kubernetes-node 1.34.*",)


async def _install(specs: tuple[str, ...], prefix: Path) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


@cache
def programs(specs: tuple[str, ...]) -> Path:
    prefix = CACHE / f"tools-{short_hash(repr(specs))}"
    CACHE.mkdir(exist_ok=True)
    with (CACHE / "tools.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            print(f"Installing {', '.join(specs)} ...", file=sys.stderr)
            asyncio.run(_install(specs, prefix))
            (prefix / "installed").touch()
    return prefix / "bin"


if __name__ == "__main__":
    programs(CONTROL_PLANE)
    programs(PACKAGING)
