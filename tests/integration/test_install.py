"""The four ways to install, with the real helm, kustomize and promtool."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from api import kinds, labels
from controller.install import bundle, manifests, monitoring
from controller.kube.client import path_of
from controller.objects.manifests import binding, manifest
from hack.lab import crds, tools
from hack.lab.lab import AGENT_IMAGE, NAMESPACE
from hack.lab.process import clean_environment
from hack.lab.tools import ROOT
from tests.fleet import cli

BUNDLE = ROOT / "config/olm/bundle"


def load(text):
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


def tool(name, *arguments):
    result = subprocess.run(
        [tools.programs(tools.PACKAGING) / name, *arguments], capture_output=True, text=True, env=clean_environment()
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def by_kind(objects):
    return {obj["kind"]: obj for obj in objects}


def by_name(text):
    return {(obj["kind"], obj["metadata"]["name"]): obj for obj in load(text)}


@pytest.fixture(scope="module")
def shipped():
    return by_kind(load(file.read_text())[0] for file in (BUNDLE / "manifests").iterdir())


def as_olm_installs(shipped):
    install, name = shipped["ClusterServiceVersion"]["spec"]["install"]["spec"], "from-bundle"
    ((deployment,), (rights,)) = install["deployments"], install["clusterPermissions"]
    account = rights["serviceAccountName"]
    plain = [
        obj | {"metadata": {"name": name, "namespace": NAMESPACE}}
        for kind, obj in shipped.items()
        if kind.startswith("Role")
    ]
    return [
        manifest(kinds.CLUSTER_ROLE, name, rules=rights["rules"]),
        manifest(kinds.CLUSTER_ROLE_BINDING, name, **binding(kinds.CLUSTER_ROLE, name, account, NAMESPACE)),
        *(obj | ({"roleRef": obj["roleRef"] | {"name": name}} if "roleRef" in obj else {}) for obj in plain),
        manifest(kinds.DEPLOYMENT, deployment["name"], NAMESPACE, spec=deployment["spec"]),
    ]


def test_every_method_grants_the_same_rights_and_runs_the_same_deployment(shipped):
    printed = by_name(cli("manifests", "--image", manifests.PLACEHOLDER_IMAGE).stdout)
    helm = by_name(tool("helm", "template", ROOT / "config/helm"))
    pod = helm["Deployment", labels.OPERATOR]["spec"]["template"]["spec"]
    assert (pod.pop("imagePullSecrets"), pod.pop("priorityClassName")) == ([], "")
    for kept in (manifests.namespace_object(NAMESPACE), *manifests.lasting_objects()):
        annotations = helm[kept["kind"], kept["metadata"]["name"]]["metadata"].pop("annotations")
        assert annotations.pop(labels.CONFIG_HASH) and annotations == {"helm.sh/resource-policy": "keep"}
    assert printed == helm == by_name(tool("kustomize", "build", ROOT / "config/default"))
    plain, olm = by_kind(printed.values()), by_kind(as_olm_installs(shipped))
    for kind, part in (("ClusterRole", "rules"), ("Role", "rules"), ("Deployment", "spec")):
        assert olm[kind][part] == plain[kind][part]
    assert olm["Deployment"]["metadata"]["name"] == plain["Deployment"]["metadata"]["name"]
    assert shipped["CustomResourceDefinition"] == plain["CustomResourceDefinition"]


def test_the_image_and_namespace_can_be_changed(tmp_path):
    (tmp_path / "base").symlink_to(ROOT / "config/default")
    images = [{"name": manifests.PLACEHOLDER_IMAGE.split(":")[0], "newName": "my/op", "newTag": "2"}]
    (tmp_path / "kustomization.yaml").write_text(
        json.dumps({"resources": ["base"], "namespace": "drv", "images": images})
    )
    tool("helm", "lint", ROOT / "config/helm")
    for text in (
        tool("kustomize", "build", tmp_path),
        tool("helm", "template", ROOT / "config/helm", "-n", "drv", "--set=image=my/op:2"),
    ):
        objects = by_kind(load(text))
        assert text.count("my/op:2") == 2 and "registry.example.com" not in text
        assert (
            objects["ClusterRoleBinding"]["subjects"][0]["namespace"]
            == objects["Deployment"]["metadata"]["namespace"]
            == "drv"
        )


def test_helm_fills_in_values_that_are_blank_or_from_the_first_chart(tmp_path):
    def installed(chart, *options):
        return load(tool("helm", "template", chart, *options))

    usual = installed(ROOT / "config/helm")
    (tmp_path / "blank.yaml").write_text("tolerations:\nenv:\nproxy:\nmirror:\npodLabels:\nserviceMonitor:\n")
    assert installed(ROOT / "config/helm", "-f", tmp_path / "blank.yaml") == usual
    cleared = by_kind(installed(ROOT / "config/helm", "--set=affinity=null"))
    assert not cleared["Deployment"]["spec"]["template"]["spec"]["affinity"]

    # As `helm upgrade --reuse-values` does.
    values = shutil.copytree(ROOT / "config/helm", tmp_path / "chart") / "values.yaml"
    (present,) = load(values.read_text())
    first = ("image", "namespace", "replicas", "imagePullSecrets", "resources")
    values.write_text(json.dumps({name: present[name] for name in first}))
    assert installed(values.parent) == usual


def test_helms_values_reach_the_pod_and_an_unknown_one_is_an_error(tmp_path):
    mine = {"name": "RELATED_IMAGE_BUILDAH", "value": "my/buildah:1"}
    values = {
        "image": {"registry": "r.example.com", "repository": "op", "tag": "2", "digest": "sha256:00"},
        "tolerations": [{"key": "infra", "operator": "Exists"}],
        "nodeSelector": {"infra": "true"},
        "priorityClassName": "",
        "podLabels": {"team": "a", "app.kubernetes.io/name": "other"},
        "podAnnotations": {"b": "c"},
        "env": [mine],
        "proxy": {"https": "http://proxy.example.com"},
        "logLevel": "debug",
        "dashboard": {"enabled": True},
        "serviceMonitor": {"enabled": True, "labels": {"release": "prom"}},
        "prometheusRule": {"enabled": True},
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    objects = by_kind(load(tool("helm", "template", ROOT / "config/helm", "-f", tmp_path / "values.json")))
    template = objects["Deployment"]["spec"]["template"]
    pod, (container,) = template["spec"], template["spec"]["containers"]
    assert template["metadata"] == {"labels": manifests.SELECTOR | {"team": "a"}, "annotations": {"b": "c"}}
    assert {labels.UPGRADING_TAINT, "infra"} <= {each["key"] for each in pod["tolerations"]}
    assert (pod["nodeSelector"]["infra"], pod["priorityClassName"]) == ("true", "")
    variables = {each["name"]: each.get("value") for each in container["env"]}
    assert container["image"] == variables["RELATED_IMAGE_AGENT"] == "r.example.com/op:2@sha256:00"
    assert mine in container["env"] and len(variables) == len(container["env"])
    assert (variables["HTTPS_PROXY"], variables["KMOD_LOG_LEVEL"]) == ("http://proxy.example.com", "debug")
    assert json.loads(objects["ConfigMap"]["data"]["kmod-operator.json"])["panels"]
    assert objects["ServiceMonitor"]["metadata"]["labels"] == {"release": "prom"}
    assert objects["PrometheusRule"]["spec"] == monitoring.rule_groups()
    assert variables["KMOD_INSTALLED_MONITORING"] == "ServiceMonitor PrometheusRule"
    for unknown in ("toleration=a", "proxy.ftp=a"):
        with pytest.raises(AssertionError, match=unknown.partition("=")[0].rpartition(".")[2]):
            tool("helm", "template", ROOT / "config/helm", f"--set={unknown}")


@pytest.mark.parametrize("image", ["op:2", "me/op:2", "localhost/op:2", "m.example.com:5000/a/op:2"])
def test_helm_and_the_manifests_command_mirror_alike(image):
    mirror = "m.example.com:5000/a"
    helm = tool("helm", "template", ROOT / "config/helm", f"--set=image={image},mirror={mirror}/")
    plain = cli("manifests", "--image", image, "--mirror", mirror).stdout
    (ours,), (theirs,) = (
        by_kind(load(t))["Deployment"]["spec"]["template"]["spec"]["containers"] for t in (plain, helm)
    )
    assert ours == theirs
    assert all(each.startswith(mirror) for each in (ours["image"], *(each["value"] for each in ours["env"][1:])))


@pytest.mark.parametrize(("image", "claim"), [("r.example.com/op:2", "false"), ("r.example.com/op@sha256:00", "true")])
def test_the_csv_says_disconnected_only_if_every_image_has_a_digest(image, claim):
    annotations = bundle.cluster_service_version(image, [])["metadata"]["annotations"]
    assert annotations["features.operators.openshift.io/disconnected"] == claim


def test_kubectl_takes_the_manifests_and_the_pod_is_restricted(shared_lab):
    applied = shared_lab.kubectl(
        "apply", "--server-side", "--dry-run=server", "-f", "-", stdin=cli("manifests", "--image", AGENT_IMAGE).stdout
    )
    assert applied.returncode == 0, applied.stderr
    strict = manifest(kinds.NAMESPACE, "restricted")
    strict["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
    shared_lab.install([strict, manifest(kinds.SERVICE_ACCOUNT, labels.OPERATOR, "restricted")])
    pod = manifest(kinds.POD, "operator", spec=manifests.deployment_spec("i:1")["template"]["spec"])
    assert shared_lab.try_request("POST", kinds.POD.path("restricted"), pod, dryRun="All") == ""


def test_the_operator_may_write_only_cluster_objects_with_its_own_names(shared_lab):
    lab, fields = shared_lab, {kinds.CLUSTER_ROLE_BINDING: binding(kinds.CLUSTER_ROLE, "view", "a", "default")}
    config = lab.write_kubeconfig("confined", lab.token(NAMESPACE, labels.OPERATOR))

    def refusal(*arguments, stdin=""):
        return lab.kubectl(f"--kubeconfig={config}", *arguments, "--dry-run=server", stdin=stdin).stderr

    for kind, own, why in (
        (kinds.CLUSTER_ROLE, "any-builder-scc-role", "may write only"),
        (kinds.CLUSTER_ROLE_BINDING, "any-gpu-dra", "may write only"),
        (kinds.DEVICE_CLASS, "gpu-vfio.intel.com", "cannot"),
    ):
        theirs, ours = (manifest(kind, name, **fields.get(kind, {})) for name in ("someone-elses", own))
        lab.install([theirs, ours])
        try:
            assert why in refusal("delete", kind.plural, "someone-elses")
            assert why in refusal("label", kind.plural, "someone-elses", "a=b")
            assert refusal("delete", kind.plural, own) == refusal("label", kind.plural, own, "a=b") == ""
        finally:
            lab.remove([theirs, ours])
    for kind, why in ((kinds.CLUSTER_ROLE, "may write only"), (kinds.DEVICE_CLASS, "cannot")):
        assert why in refusal("create", "-f-", stdin=json.dumps(manifest(kind, "new")))


def test_the_bundle_follows_olms_rules(shipped):
    files = list((BUNDLE / "manifests").iterdir())
    assert (
        all(len(load(file.read_text())) == 1 for file in files) and sum(file.stat().st_size for file in files) < 2**19
    )
    assert len([file for file in files if file.name.endswith(".clusterserviceversion.yaml")]) == 1
    assert shipped.keys() == {"ClusterServiceVersion", "CustomResourceDefinition", "Role", "RoleBinding", "Service"}
    assert "namespace" not in shipped["RoleBinding"]["subjects"][0]
    annotations = load((BUNDLE / "metadata/annotations.yaml").read_text())[0]["annotations"]
    assert dict(re.findall(r"LABEL (.*)=(.*)", (BUNDLE.parent / "bundle.Dockerfile").read_text())) == annotations
    assert [file.name for file in (BUNDLE / "metadata").iterdir()] == ["annotations.yaml"]

    metadata, spec = shipped["ClusterServiceVersion"]["metadata"], shipped["ClusterServiceVersion"]["spec"]
    assert re.fullmatch(r"kmod-operator\.v\d+\.\d+\.\d+", metadata["name"]) and re.fullmatch(
        r"\d+\.\d+\.\d+", spec["minKubeVersion"]
    )
    assert {"type": "AllNamespaces", "supported": True} in spec["installModes"]
    assert spec["customresourcedefinitions"].keys() == {"owned"} and "permissions" not in spec["install"]["spec"]
    assert not {"nativeAPIs", "webhookdefinitions", "apiservicedefinitions"} & spec.keys()
    assert {example["kind"] for example in json.loads(metadata["annotations"]["alm-examples"])} == {"ClusterPolicy"}
    assert all(isinstance(value, str) for value in metadata["annotations"].values()) and len(spec["icon"]) == 1
    (owned,) = spec["customresourcedefinitions"]["owned"]
    assert owned["name"] == shipped["CustomResourceDefinition"]["metadata"]["name"]
    assert "kmmStatus" in [d["path"] for d in owned["statusDescriptors"]] and "kernelModule.image" in [
        d["path"] for d in owned["specDescriptors"]
    ]
    related = [image["name"] for image in spec["relatedImages"]]
    assert related == ["agent", "device-plugin", "dra", "xpu-manager", "buildah"]
    rules = spec["install"]["spec"]["clusterPermissions"][0]["rules"]
    assert not any(
        {"*", "secrets", "daemonsets", "escalate", "bind"} & {*rule["resources"], *rule["verbs"]} for rule in rules
    )

    package, channel, entry = load((BUNDLE.parent / "catalog/kmod-operator/catalog.yaml").read_text())
    assert package["defaultChannel"] == channel["name"] == bundle.CHANNEL
    assert channel["entries"][0]["name"] == entry["name"] == metadata["name"]
    assert entry["properties"][0]["value"] == {"packageName": package["name"], "version": spec["version"]}


@pytest.mark.skipif(not crds.UPSTREAM, reason="needs UPSTREAM_CRDS")
def test_the_csv_passes_olms_crd(shared_lab, shipped):
    shared_lab.install(crds.upstream("operators.coreos.com_*"))
    path = f"/apis/operators.coreos.com/v1alpha1/namespaces/{NAMESPACE}/clusterserviceversions"
    assert (
        shared_lab.try_request("POST", path, shipped["ClusterServiceVersion"], dryRun="All", fieldValidation="Strict")
        == ""
    )


def test_the_main_job_runs_with_only_the_bundles_rights(idle_lab, fleets, shipped):
    usual = [obj for obj in manifests.operator_objects(NAMESPACE, "") if obj["kind"].endswith("RoleBinding")]
    from_bundle = as_olm_installs(shipped)[:-1]
    idle_lab.remove(usual)
    idle_lab.install(from_bundle)
    try:
        idle_lab.start_operator()
        for loader in ("DaemonSet", "KMM"):
            fleet = fleets(idle_lab, loader)
            fleet.workload(*fleet.start(1, resourceRegistration="dra"))
            fleet.delete()
            fleet.wait_gone()
            fleet.assert_no_trace()
    finally:
        idle_lab.install(usual)
        for obj in from_bundle:
            idle_lab.client.delete(path_of(obj))


def test_each_alert_has_its_entry():
    page = (ROOT / "docs/monitoring.md").read_text()
    assert re.findall(r"### (\w+)", page) == [alert.name for alert in monitoring.ALERTS]


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which conda-forge lacks")
def test_each_alert_fires_when_it_should(tmp_path):
    upcoming = 'kmod_operator_condition{policy="p",type="UpcomingKernelsReady",reason="%s"}'
    series = {
        "KmodPolicyStalled": ('kmod_operator_condition{policy="p",type="Stalled",reason="R"}', "1x60", "0x60"),
        "KmodNodesNotReady": ('kmod_operator_nodes{policy="p",state="not_ready"}', "2x60", "2x20 0x40"),
        "KmodDrainBlocked": ('kmod_operator_drain_started_timestamp_seconds{policy="p"}', "1x60", "0+60x60"),
        "KmodNodeOutOfService": (
            'kmod_operator_out_of_service_started_timestamp_seconds{policy="p"}',
            "-3600x60",
            "-1800+60x60",
        ),
        "KmodNodesFailed": ('kmod_operator_node_phases{policy="p",phase="Failed"}', "1x60", "0x40 1x20"),
        "KmodOperandNotStarting": (
            'kmod_operator_operand_wait_started_timestamp_seconds{policy="p"}',
            "1x60",
            "-120+60x60",
        ),
        "KmodRolledBack": ('kmod_operator_rollbacks_total{policy="p"}', "0x10 1x50", "1x60"),
        "KmodRolloutHalted": ('kmod_operator_rollout_halted{policy="p"}', "0x30 1x30", "1x30 0x30"),
        "KmodModuleInUse": (
            'kmod_operator_node_problems{policy="p",reason="ModuleInUse"}',
            " ".join(["1 1 1 stale _ _"] * 10),
            "_x33 1 1 stale",
        ),
        "KmodUpcomingKernelNotReady": (upcoming % "BuildFailed", "0x60", "0x30 stale"),
        "KmodGuardRefused": ("kmod_operator_guard_refusals_total", "0x10 1x50", "0x60"),
        "KmodReconcileErrors": ('kmod_operator_reconciles_total{result="error"}', "0+5x60", "3x60"),
        "KmodNoLeader": ("kmod_operator_leader", "0x60", "1x60"),
    }
    crashing = (
        'kmod_operator_node_problems{policy="p",reason="OperandFailed"}',
        " ".join(["1 1 1 stale"] * 15),
        "0x40 1 stale",
    )
    cases = [
        *((alert.name, *series[alert.name]) for alert in monitoring.ALERTS),
        ("KmodOperandNotStarting", *crashing),
        # A refusal that came before the pod's first scrape.
        ("KmodGuardRefused", "kmod_operator_guard_refusals_total", "_x20 1x40", "_x20 0x40"),
        # These never fire: the check is under way, or has passed.
        ("KmodUpcomingKernelNotReady", upcoming % "BuildPending", None, "0x60"),
        ("KmodUpcomingKernelNotReady", upcoming % "Checking", None, "0x60"),
        ("KmodUpcomingKernelNotReady", upcoming % "Ready", None, "1x60"),
    ]
    tests = []
    for alert, name, bad, good in cases:
        for values, expected in (*([(bad, [{"labels": "{}", "value": 1}])] if bad else []), (good, [])):
            check = {
                "expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing"}})',
                "eval_time": "50m",
                "exp_samples": expected,
            }
            tests.append(
                {"interval": "1m", "input_series": [{"series": name, "values": values}], "promql_expr_test": [check]}
            )
    (tmp_path / "tests.yaml").write_text(
        json.dumps({"rule_files": [str(ROOT / "config/monitoring/alerts.yaml")], "tests": tests})
    )
    assert "SUCCESS" in tool(shutil.which("promtool"), "test", "rules", tmp_path / "tests.yaml")


def test_the_wheel_holds_everything_that_the_commands_need(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    subprocess.run(["cp", "-r", "api", "controller", "pyproject.toml", "README.md", source], cwd=ROOT, check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source],
        check=True,
    )
    program = "import controller.cli.main as m; assert '/site/' in m.__file__; m.main()"
    command = [sys.executable, "-c", program, "render", "-f", ROOT / "config/samples/dra-out-of-tree.yaml"]
    rendered = subprocess.run(
        command, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}, capture_output=True, text=True
    )
    assert "kind: Module" in rendered.stdout, rendered.stderr
