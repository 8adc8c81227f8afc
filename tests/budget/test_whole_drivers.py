"""What a driver has beside its modules: Driver operands, hooks, hostServices, and the ConfigMaps of templates."""

import json
import re

from api import kinds, labels
from controller.objects.manifests import manifest
from hack.lab.lab import NAMESPACE
from tests.fleet import image, run
from tests.whole_drivers import FPGA, hook, libraries, operand, plugin

BUSY = "target is busy"


def pods(fleet, node):
    """By the last part of their image."""
    found = (pod for pod in fleet.pods(node) if labels.OPERAND in pod["metadata"]["labels"])
    return {pod["spec"]["containers"][0]["image"].rpartition("/")[2]: pod for pod in found}


def uid(fleet, node, name):
    return pods(fleet, node)[name]["metadata"]["uid"]


def steps(node):
    return [re.sub(r"r\.example\.com/\w+:", "", line) for line in node.journal]


def test_a_driver_operand_gates_the_ready_label_and_the_plugin_and_restarts_only_behind_a_drain(fleet):
    (node,) = fleet.add()
    node.driver_operands_unready = True
    fleet.apply({}, operands=[libraries("v1-${KERNEL_FULL_VERSION}"), plugin()])
    fleet.wait(lambda: pods(fleet, node))
    fleet.settle()
    assert list(pods(fleet, node)) == [f"libraries:v1-{node.kernel}"] and node.image() and not fleet.is_ready(node)
    node.driver_operands_unready = False
    fleet.kubelet.touch(node.name)
    fleet.wait_ready()

    job = fleet.workload(node, resource=FPGA)
    fleet.edit(operands=[libraries("v2"), plugin()])
    fleet.wait_ready()
    assert sorted(pods(fleet, node)) == ["libraries:v2", "plugin:v1"] and not fleet.client.get(job)
    fleet.delete()
    fleet.wait_gone()
    fleet.assert_no_trace()


def test_a_vendors_container_is_the_driver_and_a_bad_one_stops_at_the_canary(daemon_set_fleet):
    fleet = daemon_set_fleet
    first, second = fleet.add(2)
    fleet.apply(operands=[libraries(), plugin()], upgradePolicy={"soak": "0s", "loadTimeout": "10s"})
    fleet.wait_ready()
    untouched = uid(fleet, second, "libraries:v1")
    assert fleet.is_ready(first) and fleet.is_ready(second)

    fleet.edit(operands=[libraries("crashes"), plugin()])
    assert fleet.wait_stalled()["reason"] == "DriverOperandFailed"
    fleet.wait(lambda: sorted(pods(fleet, first)) == ["libraries:v1", "plugin:v1"] and not fleet.taints(first))
    assert uid(fleet, second, "libraries:v1") == untouched and fleet.most_tainted == 1

    second.driver_operands_unready = True
    fleet.kubelet.touch(second.name)
    fleet.wait(lambda: not fleet.is_ready(second), "the ready label to follow the container")


def test_an_operand_restarts_only_for_its_own_change_and_pulls_before_the_taint(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1, operands=[libraries(), plugin(), operand("exporter")], resourceRegistration="dp")

    def others():
        return uid(fleet, node, "libraries:v1"), uid(fleet, node, "plugin:v1"), fleet.plugin_uids()

    before, job = others(), fleet.workload(node, resource=FPGA)
    fleet.edit(operands=[libraries(), plugin(), operand("exporter", "missing")])
    assert fleet.wait_stalled()["reason"] == "ImagePullFailed"
    assert fleet.most_tainted == 0 and "exporter:v1" in pods(fleet, node)

    fleet.edit(operands=[libraries(), plugin(), operand("exporter", "v2")])
    fleet.wait_ready()
    assert "exporter:v2" in pods(fleet, node) and others() == before and fleet.client.get(job)


def test_hooks_and_services_surround_a_swap_and_post_load_runs_in_each_boot(fleet):
    (node,) = fleet.start(1, {"postLoad": hook("up"), "preUnload": hook("down"), "hostServices": ["holder.service"]})
    assert steps(node) == ["load v1", "post-load up"]
    fleet.edit({"image": image("v2")})
    fleet.wait_in_service(node, "v2")
    swap = [step for step in steps(node)[2:] if "service" not in step]
    assert swap == ["pre-unload down", "unload v1", "load v2", "post-load up"]
    if fleet.loader == "KMM":
        assert steps(node).index("stop holder.service") < steps(node).index("unload v1") and not node.stopped_services

    node.failing_hooks.add("post-load")
    fleet.kubelet.reboot(node.name)
    assert BUSY in fleet.wait(lambda: fleet.problem("PostLoadFailed"))["message"]
    assert not fleet.is_ready(node)


