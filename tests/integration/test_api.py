"""The CRD on a real API server, and what we write against other projects' CRDs."""

import copy

import pytest
import yaml

from api import crd, kinds
from api.v1alpha1.spec import Spec
from controller.objects.manifests import manifest
from controller.planning import offline
from controller.snapshot.policy import trim_policy
from controller.snapshot.snapshot import Settings
from hack.lab import crds
from hack.lab.lab import NAMESPACE
from hack.lab.tools import ROOT
from tests import policies


def verdict(lab, obj, path=None):
    return lab.try_request("POST", path or kinds.POLICY.path(), obj, dryRun="All", fieldValidation="Strict")


def test_the_server_accepts_what_the_models_accept_and_every_sample(shared_lab):
    samples = [d for file in (ROOT / "config/samples").glob("*.yaml") for d in yaml.safe_load_all(file.read_text())]
    specs = policies.ACCEPTED + [sample["spec"] for sample in samples if sample["kind"] == kinds.POLICY.name]
    for spec in specs:
        stored = shared_lab.client.request(
            "POST", kinds.POLICY.path(), manifest(kinds.POLICY, "x", spec=spec), query={"dryRun": "All"}
        )
        assert Spec.model_validate(stored["spec"]) == Spec.model_validate(spec)


def test_the_server_refuses_what_the_models_refuse_and_names_the_field(shared_lab):
    missed = [
        (field, spec)
        for field, spec in policies.REFUSED
        if field not in verdict(shared_lab, manifest(kinds.POLICY, "x", spec=spec))
    ]
    assert missed == []


def test_kubectl_explain_describes_a_field(shared_lab):
    assert "first match wins" in shared_lab.kubectl("explain", "clusterpolicy.spec.kernelModule.kernelMappings").stdout


def test_one_bad_stored_policy_stops_no_other_and_can_be_deleted(lab, fleets):
    bad, good = fleets(lab, "DaemonSet"), fleets(lab, "DaemonSet")
    bad.start(1)
    lax = copy.deepcopy(crd.definition())
    lax["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"] = {
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": True,
    }
    lab.install([lax])
    try:
        bad.wait(lambda: bad.edit({"image": "untagged"}) or True)
    finally:
        lab.install([crd.definition()])
    assert "spec.kernelModule.image" in bad.wait_reason("Stalled", "InvalidPolicy")["message"]
    good.start(1)
    assert bad.status()["kmmStatus"] == "Unknown" and bad.is_ready(bad.machines[0]) and bad.objects(kinds.DAEMON_SET)
    bad.delete()
    bad.wait_gone()
    bad.wait_images(None)
    bad.wait(lambda: verdict(lab, manifest(kinds.POLICY, "x", spec={"kernelModule": {}})))


@pytest.mark.parametrize("release", [False, True], ids=["head", "v2.6.0"])
def test_modules_pass_kmms_crd(shared_lab, release):
    (definition,) = (copy.deepcopy(c) for c in crds.kmm(release=release) if c["spec"]["names"]["plural"] == "modules")
    # Under another group, so that the lab's running KMM is not disturbed.
    group = definition["spec"]["group"] = f"{'release' if release else 'head'}.example.com"
    definition["metadata"] = {"name": f"modules.{group}"}
    shared_lab.install([definition])
    for mode in ("dp",) if release else ("dp", "dra"):
        spec = {
            "kernelModule": policies.EVERY_DRIVER_FIELD,
            "resourceRegistration": mode,
            "operandsManagedBy": "KMM",
            "pullSecret": {"name": "s"},
        }
        module = offline.render(
            trim_policy(manifest(kinds.POLICY, "p", spec=spec)), Settings(NAMESPACE, "a"), "KMM", []
        )[-1]
        assert (
            verdict(
                shared_lab,
                module | {"apiVersion": f"{group}/v1beta1"},
                f"/apis/{group}/v1beta1/namespaces/{NAMESPACE}/modules",
            )
            == ""
        )
