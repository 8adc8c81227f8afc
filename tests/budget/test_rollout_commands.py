"""Seeing and steering a rollout: nodes, history, undo, reload, the waves of plan, Events and metrics."""

import json
import re
import subprocess
import threading
from contextlib import contextmanager
from datetime import UTC, datetime

from api import kinds
from hack.lab.lab import COMMAND
from hack.lab.process import clean_environment
from tests.fleet import UBUNTU, data, image, metric, run

ZONE = "topology.kubernetes.io/zone"
NEXT_YEAR = f"{datetime.now(UTC).year + 1}-01-01T00:00:00Z"
CLOSED = [{"schedule": "0 0 1 1 *", "duration": "1m"}]


def story(fleet, node):
    selector = f"involvedObject.kind=Node,involvedObject.name={node.name}"
    events = list(fleet.client.items(kinds.EVENT.path("default"), fieldSelector=selector))
    assert all(node.name in event["message"] for event in events)
    return [event["reason"] for event in events]


def gauge(fleet, name, **labels):
    return metric(fleet.lab.operators[0], f"kmod_operator_{name}", policy=fleet.name, **labels)


@contextmanager
def watching(fleet, *arguments):
    command = [COMMAND, *arguments, "--watch", f"--kubeconfig={fleet.lab.kubeconfig}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=clean_environment()) as watcher:
        # So that a line which never comes fails the test, and does not hang it.
        deadline = threading.Timer(120, watcher.kill)
        deadline.start()
        try:
            yield watcher.stdout
        finally:
            deadline.cancel()
            watcher.kill()


def test_a_failed_change_is_told_listed_and_undone(fleet):
    canary, other = fleet.start(2)
    fleet.edit({"image": image("broken"), "parameters": ["a=1"]})
    cause = fleet.wait_stalled()["reason"]
    fleet.wait_images("v1", "v1")
    fleet.wait(lambda: story(fleet, canary)[-1] == "ChangeFinished", "the end of the story")
    assert story(fleet, canary)[-4:] == ["ChangeStarted", cause, "ChangeStarted", "ChangeFinished"]
    assert story(fleet, other) == []
    described = fleet.lab.kubectl("describe", "node", canary.name).stdout
    assert f"to roll back from {image('broken')} to {image('v1')}" in described
    assert all(canary.name in message for message in fleet.events(cause))
    assert gauge(fleet, "out_of_service_seconds_count") == 1 and gauge(fleet, "node_phases", phase="Serving") == 2

    good, failed = data(fleet, "history", fleet.name)["revisions"]
    assert (good["fate"], failed["fate"], failed["failure"]["reason"]) == ("Good", "Failed", cause)
    assert [change["field"] for change in failed["changes"]] == ["kernelModule.image", "kernelModule.parameters"]
    patch = run(fleet, "undo", fleet.name, "--dry-run").stdout
    assert json.loads(patch) == {"spec": {"kernelModule": {"image": image("v1"), "parameters": None}}}
    assert fleet.condition("Stalled") and run(fleet, "undo", fleet.name, "--to-revision=9").returncode == 2
    patched = fleet.lab.kubectl("patch", "clusterpolicy", fleet.name, "--type=merge", "--dry-run=server", "-p", patch)
    assert patched.returncode == 0, patched.stderr
    assert run(fleet, "undo", fleet.name).returncode == 0
    fleet.wait_ready()
    listed = run(fleet, "history", fleet.name).stdout
    assert re.search(rf"\n3 .* Good, in the spec +kernelModule.image: {image('broken')} -> {image('v1')}\n", listed)


def test_a_rollout_goes_as_planned_and_shows_what_it_waits_for(daemon_set_fleet):
    fleet = daemon_set_fleet
    busy, idle, held = fleet.add(3, UBUNTU, {ZONE: "a"})
    first, second = fleet.add(1, UBUNTU, {ZONE: "b", "canary": "yes"}) + fleet.add(1, UBUNTU, {ZONE: "b"})
    fleet.start(0)
    fleet.patch_node(held, {fleet.names.hold: "true"})
    job = fleet.workload(busy, pod_labels={"uses": "gpu", "job": fleet.name})
    fleet.workload(second), fleet.workload(idle, "web", resource=None, pod_labels={})
    terms = {
        "maxUnavailable": 1,
        "topologyKey": ZONE,
        "canary": {"nodeSelector": {"canary": "yes"}},
        "waitFor": {"podSelector": {"matchLabels": {"job": fleet.name}}},
        "windows": CLOSED,
    }

    def planned(**further):
        policy = fleet.client.get(fleet.path)
        policy["spec"]["kernelModule"] |= {"image": image("v2"), "upgradePolicy": terms | further}
        return data(fleet, "plan", "-f", "-", stdin=json.dumps(policy))

    plan = planned()
    assert [(wave["kind"], wave["zone"], *wave["nodes"]) for wave in plan["waves"]] == [
        ("Canary", "b", first.name),
        ("Batch", "b", second.name),
        ("Batch", "a", idle.name),
        ("Batch", "a", busy.name),
    ]
    assert [[each["node"] for each in plan[key]] for key in ("awaited", "evictions", "held", "reboots")] == [
        [busy.name],
        [second.name],
        [held.name],
        [],
    ]
    assert plan["starts"][0]["nextWindow"] == NEXT_YEAR
    rebooting = planned(strategy="Reboot")
    assert len(rebooting["reboots"]) == 4 and f"{idle.name}-web" in [each["pod"] for each in rebooting["evictions"]]

    fleet.edit({"image": image("v2"), "upgradePolicy": terms})
    fleet.wait_reason("Reconciling", "AwaitingWindow")
    (queued,) = data(fleet, "nodes", fleet.name, "-l", f"canary in (yes),{ZONE}")["nodes"]
    assert [queued[key] for key in ("node", "phase", "runningImage", "wantedImage")] == [
        first.name,
        "Queued",
        image("v1"),
        image("v2"),
    ]
    assert NEXT_YEAR in queued["why"]
    (explained,) = (each for each in data(fleet, "explain", first.name)["policies"] if each["policy"] == fleet.name)
    assert explained["runningImage"] == image("v1") and NEXT_YEAR in explained["phase"]["next"]

    with watching(fleet, "nodes", fleet.name) as rows, watching(fleet, "status", fleet.name) as screen:
        assert any("Time left: unknown, since no node has finished yet" in line for line in screen)
        fleet.set_upgrade(windows=None)
        assert any(re.match(rf"{busy.name} .* WaitingForJobs .*{busy.name}-job", row) for row in rows)
        assert any("since a node waits for its jobs" in line for line in screen)
    shown = [line.split() for line in run(fleet, "status", fleet.name).stdout.splitlines()]
    assert ["a", "1", "1", "0", "1"] in shown and ["b", "2", "0", "0", "0"] in shown
    assert [UBUNTU, "5/5", image("v2"), image("v2"), "(3)"] in shown and [image("v1"), "(2)"] in shown
    assert [{name} for wave in plan["waves"] for name in wave["nodes"]] == fleet.tainted_sets
    assert gauge(fleet, "node_phases", phase="WaitingForJobs") == 1
    assert (
        gauge(fleet, "drain_started_timestamp_seconds") == 0 == gauge(fleet, "out_of_service_started_timestamp_seconds")
    )
    problems = run(fleet, "nodes", fleet.name, "--problems")
    assert problems.returncode == 1 and [row.split()[0] for row in problems.stdout.splitlines()] == ["NODE", held.name]

    fleet.set_upgrade(soak="1h")
    fleet.client.delete(job, gracePeriodSeconds=0)
    fleet.wait_in_service(busy, "v2")
    assert data(fleet, "status", fleet.name)["policies"][0]["rollout"]["timeLeft"]["seconds"] == 3600
    assert story(fleet, busy)[-2:] == ["ChangeStarted", "WaitingForJobs"]
    fleet.patch_node(held, {fleet.names.hold: None})
    fleet.set_upgrade(soak="0s")


def test_reload_says_what_the_node_waits_for_and_refuses_where_there_is_no_driver(daemon_set_fleet):
    fleet = daemon_set_fleet
    node, other = fleet.start(2)
    fleet.set_upgrade(paused=True)
    fleet.wait_status()
    (bare,) = fleet.add(1, UBUNTU, {"pool": "none"})
    refused = run(fleet, "reload", bare.name)
    assert refused.returncode == 2 and "nothing to reload" in refused.stderr
    assert fleet.names.reload not in fleet.labels(bare)
    asked = run(fleet, "reload", node.name)
    assert asked.returncode == 0 and "paused" in asked.stdout and fleet.labels(node)[fleet.names.reload] == "true"
    fleet.set_upgrade(paused=False)
    fleet.wait(lambda: fleet.journals()[0] == ["load v1", "unload v1", "load v1"], "the reload")
    fleet.wait(lambda: story(fleet, node)[-1] == "ChangeFinished", "its Event")
    assert fleet.tainted_sets == [{node.name}] and fleet.names.reload not in fleet.labels(node)
    rows = {row["node"]: row for row in data(fleet, "nodes")["nodes"]}
    assert (rows[bare.name]["policy"], rows[other.name]["phase"]) == (None, "Serving")
    assert run(fleet, "nodes", "-l", "a b").returncode == 2


def test_an_operand_that_does_not_start_is_counted_and_its_node_named(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.add()
    fleet.apply(resourceRegistration="dp", dp={"plugin": "r.example.com/plugin:crashes"})
    assert all(node.name in message for message in fleet.events("OperandFailed"))
    fleet.wait(lambda: gauge(fleet, "nodes_awaiting_operands") == 1, "the metric")
    assert gauge(fleet, "operand_wait_started_timestamp_seconds") > 0
    fleet.settle()
    assert story(fleet, node) == ["OperandFailed"]
