"""The agent against Debian's 6.12 kernel. Each test looks at the kernel's state, and not only at the report."""

import gzip
import lzma
import shutil

import pytest

from hack.vm.debian import run
from hack.vm.guest import IOMMU, SRIOV, SRIOV_ID
from hack.vm.kernels import kernel
from tests.kernel.agent_guest import AgentGuest

CHAIN = {"order": ["kt_main", "kt-first"]}
SEARCH_PATH = "/sys/module/firmware_class/parameters/path"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    guest = AgentGuest(
        tmp_path_factory.mktemp("guest"), kernel("6.12"), hardware=f"{IOMMU} {SRIOV}", arguments="kt-base.level=6"
    )
    yield guest
    guest.stop()


@pytest.fixture
def guest(machine):
    """With the in-tree kt_main loaded. Whatever the test did, unloading must leave the host as it was."""
    machine.run("modprobe kt_main")
    before = set(machine.modules())
    machine.history()
    yield machine
    machine.let_go()
    assert machine.unload()["reason"] == "Succeeded"
    machine.attempt("rm -f /etc/modprobe.d/*; rmmod kt_holder kt_pin")
    assert (set(machine.modules()), machine.parameter("build")) == (before, "intree")
    assert machine.run(f"ls -A /var/lib/kmod-operator; cat {SEARCH_PATH}") == ""


def test_it_replaces_the_in_tree_module_and_reports_this_boot(guest):
    report = guest.load("v1", parameters=["level=3"])
    assert (report["reason"], report["exit"], report["kernel"]) == ("Succeeded", 0, guest.kernel.release)
    assert report["bootID"] == guest.run("cat /proc/sys/kernel/random/boot_id")
    assert (guest.parameter("build"), guest.parameter("level")) == ("v1", "3")
    assert guest.history() == ["unload main intree", "load main v1"]


def test_a_second_run_adopts_even_when_in_use_or_the_tag_has_moved(guest):
    guest.load("v1", digest="same")
    guest.hold("/dev/kt")
    guest.history()
    assert guest.load("v2", digest="same")["message"].startswith("Adopted")
    assert guest.load("v1", digest="retagged")["message"].startswith("Adopted")
    assert (guest.history(), guest.parameter("build")) == ([], "v1")


def test_new_builds_and_parameters_take_effect_and_the_probe_tells_builds_apart(guest):
    guest.load("v1")
    assert guest.attempt("cat /sys/module/kt_main/srcversion")[0], "this build has no MODULE_VERSION"
    guest.load("v2")
    guest.load("v2", parameters=["level=7"])
    assert (guest.parameter("build"), guest.parameter("level"), guest.is_ready()) == ("v2", "7", True)
    guest.run("rmmod kt_main; modprobe kt_main")
    assert not guest.is_ready()
    guest.load("v2", parameters=["level=7"])
    assert (guest.parameter("build"), guest.is_ready()) == ("v2", True)


def test_a_chain_loads_in_order_with_a_host_dependency_and_unloads_in_reverse(guest):
    assert guest.load("chain", module="kt-main", **CHAIN)["reason"] == "Succeeded"
    assert guest.history() == ["unload main intree", "load first", "load base", "load main chain"]
    assert "crc7" in guest.modules()
    guest.unload("kt-main")
    assert guest.history() == ["unload main chain", "unload base", "unload first", "load main intree"]


def test_firmware_is_found_and_the_hosts_own_is_untouched(guest):
    assert guest.attempt("touch /lib/firmware/x")[0] != 0
    guest.run(
        "mkdir -p /opt/fw/kt; printf admin > /opt/fw/kt/a.bin; printf theirs > /opt/fw/b.bin; "
        f"printf /opt/fw > {SEARCH_PATH}"
    )
    for name, content in (("kt/a.bin", "ours"), ("b.bin", "theirs")):
        guest.load("v1", parameters=[f"firmware={name}"], with_firmware={"kt/a.bin": "ours"})
        assert guest.parameter("content") == content
    guest.unload()
    assert (
        guest.run(f"cat /opt/fw/kt/a.bin /opt/fw/b.bin {SEARCH_PATH}; printf '\\0' > {SEARCH_PATH}")
        == "admintheirs/opt/fw"
    )


