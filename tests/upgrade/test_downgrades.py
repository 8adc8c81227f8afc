"""Going back to a release, and installing again, with the real helm, kubectl and kustomize on a real API server."""

import json
import shutil
import subprocess

import pytest

from api import SERIES, crd, kinds, labels
from controller.install import downgrades, manifests
from controller.kube.client import path_of
from controller.objects.manifests import manifest
from hack.lab import tools
from hack.lab.control_plane import ControlPlane
from hack.lab.lab import NAMESPACE
from hack.lab.process import clean_environment, wait_for
from hack.lab.released import CHECKOUT, COMMITS, FORMAT_1, FORMAT_2
from tests.fleet import cli

IMAGE = "r.example.com/kmod-operator:1"
CHART = CHECKOUT / "config/helm"
REFUSAL = f"from a release before kmod-operator {SERIES}, which is installed"
INSTALLED = manifests.everything(NAMESPACE, IMAGE)[1:]
# 0.1.0 would drop all but the image, and 0.2.0 the hook.
SPEC = {
    "kernelModule": {"image": "r.example.com/xe:1", "postLoad": {"command": ["true"]}},
    "operands": [{"name": "plugin", "resources": ["example.com/fpga"]}],
    "dependsOn": ["base"],
}
POLICY = manifest(kinds.POLICY, "gpu", spec=SPEC)


class Cluster(ControlPlane):
    def helm(self, *arguments, packages):
        command = [tools.programs(packages) / "helm", f"--kubeconfig={self.kubeconfig}", *arguments]
        environment = clean_environment() | {"HOME": str(self.folder)}
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    def contents(self):
        """All that an install has set, and the policy."""
        found = {path_of(obj): self.client.request("GET", path_of(obj)) for obj in (*INSTALLED, POLICY)}
        for obj in found.values():
            obj.pop("status", None)
            obj["metadata"] = {key: obj["metadata"].get(key) for key in ("uid", "labels", "annotations")}
        return found

    def is_guarded(self):
        """The API server takes a moment to notice an admission policy, and its CRD."""
        role = manifest(kinds.ROLE, labels.OPERATOR, "kube-public", rules=[])
        role["metadata"]["labels"] = manifests.SELECTOR
        return self.try_request("POST", kinds.ROLE.path("kube-public"), role, dryRun="All")

    def add_policy(self):
        wait_for(lambda: REFUSAL in self.is_guarded(), "the admission policy")
        wait_for(lambda: self.client.request("POST", kinds.POLICY.path(), POLICY, query={"fieldValidation": "Strict"}))

    def remove(self, objects):
        for obj in objects:
            self.client.delete(path_of(obj))
        wait_for(lambda: not any(self.client.get(path_of(obj)) for obj in objects), "objects to go")
        wait_for(lambda: not self.is_guarded(), "the API server to notice")


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start_api()
        cluster.client.apply(manifests.namespace_object(NAMESPACE), "lab")
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def cluster(api_server):
    yield api_server
    api_server.remove(INSTALLED)
    succeeds(api_server.kubectl("delete", "secrets", "--all-namespaces", "--selector=owner=helm"))


@pytest.fixture
def helm(request, cluster):
    packages = getattr(request, "param", tools.PACKAGING)
    return lambda *arguments, namespace=NAMESPACE: cluster.helm(*arguments, "-n", namespace, packages=packages)


def succeeds(result):
    assert result.returncode == 0, result.stderr


def is_refused(result):
    assert result.returncode and REFUSAL in result.stderr and "Going back" in result.stderr, result.stderr


@pytest.mark.parametrize(("helm", "commit"), [(tools.PACKAGING, FORMAT_1), (tools.HELM_3, FORMAT_2)], indirect=["helm"])
def test_helm_changes_nothing_on_the_way_back_and_can_go_on_afterwards(cluster, helm, release):
    old = release.folder / "config/helm"
    succeeds(helm("install", "kmod", old))
    succeeds(helm("upgrade", "kmod", CHART))
    cluster.add_policy()
    before = cluster.contents()
    # The second is compared with the failed first, which lacks all that is new.
    back = ("rollback", "kmod", "1")
    force = ("--force",) if helm("version", "--short").stdout.startswith("v3") else ("--force", "--server-side=false")
    for attempt in (back, back, (*back, *force), ("upgrade", "kmod", old)):
        is_refused(helm(*attempt))
        assert cluster.contents() == before
    succeeds(helm("upgrade", "kmod", CHART, "--set=replicas=3"))
    assert cluster.client.get(path_of(INSTALLED[-1]))["spec"]["replicas"] == 3
    succeeds(helm("upgrade", "kmod", CHART, "--set=replicas=1"))
    succeeds(helm("rollback", "kmod"))
    assert cluster.client.get(path_of(INSTALLED[-1]))["spec"]["replicas"] == 3


@pytest.mark.parametrize(
    ("method", "commit", "first"), [("manifests", FORMAT_1, ("--server-side",)), ("kustomize", FORMAT_2, ())]
)
def test_kubectl_changes_nothing_on_the_way_back(cluster, release, method, first):
    if method == "manifests":
        old, new = (run("manifests", "--image", IMAGE).stdout for run in (release.cli, cli))
    else:
        kustomize = tools.programs(tools.PACKAGING) / "kustomize"
        old, new = (
            subprocess.check_output([kustomize, "build", source / "config/default"], text=True)
            for source in (release.folder, CHECKOUT)
        )
    for text in (old, new):
        succeeds(cluster.kubectl("apply", *first, "-f-", stdin=text))
    cluster.add_policy()
    before = cluster.contents()
    for options in (
        first,
        ("--server-side", "--force-conflicts", "--field-manager=another"),
        ("--force",),
        ("--prune", "--selector=app.kubernetes.io/name=kmod-operator"),
    ):
        is_refused(cluster.kubectl("apply", *options, "-f-", stdin=old))
        after = cluster.contents()
        for obj in (*before.values(), *after.values()):
            # A client-side apply notes itself on the objects that are the same in both releases.
            annotations = obj["metadata"]["annotations"] or {}
            obj["metadata"]["annotations"] = {key: annotations[key] for key in annotations if "last-applied" not in key}
        assert after == before

    deployment = ("-n", NAMESPACE, f"deployment/{labels.OPERATOR}")
    succeeds(cluster.kubectl("rollout", "restart", *deployment))
    succeeds(cluster.kubectl("set", "env", *deployment, "KMOD_LOG_LEVEL=debug"))


