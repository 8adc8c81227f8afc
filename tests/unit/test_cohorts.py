"""One resting node represents those like it, and the plan is the same as with all of them. On the simulated world."""

import pytest

from api import kinds, labels
from controller.loaders.daemonset import keeping
from controller.objects.manifests import manifest
from controller.operands import node_pods
from controller.planning.resting import RestingNodes
from controller.rollout import admission
from controller.snapshot.node import Taint
from controller.snapshot.workload import Busy
from tests.simulation.cases import NAMES, fleet, phases, run, run_until, settled, spec, tags
from tests.simulation.history import play
from tests.simulation.host import KERNELS, PLUGINS, Job
from tests.simulation.operator import NAMESPACE

SIZE = 12
ONE_AT_A_TIME = {"maxUnavailable": 1, "soak": "10s"}


def crowd(loader="DaemonSet", **upgrade):
    """Each of its plans is compared with one that is made afresh, with every node."""
    world, hosts = settled(spec("1", loader, upgradePolicy=ONE_AT_A_TIME | upgrade), SIZE, kernels=KERNELS[:1])
    world.operator.is_thorough = True
    return world, hosts


def shown_in_the_next_passes(world):
    for _ in range(3):
        world.changed = True
        world.operator.step()
    return {each.node.name: each.count for each in world.operator.plans["p"].nodes}


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_a_plan_is_shown_the_changing_node_the_head_of_the_queue_and_one_of_the_rest(loader):
    world, hosts = crowd(loader)
    assert list(shown_in_the_next_passes(world).values()) == [SIZE]
    world.set_spec(spec("2", loader, upgradePolicy=ONE_AT_A_TIME))
    run_until(world, lambda: phases(hosts)[1] == "Soaking")
    shown = shown_in_the_next_passes(world)
    assert len(shown) <= 7 and sum(shown.values()) == SIZE
    assert world.operator.status()["kmmStatus"] == f"{SIZE}/{SIZE}"
    assert run(world, 3000) == {"Ready": "Ready"} and tags(hosts) == ["2"] * SIZE


def test_a_node_that_was_represented_is_noticed_when_it_fails():
    world, hosts = crowd()
    hidden = next(host for host in hosts if host.name not in shown_in_the_next_passes(world))
    (plugin,) = hidden.operands(*PLUGINS)
    world.edit_pod(hidden, plugin, ready=False)
    assert shown_in_the_next_passes(world)[hidden.name] == 1
    assert world.operator.status()["devicePluginStatus"] == f"{SIZE - 1}/{SIZE}"


def test_a_halt_is_told_of_every_queued_node():
    world, hosts = crowd()
    world.set_spec(spec("2", upgradePolicy=ONE_AT_A_TIME))
    run_until(world, lambda: phases(hosts)[1] == "Stopping")
    assert max(shown_in_the_next_passes(world).values()) > 1
    world.set_up(hosts[1], False)
    run(world, 100)
    problems = {each["reason"]: each["count"] for each in world.operator.status()["kernelModule"]["problems"]}
    assert problems["RolloutStopped"] == SIZE - 2


def test_the_next_zone_and_a_node_that_is_asked_to_reload_are_not_lost_among_the_others():
    upgrade = ONE_AT_A_TIME | {"topologyKey": "zone"}
    world, hosts = crowd(**upgrade)
    world.set_spec(spec("2", upgradePolicy=upgrade))
    run_until(world, lambda: tags(hosts).count("2") == SIZE // 2)
    assert tags(hosts) == ["2", "1"] * (SIZE // 2)
    run(world, 3000)
    world.relabel(hosts[5], {NAMES.reload: "true"})
    run_until(world, lambda: hosts[5].node.has_taint(labels.UPGRADING_TAINT))


def test_an_edit_that_was_refused_is_judged_again_on_every_node():
    def with_an_exporter(**pod):
        template = {"spec": {"containers": [{"name": "c", "image": "r/exporter:1"}], **pod}}
        return spec("1") | {"operands": [{"name": "exporter", "template": template}]}

    world, hosts = settled(with_an_exporter(), 6, kernels=KERNELS[:1])
    world.relabel(hosts[2], {"rack": "r2"})
    world.set_spec(
        with_an_exporter(nodeSelector={"rack": "r2"}, volumes=[{"name": "v", "configMap": {"name": "late"}}])
    )
    shown_in_the_next_passes(world)
    assert world.operator.conditions()["Stalled"] == "ConfigMapMissing"
    world.apply(manifest(kinds.CONFIG_MAP, "late", NAMESPACE, data={"a": "b"}))
    assert run(world, 3000) == {"Ready": "Ready"}


def test_hosts_are_told_what_to_load_at_boot_in_the_same_order(monkeypatch):
    monkeypatch.setattr(keeping, "_MOST_AT_ONCE", 3)
    upgrade = {"soak": "10s", "maxUnavailable": "100%"}
    world, hosts = fleet(14, kernels=KERNELS[:1])
    world.operator.is_thorough = True
    world.set_spec(spec("1", plugin=None, loadAtBoot=True, upgradePolicy=upgrade))
    run_until(world, lambda: any(host.node.state(NAMES).driver.kept for host in hosts))
    for _ in range(15):
        shown_in_the_next_passes(world)
        run(world, 1)
    assert all(host.node.state(NAMES).driver.kept for host in hosts)


def test_a_node_has_its_turn_though_a_busy_fleet_was_read_long_ago(monkeypatch):
    monkeypatch.setattr(admission, "_READ_AHEAD", 2)
    world, hosts = crowd()
    world.set_spec(spec("2", upgradePolicy=ONE_AT_A_TIME))
    run_until(world, lambda: phases(hosts)[0] == "Soaking")
    for host in hosts[1:]:
        host.jobs["gpu"] = Job("dp")
    world.operator.busy = {"p": {host.name: Busy(world.now - 3600, has_jobs=False) for host in hosts[1:]}}
    run_until(world, lambda: phases(hosts)[1] != "Serving")
    assert world.operator.busy["p"][hosts[-1].name].read_at < world.now - 3600


def test_the_search_for_an_idle_canary_rests_for_as_long_as_the_fleet_takes_to_read(monkeypatch):
    monkeypatch.setattr(node_pods, "_NODES_READ_A_SECOND", SIZE / 1200)
    world, hosts = crowd(maxUnavailable=2)
    for host in hosts:
        host.jobs["gpu"] = Job("dp", protected=True)
    world.set_spec(spec("2", upgradePolicy=ONE_AT_A_TIME | {"maxUnavailable": 2}))
    run_until(world, lambda: "Draining" in phases(hosts))
    started = world.now
    run(world, 900)
    del hosts[-1].jobs["gpu"]
    shown_in_the_next_passes(world)
    assert max(busy.read_at for busy in world.operator.busy["p"].values()) <= started
    run(world, 300)
    shown_in_the_next_passes(world)
    run_until(world, lambda: tags(hosts)[-1] == "2")


def test_a_cohort_is_forgotten_with_its_last_node():
    world, hosts = crowd()
    for second in range(5):
        world.edit_node(
            hosts[0], taints=(Taint("DeletionCandidateOfClusterAutoscaler", str(second), "PreferNoSchedule"),)
        )
        shown_in_the_next_passes(world)
    cohorts = world.operator.memo.take((RestingNodes, "p")).cohorts.values()
    assert sorted(len(cohort.members) for cohort in cohorts) == [1, SIZE - 1]


def test_every_plan_of_a_crowded_history_is_the_same_with_every_node():
    assert sum(play(seed, crowded=True).operator.folded_queues for seed in (0, 5))