def test_a_failed_pre_unload_gives_the_node_back_on_its_old_driver(fleet):
    first, second = fleet.start(2, {"preUnload": hook("down")})
    first.failing_hooks.add("pre-unload")
    fleet.edit({"image": image("v2")})
    stalled = fleet.wait_stalled()
    assert stalled["reason"] == "PreUnloadFailed" and BUSY in stalled["message"]
    fleet.wait_in_service(first, "v1")
    assert steps(first) == ["load v1", "pre-unload down"] and steps(second) == ["load v1"]

    first.failing_hooks.clear()
    fleet.retry()
    fleet.wait_images("v2", "v2")


def test_a_revision_with_no_hook_overrules_one_that_fails_and_says_so(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1, {"preUnload": hook("crashes")})
    fleet.edit({"image": image("v2"), "preUnload": None})
    fleet.wait_in_service(node, "v2")
    assert node.name in fleet.events("PreUnloadOverruled")[0]


def test_a_post_load_that_never_ends_is_rolled_back(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1)
    fleet.edit({"image": image("v2"), "postLoad": hook("hangs"), "upgradePolicy": {"loadTimeout": "5s"}})
    assert "postLoad did not end within 5s" in fleet.wait_stalled()["message"]
    fleet.wait_in_service(node, "v1")


def test_an_edit_to_a_config_map_goes_out_and_back_like_any_other(daemon_set_fleet):
    fleet = daemon_set_fleet
    path, volume = kinds.CONFIG_MAP.path(NAMESPACE, fleet.name), {"name": "c", "configMap": {"name": fleet.name}}
    (node,) = fleet.start(1, operands=[plugin()])

    def mounted():
        (source,) = (each["configMap"] for each in pods(fleet, node)["plugin:v1"]["spec"]["volumes"])
        return fleet.get(kinds.CONFIG_MAP, source["name"])["data"]

    fleet.edit(operands=[plugin(volumes=[volume])])
    assert fleet.name in fleet.wait_reason("Stalled", "ConfigMapMissing")["message"]
    policy = json.dumps(manifest(kinds.POLICY, fleet.name, spec=fleet.client.get(fleet.path)["spec"]))
    assert "ConfigMapMissing" in run(fleet, "plan", "-f", "-", stdin=policy).stdout
    fleet.create(manifest(kinds.CONFIG_MAP, fleet.name, NAMESPACE, data={"slices": "1"}))
    fleet.wait_ready()
    assert mounted() == {"slices": "1"}

    def wait_mounted(slices):
        fleet.wait(lambda: "plugin:v1" in pods(fleet, node) and mounted() == {"slices": slices})
        fleet.wait_ready()

    fleet.set_upgrade(paused=True)
    fleet.client.patch(path, {"data": {"slices": "2"}})
    assert mounted() == {"slices": "1"}, "a pod that restarts before its turn has what it was tried with"
    fleet.set_upgrade(paused=False)
    wait_mounted("2")
    assert run(fleet, "undo", fleet.name).returncode == 0
    wait_mounted("1")
    assert fleet.client.get(path)["data"] == {"slices": "1"} and steps(node) == ["load v1"]


def test_a_vendors_container_with_no_probe_is_warned_of(daemon_set_fleet):
    fleet, unproved = daemon_set_fleet, libraries()
    del unproved["template"]["spec"]["containers"][0]["readinessProbe"]
    fleet.add()
    fleet.apply(operands=[unproved])
    assert [each["reason"] for each in fleet.wait_ready()["warnings"]] == ["NoReadinessProbe"]


def test_a_driver_operand_that_matches_no_node_is_warned_of(daemon_set_fleet):
    fleet, elsewhere = daemon_set_fleet, libraries()
    elsewhere["template"]["spec"]["nodeSelector"] = {"switch": "typo"}
    fleet.start(1, operands=[elsewhere])
    found = (each for each in fleet.wait_ready()["warnings"] if each["reason"] == "OperandMatchesNothing")
    assert [each["subject"] for each in found] == ["libraries"]


