import json
import re
import tempfile
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from api.reasons import CURES
from controller.cli.main import cli as commands
from hack.lab.process import free_port
from hack.lab.tools import ROOT
from tests import fleet, policies

SAMPLE = (ROOT / "config/samples/driver.yaml").read_text()


def run(*arguments, text):
    with tempfile.NamedTemporaryFile(suffix="mine.yaml") as file:
        Path(file.name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return CliRunner().invoke(commands, [*arguments, "-f", file.name])


def policy(spec):
    return json.dumps(
        {"apiVersion": "intel.com/v1alpha1", "kind": "ClusterPolicy", "metadata": {"name": "p"}, "spec": spec}
    )


def rendered(spec, *arguments):
    result = run("render", "-n", "drv", *arguments, text=policy(spec))
    assert result.exit_code == 0, result.output
    return {(obj["kind"], obj["metadata"]["name"]): obj for obj in yaml.safe_load_all(result.stdout)}


def test_every_field_reaches_the_module():
    module = rendered({"kernelModule": policies.EVERY_DRIVER_FIELD, "pullSecret": {"name": "regcred"}})[
        "Module", "p-gpu"
    ]
    first, second = policies.EVERY_DRIVER_FIELD["kernelMappings"]
    assert module["spec"] == {
        "selector": {"kmod.intel.com/p.kmm": "true"},
        "tolerations": [{"operator": "Exists"}],
        "imageRepoSecret": {"name": "regcred"},
        "moduleLoader": {
            "serviceAccountName": "loader",
            "container": {
                "version": "1.0_b-2",
                "containerImage": policies.EVERY_DRIVER_FIELD["image"],
                "imagePullPolicy": "Always",
                "inTreeModulesToRemove": ["ice", "i40e"],
                "registryTLS": {"insecureSkipTLSVerify": True},
                "modprobe": {
                    "moduleName": "ice",
                    "dirName": "/opt",
                    "parameters": ["debug", "force_probe=!e20b,*"],
                    "firmwarePath": "/opt/fw-1.0/",
                    "modulesLoadingOrder": ["ice", "lib-ie"],
                },
                "kernelMappings": [
                    first
                    | {"containerImage": "", "build": first["build"] | {"selector": {"kubernetes.io/os": "linux"}}},
                    second,
                ],
            },
        },
    }


def test_an_image_alone_is_one_mapping_under_our_revision():
    container = rendered(policies.driver())["Module", "p-gpu"]["spec"]["moduleLoader"]["container"]
    assert container["kernelMappings"] == [{"regexp": "^.+$", "containerImage": policies.IMAGE}]
    assert re.fullmatch("[0-9a-f]{8}", container["version"])


def test_the_daemon_set_loader_has_one_daemon_set_for_each_kernel():
    objects = rendered(policies.driver(), "--loader=DaemonSet", "--kernel=6.1.1", "--kernel=6.1.1+", "--kernel=6.1.1")
    assert [kind for kind, _ in objects] == ["ServiceAccount", "DaemonSet", "DaemonSet"]
    assert all(obj["spec"]["updateStrategy"] == {"type": "OnDelete"} for obj in list(objects.values())[1:])


def test_plan_gates_on_an_uncovered_kernel():
    result = fleet.cli("plan", "-f", "-", "--kernel", fleet.RHEL, "--kernel", fleet.FLATCAR, "-o", "json", stdin=SAMPLE)
    rows = [(row["kernel"], row["image"], row["reason"]) for row in json.loads(result.stdout)["kernels"]]
    assert rows == [
        (fleet.RHEL, f"registry.example.com/xe-el9:1.0-{fleet.RHEL}", "Mapped"),
        (fleet.FLATCAR, None, "NoKernelMapping"),
    ]
    assert result.returncode == 1


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        f"---\n# nothing\n---\nkind: ConfigMap\n---\n{SAMPLE}---\n",
        json.dumps(yaml.safe_load(SAMPLE), indent="\t"),
        json.dumps(yaml.safe_load(SAMPLE), indent="\t").encode("utf-8-sig"),
        yaml.dump({"kind": "List", "items": [yaml.safe_load(SAMPLE) | {"status": {"kmmStatus": "1/1"}}]}),
        SAMPLE.replace("  name: driver\n", "  name: driver\n  creationTimestamp: 2026-01-01T00:00:00Z\n  uid: abc\n"),
    ],
    ids=["crlf", "bom", "utf-16", "documents", "json", "json-bom", "list", "exported"],
)
def test_files_as_users_save_them(saved):
    assert run("render", text=saved).stdout == run("render", text=SAMPLE).stdout != ""


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no ClusterPolicy"),
        ("a: [}", ":1: did not find expected"),
        (SAMPLE.replace("  name: driver", "\tname: driver"), r"in the line '\tname: driver'"),
        (SAMPLE.replace("  name: driver", "  labels: {}"), "metadata.name: document 1 has none"),
        (b"\xff\x00\x01", "not readable as YAML"),
        (SAMPLE + "    image: other:1\n", "image is given twice"),
        (SAMPLE.replace("intel.com/v1alpha1", "nvidia.com/v1"), "apiVersion: must be"),
        (SAMPLE.replace("name: driver", "name: Driver"), "metadata.name"),
        (SAMPLE.replace("spec:", "specs:"), "specs: unknown field"),
        (SAMPLE.replace('"true"', "true"), "spec.nodeSelector.example.com/accelerator: must be a string; quote it"),
        (f"{SAMPLE}---\n{SAMPLE}", "given twice"),
        (policy([]), "spec: must be a mapping"),
        (BOMB, "aliases expand"),
        (BOMB + "? *a39\n: x\n", "aliases expand"),
        ("a: &a [*a]", "aliases expand"),
        ("[" + "1," * 2_000_000 + "1]", "more than 200,000 values"),
        ("- " * 5000, "nested more than 100 deep"),
        ("? [a]\n: b", "a key is a list"),
        (SAMPLE + '    parameters: ["a=\\ud800"]\n', "invalid Unicode"),
        ("a: !%ED%A0%80 x", "not readable"),
        ("".join(f"%TAG !t{n}! x\n" for n in range(150_000)), "directives"),
        ("a: !!bool x", "'x' is not a valid bool"),
        ("a: !!timestamp x", "timestamp"),
        ("a: !!int ''", "'' is not a valid int"),
        ("a: !!map [b]", "expected a mapping"),
        ("a: 1" + ":1" * 100_000, "is not a valid int"),
        ("#" * 5_000_000, "limit of 4 MiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(text, cause):
    result = run("plan", "--kernel=6.1.1", text=text)
    assert result.exit_code == 2 and cause in result.stderr and "mine.yaml" in result.stderr


def test_errors_are_one_line(tmp_path):
    server = {"clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{free_port()}"}}]}
    (tmp_path / "down").write_text(
        json.dumps(server | {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}]})
    )
    for code, arguments in (
        (2, ["render", "-f", tmp_path / "absent"]),
        (2, ["status", "--kubeconfig", tmp_path / "absent"]),
        (2, ["run", "--namespace=a", "--agent-image=b", "--metrics-bind-address=x"]),
        (1, ["status", "--kubeconfig", tmp_path / "down"]),
    ):
        result = fleet.cli(*arguments)
        assert result.returncode == code and re.fullmatch(r"error: .+\n", result.stderr), result.stderr


