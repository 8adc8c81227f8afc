"""Debian's NVIDIA open modules, through the DKMS sample and the loader's own script. They are never loaded here."""

import re
import shutil
from pathlib import Path

from api.v1alpha1.kernel_module import BuildLimits
from controller.agent.compiler import errors_in
from controller.drivers.resolve import Driver
from controller.loaders import dkms
from hack.vm import images
from hack.vm.debian import cached, run
from hack.vm.kernels import Kernel, named_by

PACKAGE = "nvidia-open-kernel-dkms"


def kernel() -> Kernel:
    """That of the point release which the package is from. A security update can change what it compiles against."""
    return named_by("linux-image-amd64/bookworm", "kernel-nvidia")


def source_image() -> Path:
    """With the arguments that the recipe gives."""
    return images.dkms(PACKAGE, FIRMWARE="firmware-nvidia-gsp", COMPONENTS="contrib non-free-firmware")


def userspace_image() -> Path:
    """At the version of the source's package."""
    query = f"apt-get -o APT::Sandbox::User=root update >&2 && apt-cache show --no-all-versions {PACKAGE}"
    (version,) = re.findall(r"^Version: (.*)", images.run_in(source_image(), ["sh", "-c", query], []), re.MULTILINE)
    return images.from_sample("nvidia-userspace", "nvidia-userspace", VERSION=version)


def install_headers(kernel: Kernel, usr: Path) -> None:
    """As a node has them, where they name each other by absolute paths."""
    for part, pattern in {"src": "linux-headers-*", "lib": "linux-kbuild-*"}.items():
        (usr / part).mkdir(parents=True)
        run("cp", "-a", *(kernel.folder / "usr" / part).glob(pattern), usr / part)
    makefile = usr / "src" / kernel.headers.name / "Makefile"
    makefile.write_text(re.sub(r"\S+(?=/usr/src/)", "", makefile.read_text()))


def compiled(kernel: Kernel, driver: Driver) -> Path:
    """/work, as the DKMS container of this driver's pod leaves it."""
    archive = source_image()
    limits = BuildLimits.model_construct(jobs=2)
    # The kubelet halves $$.
    command = [word.replace("$$", "$") for word in dkms.container(driver, limits)["command"]]

    def make(folder: Path) -> None:
        install_headers(kernel, usr := folder / "usr")
        (work := folder / "work").mkdir()
        images.run_in(archive, command, [f"{work}:/work", f"{usr}:/host/usr:ro", f"{kernel.modules}:/lib/modules:ro"])
        shutil.rmtree(usr)
        if (work / "failed").exists():
            raise RuntimeError(f"{PACKAGE} does not compile: {errors_in((work / 'log').read_text(errors='replace'))}")

    return cached("nvidia", [kernel.release, archive.stat().st_mtime, command], make) / "work"
