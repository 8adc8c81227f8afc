"""All that each release offers to users and their scripts is still there. More may have been added."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from api import kinds, labels
from hack.lab.lab import AGENT_IMAGE, COMMAND
from hack.lab.process import clean_environment
from hack.lab.released import CHECKOUT, COMMITS, FORMAT_1, console_scripts, read_manifests
from tests.fleet import UBUNTU, cli, image

pytestmark = pytest.mark.parametrize("commit", COMMITS)

# Since format 1. Operands now tolerate every taint, and the operator restarts them itself, node by node.
NO_LONGER_RENDERED = {
    ".items[].spec.updateStrategy.rollingUpdate: dict",
    ".items[].spec.updateStrategy.rollingUpdate.maxUnavailable: int",
    ".items[].spec.template.spec.tolerations[].key: str",
    f".items[].spec.template.metadata.annotations.{labels.CONFIG_HASH}: str",
}


def shape(value, path=""):
    """Each key, with the type of its value. The entries of a list are taken together."""
    found = {f"{path}: {type(value).__name__}"}
    if isinstance(value, dict):
        found = found.union(*(shape(inner, f"{path}.{key}") for key, inner in value.items()))
    elif isinstance(value, list):
        found = found.union(*(shape(inner, f"{path}[]") for inner in value))
    return found


def assert_output_is_kept(commit, old, new, examples):
    """`examples` are keys that the release must print, so that two empty answers do not pass."""
    assert old.stdout and new.stdout, old.stderr + new.stderr
    released = shape(json.loads(old.stdout))
    assert set(examples) <= released
    assert released - shape(json.loads(new.stdout)) - (NO_LONGER_RENDERED if commit == FORMAT_1 else set()) == set()
    assert new.returncode == old.returncode


def assert_nothing_lost_or_demanded(old, new):
    assert set(old["offers"]) - set(new["offers"]) == set()
    added = {name: set(new["demands"].get(name, ())) - set(demands) for name, demands in old["demands"].items()}
    assert {name: demands for name, demands in added.items() if demands} == {}


@pytest.fixture(scope="module")
def offers(releases):
    """By commit: of that release, and of this checkout."""

    def read(python, environment, source, side):
        command = [*python, Path(__file__).with_name("offers.py"), console_scripts(source)[labels.OPERATOR], side]
        found = json.loads(subprocess.check_output(command, env=clean_environment() | environment))
        assert all(Path(file).resolve().is_relative_to(source.resolve()) for file in found["files"])
        return found

    now = read([sys.executable, "-P"], {}, CHECKOUT, "checkout")
    return {commit: (read(it.python, it.environment, it.folder, "release"), now) for commit, it in releases.items()}


def test_the_old_operator_was_the_release(swap, release):
    # That script exits unless all of the operator's modules come from the release.
    assert release.folder / labels.OPERATOR in swap.old.child.args
    assert str(COMMAND) in swap.new.child.args


def test_console_scripts(release):
    released = console_scripts(release.folder)
    assert labels.OPERATOR in released and released.keys() <= console_scripts(CHECKOUT).keys()
    for name in released:
        shown = subprocess.check_output([COMMAND.with_name(name), "--help"], text=True, env=clean_environment())
        assert shown.lower().startswith(f"usage: {name}")


def test_commands_and_their_options(offers, commit):
    old, new = (each["commands"] for each in offers[commit])
    assert "kmod-operator run takes --lease-seconds from $KMOD_LEASE_SECONDS" in old["offers"]
    assert_nothing_lost_or_demanded(old, new)


def test_names_and_signatures_of_the_api_package(offers, commit):
    old, new = (each["api"] for each in offers[commit])
    assert {"api.labels.Names.load", "api.kinds.Kind.path takes name at position 2"} <= set(old["offers"])
    assert_nothing_lost_or_demanded(old, new)


def crd_offers(objects):
    (spec,) = (obj["spec"] for obj in objects if obj["kind"] == kinds.CRD.name)
    offered, demands = [f"short name {name}" for name in spec["names"]["shortNames"]], {}

    def add(path, schema):
        offered.append(f"{path}: {schema.get('type', 'int or string')}")
        offered.extend(f"{path} may be {value}" for value in schema.get("enum", ()))
        offered.extend([f"{path} defaults to {schema['default']}"] if "default" in schema else [])
        demands[path] = schema.get("required", [])
        for name, field in schema.get("properties", {}).items():
            add(f"{path}.{name}", field)
        for key in schema.keys() & {"items", "additionalProperties"}:
            add(f"{path}[]", schema[key])

    for version in (version for version in spec["versions"] if version["served"]):
        add(version["name"], version["schema"]["openAPIV3Schema"])
        offered.extend(f"{version['name']} column {column['name']}" for column in version["additionalPrinterColumns"])
    return {"offers": offered, "demands": demands}


def test_crd_fields(release):
    old = crd_offers(read_manifests(release.command, AGENT_IMAGE, release.environment))
    assert "v1alpha1.spec.kernelModule.upgradePolicy.autoRollback: boolean" in old["offers"]
    assert_nothing_lost_or_demanded(old, crd_offers(read_manifests([COMMAND], AGENT_IMAGE)))


def test_json_of_the_offline_commands(release):
    policy = release.folder / "config/samples/dra-out-of-tree.yaml"
    module = release.cli("render", "-f", policy, "--loader=KMM").stdout
    for arguments, example in (
        (("plan", "-f", policy, "--kernel", UBUNTU), ".kernels[].image: str"),
        (("render", "-f", policy, "--loader=KMM"), ".items[].spec.moduleLoader: dict"),
        (("import", "-f", "-"), ".spec.kernelModule.moduleName: str"),
    ):
        old, new = (run(*arguments, "-o", "json", stdin=module) for run in (release.cli, cli))
        assert_output_is_kept(release.commit, old, new, [example])


LIVE_EXAMPLES = {
    "status": [f".policies[].status.{part}.problems[].count: int" for part in ("kernelModule", "virtualization")],
    "explain": [".policies[].steps[].ok: bool", ".policies[].problems[].next: str"],
    "plan": [f".{key}[]: dict" for key in ("kernels", "objects", "nodes", "evictions", "problems")],
}


@pytest.mark.parametrize("command", LIVE_EXAMPLES)
def test_json_of_the_commands_that_read_a_cluster(swap, commit, command):
    assert_output_is_kept(commit, swap.old_output[command], swap.new_output[command], LIVE_EXAMPLES[command])


def test_metrics_and_their_labels(swap):
    def names(samples):
        return {(sample.name, label) for sample in samples for label in ("", *sample.labels)}

    released = names(swap.old_metrics)
    # These have samples only while a node drains, or has a problem.
    assert {
        ("kmod_operator_drain_started_timestamp_seconds", ""),
        ("kmod_operator_node_problems", "reason"),
    } <= released
    assert released - names(swap.new_metrics) == set()


def test_the_releases_revisions_are_listed_and_can_be_gone_back_to(swap):
    name, config = swap.scenarios["rolled-back-DaemonSet"].fleet.name, f"--kubeconfig={swap.lab.kubeconfig}"
    listed = json.loads(cli("history", name, config, "-o", "json").stdout)["revisions"]
    assert (listed[0]["fate"], listed[-1]["fate"]) == ("Good", "Failed")
    patch = json.loads(cli("undo", name, config, "--dry-run").stdout)
    assert patch == {"spec": {"kernelModule": {"image": image("v1")}}}