def test_compressed_modules_load(guest, tmp_path):
    built = guest.kernel.build("chain")
    (tmp_path / "kt_main.ko.xz").write_bytes(lzma.compress((built / "kt_main.ko").read_bytes()))
    (tmp_path / "kt_base.ko.gz").write_bytes(gzip.compress((built / "kt_base.ko").read_bytes()))
    run("zstd", built / "kt-first.ko", "-o", tmp_path / "kt-first.ko.zst")
    assert guest.load("chain", files=list(tmp_path.iterdir()), **CHAIN)["reason"] == "Succeeded"
    assert {"kt_base", "kt_first"} < set(guest.modules())


@pytest.mark.parametrize(
    ("build", "request_", "reason", "words"),
    [
        ("v1", lambda: {"files": [kernel("6.1").build("v1") / "kt_main.ko"]}, "WrongKernel", "built for 6.1."),
        ("v1", lambda: {"files": []}, "NoModulesForKernel", "5.0.0-other"),
        ("v1", lambda: {"module": "kt_other"}, "ModuleNotInImage", "no module kt_other"),
        ("v1", lambda: {"kernel": "6.1.0-1-amd64"}, "KernelMismatch", "6.1.0-1-amd64"),
        ("v1", lambda: {"parameters": ["levle=1"]}, "BadParameter", "level"),
        ("v1", lambda: {"firmware": "/nowhere"}, "MissingFirmware", "/nowhere"),
        ("v1", lambda: {"files": [kernel("6.12").build("chain") / "kt_main.ko"]}, "MissingDependency", "kt_base"),
    ],
)
def test_what_can_be_known_is_refused_before_anything_is_unloaded(guest, build, request_, reason, words):
    report = guest.load(build, **request_())
    assert (report["reason"], report["exit"]) == (reason, 1) and words in report["message"]
    assert guest.history() == []


def test_a_check_changes_nothing(guest):
    assert guest.load("v1", action="check")["reason"] == "Succeeded"
    assert guest.load("v1", action="check", parameters=["x=1"])["reason"] == "BadParameter"
    assert guest.history() == []


def test_a_check_names_the_hosts_module_that_a_load_would_displace_apart_from_our_own(guest):
    assert guest.load("v1", action="check")["details"] == {"displaces": ["kt_main"]}
    guest.load("v1")
    assert "details" not in guest.load("v1", action="check")
    assert guest.load("v2", action="check")["details"] == {"replaces": ["kt_main"]}


def test_a_dependents_pod_loads_only_in_the_boot_in_which_it_first_ran(guest):
    assert guest.load("v1", inThisBootOnly=True, then="echo earlier > /work/boot")["reason"] == "OutOfTurn"
    assert guest.history() == []
    assert guest.load("v1", inThisBootOnly=True)["reason"] == guest.rerun()["reason"] == "Succeeded"


@pytest.mark.parametrize("loaded_by", ["the agent", "KMM"])
def test_a_dependent_waits_for_a_driver_beneath_only_while_that_is_plainly_out(guest, loaded_by):
    def load_the_dependent():
        request = {"module": "kt-dash", "remove": [], "inThisBootOnly": True, "beneath": ["kt-main"]}
        reason = guest.load("v1", **request)["reason"]
        assert guest.unload("kt-dash")["reason"] == "Succeeded"
        return reason

    def load_the_driver_beneath():
        if loaded_by == "KMM":
            insert = "rmmod kt_main; insmod /work/modules/extra/kt_main.ko"
            return guest.load("v1", action="prove", then=insert)["reason"]
        return guest.load("v1")["reason"]

    # No policy has had the one beneath here yet.
    assert load_the_dependent() == load_the_driver_beneath() == load_the_dependent() == "Succeeded"
    # What a boot leaves: no module, or the host's own.
    for command in ("rmmod kt_main", "modprobe kt_main"):
        guest.run(command)
        assert load_the_dependent() == "AwaitingDependency"
    assert load_the_driver_beneath() == load_the_dependent() == "Succeeded"
    guest.run("rmmod kt_main; modprobe kt_main")


