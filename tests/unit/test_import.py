"""The import command, on Modules with the features that vendors' Modules have."""

import copy
import json
import random
from typing import NamedTuple

import pytest
import yaml

from api import kinds, labels
from controller.loaders.kmm.importing import kernel_module_of
from tests.unit.test_offline_commands import run

IMAGE = "registry.example.com/acme:1"
PLUGIN = {"container": {"image": "registry.example.com/plugin:1"}}
DRA = PLUGIN | {"driverName": "acme.example.com"}


class Imported(NamedTuple):
    code: int
    policies: dict
    said: str

    @property
    def spec(self):
        (policy,) = self.policies.values()
        return policy["spec"]


def module(name="acme", namespace="vendor", modprobe=None, container=None, **spec):
    container = {
        "modprobe": {"moduleName": "acme"} if modprobe is None else modprobe,
        "kernelMappings": [{"regexp": ".", "containerImage": IMAGE}],
        **(container or {}),
    }
    return {
        "apiVersion": kinds.MODULE.api_version,
        "kind": "Module",
        "metadata": {"name": name, **({"namespace": namespace} if namespace else {})},
        "spec": {"selector": {}, "moduleLoader": {"container": container}, **spec},
    }


def imported(*modules, flags=()):
    text = "\n---\n".join(map(json.dumps, modules))
    result = run("import", *flags, text=text)
    assert isinstance(result.exception, SystemExit | None), text
    policies = {policy["metadata"]["name"]: policy for policy in yaml.safe_load_all(result.stdout)}
    assert (result.exit_code == 1) == ("not carried" in result.stderr)
    assert (result.exit_code == 2) == (not policies)
    return Imported(result.exit_code, policies, result.stderr)


def ready(name, namespace="vendor", state="ready"):
    return {f"kmm.node.kubernetes.io/{namespace}.{name}.{state}": ""}


def named(**fields):
    return {"moduleName": "acme", **fields}


def raw(load, unload="-r acme"):
    return {"rawArgs": {"load": load.split(), "unload": unload.split()}}


@pytest.mark.parametrize(
    ("modprobe", "settings", "code", "said"),
    [
        (named(firmwarePath="fw/updates"), {"firmwarePath": "/fw/updates"}, 0, "firmwarePath became /fw/updates"),
        (named(firmwarePath="./fw", dirName="/opt/"), {"firmwarePath": "/fw"}, 0, "firmwarePath became /fw"),
        (named(parameters=["--first-time", "a=1"]), {"parameters": ["a=1"]}, 0, "left out --first-time"),
        (named(args={"load": ["--first-time"]}), {}, 0, "left out --first-time"),
        (named(args={"unload": ["-rv", "acme"]}), {}, 0, "left out --verbose"),
        (named(args={"load": ["-d /opt", "-q"]}), {}, 0, "left out --quiet"),
        (named(args={"load": ["-a", "x", "y"]}), {"modulesLoadingOrder": ["acme", "y", "x"]}, 0, "became"),
        (named(args={"load": ["-f"]}), {}, 1, "not carried: --force in"),
        (named(args={"load": ["--novel"]}), {}, 1, "--novel not recognized"),
        (named(args={"load": ["a=1"]}), {}, 1, "not carried: a=1 in"),
        (named(args={"unload": ["--remove-holders"]}), {}, 1, "not carried: --remove-holders"),
        (named(args={"unload": ["other"]}), {}, 1, "not carried: other in"),
        (named(dirName="/usr"), {}, 1, "under /opt/lib/modules"),
        (raw("-vd /tmp/opt acme a=1 b"), {"parameters": ["a=1", "b"]}, 0, "a load of acme"),
        (raw("--dirname=/opt -a x acme", "-r acme x"), {"modulesLoadingOrder": ["acme", "x"]}, 0, "x, then acme"),
        (raw("-d /elsewhere acme"), {}, 1, "not carried: --dirname /elsewhere"),
        (raw("-C /etc/acme -d /opt acme"), {}, 1, "not carried: --config /etc/acme"),
    ],
)
def test_modprobes_arguments_are_carried_or_said(modprobe, settings, code, said):
    result = imported(module(modprobe=modprobe))
    driver = result.spec["kernelModule"]
    assert driver.pop("kernelMappings") == [{"regexp": ".", "containerImage": IMAGE}]
    assert (driver, result.code) == (named(**settings), code) and said in result.said


def test_raw_args_with_no_folder_load_the_nodes_own_modules():
    result = imported(module(modprobe=raw("-a x y acme")))
    assert result.spec["kernelModule"] == named(source="Host", modules=[{"name": "x"}, {"name": "y"}])
    assert "covers every kernel" in result.said and result.code == 1


