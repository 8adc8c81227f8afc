"""The DKMS container, on this machine. Debian's headers are laid out as Ubuntu and the RHEL family lay theirs."""

import shutil

import pytest

from api.v1alpha1.kernel_module import BuildLimits
from controller.drivers.resolve import Driver
from controller.loaders import dkms
from hack.vm import images
from hack.vm.debian import run
from hack.vm.kernels import kernel
from hack.vm.nvidia import install_headers

KERNEL = kernel("6.12")


def as_debian(usr):
    return usr / "src" / KERNEL.headers.name


def as_ubuntu(usr):
    """A kernel's folder leads to a shared one, which is named for the source package."""
    (common,) = usr.glob("src/*-common")
    common.rename(shared := usr / "src/linux-hwe-6.12-headers-6.12.0-1")
    makefile = as_debian(usr) / "Makefile"
    makefile.write_text(makefile.read_text().replace(common.name, shared.name))
    return as_debian(usr)


def as_rhel(usr):
    """One tree that needs nothing outside it."""
    (common,), whole = usr.glob("src/*-common"), usr / "src/kernels" / KERNEL.release
    whole.mkdir(parents=True)
    (as_debian(usr) / "Makefile").unlink()
    for part in (common, as_debian(usr)):
        run("cp", "--recursive", "--dereference", f"{part}/.", whole)
    for part in (common, as_debian(usr), usr / "lib"):
        shutil.rmtree(part)
    return whole


@pytest.mark.parametrize("layout", [as_debian, as_ubuntu, as_rhel])
def test_a_package_compiles_with_no_more_jobs_than_it_may(layout, tmp_path):
    install_headers(KERNEL, usr := tmp_path / "usr")
    for folder in (modules := tmp_path / "modules" / KERNEL.release, work := tmp_path / "work", tmp_path / "empty"):
        folder.mkdir(parents=True)
    (modules / "build").symlink_to("/" / layout(usr).relative_to(tmp_path))
    container = dkms.container(Driver(KERNEL.release, "source:1", "acpi_call"), BuildLimits.model_construct(jobs=1))
    command = [word.replace("$$", "$") for word in container["command"]]
    volumes = [f"{work}:/work", f"{usr}:/host/usr:ro", f"{modules.parent}:/lib/modules:ro"]
    # An image of the RHEL family has that folder.
    images.run_in(images.dkms("acpi-call-dkms"), command, [*volumes, f"{tmp_path / 'empty'}:/usr/src/kernels"])
    log = (work / "log").read_text()
    assert not (work / "failed").exists() and "make -j1 " in log, log
    (module,) = (work / "modules").iterdir()
    assert run("modinfo", "--field", "vermagic", module).startswith(KERNEL.release)
