"""Container images for the guest, built with buildah and no registry."""

import shutil
import signal
import tempfile
from pathlib import Path

from hack.lab.lab import KMM_WORKER_IMAGE
from hack.lab.process import Process, wait_for
from hack.lab.tools import ROOT
from hack.vm import debian, nic
from hack.vm.debian import VM_CACHE, cached, run
from hack.vm.kernels import Kernel

OPERATOR = "localhost/kmod-operator:test"
PAUSE = "localhost/pause:test"
DEVICE_PLUGIN = "localhost/kt-plugin:test"
RDMA_CORE = "localhost/rdma-core:test"
# Builds that are Debian's own modules, restamped.
NVME, RXE = _RESTAMPED = "nvme", "rdma_rxe"
BUILDAH, _COMPILER = "localhost/buildah:test", "localhost/compiler:test"
_DEBIAN, _BUILD_BASE = "localhost/debian:test", "localhost/build-base:test"
_IMPORT_ONLY = 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
_NODE_ONLY = (
    *("usr/bin/containerd*", "usr/bin/ctr", "usr/sbin/runc", "usr/bin/crun", "usr/lib/cni", "dev/*"),
    *("usr/bin/systemctl", "usr/bin/udevadm", "usr/bin/ip", "usr/lib/systemd", "usr/lib/udev", "usr/lib/*/systemd"),
)


def _buildah(*arguments: str | Path) -> str:
    store = VM_CACHE / "buildah"
    return run("buildah", "--storage-driver=vfs", f"--root={store}/root", f"--runroot={store}/run", *arguments).strip()


def _from_folder(name: str, folder: Path, *config: str) -> None:
    container = _buildah("from", "scratch")
    _buildah("copy", container, folder, "/")
    _buildah("config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", *config, container)
    _buildah("commit", "--rm", container, name)


def _export(name: str, folder: Path) -> None:
    _buildah("push", name, f"docker-archive:{folder}/image.tar:{name}")


def bases() -> Path:
    """Returns the pause image, which is also the base of driver images."""

    def make(folder: Path) -> None:
        (busybox := folder / "busybox/bin").mkdir(parents=True)
        shutil.copy("/bin/busybox", busybox)
        for applet in ("sh", "cp", "sleep"):
            (busybox / applet).symlink_to("busybox")
        _from_folder(PAUSE, busybox.parent, '--entrypoint=["/bin/sleep", "2000000000"]')
        _export(PAUSE, folder)
        run("cp", "-al", debian.root(), tree := folder / "debian")
        run("rm", "-rf", *(path for pattern in _NODE_ONLY for path in tree.glob(pattern)))
        _from_folder(_DEBIAN, tree)
        shutil.rmtree(tree)

    return cached("image-bases", debian.root().stat().st_ino, make) / "image.tar"


def _build(name: str, containerfile: Path, context: Path, folder: Path, **arguments: str) -> None:
    bases()
    options = [f"--build-arg={key}={value}" for key, value in arguments.items()]
    # pip, inside, must trust what this machine trusts.
    trust = "--volume=/etc/ssl/certs:/etc/ssl/certs:ro"
    _buildah("bud", "--isolation=chroot", "--pull-never", trust, *options, "-f", containerfile, "-t", name, context)
    _export(name, folder)
    _buildah("rmi", name)


def operator() -> Path:
    sources = [
        ROOT / "Containerfile",
        ROOT / "pyproject.toml",
        ROOT / "requirements.lock",
        *ROOT.glob("api/**/*.py"),
        *ROOT.glob("controller/**/*.py"),
        *ROOT.glob("controller/**/*.sh"),
    ]

    def make(folder: Path) -> None:
        _build(OPERATOR, sources[0], ROOT, folder, BASE=_DEBIAN)

    return (
        cached("image-operator", [bases().stat().st_mtime, *map(Path.read_text, sorted(sources))], make) / "image.tar"
    )


def _built(kernel: Kernel, build: str) -> Path:
    if build in nic.BUILDS:
        return nic.build(kernel, build)
    return kernel.restamped(build) if build in _RESTAMPED else kernel.build(build)


def driver(kernel: Kernel, build: str) -> Path:
    """localhost/kt:BUILD-KERNEL, from the Containerfile that the guide shows."""
    containerfile = ROOT / "config/samples/driver-image/Containerfile"
    needs_the_nodes_modules = build in _RESTAMPED
    modules = sorted(_built(kernel, build).glob("*.ko"))

    def make(folder: Path) -> None:
        for part in ("modules", "firmware/kt"):
            (folder / part).mkdir(parents=True)
        for module in modules:
            shutil.copy(module, folder / "modules")
        if needs_the_nodes_modules:
            run("cp", "-al", kernel.modules / kernel.release, folder / "host")
        (folder / "firmware/kt/a.bin").write_text(build)
        name = f"localhost/kt:{build}-{kernel.release.replace('+', '_')}"
        _build(name, containerfile, folder, folder, TOOLS=_DEBIAN, BASE=PAUSE, KERNEL=kernel.release)

    inputs = [containerfile.read_text(), *map(Path.read_bytes, modules)]
    return cached(f"image-{kernel.release}-{build}", inputs, make) / "image.tar"


def device_plugin() -> Path:
    sources = sorted(Path(__file__).parent.glob("device_plugin.*"))

    def make(folder: Path) -> None:
        _build(DEVICE_PLUGIN, sources[0], sources[0].parent, folder, BASE=_DEBIAN)

    return cached("image-device-plugin", [bases().stat().st_mtime, *map(Path.read_text, sources)], make) / "image.tar"


