"""build, sign and dkms on the real node, with no KMM. The tests are one story, and run in order."""

import json
import re
import shutil
from base64 import b64encode

import pytest

from api import kinds
from controller.images.build_pod import IMAGE_VARIABLE
from controller.objects.manifests import manifest
from hack.lab.lab import NAMESPACE
from hack.vm import images
from hack.vm.debian import run
from hack.vm.kernels import kernel
from hack.vm.prepare import build_store
from hack.vm.registry import ADDRESS, PASSWORD, USER
from tests.kernel.real_node import NODE, fleet_on, start_cluster, until
from tests.kernel.test_real_node import boot_again

RELEASE = kernel("6.12").release
TAG = RELEASE.replace("+", "_")
DOCKERFILE = f"""FROM {ADDRESS}/compiler:1 AS compiler
ARG KERNEL_FULL_VERSION
RUN cd /usr/src/acpi-call-* && headers=/host/lib/modules/headers/src/linux-headers && \\
    make -C $headers-*-common O=$headers-$KERNEL_FULL_VERSION M=$PWD CONFIG_DEBUG_INFO_BTF_MODULES= modules && \\
    strip --strip-debug -o /acpi_call.ko acpi_call.ko
FROM {ADDRESS}/base:1
ARG KERNEL_FULL_VERSION
COPY --from=compiler /acpi_call.ko /opt/lib/modules/$KERNEL_FULL_VERSION/
"""
FAILING_DOCKERFILE = f"""FROM {ADDRESS}/base:1
ARG KERNEL_FULL_VERSION
ARG WORDS
RUN read token < /run/secrets/token/value; [ "$token" = t ] && [ "$WORDS" = 'a $(b) $$' ] && [ ! -e /key ] && \\
    read score < /proc/self/oom_score_adj && [ "$score" = 1000 ] && \\
    [ -d "/host/lib/modules/$KERNEL_FULL_VERSION" ] && echo 'kt.c:1:2: error: no such luck'; exit 2
"""
BUILD = {
    "dockerfileConfigMap": {"name": "dockerfile"},
    "buildArgs": [{"name": "WORDS", "value": "a $(b) $$"}],
    "secrets": [{"name": "token"}],
}
SIGN = {
    "keySecret": {"name": "key"},
    "certSecret": {"name": "cert"},
    "filesToSign": ["/opt/lib/modules/${KERNEL_FULL_VERSION}/*.ko"],
}


def put_secret(fleet, name, key, value, **fields):
    secret = {"metadata": {"name": name}, "data": {key: b64encode(value).decode()}, **fields}
    fleet.client.request("POST", f"/api/v1/namespaces/{NAMESPACE}/secrets", secret)


def put_config(fleet, name, data):
    fleet.client.apply(manifest(kinds.CONFIG_MAP, name, NAMESPACE, data=data), "test")


def install_headers(guest):
    """As the packages would, but by mounts: unpacking them under emulation is slow."""
    folder = kernel("6.12").folder
    for part in (*folder.glob("usr/src/linux-headers-*"), *folder.glob("usr/lib/linux-kbuild-*")):
        if not (copy := guest.shared / part.name).exists():
            run("cp", "-a", part, copy)
            if (makefile := copy / "Makefile").exists():
                makefile.write_text(re.sub(r"\S*/kernel-6\.12(?=/)", "", makefile.read_text()))
        guest.run(f"mount --mkdir --bind /shared/{part.name} /{part.relative_to(folder)}")


