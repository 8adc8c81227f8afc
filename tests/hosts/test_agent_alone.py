"""The agent with no operator, on a host with systemd, udev and a stock initramfs, whose only link is an e1000e."""

import pytest

from hack.lab.control_plane import SERVICE_ADDRESS, ControlPlane
from hack.lab.process import wait_for
from hack.vm import nic
from hack.vm.guest import only_link
from hack.vm.kernels import IMAGE_BUILD_ID, kernel
from tests.kernel.agent_guest import AgentHost

LINK, HID = "enp0s3", ("hid", "usbhid", "hid-generic")
IMPATIENT = "from controller.agent import lifeline, links; lifeline.PATIENCE_SECONDS, links.MANAGER_SECONDS = 20, 8"
TUNNEL = f"ip link add flannel.1 type vxlan id 1 dev {LINK} dstport 8472"
OURS = "ls -A /var/lib/kmod-operator; find /etc/systemd /run/modprobe.d /run/udev -name '*kmod-operator*'"
BLACKLISTS = "find /etc -name 'kmod-operator-*.conf'"
UNIT = "kmod-operator-boot.service"


class NICHost(AgentHost):
    def nic(self, build, **request):
        files = [nic.build(self.kernel, build) / "e1000e.ko"]
        wanted = {"module": nic.MODULE, "remove": [nic.MODULE], "digest": build, "prelude": IMPATIENT} | request
        return self.load(build, files=files, **wanted)

    def keep(self, module, digest, **request):
        report = self.agent("keep", {"module": module, "digest": digest, "remove": [module], **request})
        assert report["reason"] == "Succeeded", report

    @property
    def build(self):
        return self.parameter("build", nic.MODULE) or "intree"

    def reaches_the_api_server(self):
        return self.attempt(f"timeout 5 openssl s_client -connect {SERVICE_ADDRESS}:443 < /dev/null")[0] == 0

    def shut_down_and_boot(self):
        self.boot_by("systemctl reboot")

    def crash(self):
        self.boot_by("echo c > /proc/sysrq-trigger")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    plane, folder = ControlPlane(tmp_path_factory.mktemp("plane")), tmp_path_factory.mktemp("host")
    try:
        plane.start_api()
        hardware = f"{only_link(folder, {SERVICE_ADDRESS: plane.port})} -device qemu-xhci -device usb-tablet"
        host = NICHost(folder, kernel("6.12"), hardware=hardware)
        host.launcher = f"KUBERNETES_SERVICE_HOST={SERVICE_ADDRESS} KUBERNETES_SERVICE_PORT=443 {host.launcher}"
        yield host
        host.stop()
    finally:
        plane.stop()


@pytest.fixture
def host(machine):
    """Whatever the test did, unloading must leave the host as it was."""
    wait_for(machine.reaches_the_api_server, "the link")
    yield machine
    machine.attempt("ip link delete flannel.1")
    for module in machine.run("ls /var/lib/kmod-operator/modules 2> /dev/null || true").split():
        assert machine.unload(module)["reason"] == "Succeeded"
    assert (machine.run(OURS), machine.build) == ("", "intree")


def load_hid(host, **request):
    files = sorted(host.kernel.restamped(*HID).glob("*.ko"))
    further = [{"name": name, "parameters": []} for name in HID[:2]]
    return host.load("hid", files=files, module="hid_generic", remove=list(HID[::-1]), modules=further, **request)


def hid_builds(host):
    """Whether each is the image's, and the tablet's driver."""
    notes = "/sys/module/{}/notes/.note.gnu.build-id"
    builds = [host.run(f"tail -c 20 {notes.format(name.replace('-', '_'))}") == IMAGE_BUILD_ID for name in HID]
    return builds, host.run("basename $(readlink /sys/bus/hid/devices/*/driver)")


# udev has all the time that it needs after each insertion, so that it wins every race.
UDEV_WINS = """from controller.agent import insertion, system
def insert(*arguments, insert=insertion.insert):
    insert(*arguments); system.run('udevadm', 'settle')
insertion.insert = insert
"""
NO_FENCE = "import contextlib; from controller.agent import udev; udev.fenced = contextlib.nullcontext\n"


