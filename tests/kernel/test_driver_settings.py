"""modules, free parameter values, source: Host, blacklist and hostNetwork: the agent against Debian's 6.12 kernel."""

import pytest

from hack.vm.guest import EDU, EDU_ADDRESS
from hack.vm.kernels import kernel
from tests.kernel.agent_guest import AgentGuest

DEVICE = f"/sys/bus/pci/devices/{EDU_ADDRESS}"
# What udev does for a device at boot. The guest has no udev.
COLDPLUG = f"modprobe $(cat {DEVICE}/modalias) || true"
FILE = "/etc/modprobe.d/kmod-operator-kt_main.conf"
KEEP_OUT = {"blacklist": ["kt-edu"], "policy": "p"}


def module(name, *parameters):
    return {"name": name, "parameters": parameters}


class SettingsGuest(AgentGuest):
    def mount_the_host_read_only(self):
        self.run("[ ! -L /host ] || rm /host; mkdir -p /host; mount --make-rprivate /; mount --rbind / /host")
        self.run("mount -o remount,bind,ro /host; ! touch /host/etc/x")

    def host(self, name, *parameters, **request):
        defaults = {"source": "Host", "module": name, "remove": [], "parameters": parameters}
        return self.load("none", files=[], **defaults | request)

    def instance(self, name):
        return self.run(f"stat -c %i /sys/module/{name}")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    guest = SettingsGuest(tmp_path_factory.mktemp("guest"), kernel("6.12"), hardware=EDU)
    guest.mount_the_host_read_only()
    yield guest
    guest.stop()


@pytest.fixture
def guest(machine):
    """With no test module loaded. Whatever the test did, unloading must leave no trace."""
    machine.history()
    yield machine
    machine.let_go()
    for name in machine.attempt("ls /var/lib/kmod-operator/modules 2>/dev/null")[1].split():
        assert machine.unload(name)["reason"] == "Succeeded"
    left = machine.run(
        "ls -A /var/lib/kmod-operator; find /etc/modprobe.d -type f -name 'kmod-*'; sed -n '/ .tmp.tmp/p' /proc/mounts"
    )
    machine.attempt("rm -f /etc/modprobe.d/*; rmmod kt_holder kt_main kt_edu kt_dash")
    assert left == ""


def test_values_reach_the_kernel_as_text_and_as_one_parameter_each(guest):
    for written, received in {
        "o2ib0(ib0),0[0-15];$(id)`id`'": None,
        "' --force level=9 \t": None,
        'say "a" voilà level=9': None,
        '"a b"': "a b",
    }.items():
        assert guest.load("v1", parameters=[f"build={written}", "content=next"])["reason"] == "Succeeded"
        shown = guest.run("cd /sys/module/kt_main/parameters; cat content build level")
        assert shown == f"next\n{received or written}\n0"


def test_modules_load_change_and_go_back_as_one(guest):
    def stack(base, main, **request):
        further = [module("kt-first"), module("kt_base", f"level={base}")]
        return guest.load("chain", modules=further, parameters=[f"level={main}"], **request)

    def levels():
        return guest.parameter("level", "kt_base"), guest.parameter("level")

    assert stack(1, 2, action="prove")["reason"] == "WrongModule"
    assert stack(1, 2)["reason"] == "Succeeded"
    assert (guest.history(), levels()) == (["load first", "load base", "load main chain"], ("1", "2"))
    assert stack(3, 2)["reason"] == "Succeeded" and levels() == ("3", "2")
    assert stack(4, "many")["reason"] == "BadParameter" and levels() == ("3", "2")
    guest.history()
    assert guest.load("chain", modules=[module("kt_base", "levle=1")])["reason"] == "BadParameter"
    assert guest.load("chain", modules=[module("dummy")])["reason"] == "ModuleNotInImage"
    assert stack(3, 2, action="prove")["reason"] == "Succeeded" and guest.is_ready() and guest.history() == []
    guest.run("rmmod kt_first")
    assert not guest.is_ready() and stack(3, 2, action="prove")["reason"] == "WrongModule"


