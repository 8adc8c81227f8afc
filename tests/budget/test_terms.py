"""Rollouts on the admin's terms: windows, zones, canaries, jobs, checks, reboots, and single nodes."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

from api import labels
from controller.snapshot.clock import format_time
from tests.fleet import LONG_SOAK, image, metric, run

ONE_AT_A_TIME = {"maxUnavailable": 1}


def upgrade(fleet, tag="v2", **policy):
    fleet.edit({"image": image(tag), "upgradePolicy": policy})


def order_taken(fleet):
    return list(dict.fromkeys(name for tainted in fleet.tainted_sets for name in sorted(tainted)))


def fewest_reads_in_a_pass(fleet, node):
    """Polling would read in every pass. A watch that lists again reads in one."""
    (operator,) = fleet.lab.operators

    def provoke_a_pass(number):
        passes = metric(operator, "kmod_operator_reconciles_total")
        fleet.patch_node(node, {"poke": str(number)})
        fleet.wait(lambda: metric(operator, "kmod_operator_reconciles_total") > passes)
        return metric(operator, "kmod_operator_api_requests_total", method="GET")

    reads = [provoke_a_pass(number) for number in range(6)]
    return min(later - earlier for earlier, later in pairwise(reads))


def test_a_change_waits_for_its_window_and_a_new_or_rebooted_node_does_not(fleet):
    opens = (datetime.now(UTC) + timedelta(hours=5)).replace(second=0, microsecond=0)
    rebooted, _ = fleet.start(2)
    upgrade(fleet, windows=[{"schedule": f"{opens.minute} {opens.hour} * * *", "duration": "1h"}])
    assert format_time(opens.timestamp()) in fleet.wait_reason("Reconciling", "AwaitingWindow")["message"]
    assert fleet.status()["nextWindow"] == format_time(opens.timestamp())
    (joined,) = fleet.add()
    fleet.kubelet.reboot(rebooted.name)
    fleet.wait(lambda: fleet.is_ready(joined) and rebooted.image() and fleet.is_ready(rebooted))
    fleet.settle()
    assert fleet.most_tainted == 0 and rebooted.image() == image("v1")

    fleet.set_upgrade(windows=[{"schedule": "* * * * *", "duration": "1h", "timeZone": "Mars/Olympus"}])
    assert "Mars/Olympus" in fleet.wait_reason("Stalled", "BadWindow")["message"]
    fleet.set_upgrade(windows=[{"schedule": "* * * * *", "duration": "1h"}])
    fleet.wait_ready()
    fleet.wait_images("v2", "v2", "v2")


def test_one_zone_goes_at_a_time(fleet):
    zones = {fleet.add(node_labels={"zone": zone})[0].name: zone for zone in "babab"}
    fleet.apply({})
    fleet.wait_ready()
    upgrade(fleet, topologyKey="zone", maxUnavailable="100%")
    fleet.wait_ready()
    assert [zones[name] for name in order_taken(fleet)] == list("aabbb")
    assert all(len({zones[name] for name in tainted}) == 1 for tainted in fleet.tainted_sets)
    assert fleet.most_tainted > 1


def test_the_canary_nodes_go_first_and_soak_longer(fleet):
    fleet.add(2)
    chosen = fleet.add(2, node_labels={"lab": "true"})
    fleet.apply({})
    fleet.wait_ready()
    upgrade(fleet, maxUnavailable="100%", canary={"nodeSelector": {"lab": "true"}, **LONG_SOAK})
    fleet.wait_in_service(chosen[0], "v2")
    fleet.settle()
    fleet.wait_images("v1", "v1", "v2", "v1")
    fleet.set_upgrade(canary={"soak": "0s"})
    fleet.wait_ready()
    assert fleet.tainted_sets[:2] == [{node.name} for node in chosen]


def test_idle_nodes_go_first_and_past_a_canary_whose_drain_is_blocked(fleet):
    protected, later_idle, last = fleet.start(3)
    fleet.workload(protected), fleet.protect_workloads()
    job = fleet.workload(later_idle)
    upgrade(fleet, **ONE_AT_A_TIME)
    fleet.wait(lambda: protected.name in order_taken(fleet))
    assert order_taken(fleet) == [last.name, protected.name]

    fleet.client.delete(job, gracePeriodSeconds=0)
    upgrade(fleet, "v3", maxUnavailable=2)
    fleet.wait_images("v1", "v3", "v3")


def test_jobs_are_waited_for_on_a_tainted_node_with_no_polling(fleet):
    ends, outstays = fleet.start(2)
    jobs = [fleet.workload(node, pod_labels={"uses": "gpu", "train": "yes"}) for node in (ends, outstays)]
    other = fleet.workload(ends, "other")
    upgrade(fleet, waitFor={"podSelector": {"matchLabels": {"train": "yes"}}}, **ONE_AT_A_TIME)
    assert f"{ends.name}-job" in fleet.wait_reason("Reconciling", "AwaitingJobs")["message"]
    fleet.settle()
    assert (fleet.taints(ends), fleet.taints(outstays)) == ([labels.UPGRADING_TAINT], [])
    assert all("deletionTimestamp" not in fleet.client.get(path)["metadata"] for path in (*jobs, other))
    assert not fleet.condition("Stalled")
    assert fewest_reads_in_a_pass(fleet, outstays) == 0

    fleet.client.patch(jobs[0] + "/status", {"status": {"phase": "Succeeded"}})
    fleet.client.delete(jobs[0], gracePeriodSeconds=0)
    fleet.wait(lambda: fleet.taints(outstays))
    assert ends.image() == image("v2") and fleet.client.get(jobs[1])
    fleet.set_upgrade(waitFor={"timeout": "1s"})
    fleet.wait_ready()
    assert not fleet.client.get(jobs[1])


def test_the_admins_pod_judges_each_node_before_it_is_given_back(fleet):
    canary, second = fleet.start(2, resourceRegistration="dp")
    verify = {"image": "r.example.com/test:1", "command": ["matmul"], "resources": {"limits": {"gpu.intel.com/xe": 1}}}
    upgrade(fleet, "miscounts", verify=verify)
    stalled = fleet.wait_stalled()
    assert stalled["reason"] == "VerifyFailed" and "matmul gave 41" in stalled["message"]
    fleet.wait_in_service(canary, "v1")
    assert fleet.journals()[1] == ["load v1"]

    upgrade(fleet, verify={"image": "r.example.com/test:hangs"})
    (pod,) = fleet.wait(lambda: fleet.pods(second, "verify"))
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"gpu.intel.com/xe": "1"}
    assert fleet.taints(second) == [labels.UPGRADING_TAINT]
    fleet.set_upgrade(verify={"timeout": "1s"})
    assert "did not end within 1s" in fleet.wait_stalled()["message"]
    fleet.wait_images("v1", "v1")

    fleet.set_upgrade(verify={"image": "r.example.com/test:1", "timeout": "5m"})
    fleet.wait_ready()
    fleet.wait_images("v2", "v2")
    fleet.wait(lambda: not any(fleet.pods(node, "verify") for node in fleet.machines), "the pods to go")


def test_a_reboot_drains_the_whole_node_and_unloads_nothing(fleet):
    nodes = fleet.start(2, resourceRegistration="dp")
    bystander = fleet.workload(nodes[1], resource="", pod_labels={})
    upgrade(fleet, strategy="Reboot", **ONE_AT_A_TIME)
    fleet.wait_ready()
    assert fleet.journals() == [["load v1", "reboot", "load v2"]] * 2
    assert fleet.most_out == 1 and not fleet.client.get(bystander)


def test_on_next_boot_only_one_node_tries_an_unproven_driver(fleet):
    first, second, third = fleet.start(3)
    upgrade(fleet, strategy="OnNextBoot", **LONG_SOAK)
    fleet.wait_reason("Reconciling", "AwaitingReboot")
    fleet.settle()
    assert fleet.journals() == [["load v1"]] * 3 and fleet.dropped == []

    fleet.kubelet.reboot(first.name)
    fleet.wait_in_service(first, "v2")
    fleet.kubelet.reboot(second.name)
    fleet.wait(lambda: second.boot in fleet.node(second)["metadata"]["annotations"][fleet.names.state])
    fleet.wait_in_service(second, "v1")
    fleet.set_upgrade(soak="0s")
    fleet.wait_reason("Reconciling", "AwaitingReboot")
    fleet.kubelet.reboot(second.name), fleet.kubelet.reboot(third.name)
    fleet.wait_ready()
    fleet.wait_images("v2", "v2", "v2")
    # KMM loads the old driver again by itself, so there it is replaced just after the boot.
    assert fleet.loader == "KMM" or fleet.journals()[2] == ["load v1", "reboot", "load v2"]


def test_a_held_node_keeps_its_driver_and_gives_up_its_place(fleet):
    _, blocked, _ = fleet.start(3)
    fleet.workload(blocked), fleet.protect_workloads()
    upgrade(fleet, **ONE_AT_A_TIME)
    fleet.wait(lambda: fleet.taints(blocked))
    fleet.patch_node(blocked, {fleet.names.hold: "true"})
    assert fleet.problem("Held")["nodes"] == [blocked.name]
    upgrade(fleet, "v3")
    fleet.wait_images("v3", "v1", "v3")
    fleet.kubelet.reboot(blocked.name)
    fleet.wait_in_service(blocked, "v1")

    fleet.client.delete(fleet.cleanup[-1])
    fleet.patch_node(blocked, {fleet.names.hold: None})
    fleet.wait_images("v3", "v3", "v3")


def test_one_node_is_reloaded_through_a_drain(fleet):
    node, _ = fleet.start(2)
    job = fleet.workload(node)
    fleet.patch_node(node, {fleet.names.reload: "true"})
    fleet.wait(lambda: fleet.names.reload not in fleet.labels(node))
    fleet.wait_ready()
    assert fleet.journals() == [["load v1", "unload v1", "load v1"], ["load v1"]]
    assert fleet.tainted_sets == [{node.name}] and not fleet.client.get(job)


def test_the_admins_pod_has_its_arguments_environment_and_runtime_class_and_a_missing_class_is_named(fleet):
    (node,) = fleet.start(1)
    given = {"args": ["--size", "4"], "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}
    upgrade(fleet, verify={"image": "r.example.com/test:hangs", "runtimeClassName": fleet.name, **given})
    fleet.wait(lambda: f'RuntimeClass "{fleet.name}" not found' in " ".join(fleet.status().get("errors", ())))
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": fleet.name}}
    fleet.create(runtime | {"handler": "nvidia"}, "/apis/node.k8s.io/v1/runtimeclasses")
    (pod,) = fleet.wait(lambda: fleet.pods(node, "verify"))
    assert pod["spec"]["runtimeClassName"] == fleet.name and given.items() <= pod["spec"]["containers"][0].items()


def test_an_undo_says_when_it_will_start_and_with_now_it_waits_for_no_window_but_a_reload_or_an_edit_does(fleet):
    opens = (datetime.now(UTC) + timedelta(hours=5)).replace(second=0, microsecond=0)
    first, _ = fleet.start(2)
    upgrade(fleet)
    fleet.wait_ready()
    fleet.set_upgrade(windows=[{"schedule": f"{opens.minute} {opens.hour} * * *", "duration": "1h"}])
    said = run(fleet, "undo", fleet.name).stderr
    assert format_time(opens.timestamp()) in said and "--to-revision 3 --now" in said
    fleet.wait_reason("Reconciling", "AwaitingWindow")
    assert "add --to-revision 3 to hurry" in run(fleet, "undo", fleet.name, "--now").stderr
    assert run(fleet, "undo", fleet.name, "--to-revision", "3", "--now").returncode == 0
    fleet.wait_images("v1", "v1")
    fleet.wait_ready()

    assert "window" not in run(fleet, "undo", fleet.name, "--now").stderr
    fleet.wait_images("v2", "v2")
    fleet.wait_ready()
    before = len(fleet.tainted_sets)
    assert "It waits for the next window" in run(fleet, "reload", first.name).stdout
    fleet.wait_reason("Reconciling", "AwaitingWindow")
    upgrade(fleet, "v1")
    fleet.wait_reason("Reconciling", "AwaitingWindow")
    fleet.settle()
    assert len(fleet.tainted_sets) == before
