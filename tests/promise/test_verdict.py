"""Faults roll back, and losses only halt."""

import pytest

from tests.fleet import image, run
from tests.promise.harsh_fleet import DEFAULTS, UNTOUCHED, UPGRADED


def test_a_driver_that_panics_after_its_soak_halts_and_is_not_taken_for_good(fleet):
    canary, *_ = fleet.start(5)
    fleet.flaw("v2", "panic", 130)
    fleet.upgrade("v2")
    fleet.play_out("RolloutHalted", harm=lambda: len(fleet.reached("v2")) > 3)
    # The second panic halts it, and by then a third node may have begun.
    assert len(fleet.reached("v2")) <= 3
    # KMM loads by itself at boot, and cannot load an old version.
    if fleet.loader == "DaemonSet":
        fleet.wait(lambda: canary.image() == image("v1"), "the first node that panicked to have the good driver")

    (joiner,) = fleet.join()
    fleet.settle()
    assert joiner.name not in fleet.reached("v2") and len(fleet.reached("v2")) <= 3
    fleet.assert_stalled("RolloutHalted")
    assert any(name in fleet.condition("Stalled")["message"] for name in fleet.reached("v2"))


@pytest.mark.parametrize("fate", ["vanishes", "is not Ready for a moment"])
def test_one_node_that_is_lost_late_in_a_rollout_rolls_nothing_back(fleet, fate):
    canary, spot, last = fleet.start(3)
    fleet.upgrade("v2")
    fleet.wait_in_service(spot, "v2")
    if fate == "vanishes":
        fleet.kubelet.remove(spot.name)
    else:
        fleet.wait(lambda: {"ready": 3, "updated": 2}.items() <= fleet.status()["kernelModule"].items(), "its soak")
        fleet.set_machines([spot], runtime_down=True)
        fleet.wait(lambda: fleet.status()["kernelModule"]["ready"] < 3, "the operator to see it")
        fleet.set_machines([spot], runtime_down=False)
    fleet.wait(lambda: last.image() == image("v2") or canary.image() != image("v2"), "the rollout to go on, or back")
    assert fleet.journals()[::2] == [UPGRADED] * 2
    assert (fleet.tainted_sets.count({canary.name}), fleet.most_tainted) == (1, 1)
    fleet.set_upgrade(soak="0s")
    fleet.wait_ready()


def test_losses_past_max_failures_halt_and_roll_nothing_back_and_a_retry_goes_on(fleet):
    canary, tolerated, second, last = fleet.start(4)
    fleet.upgrade("v2")
    for node in (tolerated, second):
        fleet.wait(lambda node=node: node.image() == image("v2") or len(canary.journal) > len(UPGRADED), node.name)
        assert fleet.journals()[0] == UPGRADED
        fleet.wait_in_service(node, "v2")
        fleet.kubelet.remove(node.name)
    fleet.play_out("RolloutHalted", harm=lambda: last.name in fleet.ever_tainted())
    assert fleet.journals()[::3] == [UPGRADED, UNTOUCHED] and last.name not in fleet.ever_tainted()
    fleet.assert_stalled("RolloutHalted", second.name)

    fleet.retry()
    fleet.wait_ready()
    assert fleet.journals()[::3] == [UPGRADED] * 2


def test_a_node_that_hangs_on_the_bad_driver_during_an_undo_does_not_bring_it_back(fleet):
    undone, hangs = fleet.start(2)
    good = fleet.status()["kernelModule"]["revision"]
    fleet.edit({"image": image("v2")})
    fleet.wait_images("v2", "v2")
    fleet.wait_ready()
    fleet.set_upgrade(**DEFAULTS)
    fleet.wait_ready()

    hangs.hangs_on_unload = True
    assert run(fleet, "undo", fleet.name).returncode == 0
    fleet.wait_noticed(hangs)
    stalled = fleet.wait(lambda: fleet.condition("Stalled"), "Stalled")
    hangs.hangs_on_unload = False
    fleet.kubelet.reboot(hangs.name)
    fleet.wait(lambda: hangs.image() and fleet.is_ready(hangs) and not fleet.taints(hangs), "it to serve again")
    # Until its soak ends it has the only place, and nothing could be rolled back.
    fleet.settle(**DEFAULTS)
    assert fleet.journals()[0] == [*UPGRADED, "unload v2", "load v1"]
    assert hangs.name in stalled["message"] and fleet.status()["kernelModule"]["revision"] == good

    fleet.set_upgrade(soak="0s")
    fleet.retry()
    fleet.wait_images("v1", "v1")
    assert undone.journal.count(f"load {image('v2')}") == 1
