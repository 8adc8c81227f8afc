"""The released operators, taken from git, and a lab that starts with one of them installed."""

import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import yaml

from api import Json, labels
from hack.lab.lab import AGENT_IMAGE, NAMESPACE, Lab, Operator
from hack.lab.process import clean_environment

# The commit of each release, by the format in which it stores its progress.
COMMITS = FORMAT_1, FORMAT_2 = "9177f60", "b1d79ac"
CHECKOUT = Path(__file__).resolve().parents[2]

# What pip would write for a console script, and a check that it runs nothing but the release.
_SCRIPT = """\
import sys
from {module} import {function}
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ("api", "controller") and not module.__file__.startswith({folder!r}):
        sys.exit(f"{{module.__file__}} is not part of the release")
sys.exit({function}())
"""


def console_scripts(source: Path) -> dict[str, str]:
    """The entry point of each, as module:function."""
    return dict(tomllib.loads((source / "pyproject.toml").read_text())["project"]["scripts"])


def read_manifests(command: list[str | Path], image: str, environment: dict[str, str] | None = None) -> list[Json]:
    printed = subprocess.check_output(
        [*command, "manifests", f"--namespace={NAMESPACE}", f"--image={image}"],
        env=clean_environment() | (environment or {}),
    )
    return list(yaml.safe_load_all(printed))


def unpack(commit: str, folder: Path) -> None:
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", commit], capture_output=True)
    if archive.returncode:
        raise LookupError(
            f"Commit {commit} cannot be read from git. In a shallow clone, run "
            f"`git fetch --unshallow`. git said: {archive.stderr.decode().strip()}"
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


class Release:
    """The released source, which runs on this venv's Python and libraries."""

    def __init__(self, commit: str, folder: Path) -> None:
        self.commit, self.folder = commit, folder
        unpack(commit, folder)
        # -S skips the venv's .pth files, one of which would fill any gap in the release from this checkout.
        self.python: list[str | Path] = [sys.executable, "-S", "-P"]
        libraries = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
        self.environment = {"PYTHONPATH": ":".join([str(folder), *libraries])}
        module, function = console_scripts(folder)[labels.OPERATOR].split(":")
        script = folder / labels.OPERATOR
        script.write_text(_SCRIPT.format(module=module, function=function, folder=f"{folder}/"))
        self.command = [*self.python, script]

    def cli(self, *arguments: object, stdin: str | None = None) -> subprocess.CompletedProcess[str]:
        command, environment = [*self.command, *map(str, arguments)], clean_environment() | self.environment
        return subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment)


class ReleasedOperator(Operator):
    def __init__(self, lab: "ReleasedLab", server: str) -> None:
        self._release = lab.release
        super().__init__(lab, server=server, environment=lab.release.environment)

    def start(self) -> None:
        # Only the program differs. The arguments are those of any operator in a lab.
        self.command = [*self._release.command, *self.command[self.command.index("run") :]]
        super().start()


class ReleasedLab(Lab):
    """It has the released CRD and rights, and has never seen this checkout's."""

    def __init__(self, release: Release, definitions: list[Json]) -> None:
        super().__init__(definitions)
        self.release = release

    def first_manifests(self) -> list[Json]:
        return read_manifests(self.release.command, AGENT_IMAGE, self.release.environment)

    def start_released_operator(self, server: str = "") -> Operator:
        self.operators.append(ReleasedOperator(self, server))
        return self.operators[-1]
