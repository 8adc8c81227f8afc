"""Modules as vendors and distributions really ship them, and the host's firmware under KMM."""

import shutil

import pytest

from hack.vm.debian import run
from hack.vm.kernels import kernel
from tests.kernel.agent_guest import AgentGuest

SOFT = {"module": "kt_soft", "remove": ["kt_soft"]}
FROM_HOST = {"source": "Host", "files": [], "remove": []}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    guest = AgentGuest(tmp_path_factory.mktemp("guest"), kernel("6.12"))
    guest.run("umount /lib/firmware; mkdir -p /etc/modprobe.d")
    yield guest
    guest.stop()


@pytest.fixture
def guest(machine):
    machine.run("modprobe kt_main; rm -rf /lib/firmware/* /etc/modprobe.d/*; dmesg --clear")
    before = set(machine.modules())
    yield machine
    for module in machine.run("ls /var/lib/kmod-operator/modules 2> /dev/null || true").split() or ["kt_main"]:
        assert machine.unload(module)["reason"] == "Succeeded"
    assert (set(machine.modules()), machine.run("ls -A /var/lib/kmod-operator")) == (before, "")


def test_a_module_goes_by_its_own_name_and_not_by_its_files(guest, tmp_path):
    renamed = [shutil.copy(guest.kernel.build("v1") / "kt_main.ko", tmp_path / "kt-current-open.ko")]
    report = guest.load("v1", files=renamed, module="kt-current-open", remove=["kt-current-open"])
    assert report["reason"] == "ModuleNotInImage" and "holds the module kt_main" in report["message"]
    assert guest.history() == []
    index = "mkdir -p /run/i/lib/modules; ln -sfn /work/modules /run/i/lib/modules/$(uname -r); depmod -b /run/i"
    assert "rename" in guest.load("v1", action="check", files=renamed, modprobe=True, then=index)["message"]
    assert guest.load("v1", files=renamed)["reason"] == "Succeeded" and guest.parameter("build") == "v1"


def test_a_parameter_that_modinfo_omits_is_accepted(guest):
    assert "size" not in run("modinfo", "--parameters", guest.kernel.build("soft") / "kt_soft.ko")
    assert guest.load("soft", action="check", parameters=["ize=1"], **SOFT)["reason"] == "BadParameter"
    assert guest.load("soft", parameters=["size=7"], **SOFT)["reason"] == "Succeeded"
    assert guest.parameter("size", "kt_soft") == "7"
    for module, parameter in (("nf_conntrack", "hashsize=64"), ("sunrpc", "pool_mode=0"), ("lockd", "nlm_tcpport=7")):
        report = guest.load("", action="check", module=module, parameters=[parameter], **FROM_HOST)
        assert report["reason"] == "Succeeded", report


def test_softdeps_load_before_and_after_from_the_image_and_from_the_host(guest):
    guest.run("echo 'softdep kt_soft post: dummy' > /etc/modprobe.d/mine.conf")
    assert guest.load("soft", **SOFT)["reason"] == "Succeeded"
    assert guest.history() == ["load base", "load soft", "load first"] and {"crc7", "dummy"} < set(guest.modules())


def test_the_hosts_vfio_comes_with_its_softdep_and_no_install_line_runs(guest):
    guest.run("echo 'install irqbypass touch /run/ran' > /etc/modprobe.d/mine.conf")
    assert guest.load("", module="vfio", **FROM_HOST)["reason"] == "Succeeded" and "vfio_iommu_type1" in guest.modules()
    assert guest.load("", module="vfio_pci", **FROM_HOST)["reason"] == "Succeeded"
    assert guest.attempt("ls /run/ran")[0] and guest.unload("vfio_pci")["reason"] == "Succeeded"


@pytest.mark.parametrize("action", ["check", "load"])
def test_declared_firmware_that_is_nowhere_is_a_warning(guest, action):
    report = guest.load("soft", action=action, with_firmware={"kt/a.bin": "ours"}, **SOFT)
    warning = report["details"]["warnings"]["FirmwareNotFound"]
    assert report["reason"] == "Succeeded" and warning.endswith("has: kt/optional.bin.")
    guest.run("mkdir -p /lib/firmware/updates/kt; touch /lib/firmware/updates/kt/optional.bin.zst")
    assert "details" not in guest.load("soft", action=action, with_firmware={"kt/a.bin": "ours"}, **SOFT)


def test_a_large_module_is_copied_once_by_the_agent_and_never_held_in_memory(guest, tmp_path):
    (tmp_path / "padding").write_bytes(b"debug" * 8_000_000)
    large = tmp_path / "kt_main.ko"
    run("objcopy", f"--add-section=.debug_info={tmp_path}/padding", guest.kernel.build("v1") / large.name, large)
    measure = """import atexit, tracemalloc
from controller.agent import main
tracemalloc.start()
written = lambda: int(open('/proc/self/io').read().split()[3])
atexit.register(lambda: print(tracemalloc.get_traced_memory()[1], written(), file=open('/run/used', 'w')))"""
    assert guest.load("v1", files=[large], prelude=measure)["reason"] == "Succeeded"
    memory, written = (int(each) / large.stat().st_size for each in guest.run("cat /run/used").split())
    assert memory < 0.2 and 1 <= written < 1.2


def test_the_hosts_firmware_that_kmm_overwrites_and_deletes_comes_back(guest):
    """The shell stands in for KMM's worker. `make test-node` runs the real one."""
    listing = "cd /lib/firmware; find . ! -type d -printf '%p %l %m ' -exec cat {} ';' -printf '\\n' | sort"
    image = dict.fromkeys(("kt/file", "kt/link", "kt/new", "kt/updated"), "kmm")
    guest.run(
        "cd /lib/firmware; mkdir kt; printf host | tee kt/file kt/updated target; chmod 600 kt/file; "
        "ln -s ../target kt/link"
    )
    guest.give_image([], image)
    before = guest.run(listing).replace("./kt/updated  644 host", "./kt/updated  644 newer")
    assert "Saved 4 " in guest.agent("check", {"note": "kt_main", "remove": []})["message"]
    for content in ("kmm", "for another kernel"):
        guest.load("v1", action="prove", with_firmware=dict.fromkeys(image, content))
        assert guest.run("cp -r /work/firmware/. /lib/firmware; cat /lib/firmware/target") == content
    guest.run("printf newer > /lib/firmware/kt/updated")
    guest.agent("check", {"unload": "kt_main"})
    # KMM deletes them all, unless a reboot has taken the place of its unload.
    guest.run("cd /lib/firmware/kt; rm file link updated")
    guest.unload()
    assert guest.run(listing) == before


def test_a_move_to_kmm_that_would_drop_the_hosts_options_is_refused(guest):
    def before_the_drain(*parameters):
        return guest.agent("check", {"pull": True, "module": "kt_main", "parametersByKMM": parameters})

    guest.run("echo 'options kt_main level=4' > /etc/modprobe.d/mine.conf")
    assert before_the_drain()["reason"] == "Succeeded", "KMM has it already, or it is the host's own"
    guest.load("v1")
    report = before_the_drain()
    assert report["reason"] == "HostOptionsDropped" and "level=4" in report["message"]
    assert before_the_drain("level=5")["reason"] == "Succeeded"


def test_a_host_with_no_systemd_says_so_before_the_drain(guest):
    report = guest.agent("check", {"pull": True, "module": "kt_main", "atBoot": True})
    assert report["reason"] == "CannotLoadAtBoot" and "systemd" in report["message"]
