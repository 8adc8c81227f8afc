"""Pulls that do not end, where they meet the rest of a rollout."""

from tests.simulation import kernel
from tests.simulation.cases import phases, run, run_until, tags
from tests.unit.test_terms import NEVER, on_terms, start


def pull_pods(host):
    return [each for each in host.processes.values() if '"pull"' in str(each.spec.get("initContainers"))]


def test_a_registry_that_serves_no_node_is_not_asked_by_all():
    world, hosts = start(14)
    world.cut_off = {host.name for host in hosts}
    world.set_spec(on_terms("2"))
    assert run(world, 3000)["Stalled"] == "ImagePullFailed"
    assert 10 <= sum(len(pull_pods(host)) for host in hosts) <= 12 and tags(hosts) == ["1"] * 14


def test_a_pod_that_never_ends_holds_no_place_and_retry_starts_another():
    world, hosts = start()
    world.cut_off = {hosts[1].name}
    world.set_spec(on_terms("2", loadTimeout="1h"))
    run_until(world, lambda: pull_pods(hosts[1]))
    hosts[1].stalled = True
    world.edit_pod(hosts[1], *pull_pods(hosts[1]), terminating=True)
    assert run(world)["Stalled"] == "ImagePullFailed" and tags(hosts) == ["2", "1", "2"]
    hosts[1].stalled, world.cut_off = False, set()
    world.retry()
    assert run(world) == {"Ready": "Ready"}


def test_retry_replaces_a_download_that_hangs():
    world, hosts = start()
    world.cut_off = {hosts[2].name}
    world.set_spec(on_terms("2"))
    assert run(world)["Stalled"] == "ImagePullFailed"
    world.retry()
    assert "Stalled" not in run(world, 30) and pull_pods(hosts[2])


def test_the_first_wave_pulls_before_its_window():
    world, hosts = start()
    world.set_spec(on_terms("2", windows=NEVER))
    assert run(world)["Reconciling"] == "AwaitingWindow"
    assert [[each.pod.agent_done for each in pull_pods(host)] for host in hosts] == [[True], [], []]


def test_a_rollback_names_the_pull_that_it_waits_for():
    world, hosts = start()
    world.set_spec(on_terms("2"))
    run_until(world, lambda: phases(hosts)[1] == "Soaking")
    world.cut_off = {hosts[0].name}
    kernel.lose(world, hosts[1], "xe")
    assert run(world)["Stalled"] == "WrongModule" and tags(hosts) == ["2", "1", "1"]
    assert "cannot go on. On n0: Image" in world.operator.status()["conditions"][0]["message"]


def test_an_orphaned_policy_leaves_no_pull_behind():
    world, hosts = start()
    world.cut_off = {hosts[2].name}
    world.set_spec(on_terms("2"))
    assert run(world)["Stalled"] == "ImagePullFailed"
    world.delete_policy(cascade="orphan")
    run(world)
    assert not world.policies and not pull_pods(hosts[2])
