import json

import pytest

from api import labels
from api.v1alpha1.kernel_module import KernelModule
from controller.drivers.resolve import resolve
from hack.lab import crds

NAMES = labels.Names("p", "drv")
OBSERVED = crds.UPSTREAM and crds.UPSTREAM.parent / "data/kernel-images.json"


def driver(kernel="6.8.0-59-generic", **fields):
    return resolve(KernelModule.model_validate({"image": "r/xe:1", **fields}), kernel, NAMES)


@pytest.mark.skipif(
    not OBSERVED or not OBSERVED.exists(), reason="needs the images that real KMM chose, beside UPSTREAM_CRDS"
)
def test_every_real_kernel_gets_the_image_that_kmm_chose():
    observed = json.loads(OBSERVED.read_text())
    drivers = {kernel: driver(kernel, **observed["policy"]["spec"]["kernelModule"]) for kernel in observed["images"]}
    assert {kernel: found and found.image for kernel, found in drivers.items()} == observed["images"]
    assert len({found.digest for found in drivers.values() if found}) == sum(map(bool, drivers.values()))


@pytest.mark.parametrize(
    ("kernel", "template", "tag"),
    [
        ("6.1.2+", "${KERNEL_FULL_VERSION}", "6.1.2"),
        ("6.1.2+deb12-amd64", "$KERNEL_VERSION", "6.1.2_deb12-amd64"),
        ("5.14.0-70.el9", "$KERNEL_XYZ-$KERNEL_X.${KERNEL_Y}z$KERNEL_Z", "5.14.0-5.14z0"),
        ("6.1-rc1", "$KERNEL_XYZ", "6.1.rc1"),
        ("6.1.2", "$MOD_NAMESPACE.$MOD_NAME", "drv.p-gpu"),
    ],
)
def test_templates(kernel, template, tag):
    assert driver(kernel, image=f"r/xe:{template}").image == f"r/xe:{tag}"


@pytest.mark.parametrize(
    ("mapping", "kernel", "matches"),
    [
        ({"regexp": "generic"}, "6.8.0-59-generic", True),
        ({"regexp": r"^[[:digit:]]\."}, "6.8.0", True),
        ({"literal": "6.12.55"}, "6.12.55+", True),
        ({"literal": "6.12.55+"}, "6.12.55+", False),
        ({"literal": "6.12"}, "6.12.55", False),
        ({"regexp": "."}, "6.12", False),
    ],
)
def test_matching(mapping, kernel, matches):
    assert bool(driver(kernel, kernelMappings=[mapping])) == matches


@pytest.mark.parametrize(
    ("parent", "own", "removed"),
    [
        ([], None, "x-e"),
        (["a"], None, "x-e a"),
        (["a", "x_e"], None, "a x_e"),
        (["a"], ["b"], "x-e b"),
        (["a"], [], "x-e"),
    ],
)
def test_in_tree_removal(parent, own, removed):
    found = driver(
        moduleName="x-e", inTreeModulesToRemove=parent, kernelMappings=[{"regexp": ".", "inTreeModulesToRemove": own}]
    )
    assert found.remove == tuple(removed.split())


@pytest.mark.parametrize(
    ("edit", "reloads"),
    [
        ({"image": "r/xe:2"}, True),
        ({"moduleName": "i915"}, True),
        ({"parameters": ["a=1"]}, True),
        ({"firmwarePath": "/fw"}, True),
        ({"modulesLoadingOrder": ["xe", "a"]}, True),
        ({"inTreeModulesToRemove": ["a"]}, True),
        ({"inTreeModulesToRemove": ["xe"]}, False),
        ({"imagePullPolicy": "Always", "skipTLSVerify": True, "serviceAccountName": "a"}, False),
        ({"version": "2", "upgradePolicy": {"paused": True}}, False),
        ({"kernelMappings": [{"literal": "1.2.3", "containerImage": "r/other:1"}, {"regexp": "."}]}, False),
    ],
)
def test_which_edits_reload_a_driver(edit, reloads):
    assert (driver(**edit).digest != driver().digest) == reloads