def test_the_image_of_a_plugin_that_kmm_runs_is_pulled_before_the_taint(lab, fleets):
    fleet = fleets(lab, "KMM")
    fleet.start(1, resourceRegistration="dp", operandsManagedBy="KMM")
    before = fleet.plugin_uids()
    fleet.edit(dp={"plugin": "r.example.com/plugin:missing"})
    assert fleet.wait_stalled()["reason"] == "ImagePullFailed"
    assert fleet.most_tainted == 0 and fleet.plugin_uids() == before


def test_a_rollback_gives_xpu_manager_the_configuration_that_it_had(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.create(manifest(kinds.CONFIG_MAP, fleet.name, NAMESPACE, data={"config.yaml": "a: 1"}))
    monitored = {"resourceRegistration": "dp", "resourceMonitoring": True, "xpu": {"configMapOverride": fleet.name}}
    (node,) = fleet.start(1, **monitored)
    fleet.set_upgrade(paused=True)
    fleet.client.patch(fleet.cleanup[-1], {"data": {"config.yaml": "a: 2"}})
    fleet.edit({"upgradePolicy": {"paused": False}}, xpu={"image": "r.example.com/xpu:crashes"})
    assert fleet.wait_stalled()["reason"] == "OperandFailed"
    fleet.wait(lambda: not fleet.taints(node))
    (pod,) = fleet.pods(node, "xpu")
    (source,) = (each["configMap"] for each in pod["spec"]["volumes"] if "configMap" in each)
    assert fleet.get(kinds.CONFIG_MAP, source["name"])["data"] == {"config.yaml": "a: 1"}


def mounting(fleet, tag):
    return [plugin(tag, volumes=[{"name": "c", "configMap": {"name": fleet.name}}])]


def with_two_edits_at_once(fleet):
    """As one `kubectl apply` makes them, with a revision between the two."""
    fleet.create(manifest(kinds.CONFIG_MAP, fleet.name, NAMESPACE, data={"slices": "1"}))
    (node,), path = fleet.start(1, operands=mounting(fleet, "v1")), fleet.cleanup[-1]
    fleet.set_upgrade(paused=True)
    fleet.client.patch(path, {"data": {"slices": "2"}})
    fleet.wait(lambda: len(fleet.objects(kinds.REVISION)) == 2)
    fleet.edit({"upgradePolicy": {"paused": False}}, operands=mounting(fleet, "v2"))
    fleet.wait(lambda: "plugin:v2" in pods(fleet, node))
    fleet.wait_ready()
    return node, path


def test_undo_goes_back_over_both_halves_of_an_edit_at_once_and_names_who_else_follows(lab, fleets):
    fleet, other = fleets(lab, "DaemonSet"), fleets(lab, "DaemonSet")
    node, path = with_two_edits_at_once(fleet)
    other.apply(operands=mounting(fleet, "v1"))
    fleet.set_upgrade(windows=[{"schedule": "0 0 29 2 *", "duration": "1m"}])
    result = run(fleet, "undo", fleet.name, "--now")
    assert "revision 1 is back" in result.stdout and f"policy {other.name} also names" in result.stderr
    fleet.wait(lambda: "plugin:v1" in pods(fleet, node))
    assert fleet.client.get(path)["data"] == {"slices": "1"}


def test_the_command_that_undo_offers_for_starting_now_goes_to_the_same_revision(daemon_set_fleet):
    fleet = daemon_set_fleet
    node, _ = with_two_edits_at_once(fleet)
    fleet.set_upgrade(windows=[{"schedule": "0 0 29 2 *", "duration": "1m"}])
    offered = run(fleet, "undo", fleet.name).stderr.partition("to start now: kmod-operator ")[2].split()
    fleet.wait_reason("Reconciling", "AwaitingWindow")
    assert run(fleet, *offered).returncode == 0
    fleet.wait(lambda: "plugin:v1" in pods(fleet, node))
    assert "unreadable" not in run(fleet, "history", fleet.name).stderr


def test_plan_takes_the_config_maps_of_its_file(daemon_set_fleet):
    fleet = daemon_set_fleet
    config = manifest(kinds.CONFIG_MAP, fleet.name, NAMESPACE, data={"slices": "1"})
    fleet.create(config)
    (node,) = fleet.start(1, operands=mounting(fleet, "v1"))
    policy = manifest(kinds.POLICY, fleet.name, spec=fleet.client.get(fleet.path)["spec"])

    def plan(slices):
        return run(
            fleet, "plan", "-f", "-", stdin=json.dumps({"items": [config | {"data": {"slices": slices}}, policy]})
        )

    assert "No node would change." in plan("1").stdout
    assert f"Nodes that would restart their operands (1): {node.name}" in plan("2").stdout