def test_a_check_says_whether_a_module_could_be_unloaded(guest):
    guest.load("chain", **CHAIN)
    guest.history()
    request = {"unload": "kt_main", "with": CHAIN["order"]}
    assert guest.agent("check", request)["reason"] == "Succeeded"
    guest.hold("/dev/kt")
    assert (guest.agent("check", request)["reason"], guest.history()) == ("ModuleInUse", [])


@pytest.mark.parametrize(
    ("build", "request_", "reason", "words"),
    [
        ("nosymbol", {}, "UnknownSymbol", "Unknown symbol kt_missing_value"),
        ("v2", {"parameters": ["level=high"]}, "BadParameter", "invalid for parameter"),
        ("v2", {"parameters": ["firmware=absent.bin"]}, "MissingFirmware", "absent.bin"),
        ("badchain", CHAIN, "ChainMemberFailed", "kt_first did not load: Input/output error"),
    ],
)
def test_a_failed_load_puts_back_what_was_there(guest, build, request_, reason, words):
    guest.load("v1", parameters=["level=2", "firmware=a.bin"], with_firmware={"a.bin": "first"})
    report = guest.load(build, **request_)
    assert report["reason"] == reason and words in report["message"] and "Put back: kt_main" in report["message"]
    assert [guest.parameter(name) for name in ("build", "level", "content")] == ["v1", "2", "first"]


def test_a_failed_first_load_puts_back_the_in_tree_module(guest):
    assert "Put back: kt_main" in guest.load("nosymbol")["message"]
    assert guest.history() == ["unload main intree", "load main intree"]


def test_holders_are_named_or_removed_in_order_and_nothing_is_forced(guest):
    guest.run("modprobe kt_holder")
    report = guest.load("v1")
    assert report["reason"] == "ModuleInUse" and "kt_holder" in report["message"]
    guest.load("v1", remove=["kt_holder", "kt_main"])
    guest.hold("/dev/kt")
    assert guest.unload()["reason"] == guest.load("v2")["reason"] == "ModuleInUse"
    assert guest.history() == ["load holder", "unload holder", "unload main intree", "load main v1"]
    guest.let_go()
    guest.unload()
    assert guest.history() == ["unload main v1", "load main intree", "load holder"]


def test_a_module_that_another_pins_without_holding_it_is_judged_at_its_turn(guest):
    guest.run("modprobe kt_pin")
    assert guest.run("cat /sys/module/kt_main/refcnt; ls /sys/module/kt_main/holders") == "1"
    assert guest.agent("check", {"unload": "kt_main"})["reason"] == "ModuleInUse"
    assert guest.agent("check", {"unload": "kt_main", "with": ["kt_pin"]})["reason"] == "Succeeded"
    guest.hold("/dev/kt")
    report = guest.load("v1", remove=["kt_pin", "kt_main"])
    assert report["reason"] == "ModuleInUse" and "kt_pin" in guest.modules() and guest.history() == []
    guest.let_go()
    assert guest.load("v1", remove=["kt_pin", "kt_main"])["reason"] == "Succeeded"
    guest.run("insmod /lib/modules/$(uname -r)/kernel/kt/kt_pin.ko")
    assert guest.load("v2", remove=["kt_pin", "kt_main"])["reason"] == "Succeeded"
    guest.run("insmod /lib/modules/$(uname -r)/kernel/kt/kt_pin.ko")
    assert guest.unload()["reason"] == "Succeeded" and "kt_pin" in guest.modules()


