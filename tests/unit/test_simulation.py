"""Seeded rollouts. The world itself checks the budget, consumers, loaders and ready labels after every step."""

import random

import pytest

from tests.unit.world import KERNELS, NAMES, World

BATCHES, SEEDS_A_BATCH, ROUNDS_A_SEED = 10, 14, 4


def spec(world, tags, loader):
    mappings = [
        {"literal": k, "containerImage": f"r/xe:{tag}-$KERNEL_VERSION"} for k, tag in zip(KERNELS, tags, strict=True)
    ]
    driver = {
        "loader": loader,
        "kernelMappings": mappings,
        "upgradePolicy": {"maxUnavailable": world.budget, "loadTimeout": "24s"},
    }
    return {"resourceRegistration": world.mode, "resourceMonitoring": world.monitored, "kernelModule": driver}


def come_to_rest(world):
    world.calm = True
    for host in world.hosts.values():
        host.node = host.node._replace(up=True)
    quiet = 0
    for _ in range(300):
        world.step()
        result = world.plan.result
        # A revision is good once every node that is up runs it, so one that was down can still fail it, alone.
        failing = [m.desired.target for m in result.nodes if m.state.holds_budget and m.problem]
        doomed = any(target and ":v" not in target.driver.image for target in failing)
        late_failure = doomed and not result.revision.on_trial
        moving = any(
            m.state.holds_budget or (not m.problem and (not m.state.at_rest or m.desired.driver_differs))
            for m in result.nodes
        )
        busy = world.plan.edits or (moving and not late_failure)
        if (quiet := 0 if busy else quiet + 1) == 3:
            assert late_failure or not any(host.node.taints for host in world.hosts.values())
            return {condition["type"]: condition for condition in world.status()["conditions"]}
    pytest.fail(f"no rest: {world.status()} {[host.node.states for host in world.hosts.values()]}")


def assert_runs(world, tags, loader):
    for host in world.hosts.values():
        kernel = host.node.kernel
        assert host.loaded == (loader, f"r/xe:{tags[KERNELS.index(kernel)]}-{kernel}")
        assert NAMES.ready in host.node.labels


def simulate(seed):
    """Returns how many rollouts it began: one for each spec that it applied."""
    print("seed", seed)
    rng = random.Random(seed)
    world = World(rng, rng.randint(2, 4))
    world.budget, world.mode, world.monitored = rng.choice([1, 2, 3]), rng.choice(["dp", "dra"]), rng.random() < 0.3
    good = ("v0", "v0"), rng.choice(["KMM", "DaemonSet"])
    world.set_spec(spec(world, *good))
    come_to_rest(world)
    for rollout in range(ROUNDS_A_SEED):
        world.calm = False
        for edit in range(rng.choice([1, 1, 2, 3])):
            fates = rng.choices(["v", "same", "bad", "hang", "missing"], [10, 4, 2, 1, 1], k=2)
            tags = tuple(
                old if fate == "same" else f"{fate}{rollout}.{edit}" for fate, old in zip(fates, good[0], strict=True)
            )
            wanted = (
                good
                if rng.random() < 0.1
                else (tags, rng.choice(["KMM", "DaemonSet"]) if rng.random() < 0.25 else good[1])
            )
            world.set_spec(spec(world, *wanted))
            for _ in range(rng.randint(1, 16)):
                world.step()
        conditions = come_to_rest(world)
        if (
            "Stalled" in conditions
            or conditions["Ready"]["status"] != "True"
            or not all(tag[0] == "v" for tag in wanted[0])
        ):
            # Whatever went wrong, the admin's way out is to put back a spec that worked.
            wanted = good
            world.set_spec(spec(world, *wanted))
            conditions = come_to_rest(world)
        assert conditions.keys() == {"Ready"} and conditions["Ready"]["status"] == "True"
        assert_runs(world, *wanted)
        good = wanted
    return world.generation


@pytest.mark.parametrize("batch", range(BATCHES))
def test_a_thousand_rollouts_keep_every_invariant_and_converge(batch):
    assert sum(map(simulate, range(batch * SEEDS_A_BATCH, (batch + 1) * SEEDS_A_BATCH))) >= 1000 / BATCHES


@pytest.mark.parametrize("loader", ["KMM", "DaemonSet"])
@pytest.mark.parametrize("fate", ["bad", "hang", "missing"])
def test_a_bad_image_costs_at_most_one_node_one_reload(loader, fate):
    world = World(random.Random(0), 20)
    world.budget, world.mode, world.monitored = 5, "dra", True
    world.set_spec(spec(world, ("v0", "v0"), loader))
    come_to_rest(world)
    world.set_spec(spec(world, (fate, fate), loader))
    for _ in range(25):
        world.step()
    assert "Stalled" in come_to_rest(world)
    assert_runs(world, ("v0", "v0"), loader)
    assert sum(host.unloads for host in world.hosts.values()) <= (fate != "missing")
