"""Each field of a policy and each variable of the operator works on both loaders, or says that it does not."""

import json
from typing import NamedTuple

import pytest

from api import kinds
from api.v1alpha1.spec import Spec
from controller.images.build_pod import BuildPod
from controller.images.recipe import recipe_for
from controller.install.settings import AGENT_IMAGE_VARIABLE, MIRROR_VARIABLE, PINNED_IMAGES, settings_from
from controller.loaders.build_jobs import PROXY_VARIABLES, Task
from tests.simulation import operator
from tests.simulation.cases import fleet, run
from tests.simulation.host import KERNELS
from tests.simulation.mutations import with_value
from tests.unit.test_simulation import fields_of

# What becomes of a setting where KMM is installed. With the DaemonSets, each reaches a pod or an object.
REACHES = "it reaches a pod, a Job or the Module"
MOVES = "the driver moves to the DaemonSets, and status says why"
NAMED = "it reaches our Jobs; while KMM builds, a warning names it"
ABOVE = "it is acted on above the loaders, and both end alike"
ONLY_OURS = "it concerns our Jobs alone, which KMM's builds are not"

BUILD = {"dockerfileConfigMap": {"name": "d"}}
SIGN = {"keySecret": {"name": "k"}, "certSecret": {"name": "c"}, "filesToSign": ["/opt/a.ko"]}
BASE = {"resourceRegistration": "dp", "kernelModule": {"image": "r/driver:1"}}


class Row(NamedTuple):
    path: str
    answer: str
    value: object
    # What shows that it has arrived. By default the word "marked".
    marks: tuple[str, ...] = ("marked",)


def mapping(**fields):
    return [{"regexp": ".", **fields}]


def module(path, answer, value, *marks):
    return Row(f"kernelModule.{path}", answer, value, marks or ("marked",))


def of_a_mapping(path, answer, fields, *marks):
    """`path` is beneath kernelMappings."""
    return module(f"kernelMappings.{path}", answer, mapping(**fields), *marks)


def of_a_build(name, value, *marks):
    return of_a_mapping(f"build.{name}", REACHES, {"build": BUILD | {name: value}}, *marks)


def of_signing(name, value):
    return of_a_mapping(f"sign.{name}", REACHES, {"sign": SIGN | {name: value}})


LAX = ("--tls-verify=false", "insecure")
ROWS = [
    module("moduleName", REACHES, "ice", '"ice'),
    module("loader", ABOVE, "Auto"),
    module("source", MOVES, "Host", "Host"),
    module("image", REACHES, "r/driver:marked"),
    module("imagePullPolicy", REACHES, "Never", '"imagePullPolicy": "Never"'),
    of_a_mapping("regexp", REACHES, {"containerImage": "r/driver:marked"}),
    module("kernelMappings.literal", REACHES, [{"literal": KERNELS[0], "containerImage": "r/driver:marked"}]),
    of_a_mapping("containerImage", REACHES, {"containerImage": "r/driver:marked"}),
    of_a_mapping("inTreeModulesToRemove", REACHES, {"inTreeModulesToRemove": ["marked"]}),
    of_a_mapping("registryTLS", REACHES, {"build": BUILD, "registryTLS": {"insecure": True}}, *LAX),
    of_a_build("dockerfileConfigMap", {"name": "marked"}),
    of_a_build("buildArgs", [{"name": "A", "value": "marked"}]),
    of_a_build("secrets", [{"name": "marked"}]),
    of_a_build("baseImageRegistryTLS", {"insecure": True}, *LAX),
    of_signing("keySecret", {"name": "marked"}),
    of_signing("certSecret", {"name": "marked"}),
    of_signing("filesToSign", ["/opt/marked.ko"]),
    of_signing("unsignedImage", "r/marked:1"),
    of_a_mapping("dkms", MOVES, {"dkms": {"image": "r/marked:1"}}),
    module("upcomingKernels", REACHES, ["6.9.0-marked"]),
    module("inTreeModulesToRemove", REACHES, ["marked"]),
    module("modulesLoadingOrder", REACHES, ["xe", "marked"]),
    module("parameters", REACHES, ["marked=1"]),
    module("modules", MOVES, [{"name": "marked"}]),
    module("blacklist", MOVES, ["marked"]),
    module("hostNetwork", MOVES, True, '"hostNetwork": true'),
    module("loadAtBoot", MOVES, True, "atBoot"),
    module("postLoad", REACHES, {"image": "r/marked:1"}),
    module("preUnload", REACHES, {"image": "r/marked:1"}),
    module("hostServices", REACHES, ["marked.service"]),
    module("firmwarePath", REACHES, "/marked"),
    module("requireDevices", REACHES, True, "requireDevices"),
    module("skipTLSVerify", REACHES, True, "--tls-verify=false", "insecureSkipTLSVerify"),
    module("registryTLS", REACHES, {"insecure": True}, "--tls-verify=false", '"insecure": true'),
    module("pushSecret", REACHES, {"name": "marked"}),
    module("buildNodeSelector", REACHES, {"marked": "yes"}),
    module("buildLimits", NAMED, {"memory": "777Mi"}, "777Mi"),
    module("serviceAccountName", REACHES, "marked"),
    module("version", ABOVE, "one"),
    module("upgradePolicy", ABOVE, {"soak": "2m"}),
    Row("pullSecret", REACHES, {"name": "marked"}),
    Row("dependsOn", MOVES, ["nic"], ("inThisBootOnly",)),
    Row("nodeSelector", ABOVE, {"pool": "typo"}),
    Row("tolerations", ABOVE, [{"operator": "Exists"}]),
    Row("useNFDLabeling", ABOVE, True),
    Row("upgradePolicy", ABOVE, None),
    Row("resourceRegistration", REACHES, "dra", ("resource-driver",)),
    Row("operandsManagedBy", ABOVE, "Operator"),
    Row("dp", REACHES, {"plugin": "r/marked:1"}),
    Row("dra", ABOVE, {"logLevel": 3}),
    Row("logLevel", REACHES, 7, ("-v=7",)),
    Row("kubeletRootDir", ABOVE, "/data/kubelet"),
    Row("resourceMonitoring", REACHES, True, ("xpumd",)),
    Row("xpu", ABOVE, {"logLevel": 3}),
    Row("health", ABOVE, {"checkIntervalSeconds": 9}),
    Row(
        "operands",
        REACHES,
        [{"name": "o", "template": {"spec": {"containers": [{"name": "c", "image": "r/marked:1"}]}}}],
    ),
    Row("prometheusIntegration", ABOVE, True),
    Row("enableKueue", ABOVE, True),
    Row("kueue", ABOVE, {"equalResources": [{"name": "all", "localQueues": [{"name": "q", "namespace": "n"}]}]}),
    Row("virtualization", ABOVE, {"kvm": True}),
]
# These are of use only where an image is built.
NEED_A_BUILD = ("skipTLSVerify", "registryTLS", "pushSecret", "buildNodeSelector", "buildLimits")
VARIABLES = {
    AGENT_IMAGE_VARIABLE: REACHES,
    MIRROR_VARIABLE: REACHES,
    **dict.fromkeys(PINNED_IMAGES, REACHES),
    "RELATED_IMAGE_BUILDAH": ONLY_OURS,
    **dict.fromkeys(PROXY_VARIABLES, NAMED),
}