def test_the_hosts_options_apply_the_policys_win_and_the_admins_files_stay_as_they_are(guest):
    guest.run(
        "mkdir -p /etc/modprobe.d /opt/admin; ln -s /opt/admin/kt /etc/modprobe.d/kt.conf; "
        "printf '# mine\\noptions kt-main level=4 content=\"a b\"\\n' > /opt/admin/kt; "
        "echo 'blacklist kt_main' > /etc/modprobe.d/blacklist-kt_main.conf"
    )
    admins = "cd /etc/modprobe.d; ls -l --full-time; sha256sum *"
    before = guest.run(admins)
    guest.load("chain", **CHAIN)
    assert [guest.parameter("level"), guest.parameter("content"), guest.parameter("level", "kt_base")] == [
        "4",
        "a b",
        "6",
    ]
    guest.load("v1", parameters=["level=9"])
    assert [guest.parameter("level"), guest.parameter("content")] == ["9", "a b"]

    guest.run("cp -p /opt/admin/kt /opt/admin/was; echo 'options kt_main content=new' > /opt/admin/kt")
    assert guest.load("v1", parameters=["level=9"], digest="other")["message"].startswith("Adopted")
    assert "Put back: kt_main" in guest.load("nosymbol")["message"]
    assert [guest.parameter("level"), guest.parameter("content")] == ["9", "a b"]
    guest.run("mv /opt/admin/was /opt/admin/kt")
    guest.unload()
    assert (guest.parameter("level"), guest.run(admins)) == ("4", before)


def test_loading_and_putting_back_read_only_from_the_pods_own_folder(guest):
    """The guest has no SELinux, so this sees only that the file is where its policy allows."""
    guest.load("v1")
    spy = """from controller.agent import kernel
def spy(*command, run=kernel.run):
    if command[0] == 'insmod':
        with open('/run/inserted', 'a') as seen: print(command[2].resolve(), file=seen)
    return run(*command)
kernel.run = spy"""
    assert "Put back: kt_main" in guest.load("nosymbol", prelude=spy)["message"]
    assert [path.split("/")[1] for path in guest.run("cat /run/inserted").split()] == ["work", "work"]


def test_without_the_capability_nothing_is_touched_and_a_loaded_driver_is_adopted(guest):
    guest.load("v1")
    guest.history()
    guest.launcher = "setpriv --bounding-set=-sys_module"
    try:
        reports = [guest.load("v2"), guest.load("v2", action="check"), guest.load("v1"), guest.load("v1", digest="new")]
    finally:
        guest.launcher = ""
    assert [report["reason"] for report in reports] == ["ModulesDisabled"] * 2 + ["Succeeded"] * 2
    assert guest.history() == []


def test_a_module_for_another_architecture_is_refused(guest, tmp_path):
    """The real module, with arm64's number in its ELF header."""
    content = (guest.kernel.build("v1") / "kt_main.ko").read_bytes()
    (foreign := tmp_path / "kt_main.ko").write_bytes(content[:18] + bytes([183]) + content[19:])
    report = guest.load("v1", action="check", files=[foreign])
    assert report["reason"] == "WrongKernel" and "aarch64" in report["message"]


def test_under_kmm_the_images_index_must_reach_what_the_module_needs(guest):
    def check(then):
        return guest.load("chain", action="check", modprobe=True, then=then, **CHAIN)

    depmod = "mkdir -p /run/i/lib/modules; ln -sfn /work/modules /run/i/lib/modules/$(uname -r); depmod -b /run/i"
    link = "ln -s /host/lib/modules/$(uname -r)/kernel/lib/crc7.ko.xz /work/modules"
    assert check("")["reason"] == "ImageUnusable"
    report = check(depmod)
    assert report["reason"] == "MissingDependency" and "crc7" in report["message"] and "depmod" in report["message"]
    assert check(f"{link}; {depmod}")["reason"] == "Succeeded"
    guest.run("modprobe crc7")
    assert check(depmod)["reason"] == "Succeeded"
    guest.run("rmmod crc7")


def test_it_restores_what_kmm_displaced_and_removes_what_kmm_left(guest):
    guest.give_image([guest.kernel.build("v1") / "kt_main.ko"])
    guest.run("rmmod kt_main; insmod /work/modules/extra/kt_main.ko")
    guest.unload(restore=["kt_main", "not_on_this_host"], order=["kt_main"])
    assert guest.parameter("build") == "intree"


