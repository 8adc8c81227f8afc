"""A first driver gets the image check and a canary, for each kernel by itself."""

import pytest

from tests.fleet import LONG_SOAK, RHEL, image


def loaded(fleet):
    return [machine for machine in fleet.machines if machine.image()]


def test_a_driver_that_hangs_nodes_is_given_up_after_one_canary(fleet):
    fleet.add(4)
    fleet.apply({"image": image("freezes"), "upgradePolicy": LONG_SOAK})
    fleet.wait(lambda: sum(not machine.up for machine in fleet.machines) == 1, "the canary to hang")
    fleet.wait_stalled()
    fleet.set_upgrade(soak="0s")
    fleet.settle()
    assert sorted(fleet.journals()) == [[], [], [], ["load freezes"]]


def test_the_canary_soaks_and_then_the_rest_go_at_once(fleet):
    fleet.add(3)
    fleet.apply({"upgradePolicy": LONG_SOAK})
    (canary,) = fleet.wait(lambda: loaded(fleet), "a canary")
    fleet.settle()
    assert loaded(fleet) == [canary]

    # Its kubelet falls silent, so it would hold the whole budget if that applied.
    slow, last = (machine for machine in fleet.machines if machine is not canary)
    slow.up = False
    fleet.set_upgrade(soak="0s")
    fleet.wait_in_service(last, "v1")
    fleet.kubelet.set_up(slow.name, True)
    fleet.wait_ready()
    assert (fleet.journals(), fleet.most_tainted) == ([["load v1"]] * 3, 0)


def test_displacing_a_live_driver_obeys_the_pause_and_the_budget(fleet):
    with fleet.kubelet.lock:
        for machine in fleet.add(3):
            machine.in_tree = {"ice"}
    fleet.apply({"moduleName": "ice", "upgradePolicy": {"paused": True}})
    fleet.wait_reason("Reconciling", "Paused")
    fleet.settle()
    assert (fleet.journals(), fleet.most_tainted) == ([[]] * 3, 0)
    fleet.set_upgrade(paused=False)
    fleet.wait_ready()
    assert fleet.journals() == [["load v1"]] * 3
    assert fleet.tainted_sets == [{machine.name} for machine in fleet.machines]

    # A node that joins has no work to lose, and the driver is proven.
    fleet.set_upgrade(paused=True)
    fleet.wait_status()
    with fleet.kubelet.lock:
        (joined,) = fleet.join()
        joined.in_tree = {"ice"}
    fleet.wait(lambda: fleet.is_ready(joined))
    assert joined.image("ice") == image("v1")


def test_one_odd_node_does_not_keep_the_others_from_their_driver(fleet):
    odd, *rest = fleet.add(3)
    odd.cannot_load = {image("v1")}
    fleet.apply({})
    for node in rest:
        fleet.wait_in_service(node, "v1")
    assert fleet.problem("LoadFailed" if fleet.loader == "KMM" else "UnknownSymbol")["nodes"] == [odd.name]


@pytest.mark.parametrize(("tag", "reason"), [("missing", "ImagePullFailed"), ("wrong-kernel", "WrongKernel")])
def test_a_kernel_whose_image_fails_its_check_is_left_alone_and_the_others_load(fleet, tag, reason):
    refused, served = fleet.add(2, RHEL), fleet.add(2)
    fleet.apply({"kernelMappings": [{"regexp": "el9", "containerImage": image(tag)}, {"regexp": "generic"}]})
    for node in served:
        fleet.wait_in_service(node, "v1")
    fleet.wait(lambda: fleet.problem(reason)["nodes"] == [node.name for node in refused])
    fleet.settle()
    assert [pod for node in refused for pod in fleet.pods(node, "kmm-worker") + fleet.pods(node, "loader")] == []
    assert (fleet.journals()[:2], fleet.most_tainted) == ([[], []], 0)


def test_nodes_that_join_get_a_good_revision_at_once(fleet):
    fleet.start(1)
    fleet.set_upgrade(**LONG_SOAK)
    fleet.wait_status()
    for node in fleet.join(3):
        fleet.wait_in_service(node, "v1")
    assert (fleet.wait_ready()["kmmStatus"], fleet.most_tainted) == ("4/4", 0)


def test_a_node_that_joins_in_a_trial_gets_the_last_good_revision(daemon_set_fleet):
    fleet = daemon_set_fleet
    (canary,) = fleet.start(1)
    fleet.edit({"image": image("v2"), "upgradePolicy": LONG_SOAK})
    fleet.wait_in_service(canary, "v2")
    (joined,) = fleet.join()
    fleet.wait_in_service(joined, "v1")
    assert fleet.journals()[1] == ["load v1"]