def test_udev_loads_none_of_the_hosts_copies_during_a_swap(host):
    host.run("dmesg --clear")
    assert load_hid(host, prelude=UDEV_WINS)["reason"] == "Succeeded"
    assert hid_builds(host) == ([True] * 3, "hid-generic")
    assert host.run("dmesg | grep -c 'hid-generic .*input,hidraw'") == "1"


def test_a_host_module_that_arrives_all_the_same_does_not_stop_the_old_driver_from_coming_back(host):
    fails = """from controller.agent import kernel
def insert(record, name, *rest, insert=insertion.insert):
    insert(record, name, *rest)
    if name == 'usbhid' and kernel.is_loaded('hid_generic'): raise kernel.Failure('LoadFailed', 'It failed.')
insertion.insert = insert
"""
    report = load_hid(host, prelude=NO_FENCE + UDEV_WINS + fails)
    assert report["message"] == "It failed. Put back: hid_generic, usbhid, hid."
    assert hid_builds(host) == ([False] * 3, "hid-generic")
    assert load_hid(host, prelude=NO_FENCE + UDEV_WINS)["reason"] == "Succeeded"
    assert hid_builds(host) == ([True] * 3, "hid-generic")


def test_a_driver_that_passes_no_traffic_is_put_back_by_the_node_and_not_tried_again(host):
    assert host.nic("nic1")["reason"] == "Succeeded"
    report = host.nic("drops")
    assert report["reason"] == "CutOff" and report["message"].endswith("Put back: e1000e.")
    assert host.build == "nic1" and host.reaches_the_api_server()
    instance = host.run("stat -c %i /sys/module/e1000e")
    assert (host.rerun(), host.run("stat -c %i /sys/module/e1000e")) == (report, instance)


# As a network manager does with a device for which it has no profile.
RAISE = f'SUBSYSTEM=="net", ACTION=="add|move", RUN+="/bin/ip link set {LINK} up"'


@pytest.mark.parametrize("rule", ["", RAISE], ids=["down", "bare"])
def test_a_link_that_nothing_on_the_host_sets_up_again_gets_back_what_it_had(host, rule):
    host.run(f"mkdir -p /run/udev/rules.d; echo '{rule}' > /run/udev/rules.d/99-raise.rules; udevadm control --reload")
    shown = f"ip -4 -brief address | cut -c 30-; ip route | cut -d' ' -f 1-5; cat /sys/class/net/{LINK}/mtu"
    host.run("systemctl stop systemd-networkd.socket systemd-networkd")
    host.run(f"ip link set {LINK} mtu 1400; ip route add 192.0.2.0/24 via 10.0.2.2")
    before = host.run(shown)
    assert host.nic("nic1")["reason"] == "Succeeded" and host.run(shown) == before
    host.run("rm /run/udev/rules.d/99-raise.rules; ip route delete 192.0.2.0/24; systemctl start systemd-networkd")


def test_an_outage_of_the_api_server_is_not_held_against_a_driver_with_no_nic(host):
    silent = f"""{IMPATIENT}
from controller.agent import kernel
lifeline.PATIENCE_SECONDS, answers = 1, lifeline._answers
lifeline._answers = lambda network: not kernel.is_loaded('kt_main') and answers(network)
"""
    assert (host.load("v1", prelude=silent)["reason"], host.parameter("build")) == ("APIServerAway", None)
    assert [host.rerun(silent)["reason"] for _ in range(2)] == ["CutOff"] * 2


