"""What `make release` has pushed, as read back from the registry."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from api import VERSION
from hack import image_python
from hack.lab import tools
from hack.lab.tools import ROOT
from hack.release import SBOM_TYPE


def oras(pushed, *arguments):
    return pushed.run(tools.programs(tools.PUBLISHING) / "oras", *arguments)


def documents(pushed, part, pattern):
    container = pushed.run(*pushed.builder, "from", "--pull-always", pushed.parts[part]).strip()
    root = Path(pushed.run(*pushed.builder, "mount", container).strip())
    return [each for file in root.glob(pattern) for each in yaml.safe_load_all(file.read_text())]


def test_each_tag_is_the_digest_that_is_listed(pushed):
    assert pushed.parts.keys() == {"image", "bundle-image", "catalog-image", "chart"}
    for name in pushed.parts.values():
        repository, digest = name.removeprefix("oci://").split("@")
        assert oras(pushed, "resolve", f"{repository}:{VERSION}").strip() == digest


def test_each_part_names_the_next_by_digest(pushed):
    image, chart = pushed.parts["image"], pushed.parts["chart"]
    assert pushed.command == f"helm install kmod-operator {chart} --namespace default\n"
    rendered = pushed.run(tools.programs(tools.PACKAGING) / "helm", "template", chart)
    assert rendered.count(image) == 2 and "registry.example.com" not in rendered

    (csv,) = documents(pushed, "bundle-image", "manifests/*.clusterserviceversion.yaml")
    (deployment,) = csv["spec"]["install"]["spec"]["deployments"]
    assert deployment["spec"]["template"]["spec"]["containers"][0]["image"] == image
    assert all("@sha256:" in each["image"] for each in csv["spec"]["relatedImages"])

    _, channel, bundle = documents(pushed, "catalog-image", "configs/*/*.yaml")
    assert bundle["image"] == pushed.parts["bundle-image"] and bundle["relatedImages"] == csv["spec"]["relatedImages"]
    # So OLM upgrades to it from every earlier release.
    assert channel["entries"] == [{"name": csv["metadata"]["name"], "skipRange": f"<{VERSION}"}]
    for file in ("subscription.yaml", "cluster-extension.yaml", "cluster-extension-unchecked.yaml"):
        assert pushed.parts["catalog-image"] in (pushed.folder / "dist/config/olm" / file).read_text()


def test_the_image_has_an_sbom_which_shows_just_the_locks_packages(pushed):
    image = pushed.parts["image"]
    (found,) = json.loads(oras(pushed, "discover", "--format=json", f"--artifact-type={SBOM_TYPE}", image))["manifests"]
    oras(pushed, "pull", f"{image.partition('@')[0]}@{found['digest']}", "--output=sbom")
    components = json.loads((pushed.folder / "sbom/sbom-linux-amd64.cdx.json").read_text())["components"]
    ours = {
        (re.sub(r"[_.]", "-", each["name"].lower()), each["version"])
        for each in components
        if each.get("purl", "").startswith("pkg:pypi/") and "/opt/kmod/" in json.dumps(each["properties"])
    }
    locked = re.findall(r"^(?!setuptools)(\S+)==(\S+)", (ROOT / "requirements.lock").read_text(), re.MULTILINE)
    assert ours == {*locked, ("kmod-operator", VERSION)}
    assert {"kmod", "zstd"} <= {each["name"] for each in components if each.get("purl", "").startswith("pkg:deb/")}


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_lock_has_a_wheel_of_each_package_for_the_images_python(tmp_path, machine):
    tags = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 42)))
    options = [f"--python-version={image_python.version()}", *(f"--platform={tag}_{machine}" for tag in tags)]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--require-hashes", "--only-binary=:all:"]
    subprocess.run([*download, *options, "-r", ROOT / "requirements.lock", "--dest", tmp_path], check=True)
    assert list(tmp_path.glob(f"pydantic_core-*{machine}.whl"))