def put_headers_beside_the_modules(guest):
    """As on Flatcar, so that a Dockerfile finds them."""
    headers, folder = guest.shared / "headers", kernel("6.12").folder
    (headers / "lib").mkdir(parents=True)
    run("cp", "-a", folder / "usr/src", headers)
    run("cp", "-a", *folder.glob("usr/lib/linux-kbuild-*"), headers / "lib")
    guest.run("mount --mkdir --bind /shared/headers /lib/modules/headers")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, registry, keys):
    for name, archive in {"base": images.bases(), "compiler": images.build_base()}.items():
        images.push(archive, f"{registry.host}/{name}:1", f"{USER}:{PASSWORD}")
    options = {"forwards": {ADDRESS: registry.port}, "environment": {IMAGE_VARIABLE: images.BUILDAH}}
    with start_cluster(tmp_path_factory.mktemp("node"), build_store(), **options) as cluster:
        fleet = fleet_on(cluster, "DaemonSet")
        put_headers_beside_the_modules(fleet.guest)
        shutil.copy(registry.certificate, fleet.guest.shared / "registry.crt")
        fleet.guest.run("cp /shared/registry.crt /etc/ssl/certs")
        # Neither is in a form that buildah reads by itself.
        auths = {ADDRESS: {"username": USER, "password": PASSWORD}}
        config = json.dumps({"auths": auths}).encode()
        put_secret(fleet, "pull", ".dockerconfigjson", config, type="kubernetes.io/dockerconfigjson")
        put_secret(fleet, "push", ".dockercfg", json.dumps(auths).encode(), type="kubernetes.io/dockercfg")
        put_secret(fleet, "token", "value", b"t")
        for name in ("key", "cert"):
            put_secret(fleet, name, name, (keys / name).read_bytes())
        put_config(fleet, "kmod-operator-ca", {"ca.crt": registry.certificate.read_text()})
        yield fleet


def problem(fleet, reason):
    found = until(
        fleet, lambda: [p for p in fleet.status()["kernelModule"]["problems"] if p["reason"] == reason], reason
    )
    return found[0]["message"]


def test_a_build_gets_its_arguments_and_secrets_and_if_it_fails_pushes_nothing_and_says_why(fleet, registry):
    put_config(fleet, "dockerfile", {"dockerfile": FAILING_DOCKERFILE})
    mapping = {"regexp": ".", "containerImage": f"{ADDRESS}/kt:${{KERNEL_FULL_VERSION}}", "build": BUILD, "sign": SIGN}
    driver = {"moduleName": "acpi_call", "image": "", "kernelMappings": [mapping], "pushSecret": {"name": "push"}}
    fleet.apply(driver, pullSecret={"name": "pull"})
    assert problem(fleet, "BuildFailed").endswith("The build fails: kt.c:1:2: error: no such luck")
    assert not registry.has(f"kt:{TAG}")


def test_a_third_partys_driver_is_built_signed_pushed_pulled_and_loaded(fleet, registry):
    put_config(fleet, "dockerfile", {"dockerfile": DOCKERFILE})
    until(fleet, lambda: fleet.condition("Ready")["status"] == "True", "the built driver")
    assert registry.has(f"kt:{TAG}") and "acpi_call" in fleet.guest.modules()
    assert fleet.guest.run("modinfo -F signer $(find /var/lib/kmod-operator -name acpi_call.ko)") == "kmod-test"
    fleet.delete()
    until(fleet, lambda: not fleet.client.get(fleet.path), "the policy to go")
    assert "acpi_call" not in fleet.guest.modules()


def from_source(package):
    return {"image": "", "kernelMappings": [{"regexp": ".", "dkms": {"image": images.dkms_name(package)}}]}


def test_dkms_names_missing_headers_and_then_compiles_and_loads(fleet):
    fleet.apply(from_source("acpi-call-dkms") | {"moduleName": "acpi_call"})
    assert f"/lib/modules/{RELEASE}/build" in problem(fleet, "HeadersMissing")
    install_headers(fleet.guest)
    until(fleet, lambda: fleet.condition("Ready")["status"] == "True", "the compiled driver")
    assert "acpi_call" in fleet.guest.modules()


def test_a_package_that_does_not_compile_is_reported_and_the_driver_stays(fleet):
    instance = fleet.guest.run("stat -c %i /sys/module/acpi_call")
    fleet.edit(from_source("v4l2loopback-dkms"))
    stalled = until(fleet, lambda: fleet.condition("Stalled"), "the compiler's error")
    assert "v4l2loopback.c:" in stalled["message"] and "error:" in stalled["message"]
    assert (fleet.guest.run("stat -c %i /sys/module/acpi_call"), fleet.taints(NODE)) == (instance, [])
    fleet.edit(from_source("acpi-call-dkms"))


def test_after_a_reboot_it_is_back_with_no_headers_to_compile_against(fleet):
    boot_again(fleet)
    assert fleet.guest.run(f"ls -A /usr/src/linux-headers-{RELEASE}") == ""
    until(fleet, lambda: "acpi_call" in fleet.guest.modules(), "the kept build")