def test_a_module_that_needs_the_main_one_loads_after_it_even_if_the_agent_is_killed_between(guest):
    stack = {"module": "kt_base", "remove": ["kt_base"], "parameters": ["level=1"], "modules": [module("kt_main")]}
    killed = (
        "import os; from controller.agent import insertion as i; insert = i.insert\n"
        "i.insert = lambda *what: (insert(*what), print('{}', flush=True), os._exit(9))"
    )
    assert guest.load("chain", prelude=killed, **stack) == {"exit": 9} and guest.history() == ["load base"]
    assert guest.rerun()["reason"] == "Succeeded"
    assert (guest.parameter("level", "kt_base"), guest.parameter("build")) == ("1", "chain")


def test_a_dependent_passes_its_check_before_the_driver_beneath_is_there_and_never_unloads_that(guest):
    base, main = ([guest.kernel.build("chain") / f"{name}.ko"] for name in ("kt_base", "kt_main"))
    assert guest.load("chain", files=main, action="check")["reason"] == "MissingDependency"
    assert guest.load("chain", files=main, action="check", stacked=True)["reason"] == "Succeeded"
    assert guest.load("chain", files=base, module="kt_base", remove=["kt_base"])["reason"] == "Succeeded"
    assert guest.load("chain", files=main)["reason"] == "Succeeded"
    assert guest.unload("kt_base")["reason"] == "ModuleInUse"
    assert guest.unload()["reason"] == "Succeeded" and "kt_base" in guest.modules()


def test_the_hosts_modules_load_with_parameters_and_leave_with_what_they_needed(guest):
    before = guest.modules()
    assert guest.host("nvme-tcp", action="prove")["reason"] == "WrongModule" and guest.modules() == before
    assert guest.host("nvme-tcp")["reason"] == "Succeeded"
    tuned = {"modules": [module("nvme-core", "io_timeout=77"), module("crc7")]}
    assert guest.host("nvme-tcp", **tuned)["reason"] == "Succeeded"
    assert guest.parameter("io_timeout", "nvme_core") == "77" and guest.is_ready()
    assert guest.host("nvme-tcp", "so_priority=x", **tuned)["reason"] == "BadParameter"
    assert guest.host("nvme-tcp", action="prove", **tuned)["reason"] == "Succeeded"
    assert guest.unload("nvme-tcp")["reason"] == "Succeeded" and guest.modules() == before


def test_an_edit_reloads_no_host_module_that_has_no_parameters_and_one_in_use_stays(guest):
    guest.host("kt_main")
    guest.hold("/dev/kt")
    assert guest.host("kt_main", modules=[module("kt-dash")])["reason"] == "Succeeded"
    assert guest.host("kt_main")["reason"] == "Succeeded"
    assert guest.history() == ["load main intree", "load dash intree", "unload dash intree"]
    assert "kt_main is in use, and stays" in guest.unload()["message"] and "kt_main" in guest.modules()


def test_a_module_that_someone_else_loaded_is_used_as_it_is_and_reloaded_only_if_listed(guest):
    guest.run("modprobe kt_main level=16")
    guest.history()
    assert guest.host("kt_main", "level=0x10")["reason"] == "Succeeded" and guest.is_ready()
    for action, reason in {"check": "AlreadyLoaded", "load": "AlreadyLoaded", "prove": "WrongModule"}.items():
        report = guest.host("kt_main", "level=2", action=action)
        assert report["reason"] == reason and "its level is 16" in report["message"]
    guest.unload()
    assert (guest.history(), guest.parameter("level")) == ([], "16")
    assert guest.host("kt_main", "level=2", remove=["kt_main"], action="check")["details"] == {"displaces": ["kt_main"]}
    assert guest.host("kt_main", "level=2", remove=["kt_main"])["reason"] == "Succeeded"
    assert guest.parameter("level") == "2"
    guest.unload()
    assert guest.parameter("level") == "0"


def test_a_borrowed_module_stays_for_another_policy_that_names_it(guest):
    guest.host("kt_main", modules=[module("kt-dash")])
    guest.host("kt-dash")
    guest.unload()
    assert [name for name in guest.modules() if name.startswith("kt_")] == ["kt_dash"]


