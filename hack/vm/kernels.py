"""Debian's kernels, unpacked, and the test modules built against them."""

import lzma
import re
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hack.lab.tools import ROOT
from hack.vm import debian
from hack.vm.debian import cached, run

_SOURCES = ROOT / "tests/kernel/modules"
_BOOT_MODULES = ("virtio_pci", "virtio_blk", "virtio_console", "crc32c_generic", "ext4", "9pnet_virtio", "9p")
_BUILD_ID_HEADER = b"\4\0\0\0\x14\0\0\0\3\0\0\0GNU\0"
IMAGE_BUILD_ID = "from-a-driver-image."
# For each build: its modules, and the macros that they are compiled with.
BUILDS = {
    "intree": ("kt_main kt_holder kt_pin kt_edu kt-dash", ""),
    "v1": ("kt_main kt_edu kt_rival kt-dash", ""),
    "v2": ("kt_main kt_edu", ""),
    "chain": ("kt_main kt_base kt-first", "USE_BASE USE_HOST"),
    "badchain": ("kt_main kt-first", "FAIL_FIRST"),
    "soft": ("kt_soft kt_base kt-first", ""),
    "nosymbol": ("kt_main", "USE_MISSING"),
    "badprobe": ("kt_edu", "FAIL_PROBE"),
    "othermodel": ("kt_edu kt_rival", "OTHER_MODEL"),
}


@dataclass(frozen=True)
class Kernel:
    release: str
    folder: Path

    @property
    def modules(self) -> Path:
        return self.folder / "lib/modules"

    @property
    def headers(self) -> Path:
        return self.folder / f"usr/src/linux-headers-{self.release}"

    @property
    def series(self) -> str:
        return ".".join(self.release.split(".")[:2])

    def compile(self, folder: Path) -> None:
        run("make", "-j2", "-C", self.headers, f"M={folder}", "CONFIG_DEBUG_INFO_BTF_MODULES=", "KBUILD_MODPOST_WARN=1")
        run("strip", "--strip-debug", *folder.glob("*.ko"))

    def build(self, name: str) -> Path:
        modules, macros = BUILDS[name]

        def make(folder: Path) -> None:
            shutil.copytree(_SOURCES, folder, dirs_exist_ok=True)
            flags = " ".join([f"-DBUILD='\"{name}\"'", *(f"-D{macro}" for macro in macros.split())])
            (folder / "Kbuild").write_text(
                f"obj-m := {' '.join(f'{m}.o' for m in modules.split())}\nccflags-y := {flags}\n"
            )
            self.compile(folder)

        return cached(f"modules-{self.release}-{name}", [BUILDS[name], _sources()], make)

    def restamped(self, *names: str) -> Path:
        """Debian's own modules, with another build ID to tell them from the node's."""

        def make(folder: Path) -> None:
            for name in names:
                (packed,) = (self.modules / self.release).rglob(f"{name}.ko.xz")
                (folder / f"{name}.ko").write_bytes(with_build_id(lzma.decompress(packed.read_bytes()), IMAGE_BUILD_ID))
            # This drops the signatures, which no longer hold.
            run("strip", "--strip-debug", *folder.iterdir())

        return cached(f"modules-{self.release}-{names[0]}", [names, IMAGE_BUILD_ID], make)

    def initramfs(self) -> Path:
        def make(folder: Path) -> None:
            # The kernel's own tree gets a build too, to be the in-tree drivers.
            (in_tree := self.modules / self.release / "kernel/kt").mkdir(exist_ok=True)
            for module in self.build("intree").glob("*.ko"):
                shutil.copy(module, in_tree)
            run("depmod", "-b", self.folder, self.release)
            shown = run("modprobe", "-d", self.folder, "-S", self.release, "--show-depends", "-a", *_BOOT_MODULES)
            (files := folder / "files").mkdir()
            for number, path in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", shown))):
                shutil.copy(path, copy := files / f"{number:02}.{Path(path).name}")
                if copy.suffix == ".xz":
                    run("xz", "--decompress", copy)
            shutil.copy("/bin/busybox", files)
            shutil.copy(init, files / "init")
            run(
                "cpio",
                "--create",
                "--format=newc",
                "-O",
                folder / "initramfs",
                cwd=files,
                stdin="\n".join(p.name for p in files.iterdir()),
            )

        init = Path(__file__).with_name("initramfs.sh")
        return cached(f"initramfs-{self.release}", [_sources(), _BOOT_MODULES, init.read_text()], make) / "initramfs"


def with_build_id(module: bytes, name: str) -> bytes:
    start = module.index(_BUILD_ID_HEADER) + len(_BUILD_ID_HEADER)
    return module[:start] + name.ljust(20, ".").encode() + module[start + 20 :]


def _sources() -> list[str]:
    return [path.read_text() for path in sorted(_SOURCES.iterdir())]


@cache
def kernel(series: str) -> Kernel:
    """6.1 or 6.12, at the version that Debian's metapackage names today."""
    return named_by("linux-image-amd64" if series == "6.1" else f"linux-image-{series}-amd64", f"kernel-{series}")


def named_by(metapackage: str, cache_name: str) -> Kernel:
    (image,) = debian.dependencies(metapackage, "linux-image-")
    release = image.removeprefix("linux-image-")

    def make(folder: Path) -> None:
        headers = f"linux-headers-{release}"
        debian.unpack([image, headers, *debian.dependencies(headers, "linux-(?:headers|kbuild)-")], folder)
        if (folder / "usr/lib/modules").exists() and not (folder / "lib").exists():
            (folder / "lib").symlink_to("usr/lib")
        makefile = folder / "usr/src" / headers / "Makefile"
        makefile.write_text(makefile.read_text().replace(" /usr/src/", f" {folder}/usr/src/"))

    return Kernel(release, cached(cache_name, release, make))