class Outcome(NamedTuple):
    written: str
    status: dict

    @property
    def conditions(self):
        return {each["type"]: each["reason"] for each in self.status["conditions"]}

    def warns_of(self, subject):
        return any(each["subject"] == subject for each in self.status.get("warnings", ()))


def outcome(spec, *, has_kmm):
    """Of a first install. Revisions hold every setting, and so show nothing."""
    world, _ = fleet(1, KERNELS[:1])
    if not has_kmm:
        world.served |= dict.fromkeys(kinds.KMM, False)
    if spec.get("dependsOn"):
        world.set_spec({"kernelModule": {"moduleName": "ice", "image": "r/driver:1"}}, "nic")
    world.set_spec(spec)
    pods, create_pod = [], world.create_pod
    world.create_pod = lambda *given, **fields: pods.append(given[2]) or create_pod(*given, **fields)
    run(world)
    plan = world.operator.plans["p"]
    objects = [each.obj for each in plan.effects.children if each.obj["kind"] != kinds.REVISION.name]
    if (asked := plan.policy.spec.kernel_module).makes_images and world.objects[kinds.JOB]:
        # This world's Jobs find their image, so none that builds is made.
        recipe = recipe_for(plan.context, asked, KERNELS[0], "r/driver:1", None)
        objects.append(BuildPod(plan.context, recipe, Task.BUILD).spec())
    return Outcome(json.dumps([objects, pods]), world.operator.status())


def test_the_table_has_every_field():
    paths = {row.path for row in ROWS}
    fields = {".".join(path) for path in fields_of(Spec)}
    leaves = (field for field in fields if not any(other.startswith(f"{field}.") for other in fields))
    assert [leaf for leaf in leaves if not any(f"{leaf}.".startswith(f"{path}.") for path in paths)] == []
    assert paths <= fields


def spec_with(row):
    path = "kernelModule.kernelMappings" if ".kernelMappings." in row.path else row.path
    spec = (
        with_value(BASE, "kernelModule.kernelMappings", mapping(build=BUILD)) if path.endswith(NEED_A_BUILD) else BASE
    )
    spec = with_value(spec, "kernelModule.image", "") if path.endswith("source") else spec
    return with_value(spec, path, row.value)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.path)
def test_a_field(row):
    ours, theirs = (outcome(spec_with(row), has_kmm=has_kmm) for has_kmm in (False, True))
    summary = theirs.status["kernelModule"]
    assert summary["loader"] == ("DaemonSet" if row.answer == MOVES else "KMM")
    assert ours.conditions == theirs.conditions
    if row.answer != ABOVE:
        assert any(mark in ours.written for mark in row.marks)
        assert any(mark in theirs.written for mark in row.marks) == (row.answer != NAMED)
    assert theirs.warns_of(row.path) == (row.answer == NAMED)
    assert row.answer != MOVES or row.path.removesuffix(".dkms") in summary["loaderReason"]


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_variable(variable, monkeypatch):
    value, answer = "marked.example.com" if variable == MIRROR_VARIABLE else "r/marked:1", VARIABLES[variable]
    agent_image = value if variable == AGENT_IMAGE_VARIABLE else operator.AGENT_IMAGE
    monkeypatch.setattr(operator, "_SETTINGS", settings_from(operator.NAMESPACE, agent_image, {variable: value}))
    mode = "dra" if variable.endswith("DRA") else "dp"
    spec = with_value(BASE, "kernelModule.kernelMappings", mapping(build=BUILD))
    spec |= {"resourceRegistration": mode, "resourceMonitoring": True}
    ours, theirs = (outcome(spec, has_kmm=has_kmm) for has_kmm in (False, True))
    assert "marked" in ours.written and ("marked" in theirs.written) == (answer == REACHES)
    assert theirs.warns_of(variable) == (answer == NAMED)
