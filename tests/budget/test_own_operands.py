"""spec.operands: another vendor's plugins, on a real API server with its DaemonSet controller and scheduler."""

import json
import re

import pytest
import yaml

from api import kinds, labels
from controller.objects.manifests import manifest
from hack.lab.lab import NAMESPACE
from hack.lab.tools import ROOT
from tests.fleet import LONG_SOAK, cli, image

FPGA, DRIVER = "example.com/fpga", "fpga.example.com"


def operand(tag="v1", name="plugin", offers=FPGA, **pod):
    """The simulated kubelet objects if a driver is unloaded under `uses: gpu`."""
    container = {
        "name": "main",
        "image": f"r.example.com/{name}:{tag}",
        "env": [{"name": "OFFERS", "value": offers}] if offers else [],
        "resources": {"requests": {"cpu": 0.5}},
    }
    template = {"metadata": {"labels": {"uses": "gpu"}}, "spec": {"containers": [container], **pod}}
    says = {} if not offers else {"resources": [offers]} if "/" in offers else {"draDriver": offers}
    return {"name": name, **says, "template": template}


def pods(fleet, node):
    return [pod for pod in fleet.pods(node) if pod["metadata"]["labels"].get(labels.COMPONENT) == "operand"]


def running(fleet):
    """For each node, as name:tag."""
    images = ([pod["spec"]["containers"][0]["image"] for pod in pods(fleet, node)] for node in fleet.machines)
    return [" ".join(sorted(each.rpartition("/")[2] for each in found)) for found in images]


def uids(fleet):
    return [[pod["metadata"]["uid"] for pod in pods(fleet, node)] for node in fleet.machines]


def command(fleet, *arguments, stdin=None):
    return cli(*arguments, "--kubeconfig", fleet.lab.kubeconfig, "--namespace", NAMESPACE, stdin=stdin)


def plan(fleet, **edits):
    spec = fleet.client.get(fleet.path)["spec"] | edits
    text = json.dumps(manifest(kinds.POLICY, fleet.name, spec=spec))
    return json.loads(command(fleet, "plan", "-f", "-", "-o", "json", stdin=text).stdout)


def claiming_workload(fleet, node):
    """The real scheduler allocates its claim."""
    selectors = [{"cel": {"expression": f'device.driver == "{DRIVER}"'}}]
    fleet.create(manifest(kinds.DEVICE_CLASS, node.name, spec={"selectors": selectors}))
    requests = [{"name": "one", "exactly": {"deviceClassName": node.name}}]
    fleet.create(manifest(kinds.CLAIM, node.name, "default", spec={"devices": {"requests": requests}}))
    placed = {"nodeName": None, "nodeSelector": {"kubernetes.io/hostname": node.name}}
    claims = [{"name": "one", "resourceClaimName": node.name}]
    return fleet.workload(node, resource=None, resourceClaims=claims, **placed)


def is_untouched(fleet, path):
    return "deletionTimestamp" not in fleet.client.request("GET", path)["metadata"]


def test_a_new_driver_drains_their_users_and_stops_them_first_beside_intels(fleet):
    theirs = {"name": "theirs", "resources": ["example.com/nic"]}
    operands = [operand(), operand(name="dra", offers=DRIVER), operand(name="exporter", offers=""), theirs]
    first, second = fleet.start(2, resourceRegistration="dp", operands=operands)
    status = fleet.status()
    assert status["operands"] == [{"name": name, "ready": 2, "desired": 2} for name in ("plugin", "dra", "exporter")]
    assert fleet.lab.kubectl("get", "clusterpolicy", fleet.name).stdout.split()[-1] == "6/6"
    assert status["devicePluginStatus"] == "2/2" and "plugin 2/2, dra 2/2" in command(fleet, "status").stdout
    jobs = [
        fleet.workload(first, resource=FPGA),
        fleet.workload(first, "nic", resource="example.com/nic"),
        claiming_workload(fleet, second),
    ]
    fleet.edit({"image": image("v2")})
    assert "warnings" not in fleet.wait_ready()
    fleet.wait_images("v2", "v2")
    assert not any(map(fleet.client.get, jobs)) and fleet.most_tainted == 1

    job = claiming_workload(fleet, first)
    fleet.delete(propagationPolicy="Foreground")
    fleet.wait_gone()
    assert not fleet.client.get(job)
    fleet.assert_no_trace()