@pytest.mark.parametrize("commit", COMMITS)
def test_a_released_image_does_not_start_in_this_deployment(release):
    (container,) = manifests.deployment_spec(IMAGE)["template"]["spec"]["containers"]
    arguments = (*container["command"][1:], "--namespace=n", f"--agent-image={IMAGE}")
    assert "No such option" in release.cli(*arguments).stderr
    assert "cannot use kubeconfig" in cli(*arguments).stderr
    assert "an image of release 0.100" in cli(*arguments, "--release=0.100").stderr


def test_this_release_is_refused_after_a_later_one(cluster):
    """The later one is this one under another number, which as text would sort before it."""
    ours = cli("manifests", "--image", IMAGE).stdout
    later = ours.replace(crd.STAMP, "kmod-operator.v0.10").replace(downgrades.COMMAND_STAMP, "--release=0.10")
    succeeds(cluster.kubectl("apply", "--server-side", "-f-", stdin=ours))
    cluster.add_policy()
    succeeds(cluster.kubectl("apply", "--server-side", "-f-", stdin=later))
    wait_for(lambda: "kmod-operator 0.10," in cluster.is_guarded(), "the later CRD")
    before = cluster.contents()
    for _ in range(2):
        assert cluster.kubectl("apply", "--server-side", "-f-", stdin=ours).stderr.count("kmod-operator 0.10,") == 4
        assert cluster.contents() == before


@pytest.mark.parametrize("commit", [FORMAT_1])
def test_an_old_chart_is_refused_after_an_uninstall_until_the_crd_is_deleted(cluster, helm, release):
    old = release.folder / "config/helm"
    succeeds(helm("install", "kmod", CHART))
    cluster.add_policy()
    stored = cluster.client.get(path_of(POLICY))
    succeeds(helm("uninstall", "kmod"))
    is_refused(helm("install", "kmod", old))
    assert cluster.client.get(path_of(POLICY)) == stored and not cluster.client.get(path_of(INSTALLED[-1]))
    succeeds(helm("uninstall", "kmod"))
    cluster.remove([crd.definition()])
    succeeds(helm("install", "kmod", old))


def test_the_chart_installs_again_under_another_name_or_namespace(cluster, helm, tmp_path):
    # In default the chart makes a namespace, which it leaves too.
    own = "--set=namespace=own"
    succeeds(helm("install", "first", CHART, own, namespace="default"))
    cluster.add_policy()
    stored = cluster.client.get(path_of(POLICY))
    assert "cannot be imported" in helm("install", "beside", CHART).stderr
    succeeds(helm("uninstall", "first", namespace="default"))
    for name, namespace in (("second", "default"), ("first", NAMESPACE), ("first", "default"), ("last", NAMESPACE)):
        succeeds(helm("install", name, CHART, own, namespace=namespace))
        succeeds(helm("upgrade", name, CHART, own, namespace=namespace))
        assert cluster.client.get(kinds.CLUSTER_ROLE.path(name=labels.OPERATOR))
        assert cluster.client.get(path_of(POLICY)) == stored and REFUSAL in cluster.is_guarded()
        if name != "last":
            succeeds(helm("uninstall", name, namespace=namespace))

    # A chart with another CRD never leaves the old one in silence.
    template = shutil.copytree(CHART, tmp_path / "next") / "templates/crd.yaml"
    digest = cluster.client.get(path_of(crd.definition()))["metadata"]["annotations"][labels.CONFIG_HASH]
    template.write_text(template.read_text().replace(digest, "other").replace(crd.DESCRIPTION, "Next."))
    assert "cannot be imported" in helm("upgrade", "last", tmp_path / "next").stderr
    succeeds(helm("upgrade", "last", tmp_path / "next", "--take-ownership"))
    assert '"Next."' in json.dumps(cluster.client.get(path_of(crd.definition()))["spec"])


def test_the_chart_uses_a_namespace_that_it_has_not_made_and_says_how_to_label_it(cluster, helm):
    succeeds(helm("install", "first", CHART, "--create-namespace", namespace="theirs"))
    succeeds(helm("uninstall", "first", namespace="theirs"))
    result = helm("install", "second", CHART, "--set=namespace=theirs", namespace="default")
    assert result.returncode == 0 and "kubectl label --overwrite namespace theirs" in result.stdout, result.stderr
    assert cluster.client.get(kinds.DEPLOYMENT.path("theirs", labels.OPERATOR))


@pytest.mark.parametrize("commit", [FORMAT_2])
def test_the_crd_that_an_earlier_chart_left_is_taken_over_on_request(cluster, helm, release):
    succeeds(helm("install", "old", release.folder / "config/helm"))
    succeeds(helm("uninstall", "old"))
    succeeds(helm("install", "new", CHART, "--take-ownership"))
    cluster.add_policy()
    assert cluster.client.get(path_of(POLICY))["spec"]["kernelModule"]["postLoad"] == {"command": ["true"]}