def test_import_gives_back_the_policy_that_made_a_module():
    spec = {"kernelModule": policies.EVERY_DRIVER_FIELD, "pullSecret": {"name": "s"}}
    module = rendered(spec)["Module", "p-gpu"]
    result = run("import", text=json.dumps(module))
    again = rendered(yaml.safe_load(result.stdout)["spec"])["Module", "p-gpu"]
    before, after = (each["spec"]["moduleLoader"]["container"] for each in (module, again))
    assert result.exit_code == 0 and after["modprobe"] == before["modprobe"]
    assert after["kernelMappings"][0]["build"] == before["kernelMappings"][0]["build"]


def test_import_merges_the_containers_build_and_names_what_it_cannot_carry():
    container = {
        "modprobe": {"moduleName": "kt", "dirName": "/usr", "args": {"load": ["-v"]}},
        "inTreeModuleToRemove": "old",
        "build": {
            "dockerfileConfigMap": {"name": "d"},
            "buildArgs": [{"name": "A", "value": "1"}, {"name": "B", "value": "1"}],
        },
        "kernelMappings": [
            {"regexp": ".", "containerImage": "r/kt:1", "build": {"buildArgs": [{"name": "B", "value": "2"}]}}
        ],
    }
    spec = {
        "selector": {"a": "b"},
        "moduleLoader": {"container": container},
        "devicePlugin": {"container": {"image": "p:1"}},
    }
    result = run(
        "import",
        text=json.dumps(
            {"apiVersion": "kmm.sigs.x-k8s.io/v1beta1", "kind": "Module", "metadata": {"name": "kt"}, "spec": spec}
        ),
    )
    imported = yaml.safe_load(result.stdout)["spec"]
    assert imported["nodeSelector"] == {"a": "b"} and imported["kernelModule"]["inTreeModulesToRemove"] == ["old"]
    assert [argument["value"] for argument in imported["kernelModule"]["kernelMappings"][0]["build"]["buildArgs"]] == [
        "1",
        "2",
    ]
    assert re.findall(r"not carried: .*\.(\w+)", result.stderr) == ["dirName"] and result.exit_code == 1


