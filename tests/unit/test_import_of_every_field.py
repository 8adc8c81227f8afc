"""Each field of KMM's Module is carried into the policy, or import says that it is not."""

import json
import os
from pathlib import Path

import pytest
import yaml

from tests.unit.test_import import DRA, PLUGIN, imported, module

CARRIED, SAID = "carried", "said"
CONTAINER, MAPPING = "moduleLoader.container", "moduleLoader.container.kernelMappings"
NAME, IMAGE, TLS = {"name": "marked"}, "r.example.com/marked:1", {"insecure": True}
BUILD = {"dockerfileConfigMap": {"name": "d"}}
SIGN = {"keySecret": {"name": "k"}, "certSecret": {"name": "c"}, "filesToSign": ["/opt/a.ko"]}


def beneath(paths, fields):
    return {f"{path}.{name}": row for path in paths for name, row in fields.items()}


# By path: a value, and what becomes of it. A value that is carried shows as the word "marked", or as itself.
FIELDS = {
    "selector": ({"marked": "yes"}, CARRIED),
    "tolerations": ([{"key": "marked", "operator": "Exists"}], CARRIED),
    "imageRepoSecret": (NAME, CARRIED),
    "imageRebuildTriggerGeneration": (2, SAID),
    "moduleLoader.serviceAccountName": ("marked", CARRIED),
    f"{CONTAINER}.version": ("marked", CARRIED),
    f"{CONTAINER}.imagePullPolicy": ("Never", CARRIED),
    f"{MAPPING}.regexp": ("marked", CARRIED),
    f"{MAPPING}.literal": ("marked", CARRIED),
    **beneath(
        (CONTAINER, MAPPING),
        {
            "containerImage": (IMAGE, CARRIED),
            "inTreeModuleToRemove": ("marked", CARRIED),
            "inTreeModulesToRemove": (["marked"], CARRIED),
            "registryTLS": (TLS, CARRIED),
            "build.baseImageRegistryTLS": (TLS, CARRIED),
            "build.buildArgs": ([{"name": "A", "value": "marked"}], CARRIED),
            "build.dockerfileConfigMap": (NAME, CARRIED),
            "build.kanikoParams": ({"tag": "debug"}, SAID),
            "build.secrets": ([NAME], CARRIED),
            "build.selector": ({"marked": "yes"}, CARRIED),
            "sign.certSecret": (NAME, CARRIED),
            "sign.keySecret": (NAME, CARRIED),
            "sign.filesToSign": (["/opt/marked.ko"], CARRIED),
            "sign.unsignedImage": (IMAGE, CARRIED),
            "sign.unsignedImageRegistryTLS": (TLS, SAID),
        },
    ),
    **beneath(
        [f"{CONTAINER}.modprobe"],
        {
            "moduleName": ("marked", CARRIED),
            "parameters": (["marked=1"], CARRIED),
            "firmwarePath": ("/marked", CARRIED),
            "modulesLoadingOrder": (["acme", "marked"], CARRIED),
            "dirName": ("/usr", SAID),
            "args": ({"load": ["--force"]}, SAID),
            "rawArgs": ({"load": ["-d", "/elsewhere", "acme"], "unload": ["-r", "acme"]}, SAID),
        },
    ),
    **beneath(
        ("devicePlugin", "dra"),
        {
            "automountServiceAccountToken": (False, CARRIED),
            "serviceAccountName": ("marked", CARRIED),
            "volumes": ([{"name": "marked", "emptyDir": {}}], CARRIED),
            **beneath(
                ("container", "initContainer"),
                {
                    "image": (IMAGE, CARRIED),
                    "imagePullPolicy": ("Never", CARRIED),
                    "command": (["marked"], CARRIED),
                    "args": (["marked"], CARRIED),
                    "env": ([{"name": "A", "value": "marked"}], CARRIED),
                    "resources": ({"limits": {"example.com/marked": "1"}}, CARRIED),
                    "volumeMounts": ([{"name": "v", "mountPath": "/marked"}], CARRIED),
                },
            ),
        },
    ),
    "dra.driverName": ("marked.example.com", CARRIED),
    "dra.deviceClasses": ([NAME], SAID),
}
# What a section needs in order to be there at all.
SECTIONS = {"build": BUILD, "sign": SIGN, "devicePlugin": PLUGIN, "dra": DRA, "initContainer": PLUGIN["container"]}


def module_with(path, value):
    *folders, name = path.split(".")
    obj = module()
    holder = obj["spec"]
    for folder in folders:
        holder = holder.setdefault(folder, json.loads(json.dumps(SECTIONS.get(folder, {}))))
        holder = holder[0] if isinstance(holder, list) else holder
    if name == "literal":
        del holder["regexp"]
    holder[name] = value
    return obj


@pytest.mark.parametrize("path", FIELDS)
def test_a_field(path):
    (value, fate), name = FIELDS[path], path.rpartition(".")[2]
    result = imported(module_with(path, value))
    if fate == SAID:
        assert result.code == 1 and name in result.said
    else:
        mark = "marked" if "marked" in str(value) else json.dumps({name: value})[1:-1]
        assert result.code == 0 and mark in json.dumps(result.spec)


def test_builds_on_different_nodes_cannot_be_carried_and_a_secret_that_pushes_is_named():
    mappings = [{"regexp": pool, "containerImage": IMAGE, "build": BUILD | {"selector": {"a": pool}}} for pool in "ab"]
    result = imported(module(container={"kernelMappings": mappings}, imageRepoSecret=NAME))
    assert result.code == 1 and "build.selector" in result.said and "pushSecret" in result.said


def paths_in(schema, path=""):
    fields = schema.get("items", schema).get("properties")
    if not fields or path in FIELDS:
        return [path]
    return [found for name, field in fields.items() for found in paths_in(field, f"{path}.{name}".lstrip("."))]


@pytest.mark.skipif("UPSTREAM_CRDS" not in os.environ, reason="needs KMM's own CRD")
def test_the_table_has_every_field_of_kmms_own_crd():
    crd = yaml.safe_load(Path(os.environ["UPSTREAM_CRDS"], "kmm.sigs.x-k8s.io_modules.yaml").read_text())
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    assert sorted(paths_in(schema)) == sorted(FIELDS)