def test_built_in_and_missing_modules(guest):
    for action in ("load", "prove"):
        assert guest.host("ipv6", "autoconf=1", action=action)["reason"] == "Succeeded" and guest.is_ready()
    assert guest.host("ipv6", "autoconf=0")["reason"] == "BuiltIn"
    report = guest.host("kt_main", modules=[module("kt_none")])
    assert (report["reason"], guest.history()) == ("ModuleNotOnHost", []) and "kt_none" in report["message"]


def test_a_driver_moves_between_an_image_and_the_host(guest):
    guest.load("v1")
    assert guest.host("kt_main")["reason"] == "Succeeded" and guest.parameter("build") == "intree"
    assert guest.load("v2")["reason"] == "Succeeded" and guest.parameter("build") == "v2"
    guest.unload()
    assert "kt_main" not in guest.modules()


def test_the_blacklist_follows_edits_and_failures_and_spares_the_admins_files(guest):
    guest.run(f"mkdir -p /etc/modprobe.d; echo 'blacklist dummy' | tee /etc/modprobe.d/mine.conf > {FILE}")
    assert guest.load("v1", action="check", **KEEP_OUT)["reason"] == "BlacklistFailed"
    guest.load("v1")
    assert guest.run(f"cat {FILE}; rm {FILE}") == "blacklist dummy"
    guest.history()
    assert guest.load("v1", action="prove", **KEEP_OUT)["reason"] == "Succeeded"
    assert guest.load("nosymbol", **KEEP_OUT)["reason"] == "UnknownSymbol"
    assert guest.run("ls /etc/modprobe.d") == "mine.conf"
    instance = guest.instance("kt_main")
    guest.load("v1", **KEEP_OUT)
    assert "ClusterPolicy p" in guest.run(f"head -1 {FILE}") and guest.run(f"tail -1 {FILE}") == "blacklist kt_edu"
    guest.load("v1")
    assert (guest.run("cat /etc/modprobe.d/*"), guest.instance("kt_main")) == ("blacklist dummy", instance)


def test_a_blacklisted_module_that_will_not_unload_is_out_after_a_reboot_and_back_when_the_policy_leaves(guest):
    guest.run(f"rmdir /etc/modprobe.d; {COLDPLUG}; modprobe kt_holder")
    assert "kt_edu" in guest.modules()
    both = KEEP_OUT | {"blacklist": ["kt_edu", "kt_main"]}
    report = guest.load("v1", **both)
    assert report["reason"] == "ModuleInUse" and "keeps kt_main out after a reboot" in report["message"]
    guest.reboot()
    guest.mount_the_host_read_only()
    guest.run(COLDPLUG)
    assert "kt_edu" not in guest.modules()
    assert guest.load("v1", **both)["reason"] == "Succeeded"
    guest.unload()
    assert guest.run(f"cat {DEVICE}/probed_by") == "intree" and "kt_main" not in guest.modules()
    assert guest.load("v1", **KEEP_OUT)["reason"] == "Succeeded" and "kt_edu" not in guest.modules()


def test_a_driver_of_the_hosts_network_is_put_back_there_by_a_pod_that_has_its_own(guest, monkeypatch):
    """netconsole looks for its interface in the namespace of whoever loads it. It logs to the guest itself."""

    def found_its_interface():
        _, looked, outcome = guest.run("dmesg --read-clear").rpartition("'kt0'")
        assert looked
        return "kt0 doesn't exist" not in outcome

    guest.run("modprobe dummy numdummies=0; ip link add kt0 type dummy")
    guest.run("ip address add 192.0.2.1/32 dev kt0; ip link set kt0 up")
    target = "netconsole=@192.0.2.1/kt0,@192.0.2.1/"
    with monkeypatch.context() as in_a_pod:
        in_a_pod.setattr(guest, "launcher", "unshare --net")
        guest.host("netconsole", target)
    assert not found_its_interface()
    assert guest.host("netconsole", target, hostNetwork=True)["reason"] == "Succeeded" and found_its_interface()
    with monkeypatch.context() as in_a_pod:
        in_a_pod.setattr(guest, "launcher", "unshare --net")
        assert "Put back: netconsole" in guest.host("netconsole", "oops_only=x")["message"]
    assert found_its_interface()
