"""No edit gives a further node a build that nodes were lost with. Default settings."""

import pytest

from api import kinds
from controller.cli import history
from controller.cli.plan import forecast
from controller.cli.revisions import Revisions
from controller.objects.context import PlanContext
from controller.planning.revisions import load_history
from controller.snapshot.clock import Clock
from controller.snapshot.workload_reader import Reading
from tests.simulation import events, host, kernel
from tests.simulation.cases import by_kernel, fleet, run, run_until, settled, spec, tags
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
    assert "The good revision has a build that lost nodes. On n0: The node went down" in str(world.operator.status())
    world.set_spec(spec("fussy"))
    assert run(world, 1500)["Stalled"] == "NodeLost" and tags([waiting]) == [""]


def test_a_retry_frees_the_build_that_a_rollback_wants():
    world, waiting = after_a_bad_patch_day()
    world.defused = True
    world.set_spec(spec("missing"))
    run(world, 1500)
    world.retry()
    assert run(world, 1500)["Stalled"] == "ImageCheckFailed" and tags([waiting]) == ["fussy"]


def test_a_retry_frees_the_build_of_a_kernel_that_no_node_runs_yet():
    world, waiting = after_a_bad_patch_day()
    world.defused = True
    kernel.reboot(world, waiting, OLD)
    world.set_spec(spec("fussy") | {"logLevel": 3})
    run(world, 3000)
    world.retry()
    run(world)
    kernel.reboot(world, waiting, NEW)
    assert run(world) == READY and tags([waiting]) == ["fussy"]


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
    assert "The good revision has a build that lost nodes" in str(world.operator.status())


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


@on_both_loaders
@pytest.mark.parametrize(("edit", "good_before"), [("missing", True), ("missing", False), ("broken", False)])
def test_a_bad_edit_leaves_nodes_the_driver_that_version_labels_gave_them(loader, edit, good_before):
    world, hosts = fleet(5, [OLD])
    if good_before:
        world.set_spec(spec("0", loader, version="v0"))
        label_versions(world, hosts)
        run(world, 2000)
    world.set_spec(spec("1", loader, version="v1"))
    label_versions(world, hosts[:4])
    run(world, 86400)
    world.set_spec(spec(edit, loader))
    assert "Stalled" in run(world, 3000) and tags(hosts[:4]) == ["1"] * 4


@on_both_loaders
def test_one_odd_node_does_not_hold_back_a_first_driver_that_is_the_way_back(loader):
    world, hosts = fleet(5, [OLD])
    world.set_spec(spec("1", loader))
    run_until(world, lambda: world.operator.plans and world.operator.is_ready("p"))
    world.set_spec(spec("missing", loader))
    run(world, 30)
    hosts[-1].lacks_gpus = hosts[-1].stirred = True
    world.oracle.troubled(hosts[-1])
    run(world, 3000)
    joiner = world.add_host(OLD)
    run(world)
    assert tags([joiner]) == ["1"]


def undone(bad, size, loader="DaemonSet", kernels=(OLD,)):
    """The bad driver has lost nodes. They are back, and so is the good driver."""
    world, hosts = settled(spec("1", loader), size, kernels=kernels)
    world.set_spec(spec(bad, loader))
    run(world, 600)
    world.set_spec(spec("1", loader))
    events.come_back(world)
    assert run(world, 3000) == READY
    return world, hosts


def test_a_driver_that_hung_one_kernels_canary_is_not_tried_on_another_kernel():
    world, hosts = undone("panics", 4, kernels=KERNELS)
    world.set_spec(spec("panics"))
    assert run(world, 1500)["Stalled"] == "NodeLost" and tags(hosts) == ["1"] * 4


def test_a_kernels_one_loss_does_not_hold_its_build_back_once_the_others_is_fixed():
    world, hosts = settled(spec("1"), 8)
    world.set_spec(spec("1", kernelMappings=by_kernel("2", "late")))
    run_until(world, lambda: tags(hosts).count("2") == tags(hosts).count("late") == 1)
    kernel.reboot(world, hosts[tags(hosts).index("2")])
    assert run(world, 1000)["Stalled"] == "RolloutHalted"
    events.come_back(world)
    world.defused = True
    world.set_spec(spec("1", kernelMappings=by_kernel("2", "3")))
    run(world, 4000)
    assert tags(hosts).count("3") == 4 and tags(hosts).count("2") >= 3


@on_both_loaders
def test_a_revision_that_is_held_back_does_not_become_the_way_back(loader):
    world, hosts = settled(spec("1", loader), kernels=[OLD])
    world.set_spec(spec("2", loader))
    run_until(world, lambda: set(tags(hosts)) == {"2"} and world.operator.is_ready("p"))
    for up in (False, True):
        for each in hosts[-2:]:
            world.set_up(each, up)
        run(world, 150)
    for edit in ("missing", "2", "broken"):
        world.set_spec(spec(edit, loader))
        run(world, 3000)
    assert sorted(tags(hosts)) == ["1", "2", "2", "2"]


def test_suspects_outlast_a_revision_whose_first_write_is_lost():
    world, hosts = undone("panics", 4)
    apply, lost = world.operator.apply, []

    def lose_the_first(plan, child):
        is_new = child.obj["kind"] == kinds.REVISION.name and child.obj["revision"] > 3
        if is_new and not lost:
            lost.append(child)
            world.operator.behind = True
            return False
        return apply(plan, child)

    world.operator.apply = lose_the_first
    world.set_spec(spec("2"))
    run(world, 3000)
    world.set_spec(spec("panics"))
    assert run(world, 1500)["Stalled"] == "NodeLost" and lost and tags(hosts) == ["2"] * 4


def test_history_undo_and_plan_know_of_a_build_that_is_held_back():
    world, _ = undone("late", 6)
    snapshot, policy = world.operator.snapshot(), world.policies["p"]
    stored, _ = load_history(PlanContext(policy, snapshot, Clock(0)))
    revisions = Revisions(policy.spec.dump(), stored, snapshot, policy)
    halted, good = history.rows(revisions)
    assert (halted["heldBack"]["reason"], good["heldBack"], revisions.previous) == ("NodeLost", None, None)

    world.set_spec(spec("late"))
    snapshot = world.operator.snapshot()
    pods, snapshot.workloads = snapshot.workloads, {}
    planned = forecast(snapshot, world.now, lambda nodes: Reading({name: pods[name] for name in nodes}, {}), {"p"})
    assert [each["reason"] for each in planned["problems"]] == ["NodeLost"]