def test_every_reason_for_a_problem_has_advice():
    source = "".join(path.read_text() for path in (ROOT / "controller").rglob("*.py"))
    progress = {"Ready", "Deleting", "Loading", "OperandsStarting", "PreparingVirtualization", "UpToDate"}
    assert set(re.findall(r'(?:Problem|Failure|_crash)\(\s*"(\w+)"', source)) - progress <= CURES.keys()
    assert [reason for reason in CURES if f'"{reason}"' not in source] == []


@pytest.mark.parametrize(
    ("window", "cause"),
    [({"schedule": "0 25 * * *"}, "not a cron schedule"), ({"timeZone": "Europe/Nowhere"}, "not a time zone")],
)
def test_plan_refuses_a_bad_window(window, cause):
    upgrade = {"windows": [{"schedule": "0 1 * * sat", "duration": "4h"} | window]}
    result = run("plan", "--kernel=6.8.0", text=policy({"kernelModule": {"image": "r/xe:1", "upgradePolicy": upgrade}}))
    assert result.exit_code == 2 and cause in result.output


def from_files(folder, command, *texts):
    files = []
    for number, text in enumerate(texts):
        (folder / f"{number}.yaml").write_text(text)
        files += ["-f", str(folder / f"{number}.yaml")]
    return CliRunner().invoke(commands, [*command, *files])


def first_and_second(command):
    """Two files for the command, whose drivers have different images."""
    specs = [{"kernelModule": {"image": f"r/{name}:1"}} for name in ("first", "second")]
    objects = [
        rendered(each)["Module", "p-gpu"] if command == ["import"] else json.loads(policy(each)) for each in specs
    ]
    return [json.dumps(obj | {"metadata": {"name": name}}) for obj, name in zip(objects, "ab", strict=True)]


@pytest.mark.parametrize("command", [["plan", "--kernel=6.1.1"], ["render"], ["images"], ["import"]], ids=str)
class TestEachCommandThatTakesFiles:
    def test_reads_every_file(self, tmp_path, command):
        first, second = first_and_second(command)
        result = from_files(tmp_path, command, first, second)
        assert "r/first:1" in result.stdout and "r/second:1" in result.stdout
        assert result.stdout == from_files(tmp_path, command, f"{first}\n---\n{second}").stdout

    def test_names_what_it_skips(self, tmp_path, command):
        first, _ = first_and_second(command)
        others = "kind: Secret\nmetadata: {name: pull}\n---\njust words\n"
        result = from_files(tmp_path, command, first, others, "# empty")
        assert "r/first:1" in result.stdout
        for note in ("1.yaml: skipped Secret pull: it is not a", "1.yaml: skipped document 2", "2.yaml: it is empty"):
            assert note in result.stderr

    @pytest.mark.parametrize("misspell", [str.lower, lambda kind: kind[:-1], lambda kind: f"{kind}s", lambda _: None])
    def test_refuses_a_misspelt_kind(self, tmp_path, command, misspell):
        first, second = first_and_second(command)
        kind = json.loads(second)["kind"]
        result = from_files(
            tmp_path, command, f"{first}\n---\n{json.dumps(json.loads(second) | {'kind': misspell(kind)})}"
        )
        assert result.exit_code == 2 and re.search(f"0.yaml: document 2 has .*; write kind: {kind}", result.stderr)


def test_a_policy_that_is_in_two_files_is_refused(tmp_path):
    result = from_files(tmp_path, ["render"], SAMPLE, SAMPLE)
    assert result.exit_code == 2 and re.search("1.yaml: policy driver is given twice, also in .*0.yaml", result.stderr)


def test_plan_does_not_call_a_kernel_that_takes_no_modules_in_tree():
    assert "NOT COVERED: ModulesDisabled" in run("plan", "--kernel", fleet.TALOS, text=SAMPLE).stdout
