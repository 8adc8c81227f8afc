"""The guard, in front of a planner that has been broken by hand."""

import pytest

from api import kinds, labels
from controller import guard
from controller.rollout import gate
from controller.snapshot.node import NodeEdit
from controller.snapshot.workload import Workload
from tests.simulation.cases import run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS
from tests.simulation.records import is_tainted

both_loaders = pytest.mark.parametrize("loader", ["KMM", "DaemonSet"])


def refused(world, edits=None, evictions=(), removals=()):
    return [each.write for each in guard.refusals(world.operator.snapshot(), edits or {}, evictions, removals)]


@both_loaders
def test_it_holds_a_planner_with_no_gate_to_the_budget_and_the_rollout_still_ends(loader, monkeypatch):
    world, hosts = settled(spec("1", loader), 6, kernels=KERNELS[:1])
    refusals = []
    monkeypatch.setattr(gate.Gate, "has_room", lambda gate, name, is_healthy: True)
    monkeypatch.setattr(world.operator, "refused", refusals.extend)
    world.set_spec(spec("2", loader))
    assert run(world, 1500) == {"Ready": "Ready"} and tags(hosts) == ["2"] * 6
    assert {each.write for each in refusals} == {guard.TAINT}


def test_it_refuses_an_eviction_from_a_node_that_is_neither_tainted_nor_down():
    world, hosts = settled(spec("1"), 3, kernels=KERNELS[:1])
    world.set_spec(spec("2"))
    run_until(world, lambda: any(map(is_tainted, hosts)))
    tainted, down, working = sorted(hosts, key=is_tainted, reverse=True)
    world.set_up(down, False)

    def job_on(host):
        return [Workload("jobs", "job", "uid", {}, frozenset(), node=host.name)]

    assert refused(world, evictions=job_on(tainted)) == refused(world, evictions=job_on(down)) == []
    assert refused(world, evictions=job_on(working)) == [guard.EVICTION]
    assert refused(world, {tainted.name: NodeEdit(taints=())}, job_on(tainted)) == [guard.EVICTION]


@both_loaders
def test_it_refuses_to_remove_a_loaders_object_that_a_node_still_selects(loader):
    world, hosts = settled(spec("1", loader), 2, kernels=KERNELS[:1])
    objects = [*world.objects[kinds.MODULE].values(), *world.objects[kinds.DAEMON_SET].values()]
    assert refused(world, removals=objects) == [guard.REMOVAL]
    ours = [key for key in hosts[0].node.labels if key.startswith(f"{labels.PREFIX}p.")]
    assert refused(world, {host.name: NodeEdit(labels=dict.fromkeys(ours)) for host in hosts}, removals=objects) == []
