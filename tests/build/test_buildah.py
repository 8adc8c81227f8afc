"""A Job's own commands, run on this machine by Debian's buildah and by the release series that Jobs are pinned to."""

import json
import os
import re
import shutil
import subprocess

import pytest

from api import kinds
from controller.builder import credentials
from controller.builder import main as builder
from controller.images.build_pod import DEFAULT_IMAGE, BuildPod
from controller.images.recipe import recipe_for
from controller.loaders.build_jobs import Task
from controller.objects.context import PlanContext
from controller.snapshot.clock import Clock
from controller.snapshot.policy import trim_policy
from controller.snapshot.snapshot import Settings, Snapshot
from hack.lab.tools import programs
from hack.vm import images
from hack.vm.debian import cached, unpack
from hack.vm.registry import PASSWORD, USER

PINNED_SERIES = re.search(r":v(\d+\.\d+)\.", DEFAULT_IMAGE)[1]
IN_THE_POD = ("/work", "/etc/containers/registries.conf.d", builder.DOCKERFILE, builder.AUTHORITIES, "/host")


class Job:
    """The folders of its pod are under `root`."""

    def __init__(self, root, registry, path):
        self.root, self.registry, self.path, self.logs = root, registry, path, {}
        for folder in ("work", "dockerfile", "ca", "host/lib/modules", "bin"):
            (root / folder).mkdir(parents=True)
        shutil.copy(registry.certificate, root / "ca")

    def run(self, tag, instructions, to_push):
        """Returns its failure, if it has one."""
        host, root = self.registry.host, self.root
        (root / "dockerfile/dockerfile").write_text(dockerfile := f"FROM {host}/base:1\n{instructions}\n")
        mapping = {"regexp": ".", "build": {"dockerfileConfigMap": {"name": "d"}}}
        module = {"image": f"{host}/built:{tag}", "kernelMappings": [mapping], "buildLimits": {"jobs": 3}}
        policy = trim_policy({"metadata": {"name": "p"}, "spec": {"kernelModule": module}})
        objects = {kinds.CONFIG_MAP: {"d": {"data": {"dockerfile": dockerfile}}}}
        context = PlanContext(policy, Snapshot(Settings("ns", "agent"), objects=objects), Clock(0))
        recipe = recipe_for(context, policy.spec.kernel_module, "6.1.0", module["image"], None)
        (root / "work/todo").touch()
        steps = {each["name"]: each for each in BuildPod(context, recipe, Task.BUILD).spec()["initContainers"]}
        for step, auths in (("build", self.registry.access.auths), ("push", to_push)):
            (auth := root / f"{step}.json").write_text(
                json.dumps({"auths": credentials.for_hosts(auths, recipe.hosts)})
            )
            variables = {"PATH": self.path, "REGISTRY_AUTH_FILE": str(auth), "HOME": str(root)}
            # A newer buildah wants this program to be there, though no build uses it.
            helpers = cached("netavark", "", lambda into: unpack(["netavark"], into)) / "usr/lib/podman"
            variables["CONTAINERS_HELPER_BINARY_DIR"] = str(helpers)
            subprocess.run(list(map(self._moved, steps[step]["command"])), env=variables, check=True)
            self.logs[step] = (root / "work/log").read_text()
        if (failed := root / "work/failed").exists():
            return builder.failure_in((root / "work/log").read_text().strip(), failed.read_text().strip())
        return None

    def _moved(self, word):
        return re.sub(rf"(?<![\w.:])({'|'.join(IN_THE_POD)})\b", rf"{self.root}\1", word.replace("$$", "$"))


@pytest.fixture(scope="module", params=["Debian's", PINNED_SERIES])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def path(version, registry):
    images.push(images.build_base(), f"{registry.host}/base:1", f"{USER}:{PASSWORD}")
    pinned = [str(programs((f"buildah {PINNED_SERIES}.*",)))] if version == PINNED_SERIES else []
    return os.pathsep.join([*pinned, "/usr/bin", "/usr/sbin", "/bin"])


@pytest.fixture
def job(tmp_path, registry, path):
    return Job(tmp_path, registry, path)


def test_it_pushes_with_a_wildcard_and_a_password_and_the_image_keeps_no_limit(job, registry, version):
    tag, wildcard = version.replace("'", ""), {f"127.0.*.1:{registry.port}": {"username": USER, "password": PASSWORD}}
    assert job.run(tag, 'RUN echo "nproc is told $OMP_NUM_THREADS."', wildcard) is None
    # Debian's is too old to pass that on, and only the limit on its CPUs holds there.
    assert version != PINNED_SERIES or "nproc is told 3." in job.logs["build"]
    assert registry.has(f"built:{tag}")
    configs = (path.read_bytes() for path in (registry.certificate.parent / "images").rglob("data"))
    variables = [json.loads(each)["config"].get("Env") for each in configs if builder.INPUTS.encode() in each]
    assert variables and "OMP_NUM_THREADS" not in str(variables)


@pytest.mark.parametrize(
    ("instructions", "password", "reason"),
    [
        ("RUN echo unauthorized: authentication required; false", PASSWORD, "BuildFailed"),
        ("RUN echo a > /dev/full", PASSWORD, "Starved"),
        ("RUN true", "wrong", "RegistryDenied"),
    ],
)
def test_a_failure_is_put_down_to_its_cause(job, registry, instructions, password, reason):
    failure = job.run("never", instructions, {registry.host: {"username": USER, "password": password}})
    assert failure.reason == reason and not registry.has("built:never"), failure