def test_the_first_operand_goes_behind_a_canary_and_fewer_devices_roll_an_edit_back(fleet):
    fleet.start(2)
    fleet.set_upgrade(**LONG_SOAK)
    fleet.edit(operands=[operand()])
    fleet.wait(lambda: "soaking: 1" in fleet.condition("Reconciling").get("message", ""))
    assert running(fleet) == ["plugin:v1", ""]
    fleet.set_upgrade(soak="0s")
    fleet.wait_ready()
    before, job = uids(fleet), fleet.workload(fleet.machines[0], resource=FPGA)

    fleet.edit({"upgradePolicy": {"loadTimeout": "5s"}}, operands=[operand("fewer")])
    assert f"offers 999 of {FPGA}, and offered 1000" in fleet.wait_stalled()["message"]
    assert running(fleet) == ["plugin:v1"] * 2 and uids(fleet)[1] == before[1]
    assert is_untouched(fleet, job) and fleet.journals() == [["load v1"]] * 2

    assert "plugin:v1 -> r.example.com/plugin:fewer" in command(fleet, "history", fleet.name).stdout
    assert command(fleet, "undo", fleet.name).returncode == 0
    assert fleet.wait_ready() and fleet.client.get(fleet.path)["spec"]["operands"] == [operand()]


def test_with_no_driver_a_dra_plugin_is_renamed_under_its_claims_and_removed_only_after_them(lab, fleets):
    fleet = fleets(lab, name="n" * 57)
    first, _ = fleet.add(2)
    exporter, longest = operand(name="exporter", offers=""), "d" * 63
    fleet.apply(operands=[operand(offers=DRIVER), exporter])
    fleet.wait_ready()
    job = claiming_workload(fleet, first)
    assert plan(fleet)["objects"] == []

    fleet.edit(operands=[operand(name=longest, offers=DRIVER), exporter])
    fleet.wait_ready()
    assert running(fleet) == [f"{longest}:v1 exporter:v1"] * 2 and is_untouched(fleet, job)

    assert [each["node"] for each in plan(fleet, operands=[exporter])["evictions"]] == [first.name]
    fleet.edit(operands=[exporter])
    fleet.wait_ready()
    assert running(fleet) == ["exporter:v1"] * 2 and not fleet.client.get(job) and fleet.most_tainted == 1
    fleet.wait(lambda: len(fleet.objects(kinds.DAEMON_SET)) == 1)


def test_a_refused_template_is_reported_and_the_whole_edit_waits(fleet):
    fleet.start(1, operands=[operand()])
    before = uids(fleet)
    for words, fields in {
        "restartPolicy: Unsupported value": {"restartPolicy": "Never"},
        "hostNetwrk": {"hostNetwrk": True},
        "nodeSelector": {"nodeSelector": ["a"]},
        f'serviceaccount "{fleet.name}" not found': {"serviceAccountName": fleet.name},
    }.items():
        operands = [operand("v2", **fields)]
        fleet.edit({"image": image("v2")}, operands=operands)
        assert words in fleet.wait_reason("Stalled", "TemplateRefused")["message"]
    assert [each["reason"] for each in plan(fleet)["problems"]] == ["TemplateRefused"]
    fleet.settle()
    assert uids(fleet) == before and fleet.journals() == [["load v1"]] and fleet.most_tainted == 0

    fleet.create(manifest(kinds.SERVICE_ACCOUNT, fleet.name, NAMESPACE))
    fleet.wait_ready()
    assert running(fleet) == ["plugin:v2"] and fleet.machines[0].image() == image("v2")


