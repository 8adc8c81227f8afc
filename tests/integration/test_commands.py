"""The commands that read a live cluster."""

import json
import re
import signal
import subprocess
import threading

from api import kinds, labels
from api.reasons import CURES
from controller.objects.manifests import manifest
from hack.lab.lab import COMMAND, NAMESPACE
from hack.lab.process import clean_environment
from tests.fleet import FLATCAR, RHEL, UBUNTU, cli, data, image, run

MAPPINGS = [{"regexp": "el9", "containerImage": image("el9")}, {"regexp": "generic"}]


def test_status_and_explain(daemon_set_fleet):
    fleet = daemon_set_fleet
    (good,), _ = fleet.add(), fleet.add(7, FLATCAR)
    fleet.apply({"kernelMappings": [MAPPINGS[0] | {"containerImage": image("broken")}, MAPPINGS[1]]})
    fleet.wait_status(kmmStatus="1/8")
    config = f"--kubeconfig={fleet.lab.kubeconfig}"
    fine = cli("explain", good.name, config)
    assert fine.returncode == 0 and re.search(r"Serving since \S+: it has finished its soak", fine.stdout)

    (failing,) = fleet.add(1, RHEL)
    fleet.problem("UnknownSymbol"), fleet.wait_status(kmmStatus="1/9")
    shown = cli("status", fleet.name, config, "--context=lab")
    assert shown.returncode == 1 and "\x1b" not in shown.stdout
    assert [UBUNTU, "1/1", image("v1"), image("v1"), "(1)"] in [line.split() for line in shown.stdout.splitlines()]
    assert "and 2 more" in shown.stdout
    for reason in ("NoKernelMapping", "UnknownSymbol"):
        assert shown.stdout.count(f"Next: {CURES[reason]}") == 1

    logged = [json.loads(line) for line in fleet.lab.operators[0].log.read_text().splitlines() if good.name in line]
    assert [(line["from"], line["to"]) for line in logged if line["message"] == "transition" and line["reason"]] == [
        ("Unmanaged", "Loading"),
        ("Loading", "Verifying"),
        ("Verifying", "Soaking"),
        ("Soaking", "Serving"),
    ]
    explained = cli("explain", failing.name, config, "-o", "json")
    (policy,) = (p for p in json.loads(explained.stdout)["policies"] if p["policy"] == fleet.name)
    steps = {step["step"]: step["ok"] for step in policy["steps"]}
    assert steps == {"selected": True, "mapping": True, "image": True, "pod": True, "agent": False, "driver": False}
    assert (
        explained.returncode == 1
        and "drm_x" in policy["problems"][0]["message"]
        and "Ship" in policy["problems"][0]["next"]
    )
    missing = cli("explain", "nowhere", config)
    assert (missing.returncode, missing.stderr) == (2, "error: there is no node nowhere\n")


