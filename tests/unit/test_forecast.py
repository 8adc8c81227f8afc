"""What `plan` foretells, against what the simulated world then does."""

import pytest

from controller.cli.plan import forecast
from controller.snapshot.node import Taint
from controller.snapshot.workload_reader import Reading
from tests.simulation.cases import SETTLING_SECONDS, fleet, image, run, settled, spec, tags
from tests.simulation.host import KERNELS

# What a wave takes in the simulated world beyond its soak: Lease renewals, the drain and the load.
LONGEST_CHANGE_SECONDS = 45


def planned(world, wanted, name="p"):
    """Applies the spec, and plans before the operator has seen it."""
    world.set_spec(wanted, name)
    snapshot = world.operator.snapshot()
    pods, snapshot.workloads = snapshot.workloads, {}
    return forecast(snapshot, world.now, lambda nodes: Reading({each: pods[each] for each in nodes}, {}), {name})


def driver(name, tag, budget, soak="1m", **further):
    module = {"gpu": "xe", "nic": "ice"}[name]
    return spec(tag, plugin=None, moduleName=module, upgradePolicy={"maxUnavailable": budget, "soak": soak}) | further


@pytest.mark.parametrize(
    ("edited", "theirs", "sizes", "soak"),
    [
        ("gpu", {"budget": 1}, [1] * 6, 60),
        ("gpu", {"budget": 2}, [1, 2, 2, 1], 60),
        ("gpu", {"budget": 6}, [1, 2, 3], 60),
        ("nic", {"budget": 1, "soak": "5m"}, [1] * 6, 300),
    ],
)
def test_the_waves_of_a_stacked_policy_are_those_that_then_run(edited, theirs, sizes, soak):
    other, stack = "nic" if edited == "gpu" else "gpu", {"gpu": {"dependsOn": ["nic"]}, "nic": {}}
    world, hosts = fleet(6, KERNELS[:1])
    world.set_spec(driver(edited, "1", 4, **stack[edited]), edited)
    world.set_spec(driver(other, "1", **theirs, **stack[other]), other)
    run(world, 4 * SETTLING_SECONDS)

    plan = planned(world, driver(edited, "2", 4, **stack[edited]), edited)
    (start,) = plan["starts"]
    assert [len(wave["nodes"]) for wave in plan["waves"]] == sizes and start["leastSeconds"] == soak * len(sizes)
    assert start["limitedBy"] == [{"policy": other, "budget": theirs["budget"]}] * (theirs["budget"] < 4)

    assert {row["policy"] for row in plan["dependents"]} == ({"gpu"} if edited == "nic" else set())

    began, out = world.now, []

    def is_over():
        out.append(sum(any(state.change for state in host.node.states.values()) for host in hosts))
        return not out[-1] and tags(hosts, {"gpu": "xe", "nic": "ice"}[edited]) == ["2"] * 6

    world.run(SETTLING_SECONDS, until=is_over)
    assert max(out) == max(sizes)
    assert 0 <= world.now - began - start["leastSeconds"] <= LONGEST_CHANGE_SECONDS * len(sizes)


@pytest.mark.parametrize("loader", ["Auto", "DaemonSet"])
def test_a_first_install_on_young_nodes_goes_in_waves_on_either_loader(loader):
    world, _ = fleet(0)
    for _ in range(3):
        world.add_host(KERNELS[0], age=60)
    plan = planned(world, spec("1", loader, plugin=None))
    assert [(wave["kind"], len(wave["nodes"])) for wave in plan["waves"]] == [("Canary", 1), ("Batch", 1), ("Batch", 1)]


def test_nodes_that_leave_have_no_soak():
    world, hosts = settled(spec("1"), 2)
    world.relabel(hosts[0], {"gpu": "yes"})
    (start,) = planned(world, spec("1") | {"nodeSelector": {"gpu": "yes"}})["starts"]
    assert start["leastSeconds"] == 0


def test_plan_says_that_an_edit_does_not_stop_a_deletion():
    world, _ = settled(spec("1"), 2)
    world.delete_policy()
    assert [each["reason"] for each in planned(world, spec("2"))["problems"]] == ["Deleting"]


def test_plan_says_when_the_budget_has_no_room():
    world, hosts = settled(spec("1"), 2, kernels=KERNELS[:1])
    world.set_spec(driver("nic", "panics", 1), "nic")
    run(world)
    (start,) = planned(world, spec("2"))["starts"]
    assert hosts[0].name in start["noRoom"]


ONLY_THE_FIRST_KERNEL = [{"literal": KERNELS[0], "containerImage": image("1")}]


@pytest.mark.parametrize(
    ("wanted", "taints", "reason", "words", "nodes"),
    [
        (spec("1") | {"nodeSelector": {"pool": "a", "gpu": "ture"}}, (), "NoNodesSelected", "the label gpu=ture.", []),
        (spec("1"), (Taint("gpu", "", "NoSchedule"),), "TaintNotTolerated", "gpu:NoSchedule", ["n0", "n1"]),
        (spec("1", kernelMappings=ONLY_THE_FIRST_KERNEL), (), "NoKernelMapping", KERNELS[1], ["n1"]),
        (spec("1") | {"dependsOn": ["nic"]}, (), "DependencyMissing", "policy nic", ["n0", "n1"]),
    ],
)
def test_plan_says_why_a_node_would_not_change(wanted, taints, reason, words, nodes):
    world, _ = fleet(2, taints=taints)
    (cause,) = planned(world, wanted)["unchanged"]
    assert (cause["reason"], cause["nodes"]) == (reason, nodes) and words in cause["message"]


def test_plan_says_that_nodes_are_up_to_date():
    world, _ = settled(spec("1"), 2)
    plan = planned(world, spec("1"))
    assert plan["nodes"] == [] and [(each["reason"], len(each["nodes"])) for each in plan["unchanged"]] == [
        ("UpToDate", 2)
    ]
