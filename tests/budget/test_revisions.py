"""What is remembered of a driver: that it failed, and what to go back to."""

from api import kinds
from hack.lab.lab import NAMESPACE
from tests.fleet import image


def wait_rolled_back(fleet):
    fleet.wait_stalled()
    for node in fleet.machines:
        fleet.wait_in_service(node, "v1")


def test_a_failed_driver_stays_failed_until_it_changes_or_is_retried(fleet):
    canary, _ = fleet.start(2, resourceRegistration="dp")
    canary.cannot_load = {image("v2")}
    fleet.edit({"image": image("v2")})
    wait_rolled_back(fleet)
    journals = fleet.journals()
    canary.cannot_load = set()
    for driver, spec in (({}, {"logLevel": 3}), ({"imagePullPolicy": "Always", "upgradePolicy": {"soak": "1s"}}, {})):
        fleet.edit(driver, **spec)
        fleet.wait_stalled()
    fleet.settle()
    assert fleet.journals() == journals and fleet.condition("Stalled")
    fleet.retry()
    fleet.wait_ready()
    assert [machine.image() for machine in fleet.machines] == [image("v2")] * 2


def test_pausing_does_not_hold_up_a_rollback(fleet):
    first, _, odd = fleet.start(3)
    odd.cannot_load = {image("v2")}
    job, budget = fleet.workload(odd), fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(odd))
    fleet.workload(first)
    fleet.client.delete(job)
    fleet.wait(lambda: fleet.taints(first), "the rollback to reach the first node")
    fleet.set_upgrade(paused=True)
    fleet.wait_status()
    fleet.client.delete(budget)
    wait_rolled_back(fleet)
    assert fleet.journals()[:2] == [["load v1", "unload v1", "load v2", "unload v2", "load v1"]] * 2


def test_pausing_stops_the_evictions_on_a_node_that_is_draining(fleet):
    (node,) = fleet.start(1)
    job, budget = fleet.workload(node), fleet.protect_workloads()
    fleet.edit({"image": image("v2")})
    fleet.wait(lambda: fleet.taints(node))
    fleet.set_upgrade(paused=True)
    fleet.wait(lambda: not fleet.taints(node), "the node to be given back")
    fleet.client.delete(budget)
    fleet.settle()
    assert "deletionTimestamp" not in fleet.client.get(job)["metadata"] and fleet.journals() == [["load v1"]]
    fleet.set_upgrade(paused=False)
    fleet.wait_in_service(node, "v2")


def test_the_last_ten_revisions_are_kept(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(1)
    for number in range(2, 13):
        fleet.edit({"image": image(f"v{number}")})
        fleet.wait_ready()
    fleet.wait(lambda: len(fleet.objects(kinds.REVISION)) <= 10, "the oldest to go")
    assert sorted(revision["revision"] for revision in fleet.objects(kinds.REVISION)) == list(range(3, 13))


def test_a_rollback_finds_the_running_driver_though_its_revision_was_lost(fleet):
    fleet.start(2, {"parameters": ["a=1"]})
    before = [machine.loaded["xe"] for machine in fleet.machines]
    (operator,) = fleet.lab.operators
    operator.stop()
    for revision in fleet.objects(kinds.REVISION):
        fleet.client.delete(kinds.REVISION.path(NAMESPACE, revision["metadata"]["name"]))
    fleet.edit({"image": image("broken")})
    operator.start()
    fleet.wait(lambda: fleet.dropped, "a canary")
    wait_rolled_back(fleet)
    assert [machine.loaded["xe"] for machine in fleet.machines] == before
    assert (fleet.journals()[1], fleet.most_out) == (["load v1"], 1)