@pytest.mark.parametrize(
    ("written", "carried"),
    [
        ("networks='o2ib0(ib0)'", ["networks=o2ib0(ib0)"]),
        ("'networks=tcp0(eth0)'", ["networks=tcp0(eth0)"]),
        (r"networks=o2ib0\(ib0\)", ["networks=o2ib0(ib0)"]),
        ('"pattern=0[0-3] 1[4-7]"', ["pattern=0[0-3] 1[4-7]"]),
        ("a=1 b=2", ["a=1", "b=2"]),
        ('pattern=""', None),
        ('pattern="a=1 b=2"', None),
        ("pattern=0[0-3] 1[4-7]", None),
        ("networks=o2ib0(ib0)", None),
        (r"path=a\b", None),
        ("owner=o'brien", None),
        ("odd='a'b'", None),
        ("text=$(reboot);x", None),
    ],
)
def test_a_shells_quoting_is_removed_and_other_text_stays(written, carried):
    result = imported(module(modprobe=named(parameters=[written])))
    assert result.spec["kernelModule"]["parameters"] == (carried or [written])
    assert ("as the shell of KMM 1 read it" in result.said) == bool(carried)


def test_the_operator_reads_a_live_modules_parameters_as_kmm_passed_them():
    container = module(modprobe=named(parameters=["a='1'"], firmwarePath="fw"))["spec"]["moduleLoader"]["container"]
    settings, _ = kernel_module_of(container)
    assert (settings["parameters"], settings["firmwarePath"]) == (["a='1'"], "/fw")


def test_images_keep_their_names():
    mappings = [{"regexp": ".", "containerImage": "r/$MOD_NAMESPACE/${MOD_NAME}:$KERNEL_FULL_VERSION"}]
    for name, namespace, image in (
        ("acme", "vendor", "r/vendor/acme:$KERNEL_FULL_VERSION"),
        ("acme", None, "r/$MOD_NAMESPACE/acme:$KERNEL_FULL_VERSION"),
        ("acme-gpu", "kmod-operator", mappings[0]["containerImage"]),
    ):
        result = imported(module(name, namespace, container={"kernelMappings": mappings}))
        assert result.spec["kernelModule"]["kernelMappings"][0]["containerImage"] == image
        assert ("MOD_NAMESPACE" in result.said) == (name == "acme")


def test_the_modules_name_is_written_out_in_what_is_signed():
    secrets = {"keySecret": {"name": "k"}, "certSecret": {"name": "c"}}
    sign = secrets | {"unsignedImage": "r/$MOD_NAMESPACE:1", "filesToSign": ["/opt/${MOD_NAME}.ko"]}
    mappings = [{"regexp": ".", "containerImage": "r/a:1", "sign": sign}]
    (mapping,) = imported(module("acme", "vendor", container={"kernelMappings": mappings})).spec["kernelModule"][
        "kernelMappings"
    ]
    assert mapping["sign"] == secrets | {"unsignedImage": "r/vendor:1", "filesToSign": ["/opt/acme.ko"]}


def test_a_device_plugin_gets_what_kmm_adds_and_the_resources_that_the_admin_names():
    plugin = PLUGIN | {"initContainer": {"image": "init:1"}, "automountServiceAccountToken": False}
    unnamed = imported(module(devicePlugin=plugin))
    assert unnamed.code == 0 and "fill in spec.operands[0].resources" in unnamed.said
    result = imported(module(devicePlugin=plugin), flags=["--resource=example.com/a", "--resource=example.com/b"])
    (operand,) = result.spec["operands"]
    assert operand["resources"] == ["example.com/a", "example.com/b"] and "fill in" not in result.said
    pod = operand["template"]["spec"]
    assert pod["automountServiceAccountToken"] is False
    assert [each["securityContext"] for each in pod["initContainers"] + pod["containers"]] == [{"privileged": True}] * 2
    assert pod["volumes"][0]["hostPath"]["path"] == "/var/lib/kubelet/device-plugins"


def test_a_dra_plugins_own_variable_replaces_kmms_and_its_classes_are_named():
    container = PLUGIN["container"] | {"env": [{"name": "CDI_ROOT", "value": "/run/x"}]}
    result = imported(module(dra=DRA | {"container": container, "deviceClasses": [{"name": "fast"}]}))
    (operand,) = result.spec["operands"]
    env = operand["template"]["spec"]["containers"][0]["env"]
    assert [each["value"] for each in env if each["name"] == "CDI_ROOT"] == ["/run/x"]
    assert operand["draDriver"] == "acme.example.com" and "create them yourself: fast" in result.said


