"""What a node says against a change before its drain, and what it is told to load at boot."""

from tests.fleet import image


def test_a_build_is_kept_for_boot_follows_an_upgrade_and_goes_with_the_policy(lab, fleets):
    fleet = fleets(lab, "Auto")
    nodes = fleet.start(2, {"loadAtBoot": True})
    assert "kernelModule.loadAtBoot, as KMM" in fleet.status()["kernelModule"]["loaderReason"]
    fleet.wait(lambda: [node.kept for node in nodes] == [image("v1")] * 2)
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: [node.kept for node in nodes] == [image("v2")] * 2)
    fleet.delete()
    fleet.wait_gone()
    assert [node.kept for node in nodes] == [None] * 2
    fleet.assert_no_trace()


def test_a_host_that_cannot_load_at_boot_says_so_and_is_not_drained(daemon_set_fleet):
    fleet = daemon_set_fleet
    able, unable = fleet.start(2)
    unable.has_systemd = False
    fleet.edit({"image": image("v2"), "loadAtBoot": True})
    assert unable.name in fleet.wait_reason("Stalled", "CannotLoadAtBoot")["message"]
    fleet.wait_images("v2", "v1")
    fleet.settle()
    assert fleet.tainted_sets == [{able.name}]


def test_a_move_to_kmm_waits_until_the_policy_has_the_hosts_options(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1)
    node.options = ("max_vfs=2",)
    fleet.edit({"loader": "Auto"})
    assert "max_vfs=2" in fleet.wait_reason("Stalled", "HostOptionsDropped")["message"]
    fleet.settle()
    assert fleet.tainted_sets == [] and fleet.is_ready(node)
    fleet.edit({"parameters": ["max_vfs=2"]})
    assert fleet.wait_ready()["kernelModule"]["loader"] == node.loaded["xe"][0] == "KMM"


def test_the_hosts_firmware_is_saved_before_each_load_by_kmm(lab, fleets):
    fleet = fleets(lab, "KMM")
    (node,) = fleet.start(1, {"firmwarePath": "/firmware"})
    assert (node.noted_at, node.noted_from) == (0, image("v1"))
    fleet.edit({"image": image("v2")})
    fleet.wait_images("v2")
    assert (node.noted_at, node.noted_from) == (len(["load v1", "unload v1"]), image("v2"))


def test_firmware_that_is_nowhere_is_a_warning(fleet):
    fleet.start(1, {"image": image("bare")})
    assert "xe/guc.bin" in {each["reason"]: each["message"] for each in fleet.status()["warnings"]}["FirmwareNotFound"]
