"""Asking Debian's registry, and signing for a real kernel."""

import json
import lzma
import shutil

import pytest

from controller.agent.kernel import Failure
from controller.builder.registry import Access, Repository
from controller.builder.signing import Signer
from hack.vm import images
from hack.vm.kernels import kernel
from hack.vm.registry import PASSWORD, USER
from hack.vm.secure_boot import secure_boot
from tests.fleet import cli
from tests.kernel.agent_guest import AgentGuest


@pytest.fixture(scope="module")
def present(registry):
    images.push(images.bases(), f"{registry.host}/a/b:1", f"{USER}:{PASSWORD}")
    return f"{registry.host}/a/b:1"


def test_only_a_404_is_absence(registry, present):
    assert registry.has("a/b:1") and not registry.has("a/b:2") and not registry.has("c:1")
    wrong = {registry.host: {"username": USER, "password": "no"}}
    for access, reason in (
        (registry.access._replace(auths=wrong), "RegistryDenied"),
        (registry.access._replace(auths={}), "RegistryDenied"),
        (Access(registry.access.auths), "RegistryUntrusted"),
    ):
        with pytest.raises(Failure) as caught:
            Repository(f"{registry.host}/a/b:2", access).labels()
        assert caught.value.reason == reason
    assert Repository(present, Access(registry.access.auths, verifies=False)).labels() is not None


def test_plan_asks_the_registry_only_when_told_to(registry, present, tmp_path):
    (auth := tmp_path / "config.json").write_text(json.dumps({"auths": registry.access.auths}))
    driver = {"image": f"{registry.host}/a/b:${{KERNEL_X}}", "skipTLSVerify": True}
    policy = {"apiVersion": "intel.com/v1alpha1", "kind": "ClusterPolicy", "metadata": {"name": "p"}}
    text = json.dumps(policy | {"spec": {"kernelModule": driver}})

    def plan(version, *flags):
        result = cli("plan", "-f", "-", "--kernel", version, "-o", "json", *flags, stdin=text)
        return result.returncode, json.loads(result.stdout)["kernels"][0].get("registry")

    assert plan("2.0.0") == (0, None)
    assert plan("1.0.0", "--check-registry") == (1, "RegistryDenied")
    assert plan("1.0.0", "--check-registry", "--registry-auth", auth) == (0, "Present")
    assert plan("2.0.0", "--check-registry", "--registry-auth", auth) == (1, "Absent")


@pytest.fixture(scope="module")
def secure(keys, tmp_path_factory):
    """A guest with Secure Boot, which trusts the keys."""
    folder = tmp_path_factory.mktemp("secure")
    guest = AgentGuest(folder, kernel("6.12"), hardware=secure_boot(keys / "cert", folder))
    yield guest
    guest.stop()


def test_under_secure_boot_only_what_we_have_signed_loads(secure, keys, tmp_path):
    unsigned, signed = secure.kernel.build("v1") / "kt_main.ko", tmp_path / "kt_main.ko.xz"
    assert secure.load("v1", files=[unsigned])["reason"] == "KeyRejected"
    signed.write_bytes(lzma.compress(unsigned.read_bytes()))
    signer = Signer((keys / "key").read_bytes(), (keys / "cert").read_bytes())
    signer.sign_file(signed)
    signer.sign_file(signed)
    assert secure.load("v1", files=[signed])["reason"] == "Succeeded" and secure.parameter("build") == "v1"
    assert "E" not in secure.run("cat /sys/module/kt_main/taint")


DKMS_KEYS = {
    "dkms": ("/var/lib/dkms/mok.key", "/var/lib/dkms/mok.pub", ""),
    "ubuntu": ("/var/lib/shim-signed/mok/MOK.priv", "/var/lib/shim-signed/mok/MOK.der", ""),
    "configured": ("/root/k", "/root/c", "mok_signing_key=/root/k; mok_certificate=/root/c"),
}


@pytest.mark.parametrize("place", DKMS_KEYS)
def test_a_compiled_module_is_signed_with_the_nodes_own_dkms_key(secure, keys, tmp_path, place):
    (key, certificate, settings), build = DKMS_KEYS[place], f"/usr/src/{secure.kernel.headers.name}"
    (compiled := tmp_path / "kt_main.ko.xz").write_bytes(
        lzma.compress((secure.kernel.build("v2") / "kt_main.ko").read_bytes())
    )
    headers = secure.kernel.headers
    for path in (keys / "key", keys / "cert", headers / "scripts/sign-file", headers / ".config"):
        shutil.copy(path, secure.shared)
    secure.run(f"install -D /shared/sign-file {build}/scripts/sign-file; cp /shared/.config {build}")

    def load():
        return secure.load("v2", files=[compiled], then="mv /work/modules/extra/* /work/modules", build=place)

    assert secure.unload()["reason"] == "Succeeded"
    assert (report := load())["reason"] == "KeyRejected" and "/var/lib/dkms/mok.pub" in report["message"]
    secure.run(
        f"mkdir -p /etc/dkms; echo '{settings}' > /etc/dkms/framework.conf; install -D /shared/cert {certificate}"
    )
    assert load()["reason"] == "BadSigningKey"
    secure.run(f"install -D /shared/key {key}")
    assert load()["reason"] == "Succeeded" and secure.parameter("build") == "v2"
    assert "E" not in secure.run("cat /sys/module/kt_main/taint")

    secure.run(f"rm -rf {key} {certificate} /etc/dkms {build}")
    assert secure.unload()["reason"] == load()["reason"] == "Succeeded", "the kept build is signed"


def test_an_upcoming_kernel_is_checked_on_a_node_that_runs_another(tmp_path):
    guest, coming = AgentGuest(tmp_path, kernel("6.12")), kernel("6.1")

    def check(files, **request):
        return guest.load("v1", action="check", files=files, kernel=coming.release, upcoming=True, **request)["reason"]

    try:
        before, right = guest.modules(), [coming.build("v1") / "kt_main.ko"]
        assert check(right) == "Succeeded"
        assert check([guest.kernel.build("v1") / "kt_main.ko"]) == "WrongKernel"
        assert check(right, parameters=["levle=1"]) == "BadParameter"
        assert check([]) == "NoModulesForKernel"
        assert check([], source="Host") == "Succeeded"
        guest.run(f"mount -t tmpfs none /lib/modules/{coming.release}")
        assert check([], source="Host") == "KernelNotInstalled"
        assert guest.modules() == before
    finally:
        guest.stop()
