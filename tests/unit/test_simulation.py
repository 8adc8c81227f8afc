"""A quick slice of the seeded simulation, and checks on the simulation itself. `make test-simulation` runs more."""

from typing import get_args

import pytest
from pydantic import BaseModel

from api.v1alpha1.spec import Spec
from controller import guard
from controller.rollout import gate
from tests.simulation import mutations
from tests.simulation.__main__ import main
from tests.simulation.cases import run, settled, spec, tags
from tests.simulation.history import play
from tests.simulation.host import KERNELS
from tests.simulation.world import World

BATCHES, SEEDS_A_BATCH = 2, 20


@pytest.mark.parametrize("batch", range(BATCHES))
def test_histories_keep_every_invariant_and_converge(batch):
    assert main(["--histories", str(SEEDS_A_BATCH), "--first-seed", str(batch * SEEDS_A_BATCH)]) == 0


def test_a_history_follows_from_its_seed():
    first, again, other = [], [], []
    play(1, first), play(2, other), play(1, again)
    assert first == again != other


def fields_of(annotation, path=()):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for field in annotation.model_fields.values():
            yield (*path, field.alias)
            yield from fields_of(field.annotation, (*path, field.alias))
    for argument in get_args(annotation):
        yield from fields_of(argument, path)


def fields_in(value, path=()):
    yield path
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from fields_in(item, (*path, key))
    for item in value if isinstance(value, list) else ():
        yield from fields_in(item, path)


def test_every_field_of_the_spec_is_mutated():
    world, touched = World(), set()
    world.has_terms = world.any_vendor = world.has_whole_drivers = True
    starts = [{"resourceRegistration": "dp"}, spec("1")]
    for number in range(6000):
        touched.update(fields_in(mutations.mutate(world, starts[number % 2])))
    assert sorted(set(fields_of(Spec)) - touched) == []


def test_the_oracle_objects_to_a_planner_that_ignores_the_budget(monkeypatch):
    world, _ = settled(spec("1"), kernels=KERNELS[:1])
    monkeypatch.setattr(gate.Gate, "has_room", lambda gate, name, is_healthy: True)
    monkeypatch.setattr(guard, "refusals", lambda *plan: [])
    world.set_spec(spec("2"))
    with pytest.raises(AssertionError, match="over budget"):
        run(world)


@pytest.mark.parametrize("loader", ["KMM", "DaemonSet"])
@pytest.mark.parametrize(("fate", "nodes"), [("broken", 1), ("stuck", 1), ("deviceless", 1), ("missing", 0)])
def test_a_bad_image_costs_at_most_one_node(loader, fate, nodes):
    upgrade = {"maxUnavailable": 5, "loadTimeout": "30s"}
    world, hosts = settled(spec("1", loader, "dra", upgradePolicy=upgrade), 20)
    world.set_spec(spec(fate, loader, "dra", upgradePolicy=upgrade))
    assert "Stalled" in run(world)
    assert tags(hosts) == ["1"] * 20
    assert sum(host.unloads > 0 for host in hosts) == nodes