def test_an_unload_that_cuts_the_node_off_is_undone_and_a_reboot_that_would_is_refused(host):
    host.nic("nic1", blacklist=[nic.MODULE], policy="nic", atBoot=True)
    assert not host.run(BLACKLISTS), "nothing would give the NIC a driver at boot yet"
    host.keep(nic.MODULE, "nic1")
    own = host.run("modinfo --filename e1000e")
    index, leaving = "/lib/modules/$(uname -r)/modules.alias.bin", {"module": nic.MODULE, "beforeReboot": True}
    host.run(f"mv {own} /opt/e1000e.ko.xz; mv {index} /opt/index")
    reports = [host.agent("keep", leaving), host.agent("unload", {"module": nic.MODULE}, IMPATIENT)]
    host.run(f"mv /opt/e1000e.ko.xz {own}; mv /opt/index {index}")
    assert [each["reason"] for each in reports] == ["CutOff"] * 2 and host.run(f"systemctl is-enabled {UNIT}")
    assert host.build == "nic1" and host.reaches_the_api_server()
    host.run("mkdir -p /etc/modprobe.d; echo blacklist e1000e > /etc/modprobe.d/mine.conf")
    assert LINK in host.agent("keep", leaving)["message"]
    host.run("rm /etc/modprobe.d/mine.conf")
    host.nic("nic1", blacklist=[nic.MODULE], policy="nic", atBoot=True)
    assert host.run(BLACKLISTS) and host.agent("keep", leaving)["reason"] == "Succeeded" and not host.run(BLACKLISTS)


def test_a_swap_that_would_delete_a_link_on_top_is_refused(host):
    host.nic("nic1")
    host.run(TUNNEL)
    before_the_drain = {"pull": True, "module": nic.MODULE, "replacesLive": [nic.MODULE]}
    for report in (host.agent("check", before_the_drain), host.nic("nic2"), host.unload(nic.MODULE)):
        assert report["reason"] == "ModuleInUse" and all(each in report["message"] for each in ("flannel.1", "Reboot"))
    host.run("ip link delete flannel.1; unshare --net sleep 1000 & echo $! > /run/pod")
    wait_for(lambda: host.run("readlink /proc/$(cat /run/pod)/ns/net") != host.run("readlink /proc/1/ns/net"))
    host.run(f"ip link add net1 link {LINK} netns $(cat /run/pod) type macvlan")
    assert "a pod's net1" in host.nic("nic2")["message"] and host.build == "nic1"
    assert host.agent("check", before_the_drain)["reason"] == "Succeeded"
    host.run("nsenter --net=/proc/$(cat /run/pod)/ns/net ip link delete net1; kill $(cat /run/pod)")


def test_a_build_that_crashes_the_host_after_its_load_is_barred_and_clean_reboots_bar_none(host):
    host.load("v1", digest="v1")
    for end in (host.shut_down_and_boot, host.crash, host.shut_down_and_boot, host.crash, host.crash):
        assert host.load("v2", digest="v2")["reason"] == "Succeeded"
        end()
    assert (host.load("v2", digest="v2")["reason"], host.parameter("build")) == ("Barred", "v1")


def test_the_host_loads_its_kept_builds_in_order_before_its_network_and_the_agent_adopts_them(host):
    base = {"module": "kt_base", "remove": ["kt_base"], "digest": "base"}
    main = {"digest": "main", "parameters": ["firmware=a.bin", "level=2"], "with_firmware": {"a.bin": "ours"}}
    only = {name: [host.kernel.build("chain") / f"{name}.ko"] for name in ("kt_base", "kt_main")}
    host.run("mkdir -p /etc/modprobe.d; echo 'options kt_base level=5' > /etc/modprobe.d/mine.conf")
    host.nic("nic1")
    host.load("chain", files=only["kt_base"], **base)
    assert host.load("chain", files=only["kt_main"], **main)["reason"] == "Succeeded"
    host.keep("kt_main", "main", beneath=["kt_base"])
    host.keep("kt_base", "base")
    host.keep(nic.MODULE, "nic1")
    host.run("sed -i s/5/6/ /etc/modprobe.d/mine.conf")
    host.shut_down_and_boot()

    assert (host.build, host.history()) == ("nic1", ["load base", "load main chain"])
    assert [host.parameter("content"), host.parameter("level"), host.parameter("level", "kt_base")] == [
        "ours",
        "2",
        "6",
    ]
    times = "systemctl show --value -p {}TimestampMonotonic {}"
    ended, began = (
        host.run(times.format("ExecMainExit", UNIT)),
        host.run(times.format("ExecMainStart", "systemd-networkd")),
    )
    assert int(ended) < int(began) and wait_for(host.reaches_the_api_server)
    assert host.load("chain", files=only["kt_main"], **main)["message"] == "Adopted kt_main." and host.is_ready()
    assert host.nic("nic1")["message"].startswith("Adopted") and host.history() == []
    assert host.unload()["reason"] == "Succeeded"
    assert host.run("rm /etc/modprobe.d/mine.conf; cat /sys/module/firmware_class/parameters/path") == ""


