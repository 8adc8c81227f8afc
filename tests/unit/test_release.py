"""What the image is made from, and what `make release` refuses before it builds anything."""

import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from hack.lab.tools import ROOT


def test_the_base_is_pinned_by_digest():
    assert re.search(r"^ARG BASE=\S+@sha256:[0-9a-f]{64}\nFROM \$\{BASE\}$", (ROOT / "Containerfile").read_text(), re.M)


def test_the_lock_meets_the_projects_requirements_and_holds_only_versions_and_hashes():
    text, project = (ROOT / "requirements.lock").read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())
    entry = r"([a-z0-9-]+)==(\S+)(?: ; [^/\n]+)?(?: \\\n    --hash=sha256:[0-9a-f]{64})+\n"
    assert re.fullmatch(r"(#[^/\n]*\n)*", re.sub(entry, "", text))
    locked = dict(re.findall(entry, text))
    for needed in map(Requirement, (*project["project"]["dependencies"], *project["build-system"]["requires"])):
        assert locked[needed.name] in needed.specifier, "run make lock"


@pytest.mark.parametrize(
    ("registry", "builder", "says"),
    [
        ("registry.example.com", "false", "Name your registry"),
        ("https://127.0.0.1:1", "false", "Name your registry"),
        ("127.0.0.1:1", "/nonexistent/docker", "BUILDER=podman"),
        ("127.0.0.1:1", "false", "not complete"),
    ],
)
def test_a_release_that_cannot_be_made_says_why_and_prints_no_command(tmp_path, registry, builder, says):
    options = (f"--registry={registry}", f"--builder={builder}", "--platforms=linux/amd64", "--build-flags=")
    command = [sys.executable, "-m", "hack.release", *options, f"--into={tmp_path}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "") and says in result.stderr