def test_status_watch_shows_a_rollouts_progress(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.workload(fleet.start(2)[1])
    fleet.protect_workloads()
    command = [
        COMMAND.with_name("kubectl-kmod"),
        "status",
        fleet.name,
        "--watch",
        f"--kubeconfig={fleet.lab.kubeconfig}",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=clean_environment()
    ) as watcher:
        # So that a line which never comes fails the test, and does not hang it.
        deadline = threading.Timer(90, watcher.kill)
        deadline.daemon = True
        deadline.start()
        assert watcher.stdout.readline() == f"{fleet.name}: Ready\n"
        fleet.edit({"image": image("v2")})
        assert any(f"[{'#' * 15}{'.' * 15}] 1/2 updated" in line for line in watcher.stdout)
        assert any("Time left: unknown, since a node's drain is blocked" in line for line in watcher.stdout)
        watcher.kill()


def test_plan_names_the_nodes_that_would_lose_their_plugin_and_evicts_nothing_for_that(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1, resourceRegistration="dp")
    fleet.workload(node)
    policy = fleet.client.get(fleet.path)
    del policy["spec"]["resourceRegistration"]
    planned = cli("plan", "-f", "-", f"--kubeconfig={fleet.lab.kubeconfig}", "-o", "json", stdin=json.dumps(policy))
    result = json.loads(planned.stdout)
    assert (result["nodes"], result["evictions"]) == (
        [{"policy": fleet.name, "node": node.name, "action": "replug"}],
        [],
    )


def test_plan_says_what_would_happen_and_writes_nothing(fleet):
    (changing,), _ = fleet.add(), fleet.add(1, RHEL)
    fleet.start(0, {"kernelMappings": MAPPINGS})
    fleet.workload(changing), fleet.workload(fleet.machines[1])
    reader = manifest(kinds.SERVICE_ACCOUNT, fleet.pool, "default")
    rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]
    subject = {"kind": "ServiceAccount", "name": fleet.pool, "namespace": "default"}
    bound = {
        "roleRef": {"apiGroup": kinds.ROLE.group, "kind": "ClusterRole", "name": fleet.pool},
        "subjects": [subject],
    }
    for obj in (
        reader,
        manifest(kinds.CLUSTER_ROLE, fleet.pool, rules=rules),
        manifest(kinds.CLUSTER_ROLE_BINDING, fleet.pool, **bound),
    ):
        fleet.create(obj)
    config = f"--kubeconfig={fleet.lab.write_kubeconfig('reader', fleet.lab.token('default', fleet.pool))}"
    edited = fleet.lab.kubectl("get", "clusterpolicy", fleet.name, "-o", "yaml").stdout.replace(
        image("v1"), image("v2")
    )

    planned = cli("plan", "-f", "-", config, "--kernel", FLATCAR, "-o", "json", stdin=edited)
    result = json.loads(planned.stdout)
    assert planned.returncode == 1
    assert {row["kernel"]: row["image"] for row in result["kernels"]} == {
        RHEL: image("el9"),
        UBUNTU: image("v2"),
        FLATCAR: None,
    }
    assert result["nodes"] == [{"policy": fleet.name, "node": changing.name, "action": "reload"}]
    assert [pod["pod"] for pod in result["evictions"]] == [f"{changing.name}-job"]
    text = cli("plan", "-f", "-", config, stdin=edited)
    assert text.returncode == 0
    assert (f'"{image("v1")}" -> "{image("v2")}"' if fleet.loader == "KMM" else "create DaemonSet") in text.stdout
    assert fleet.lab.writes(f":{fleet.pool}") == [] and labels.RETRY not in str(fleet.client.get(fleet.path))


def test_every_command_says_when_no_operator_is_running(idle_lab, fleets):
    operator, fleet = idle_lab.start_operator("--leader-elect", "--lease-seconds=3"), fleets(idle_lab, "DaemonSet")
    (node,) = fleet.start(1, resourceRegistration="dp")
    healthy = run(fleet, "history", fleet.name, "-o", "json")
    assert (healthy.stderr, json.loads(healthy.stdout)["operator"]["running"]) == ("", True)
    shown = run(fleet, "status", fleet.name)
    assert (shown.returncode, shown.stdout.splitlines()[0], shown.stderr) == (0, f"{fleet.name}: Ready", "")

    operator.child.kill()
    fleet.add()
    fleet.wait(lambda: data(fleet, "status", fleet.name)["operator"]["running"] is False, "the Lease to expire")
    shown = run(fleet, "status", fleet.name)
    assert shown.returncode == 1 and f"{fleet.name}: Stale (it was last Ready)\n  No operator has run" in shown.stdout
    for code, *command in (
        (1, "nodes", fleet.name, "--problems"),
        (1, "explain", node.name),
        (0, "history", fleet.name),
        (0, "plan", "-f", "-"),
        (0, "retry", fleet.name),
        (0, "reload", node.name),
    ):
        result = run(fleet, *command, stdin=json.dumps(fleet.client.get(fleet.path)))
        assert result.returncode == code and re.search("warning: .* No operator has run since", result.stderr), command

    # An operator that is shut down gives up its Lease, which shows at once.
    successor = idle_lab.start_operator("--leader-elect", "--lease-seconds=3")
    fleet.wait_status(kmmStatus="2/2"), fleet.wait_ready()
    assert data(fleet, "status", fleet.name)["operator"]["running"] is True
    successor.stop(signal.SIGTERM)
    (unseen,) = fleet.add()
    assert data(fleet, "status", fleet.name)["operator"]["running"] is False

    # With no Lease to go by, the nodes themselves show that the status is behind.
    fleet.client.delete(kinds.LEASE.path(NAMESPACE, labels.OPERATOR))
    shown = run(fleet, "status", fleet.name)
    assert shown.returncode == 1 and f"Node {unseen.name} has no driver" in shown.stdout
