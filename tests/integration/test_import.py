"""Imported plugins, against what KMM and the API server make of them."""

import json

import pytest

from api import kinds
from controller.objects.manifests import manifest
from hack.lab.lab import KMM_MANAGER, NAMESPACE
from tests.fleet import cli

CONTAINER = {
    "image": "registry.example.com/plugin:1",
    "imagePullPolicy": "Always",
    "command": ["plugin"],
    "args": ["-v"],
    "env": [{"name": "MODE", "value": "all"}],
    "resources": {"limits": {"cpu": "20m"}},
    "volumeMounts": [{"name": "sys", "mountPath": "/sys"}],
}
PLUGIN = {
    "container": CONTAINER,
    "initContainer": CONTAINER,
    "serviceAccountName": "default",
    "automountServiceAccountToken": False,
    "volumes": [{"name": "sys", "hostPath": {"path": "/sys"}}],
}
SECTIONS = {"devicePlugin": PLUGIN, "dra": PLUGIN | {"driverName": "acme.example.com"}}


def module_and_policy(fleet, section):
    spec = {"selector": {"pool": fleet.pool}, section: SECTIONS[section]}
    module = manifest(kinds.MODULE, fleet.name, NAMESPACE, spec=spec)
    result = cli("import", "-f", "-", "-o", "json", stdin=json.dumps(module))
    assert result.returncode == 0, result.stderr
    return module, json.loads(result.stdout)


@pytest.mark.skipif(not KMM_MANAGER, reason="needs KMM_MANAGER")
@pytest.mark.parametrize("section", SECTIONS)
def test_an_imported_plugin_has_the_pod_that_kmm_gives_it(lab, fleets, section):
    fleet = fleets(lab)
    module, policy = module_and_policy(fleet, section)
    fleet.create(module)
    path, selector = kinds.DAEMON_SET.path(NAMESPACE), f"kmm.node.kubernetes.io/module.name={fleet.name}"
    (kmms,) = fleet.wait(lambda: list(lab.client.items(path, labelSelector=selector)), "KMM's DaemonSet")

    # The API server fills in the same defaults for both.
    template = policy["spec"]["operands"][0]["template"] | {"metadata": kmms["spec"]["template"]["metadata"]}
    trial = manifest(kinds.DAEMON_SET, "imported", NAMESPACE, spec=kmms["spec"] | {"template": template})
    ours = lab.client.request("POST", path, trial, query={"dryRun": "All", "fieldValidation": "Strict"})
    pod = ours["spec"]["template"]["spec"] | {"nodeSelector": policy["spec"]["nodeSelector"]}
    assert pod == kmms["spec"]["template"]["spec"]


@pytest.mark.parametrize("section", SECTIONS)
def test_an_imported_plugin_runs(lab, fleets, section):
    fleet = fleets(lab)
    (node,) = fleet.add()
    _, policy = module_and_policy(fleet, section)
    fleet.apply(**policy["spec"])
    fleet.wait_ready()
    (pod,) = fleet.pods(node)
    assert (pod["spec"]["containers"][0]["image"], pod["status"]["phase"]) == (CONTAINER["image"], "Running")


def test_a_daemon_set_as_the_api_server_prints_it_runs_as_an_operand(lab, fleets):
    fleet = fleets(lab)
    (node,) = fleet.add()
    container = {"name": "c", "image": CONTAINER["image"]}
    template = {
        "metadata": {"labels": {"a": "b"}},
        "spec": {"nodeSelector": {"pool": fleet.pool}, "containers": [container]},
    }
    given = manifest(
        kinds.DAEMON_SET, "acme", "default", spec={"selector": {"matchLabels": {"a": "b"}}, "template": template}
    )
    printed = lab.client.request("POST", kinds.DAEMON_SET.path("default"), given, query={"dryRun": "All"})
    fleet.apply(**json.loads(cli("import", "-f", "-", "-o", "json", stdin=json.dumps(printed)).stdout)["spec"])
    assert fleet.wait_ready()["operandsStatus"] == "1/1"
    (pod,) = fleet.pods(node)
    assert (pod["spec"]["containers"][0]["image"], pod["metadata"]["labels"]["a"]) == (container["image"], "b")