def test_a_template_narrows_where_it_runs_and_cannot_widen_that(daemon_set_fleet, fleets):
    fleet = daemon_set_fleet
    (stranger,) = fleets(fleet.lab).add(node_labels={"slots": "8"})
    fleet.add(), fleet.add(node_labels={"slots": "4"})
    term = {"matchExpressions": [{"key": "slots", "operator": "Gt", "values": ["2"]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    escaping = operand(affinity=affinity, nodeName=stranger.name, nodeSelector={fleet.names.own_plugins: "mine"})
    escaping["template"]["metadata"]["labels"] |= {labels.COMPONENT: "loader", labels.POLICY: "other"}
    fleet.apply({}, operands=[escaping])
    assert fleet.wait_ready()["operands"] == [{"name": "plugin", "ready": 1, "desired": 1, "excluded": 1}]
    assert running(fleet) == ["", "plugin:v1"] and not fleet.pods(stranger)

    before = uids(fleet)
    fleet.edit(operands=[operand(nodeSelector={"slots": "typo"})])
    fleet.wait_reason("Stalled", "OperandMatchesNothing")
    fleet.settle()
    assert uids(fleet) == before

    fleet.edit(operands=[operand("crashes", affinity=affinity)])
    fleet.wait(lambda: fleet.wait_stalled()["reason"] == "OperandFailed")
    assert fleet.tainted_sets == [{fleet.machines[1].name}], "the canary is a node that runs it"


def test_plan_and_status_warn_of_pods_that_nothing_drains(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1, {"moduleName": "xe"})
    job = fleet.workload(node, resource=FPGA, pod_labels={})
    newer = fleet.client.get(fleet.path)["spec"]["kernelModule"] | {"image": image("v2")}
    assert [each["subject"] for each in plan(fleet, kernelModule=newer)["warnings"]] == [FPGA]
    assert plan(fleet, kernelModule=newer, operands=[{"name": "theirs", "resources": [FPGA]}])["warnings"] == []

    fleet.edit({"image": image("v2"), "upgradePolicy": LONG_SOAK})
    fleet.wait_in_service(node, "v2")
    (warning,) = fleet.status()["warnings"]
    assert f"default/{node.name}-job" in warning["message"] and fleet.events("UndrainedConsumers")
    fleet.set_upgrade(soak="0s")
    assert "warnings" not in fleet.wait_ready() and is_untouched(fleet, job)


@pytest.mark.parametrize("verb", [["apply"], ["apply", "--server-side"], ["create"]], ids=" ".join)
def test_status_warns_of_a_module_name_that_nobody_wrote(daemon_set_fleet, tmp_path, verb):
    fleet, file = daemon_set_fleet, tmp_path / "policy.json"

    def write(verb, **fields):
        spec = {"nodeSelector": {"pool": fleet.pool}, "kernelModule": {"image": image("v1"), **fields}}
        file.write_text(json.dumps(manifest(kinds.POLICY, fleet.name, spec=spec)))
        assert fleet.lab.kubectl(*verb, "-f", str(file)).returncode == 0
        return "DefaultModuleName" in cli("plan", "-f", file, "--kernel", "6.8.0").stdout

    assert write(verb)
    assert fleet.wait(lambda: fleet.status()["warnings"])[0]["reason"] == "DefaultModuleName"
    assert not write(["apply", *verb[1:]], moduleName="xe")
    fleet.wait(lambda: "warnings" not in fleet.status())


def test_another_kubelet_root_restarts_the_dra_plugin_node_by_node(lab, fleets):
    fleet = fleets(lab)
    first, second = fleet.add_with_slices(2)
    fleet.apply(resourceRegistration="dra")
    fleet.wait_ready()

    def registry(node):
        volumes = fleet.plugin(node)["spec"]["volumes"]
        return next(each["hostPath"]["path"] for each in volumes if each["name"] == "kubelet-registry")

    fleet.edit(kubeletRootDir="/var/lib/k0s/kubelet/", upgradePolicy=LONG_SOAK)
    fleet.wait(lambda: "soaking: 1" in fleet.condition("Reconciling").get("message", ""))
    assert registry(first) == "/var/lib/k0s/kubelet/plugins_registry"
    assert registry(second) == "/var/lib/kubelet/plugins_registry"
    fleet.set_upgrade(soak="0s")
    assert fleet.wait_ready() and registry(second) == registry(first)
    assert command(fleet, "undo", fleet.name).returncode == 0
    assert "kubeletRootDir" not in fleet.client.get(fleet.path)["spec"]


def test_the_example_in_the_docs_becomes_ready(daemon_set_fleet):
    fleet = daemon_set_fleet
    example = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/operands.md").read_text(), re.S)[0])["spec"]
    fleet.add(node_labels=example.pop("nodeSelector"))
    fleet.apply(**example)
    status = fleet.wait_ready()
    assert status["operands"] == [{"name": "plugin", "ready": 1, "desired": 1}] and "warnings" not in status
