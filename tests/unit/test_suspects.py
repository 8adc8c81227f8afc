"""No edit gives a further node a build that has cost nodes. Default settings."""

import pytest

from tests.simulation import events, host, kernel
from tests.simulation.cases import fleet, run, run_until, settled, spec, tags
from tests.simulation.fleets import label_versions
from tests.simulation.host import KERNELS

OLD, NEW = KERNELS
READY = {"Ready": "Ready"}
BAD_PLUGIN = {"dp": {"plugin": "r/operand:crashes"}}
on_both_loaders = pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])


def dead_after_repairs(world, rounds=4):
    """How many hosts hang in all, while each that has is replaced."""
    dead = set()
    for _ in range(rounds):
        run(world, 1000)
        dead |= {each for each in world.hosts.values() if each.hung}
        events.repair_nodes(world)
    return len(dead)


def after_a_bad_patch_day():
    """The new kernel's build has hung its canary, which is back on the old kernel. Returns the node that waits."""
    world, hosts = settled(spec("fussy"), kernels=[OLD])
    for each, version in ((hosts[0], NEW), (hosts[1], NEW), (hosts[0], OLD)):
        kernel.reboot(world, each, version)
        run(world, 300)
    assert tags(hosts) == ["fussy", "", "fussy", "fussy"]
    return world, hosts[1]


@pytest.mark.parametrize("edit", [spec("missing"), spec("fussy") | BAD_PLUGIN], ids=["image", "plugin"])
def test_neither_a_rollback_nor_a_revert_gives_a_new_kernel_the_build_that_hung_its_canary(edit):
    world, waiting = after_a_bad_patch_day()
    world.set_spec(edit)
    run(world, 1500)
    assert tags([waiting]) == [""]
    assert "A build of the good revision is held back. On n0: The node went down" in str(world.operator.status())
    world.set_spec(spec("fussy"))
    assert run(world, 1500)["Stalled"] == "NodeLost" and tags([waiting]) == [""]


def test_a_retry_frees_a_suspect_only_if_the_spec_asks_for_it():
    world, waiting = after_a_bad_patch_day()
    world.defused = True
    world.set_spec(spec("missing"))
    run(world, 1500)
    world.retry()
    assert run(world, 1500)["Stalled"] == "ImageCheckFailed" and tags([waiting]) == [""]
    world.set_spec(spec("fussy"))
    run(world, 1500)
    world.retry()
    assert run(world, 1500) == READY and tags([waiting]) == ["fussy"]


@on_both_loaders
@pytest.mark.parametrize("between", ["missing", "1"], ids=["typo", "undo"])
@pytest.mark.parametrize(("bad", "size"), [("panics", 4), ("late", 20)], ids=["failed", "halted"])
def test_a_driver_that_has_cost_nodes_needs_a_retry_when_it_comes_back(loader, between, bad, size):
    world, hosts = settled(spec("1", loader), size, kernels=[OLD])
    world.set_spec(spec(bad, loader))
    assert run(world, 600)["Stalled"] in ("NodeLost", "RolloutHalted")
    world.defused = True
    world.set_spec(spec(between, loader))
    events.come_back(world)
    run(world, 3000)
    had = tags(hosts)
    world.set_spec(spec(bad, loader))
    assert run(world, 3000)["Stalled"] == "NodeLost" and tags(hosts) == had
    assert "until kmod-operator retry is run" in str(world.operator.status())
    world.retry()
    assert run(world, 5000) == READY and tags(hosts) == [bad] * size


def test_a_hang_that_shows_after_a_plugins_fault_is_held_against_the_driver():
    world, hosts = settled({"resourceRegistration": "dp"}, kernels=[OLD], in_tree=("xe",))
    world.set_spec(spec("panics") | BAD_PLUGIN)
    assert run(world, 300)["Stalled"] == "OperandFailed" and hosts[0].hung
    events.come_back(world)
    run(world, 2000)
    world.set_spec(spec("panics"))
    assert run(world, 1500)["Stalled"] == "NodeLost" and tags(hosts) == [""] * 4


@on_both_loaders
def test_a_first_driver_that_an_edit_made_the_way_back_goes_no_further_once_its_watches_end_badly(loader, monkeypatch):
    monkeypatch.setitem(host.FUSES, "late", 450)
    world, hosts = fleet(5, [OLD])
    world.set_spec(spec("late", loader))
    run_until(world, lambda: world.operator.plans and world.operator.is_ready("p"))
    world.set_spec(spec("missing", loader))
    assert dead_after_repairs(world) == len(hosts)
    assert "A build of the good revision is held back" in str(world.operator.status())


@pytest.mark.parametrize("labelled", [5, 0], ids=["an upgrade", "a first driver"])
@pytest.mark.parametrize("seconds", [25, 600])
def test_a_driver_that_one_node_had_by_a_version_label_still_needs_its_canary(labelled, seconds):
    world, hosts = fleet(5, [OLD])
    world.set_spec(spec("1", version="v0"))
    label_versions(world, hosts[:labelled])
    run(world, 2000)
    world.set_spec(spec("smoulders", version="v1"))
    label_versions(world, hosts[:1])
    run(world, seconds)
    world.set_spec(spec("smoulders"))
    assert dead_after_repairs(world) == 2


def test_a_canarys_loss_fails_the_build_though_that_node_was_lost_under_the_one_before():
    world, hosts = settled(spec("1"), kernels=[OLD])
    world.set_spec(spec("2"))
    run_until(world, lambda: set(tags(hosts)) == {"2"})
    run(world, 100)
    world.set_up(hosts[-1], False)
    run(world, 100)
    world.set_spec(spec("panics"))
    world.set_up(hosts[-1], True)
    assert dead_after_repairs(world) == 1 and hosts[-1].hung
