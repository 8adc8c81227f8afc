import json
import tarfile

from api import kinds
from controller.objects.manifests import manifest
from hack.lab.lab import NAMESPACE
from tests.fleet import cli, image

HIDDEN = ("hunter2-token", "swordfish", "x9z")


def gathered(kubeconfig, tmp_path):
    result = cli("gather", "-o", tmp_path / "a.tar.gz", "--kubeconfig", kubeconfig)
    assert result.returncode == 0, result.stderr
    with tarfile.open(tmp_path / "a.tar.gz") as archive:
        return {
            each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive
        }, result.stderr


def test_it_holds_the_story_and_no_value_and_says_what_it_could_not_read(lab, fleets, tmp_path):
    fleet = fleets(lab, "DaemonSet")
    fleet.create(manifest(kinds.CONFIG_MAP, fleet.pool, NAMESPACE, data={"dockerfile": "FROM x"}))
    arguments = [{"name": "TOKEN", "value": HIDDEN[0]}, {"name": "PIN", "value": HIDDEN[2] + "!"}]
    build = {"dockerfileConfigMap": {"name": fleet.pool}, "buildArgs": arguments}
    container = {"name": "main", "image": "e:1", "env": [{"name": "PASSWORD", "value": HIDDEN[1]}]}
    operands = [{"name": "exporter", "template": {"spec": {"containers": [container]}}}]
    # Only an image that is absent gets a Job with the arguments.
    mapping = {"regexp": ".", "containerImage": image(f"missing-{fleet.pool}"), "build": build}
    (node,) = fleet.start(1, {"kernelMappings": [mapping]}, operands=operands)
    fleet.annotate("kubectl.kubernetes.io/last-applied-configuration", json.dumps(fleet.client.get(fleet.path)["spec"]))

    files, notes = gathered(lab.kubeconfig, tmp_path)
    assert not [(name, value) for name, text in files.items() for value in (*HIDDEN[:2], "x9z!") if value in text]
    assert "PASSWORD" in files["pods.yaml"] and "--build-arg=TOKEN=(redacted)" in files["jobs.yaml"]
    assert fleet.names.state in files["nodes.yaml"] and "Loaded xe" in files["pods.yaml"]
    assert fleet.name in files["controllerrevisions.yaml"] and node.name in files["events.yaml"]
    # A simulated node serves no logs.
    assert "could not read the log of" in notes and "could not read the log of" in files["summary.txt"]


def test_a_template_that_is_refused_gives_no_value_away(lab, fleets, tmp_path):
    fleet = fleets(lab, "DaemonSet")
    fleet.add()
    forms = (
        {"A": "map-hidden"},
        ["A=list-hidden"],
        [{"name": "A", "value": 'a"hidden'}, {"name": "B", "value": 987654321}],
    )
    containers = [{"name": f"c{number}", "image": "e:1", "env": env} for number, env in enumerate(forms)]
    fleet.apply({}, operands=[{"name": "exporter", "template": {"spec": {"containers": containers}}}])
    fleet.annotate("kapp.k14s.io/original", json.dumps(containers))
    fleet.events("TemplateRefused")
    files, _ = gathered(lab.kubeconfig, tmp_path)
    assert "TemplateRefused" in files["clusterpolicies.yaml"]
    assert [name for name, text in files.items() if "hidden" in text or "987654321" in text] == []
