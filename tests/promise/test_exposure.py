"""A build earns its nodes, however it came to be wanted."""

from hack.lab.flaws import HARDWARE
from hack.lab.harsh import SOAK
from hack.lab.process import wait_for
from tests.fleet import image
from tests.promise.harsh_fleet import DEFAULTS

PATCHED = "6.8.0-60-generic"


def test_a_first_install_goes_in_waves_that_double_up_to_the_budget(fleet):
    nodes = fleet.add(12)
    fleet.install("v1", maxUnavailable=4)
    wait_for(lambda: len(fleet.reached("v1")) == len(nodes), "every node to load", 120)
    loads = sorted(node.loaded_at for node in nodes)
    # Times are stored to the second, which can take up to one off a soak.
    passed = [sum(earlier <= load - (SOAK - 1) for earlier in loads) for load in loads]
    on_trial = [started - done for started, done in enumerate(passed, 1)]
    assert all(count <= done + 1 for count, done in zip(on_trial, passed, strict=True)), on_trial
    assert (max(on_trial), fleet.ever_tainted()) == (4, set()), on_trial
    assert not fleet.condition("Stalled")


def test_a_first_driver_that_hangs_some_hardware_halts_at_the_second_loss_and_spares_a_replacement(fleet):
    (canary,) = fleet.add(1, node_labels={HARDWARE: "a"})
    first, second, _ = fleet.add(3, node_labels={HARDWARE: "b"})
    fleet.flaw("v1", "hang", 25, hardware="b")
    fleet.install("v1")
    fleet.wait_noticed(first)
    fleet.settle()
    assert fleet.reached("v1") == [canary.name, first.name], "a lost node keeps its place"

    fleet.kubelet.remove(first.name)
    fleet.wait_noticed(second)
    fleet.kubelet.remove(second.name)
    fleet.add(1, node_labels={HARDWARE: "b"})
    fleet.play_out("RolloutHalted", harm=lambda: len(fleet.dead()) > 2)
    assert fleet.reached("v1") == [canary.name, first.name, second.name]
    assert (fleet.dead(), fleet.journals()[0]) == ([first.name, second.name], ["load v1"])
    fleet.assert_stalled("RolloutHalted", second.name)


def test_on_patch_day_a_build_that_hangs_the_new_kernel_takes_one_node(daemon_set_fleet):
    """KMM loads by itself on a new kernel, so the promise is not made for it."""
    fleet = daemon_set_fleet
    nodes = fleet.start(4, {"image": image("v1-${KERNEL_FULL_VERSION}")})
    fleet.set_upgrade(**DEFAULTS)
    fleet.wait_ready()
    fleet.flaw("v1", "hang", 25, kernel=PATCHED)
    for node in nodes:
        fleet.kubelet.reboot(node.name, PATCHED)
    fleet.play_out("NodeLost", harm=lambda: len(fleet.dead()) > 1)
    assert len(fleet.dead()) == 1 and fleet.reached(f"v1-{PATCHED}") == fleet.dead()
    fleet.assert_stalled("NodeLost", *fleet.dead())