def test_a_kernel_whose_name_ends_in_a_plus(guest):
    """No such kernel is at hand, so the agent is only told that name; the load itself is real."""
    release = guest.kernel.release + "+"
    guest.run(
        f"mkdir /run/plus; ln -s /run/tree/{guest.kernel.release} /run/plus/{release}; "
        f"ln -s {release} /run/plus/{guest.kernel.release}"
    )
    guest.run(
        "mkdir /run/tree; mount --bind /lib/modules /run/tree; mount --make-private /run/tree; "
        "mount --make-private /lib/modules; mount --bind /run/plus /lib/modules"
    )
    report = guest.load(
        "v1", kernel=release, prelude=f"from controller.agent import kernel; kernel.release = lambda: {release!r}"
    )
    guest.run("umount /lib/modules")
    assert (report["reason"], report["kernel"], guest.parameter("build")) == ("Succeeded", release, "v1")


def test_debians_xe_loads_from_a_driver_image(guest):
    (xe,) = (guest.kernel.modules / guest.kernel.release).rglob("xe.ko*")
    report = guest.load("v1", files=[xe], module="xe", remove=["xe"], parameters=["force_probe=e20b"])
    assert report["reason"] == "Succeeded", report
    assert guest.parameter("force_probe", "xe") == "e20b" and "drm_gpuvm" in guest.modules()
    guest.unload("xe")
    assert "xe" not in guest.modules()


def test_kvm_opens_with_svm(machine):
    report = machine.agent("kvm", {})
    assert report["reason"] == "Succeeded"
    assert report["details"] == {"/dev/kvm": True, "/dev/vhost-net": True, "/dev/net/tun": True, "IOMMU": True}
    assert {"kvm_amd", "vhost_net", "tun"} < set(machine.modules())


def test_virtual_functions_are_made_bound_left_alone_while_held_and_undone(machine):
    def passthrough(**entry):
        return machine.agent(
            "passthrough", {"owner": "p", "devices": [{"physicalFunction": SRIOV_ID, **entry}] if entry else []}
        )

    def bound():
        return machine.run("ls /sys/bus/pci/drivers/vfio-pci | grep : || true").split()

    assert passthrough(virtualFunctions=2)["reason"] == "NoDeviceDriver"
    machine.run('modprobe nvme; until [ "$(cat /sys/class/nvme/nvme0/state)" = live ]; do :; done')
    assert passthrough(virtualFunctions=9)["reason"] == "TooFewFunctions"
    assert passthrough(virtualFunctions=2)["details"] == {SRIOV_ID: {"bound": 2, "id": SRIOV_ID}}
    first, _ = bound()
    machine.hold(f"/dev/vfio/$(basename $(readlink /sys/bus/pci/devices/{first}/iommu_group))")
    machine.run("dmesg --clear")
    assert passthrough(virtualFunctions=2)["reason"] == "Succeeded"
    assert passthrough(virtualFunctions=4)["reason"] == passthrough()["reason"] == "DeviceBusy"
    assert (len(bound()), machine.run("dmesg")) == (2, "")
    machine.let_go()
    assert passthrough(resourceName="all")["details"][SRIOV_ID]["bound"] == len(bound()) == 4
    assert passthrough(virtualFunctions=1)["reason"] == "Succeeded" and bound() == [first]
    assert passthrough()["reason"] == "Succeeded"
    assert machine.run("cd /sys/class/nvme/nvme0/device; cat sriov_numvfs sriov_drivers_autoprobe").split() == [
        "0",
        "1",
    ]


def test_signatures_where_they_are_enforced(machine, tmp_path):
    """Last, since enforcement cannot be turned off again."""
    signed, key = shutil.copy(machine.kernel.build("v1") / "kt_main.ko", tmp_path), tmp_path / "key.pem"
    run(
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=untrusted",
        "-keyout",
        key,
        "-out",
        key,
    )
    run(machine.kernel.headers / "scripts/sign-file", "sha256", key, key, signed)
    machine.run("modprobe kt_main; modprobe crc7; echo 1 > /sys/module/module/parameters/sig_enforce")
    machine.history()
    report = machine.load("v1")
    assert (report["reason"], machine.history()) == ("KeyRejected", []) and "not signed" in report["message"]
    machine.run("rmmod kt_main")
    report = machine.load("v1", files=[signed], remove=["crc7"])
    assert report["reason"] == "KeyRejected" and "Put back: crc7" in report["message"]
    assert "crc7" in machine.modules() and "kt_main" not in machine.modules()