def test_a_new_build_gets_one_boot_and_the_good_one_is_back_unless_the_agent_runs_in_that(host):
    host.nic("nic1")
    host.keep(nic.MODULE, "nic1")
    assert host.nic("drops", action="keep", once=True)["reason"] == "Succeeded"
    host.shut_down_and_boot()
    assert host.build == "drops" and not host.reaches_the_api_server()
    # The timer would do this after ten minutes.
    assert host.run("systemctl is-active kmod-operator-unconfirmed-e1000e.timer") == "active"
    host.boot_by("systemctl start --no-block kmod-operator-unconfirmed-e1000e.service")
    assert host.build == "nic1"
    assert (host.nic("drops")["reason"], host.build) == ("Barred", "nic1")

    assert host.nic("nic2", action="keep", once=True)["reason"] == "Succeeded"
    host.shut_down_and_boot()
    host.run(TUNNEL)
    assert host.nic("nic2")["message"].startswith("Adopted")
    host.run("systemctl start kmod-operator-unconfirmed-e1000e.service")
    assert host.run("systemctl is-system-running --wait") == "running" and host.build == "nic2"
    assert "only with a reboot" in host.nic("nic1", noLiveSwap=True)["message"]

    # A reboot for another driver brings this one back as it is, and any other reboot with the good build.
    no_reboot = "import os; os.sync = lambda: (print('{}', flush=True), os._exit(0))"
    host.agent("reboot", {"boot": host.run("cat /proc/sys/kernel/random/boot_id"), "module": "kt_main"}, no_reboot)
    for build in ("nic2", "nic1"):
        host.shut_down_and_boot()
        assert host.build == build


# As a mount does whose disk the driver has not found.
NO_DISK = f"""[Unit]
DefaultDependencies=no
After={UNIT}
Before=local-fs.target
[Service]
Type=oneshot
ExecStart=/bin/grep -qv drops /sys/module/e1000e/parameters/build
[Install]
RequiredBy=local-fs.target
"""


def test_a_new_build_that_oopses_at_boot_or_leaves_the_host_in_emergency_mode_is_followed_by_the_good_one(host):
    host.nic("nic1")
    host.keep(nic.MODULE, "nic1")
    host.run(f"echo '{NO_DISK}' > /etc/systemd/system/disk.service; systemctl enable disk")
    for build, words in (("oopses", "Kernel panic"), ("drops", "emergency mode")):
        assert host.nic(build, action="keep", once=True)["reason"] == "Succeeded"
        host.run("sed -i s/=10min/=40s/ /var/lib/kmod-operator/boot/load")
        seen = len(host.console)
        host.shut_down_and_boot()
        assert words in host.console[seen:] and host.build == "nic1" and wait_for(host.reaches_the_api_server)
        assert host.nic(build)["reason"] == "Barred"
    host.run("systemctl disable disk")


def test_a_reboot_into_the_good_build_does_not_put_it_on_trial_and_its_folder_may_be_a_bind_mount(host):
    state = "/var/lib/kmod-operator"
    host.run(f"mkdir /opt/state; echo '/opt/state {state} none bind' >> /etc/fstab; mount {state}")
    host.nic("nic1")
    host.keep(nic.MODULE, "nic1")
    assert host.nic("nic1", action="keep", once=True)["reason"] == "Succeeded"
    host.shut_down_and_boot()
    assert host.build == "nic1" and "ordering cycle" not in host.run("journalctl --boot _PID=1")
    assert host.run(f"mountpoint {state}") and host.run(f"cat {state}/attempts/* | wc -l") == "1"
    assert host.unload(nic.MODULE)["reason"] == "Succeeded"
    host.run(f"sed -i /bind/d /etc/fstab; systemctl daemon-reload; umount {state}")