def kmm_worker(program: Path) -> Path:
    """KMM's worker, on a base that has the modprobe that it calls."""

    def make(folder: Path) -> None:
        container = _buildah("from", "--pull-never", _DEBIAN)
        _buildah("copy", container, program, "/usr/local/bin/worker")
        _buildah("config", '--entrypoint=["/usr/local/bin/worker"]', container)
        _buildah("commit", "--rm", container, KMM_WORKER_IMAGE)
        _export(KMM_WORKER_IMAGE, folder)
        _buildah("rmi", KMM_WORKER_IMAGE)

    return cached("image-kmm-worker", [bases().stat().st_mtime, program.stat().st_mtime], make) / "image.tar"


def _with_packages(name: str, packages: str) -> None:
    with tempfile.TemporaryDirectory(dir=VM_CACHE) as folder:
        debian.bootstrap(packages, Path(folder))
        _from_folder(name, Path(folder))


def _of_packages(name: str, packages: str, cache_name: str) -> Path:
    def make(folder: Path) -> None:
        _with_packages(name, packages)
        _export(name, folder)
        _buildah("rmi", name)

    return cached(cache_name, bases().stat().st_mtime, make) / "image.tar"


def buildah() -> Path:
    return _of_packages(BUILDAH, "buildah,ca-certificates", "image-buildah")


def rdma_core() -> Path:
    return _of_packages(RDMA_CORE, "ibverbs-utils,ibverbs-providers", "image-rdma-core")


def dkms_name(package: str) -> str:
    return f"localhost/{package}:test"


def from_sample(sample: str, name: str, **arguments: str) -> Path:
    """From a Containerfile that the guide shows, on a base that has its tools already, which all then share."""
    context = ROOT / "config/samples" / sample
    tools = "apt,ca-certificates,dkms,gcc,libc6-dev,make,libelf1,pahole"
    base = cached("image-compiler", [bases().stat().st_mtime, tools], lambda _: _with_packages(_COMPILER, tools))

    def make(folder: Path) -> None:
        _build(dkms_name(name), context / "Containerfile", context, folder, BASE=_COMPILER, **arguments)

    inputs = [base.stat().st_mtime, *map(Path.read_text, sorted(context.iterdir())), arguments]
    return cached(f"image-{name}", inputs, make) / "image.tar"


def dkms(package: str, **arguments: str) -> Path:
    return from_sample("dkms-image", package, PACKAGE=package, **arguments)


def build_base() -> Path:
    """acpi-call's source and a compiler, in as few bytes as will do, since an emulated pod pulls and copies them."""
    packages = (
        "acpi-call-dkms make gcc-12 cpp-12 binutils binutils-x86-64-linux-gnu libbinutils libctf0 libctf-nobfd0 libc6 "
        "libelf1 libgmp10 libisl23 libjansson4 libmpc3 libmpfr6 libzstd1 zlib1g"
    )
    unused = ("usr/share", "usr/lib/*/gconv", "**/*lto1", "**/*lto-dump*", "usr/bin/*gold", "usr/bin/*dwp")

    def make(folder: Path) -> None:
        (tree := folder / "tree").mkdir()
        debian.unpack(packages.split(), tree)
        run("rm", "-rf", *(path for pattern in unused for path in tree.glob(pattern)))
        for part in ("bin", "tmp"):
            (tree / part).mkdir()
        shutil.copy("/bin/busybox", tree / "bin")
        for applet in set(run("/bin/busybox", "--list").split()) - {"busybox"}:
            (tree / "bin" / applet).symlink_to("busybox")
        _from_folder(_BUILD_BASE, tree)
        _export(_BUILD_BASE, folder)
        _buildah("rmi", _BUILD_BASE)

    return cached("image-build-base", [packages, unused], make) / "image.tar"


def run_in(archive: Path, command: list[str], volumes: list[str]) -> str:
    """On this machine and with no capabilities, for what would take hours under emulation."""
    image = _buildah("pull", "-q", f"docker-archive:{archive}")
    container = _buildah("from", "--pull-never", image)
    try:
        options = ("--isolation=chroot", "--cap-drop=all", *(f"--volume={volume}" for volume in volumes))
        return _buildah("run", *options, container, "--", *command)
    finally:
        _buildah("rm", container)
        _buildah("rmi", image)


def push(archive: Path, name: str, credentials: str) -> None:
    """To a registry on loopback."""
    _buildah(
        "push",
        "--tls-verify=false",
        f"--creds={credentials}",
        _buildah("pull", "-q", f"docker-archive:{archive}"),
        name,
    )


def push_base(name: str, credentials: str) -> None:
    """The Debian that stands in for the operator's base, to a registry on loopback."""
    bases()
    _buildah("push", "--tls-verify=false", f"--creds={credentials}", _DEBIAN, name)


def containerd_disk(archives: list[Path], name: str = "containerd") -> Path:
    """A disk for /var/lib/containerd with these images unpacked, which under emulation would take minutes."""

    def make(folder: Path) -> None:
        programs, store = debian.root() / "usr/bin", folder / "store"
        with tempfile.TemporaryDirectory() as state:
            socket, config = Path(state, "socket"), Path(state, "config.toml")
            config.write_text(_IMPORT_ONLY)
            places = (f"--config={config}", f"--root={store}", f"--state={state}", f"--address={socket}")
            daemon = Process([programs / "containerd", *places], folder / "containerd.log")
            try:
                wait_for(socket.exists, "containerd")
                for archive in archives:
                    run(programs / "ctr", f"--address={socket}", "-n", "k8s.io", "images", "import", archive)
            finally:
                daemon.stop(signal.SIGTERM)
        run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0", "-d", store, folder / "disk", "3G")
        shutil.rmtree(store)

    return cached(name, [archive.stat().st_mtime for archive in archives], make) / "disk"