def test_a_plugin_alone_is_a_policy_with_no_driver():
    volumes = [{"name": "settings", "configMap": {"name": "settings"}}]
    result = imported(module(moduleLoader=None, selector={"a": "b"}, devicePlugin=PLUGIN | {"volumes": volumes}))
    assert result.spec.keys() == {"nodeSelector", "operands"} and result.code == 0
    assert "must be in the operator's namespace" in result.said and labels.TAKE_OVER not in result.said


def test_a_chain_becomes_depends_on_and_selects_no_more_nodes_than_it_did():
    result = imported(
        module("lustre", selector=ready("lnet")),
        module("lnet", namespace=None, selector={"kmm.node.kubernetes.io/rdma.ready": "", "storage": "yes"}),
        module("rdma", selector={"nic": "yes"}) | {"metadata": {"name": "rdma"}},
    )
    placed = {name: (p["spec"]["nodeSelector"], p["spec"].get("dependsOn")) for name, p in result.policies.items()}
    assert placed == {
        "lustre": ({"nic": "yes", "storage": "yes"}, ["lnet"]),
        "lnet": ({"nic": "yes", "storage": "yes"}, ["rdma"]),
        "rdma": ({"nic": "yes"}, None),
    }
    assert result.code == 0 and result.said.count("DaemonSets load the driver") == 2


def test_the_label_of_a_module_that_is_not_in_the_file_stays():
    result = imported(module(selector=ready("rdma", "other")), module("rdma"))
    spec = result.policies["acme"]["spec"]
    assert spec["nodeSelector"] == ready("rdma", "other") and "dependsOn" not in spec
    assert "other.rdma.ready stays in nodeSelector" in result.said and result.code == 0


def test_what_depends_on_cannot_keep_is_a_loss():
    for upper, said in (
        (module(selector=ready("rdma", state="version.ready")), "of any version"),
        (module(selector=ready("rdma", state="device-plugin-ready")), "the driver alone"),
    ):
        result = imported(upper, module("rdma"))
        assert result.policies["acme"]["spec"]["dependsOn"] == ["rdma"] and result.code == 1 and said in result.said
    result = imported(module(moduleLoader=None, devicePlugin=PLUGIN, selector=ready("rdma")), module("rdma"))
    assert result.policies["acme"]["spec"]["nodeSelector"] == {"kmod.intel.com/rdma.ready": "true"}
    assert result.code == 1 and "move its operands into policy rdma" in result.said


def test_a_version_names_both_labels_unless_they_are_one():
    said = imported(module(container={"version": "1.2"}), flags=["-n", "drv"]).said
    assert "version-module.drv.acme-gpu=1.2 in place of kmm.node.kubernetes.io/version-module.vendor.acme;" in said
    assert "label" not in imported(module("acme-gpu", "drv", container={"version": "1.2"}), flags=["-n", "drv"]).said


@pytest.mark.parametrize(
    ("given", "annotation"),
    [
        (module(), "vendor/acme"),
        (module(namespace=None), "NAMESPACE/acme"),
        (module("acme-gpu"), "vendor/acme-gpu"),
        (module("acme-gpu", "kmod-operator", devicePlugin=PLUGIN), "kmod-operator/acme-gpu"),
        (module("acme-gpu", "kmod-operator"), None),
    ],
)
def test_the_takeover_is_left_to_the_admin(given, annotation):
    result = imported(given)
    assert result.policies["acme"]["metadata"] == {"name": "acme"}
    command = f"`kubectl annotate kmodpolicy acme kmod.intel.com/take-over={annotation}`"
    assert (command if annotation else "adopts this one") in result.said


def test_a_module_that_an_operator_controls_must_be_let_go_first():
    given = module()
    given["metadata"]["ownerReferences"] = [{"kind": "DeviceConfig", "name": "all", "controller": True}]
    assert "DeviceConfig all controls this Module" in imported(given).said
    assert "controls" not in imported(module()).said


def test_no_policy_overwrites_another():
    result = imported(module(namespace="a"), module(namespace="b"), module("top", selector=ready("acme", "b")))
    assert list(result.policies) == ["a-acme", "b-acme", "top"]
    assert result.policies["top"]["spec"]["dependsOn"] == ["b-acme"]


