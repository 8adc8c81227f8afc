"""Makes the kernels, disks and images that the kernel tests use."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hack.lab import tools
from hack.lab.lab import KMM_MANAGER
from hack.vm import debian, disk, images, kernels, nic

_DRIVER_IMAGES = (*(("6.12", build) for build in ("v1", "v2", "nosymbol", "badprobe", images.NVME)), ("6.1", "v2"))


def _kernels() -> None:
    for series in ("6.12", "6.1"):
        kernel = kernels.kernel(series)
        kernel.initramfs()
        for build in kernels.BUILDS if series == "6.12" else ("v1", "v2"):
            kernel.build(build)


def image_store() -> Path:
    drivers = [images.driver(kernels.kernel(series), build) for series, build in _DRIVER_IMAGES]
    worker = [images.kmm_worker(Path(KMM_MANAGER).with_name("worker"))] if KMM_MANAGER else []
    return images.containerd_disk([images.bases(), images.operator(), *drivers, *worker])


def hosts_store() -> Path:
    drivers = [images.driver(kernels.kernel("6.12"), build) for build in (*nic.BUILDS, "v1", "v2")]
    return images.containerd_disk(
        [images.bases(), images.operator(), images.device_plugin(), *drivers], "containerd-hosts"
    )


def roce_store() -> Path:
    driver = images.driver(kernels.kernel("6.12"), images.RXE)
    return images.containerd_disk([images.bases(), images.operator(), images.rdma_core(), driver], "containerd-roce")


def build_store() -> Path:
    sources = map(images.dkms, ("acpi-call-dkms", "v4l2loopback-dkms"))
    return images.containerd_disk([images.bases(), images.operator(), images.buildah(), *sources], "containerd-build")


if __name__ == "__main__":
    debian.install_host_packages()
    tools.programs(tools.CONTROL_PLANE)
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(_kernels)
        images.operator()
        building.result()
    disk.disk()
    image_store()