def test_boots_are_counted_and_another_kernel_keeps_its_own_driver_though_that_is_blacklisted(host):
    host.nic("nic1", blacklist=[nic.MODULE], policy="nic")
    host.keep(nic.MODULE, "nic1")
    # As if the initramfs, too, had been built with the blacklist.
    host.run("echo '/sbin/rmmod e1000e' > /opt/early; sed -i '2r /opt/early' /var/lib/kmod-operator/boot/load")
    host.reboot(kernel("6.1"))
    assert host.build == "intree" and wait_for(host.reaches_the_api_server)
    host.reboot(kernel("6.12"))
    assert host.build == "nic1"
    host.crash()
    assert host.build == "intree" and wait_for(host.reaches_the_api_server)
    assert "as it is barred" in host.nic("nic1")["message"]


# As most daemons do, it counts as started before it has looked for its device.
HOLDER = "[Service]\nExecStart=/bin/sh -c 'exec sleep 1d < /dev/kt'\n"


def test_a_daemon_that_holds_the_module_runs_again_however_the_change_goes(host):
    def holds():
        return host.run("systemctl is-active holder || true; cat /sys/module/kt_main/refcnt").split() == ["active", "1"]

    settings = {"hostServices": ["holder.service"]}
    assert host.load("v1")["reason"] == "Succeeded"
    start_units(host, holder=HOLDER)
    wait_for(holds, "the daemon")
    assert host.load("v2")["reason"] == "ModuleInUse"

    assert host.load("v2", **settings)["reason"] == "Succeeded" and holds()
    assert "Put back: kt_main" in host.load("nosymbol", **settings)["message"] and holds()
    assert host.unload()["reason"] == "Succeeded" and "kt_main" not in host.modules()
    assert host.load("v1", **settings)["reason"] == "Succeeded" and holds()
    host.run("systemctl stop holder")


# It starts once, and fails from then on.
USER = "[Unit]\nRequires=holder.service\n[Service]\nExecStart=/bin/sh -c 'mkdir /run/used && exec sleep 1d'\n"


def start_units(host, **units):
    for name, text in units.items():
        (host.shared / f"{name}.service").write_text(text)
        host.run(f"cp /shared/{name}.service /run/systemd/system; systemctl daemon-reload; systemctl start {name}")


def test_a_unit_that_requires_a_listed_one_and_does_not_start_again_fails_the_change(host):
    assert host.load("v1")["reason"] == "Succeeded"
    start_units(host, holder=HOLDER, user=USER)
    report = host.load("v2", hostServices=["holder.service"])
    assert report["reason"] == "HostServiceFailed" and "user.service" in report["message"]
    host.run("rmdir /run/used")
    assert host.load("v2", hostServices=["holder.service"])["reason"] == "Succeeded"
    host.run("systemctl stop holder")


def test_units_stay_stopped_through_kmms_swap_of_another_module_until_the_host_gives_up_waiting(host):
    def is_active():
        return host.attempt("systemctl is-active holder")[0] == 0

    assert host.load("v1")["reason"] == "Succeeded"
    start_units(host, holder=HOLDER)
    assert host.agent("services", {"stop": ["holder.service"], "for": ["another"]})["reason"] == "Succeeded"
    assert host.load("v1")["reason"] == "Succeeded" and not is_active()
    shell = host.run("systemctl show --value --property=MainPID kmod-operator-start-again.service")
    # In place of waiting for 15 minutes.
    host.run(f"kill $(cat /proc/{shell}/task/{shell}/children)")
    wait_for(is_active, "the daemon")
    host.run("systemctl stop holder")