@pytest.mark.parametrize(
    ("modules", "flags", "cause"),
    [
        ([module(moduleLoader=None)], [], "nothing to import"),
        ([module(modprobe={})], [], "needs a moduleName"),
        ([module(modprobe=raw("-r acme"))], [], "rawArgs.load that load a module"),
        ([module(modprobe=raw("--novel acme"))], [], "--novel not recognized"),
        ([module(modprobe=named(parameters="a=1"))], [], "lists of strings"),
        ([module(modprobe=named(firmwarePath="../fw"))], [], "spec.kernelModule.firmwarePath"),
        ([module(dra=PLUGIN)], [], "driverName is needed"),
        ([module(devicePlugin={"container": {}})], [], "container.image is needed"),
        ([module(namespace="a; b")], [], "is not a namespace name"),
        ([module(), module()], [], "two Modules would give"),
        ([module("a", selector=ready("b")), module("b", selector=ready("a"))], [], "form a cycle"),
        ([module("a", selector=ready("b") | {"x": "1"}), module("b", selector={"x": "2"})], [], "selects no node"),
        ([module()], ["--resource=example.com/a"], "there are 0"),
        ([module(n, devicePlugin=PLUGIN) for n in "ab"], ["--resource=example.com/a"], "there are 2"),
        ([module(devicePlugin=PLUGIN)], ["--resource=gpu"], "not a resource name"),
    ],
)
def test_a_refusal_names_its_cause(modules, flags, cause):
    result = imported(*modules, flags=flags)
    assert result.code == 2 and cause in result.said


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places(child) if isinstance(child, dict | list) else ()


def test_a_field_of_the_wrong_type_gives_no_traceback():
    modprobe = named(parameters=["a=1"], args={"load": ["-v"], "unload": ["-r"]}, dirName="/opt", firmwarePath="fw")
    upper = module(modprobe=modprobe, selector=ready("rdma"), devicePlugin=PLUGIN, dra=DRA)
    whole, chance, codes = [upper, module("rdma", modprobe=raw("-d /opt acme"))], random.Random(1), set()
    for index in range(len(list(places(whole)))):
        for wrong in chance.sample([None, 7, "text", ["text"], {"a": 1}], 2):
            holder, key = list(places(broken := copy.deepcopy(whole)))[index]
            holder[key] = wrong
            codes.add(imported(*broken).code)
    assert codes == {0, 1, 2}


def daemon_set(name="acme.plugin", **metadata):
    pod = {
        "nodeSelector": {"acme": "true"},
        "tolerations": [{"key": "acme.com/gpu", "operator": "Exists"}],
        "containers": [{"name": "c", "image": IMAGE, "envFrom": [{"configMapRef": {"name": "settings"}}]}],
    }
    template = {"metadata": {"labels": {"app": "acme"}, "creationTimestamp": None}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": "acme"}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name, **metadata}, "spec": spec}


def test_a_daemon_set_gives_an_operand_and_its_placement_goes_to_the_policy():
    pod = daemon_set()["spec"]["template"]["spec"]
    result = imported(daemon_set(), flags=("--resource", "acme.com/gpu"))
    template = {"metadata": {"labels": {"app": "acme"}}, "spec": {"containers": pod["containers"]}}
    assert result.spec == {
        "nodeSelector": pod["nodeSelector"],
        "tolerations": pod["tolerations"],
        "operands": [{"name": "acme-plugin", "resources": ["acme.com/gpu"], "template": template}],
    }
    assert "no token" in result.said and "every Linux node" not in result.said
    assert "ConfigMaps" in result.said and "delete the DaemonSet" in result.said and "not drained" not in result.said


def test_the_admin_is_told_what_a_daemon_set_does_not_say_and_who_would_make_it_again():
    owner = {"kind": "ClusterPolicy", "name": "theirs", "controller": True}
    said = imported(daemon_set(namespace="kmod-operator", ownerReferences=[owner])).said
    assert "not drained" in said and "have ClusterPolicy theirs remove" in said and "ConfigMaps" not in said


def test_a_daemon_set_beside_a_module_is_named_and_passed_over():
    result = imported(module(), daemon_set())
    assert list(result.policies) == ["acme"] and "acme.plugin: this DaemonSet is skipped" in result.said


@pytest.mark.parametrize(
    ("given", "flags", "cause"),
    [
        ([daemon_set("a"), daemon_set("b")], ("--resource", "acme.com/gpu"), "exactly one DaemonSet"),
        ([daemon_set(namespace="a"), daemon_set(namespace="b")], (), "two DaemonSets"),
        *(([daemon_set() | {"spec": spec}], (), "shape") for spec in (None, [], {"template": {"spec": {}}})),
        ([daemon_set(ownerReferences=3)], (), "shape"),
    ],
)
def test_a_daemon_set_that_gives_no_policy_is_refused_with_the_cause(given, flags, cause):
    result = imported(*given, flags=flags)
    assert result.code == 2 and cause in result.said
