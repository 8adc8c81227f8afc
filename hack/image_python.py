"""Makes a virtual environment with the image's version of Python, from conda-forge, and the packages of its lock."""

import re
import subprocess
import sys
from pathlib import Path

from hack.lab import tools
from hack.lab.tools import ROOT


def version() -> str:
    (found,) = re.findall(r"^ARG BASE=\S*python:(\d+\.\d+)", (ROOT / "Containerfile").read_text(), re.MULTILINE)
    return str(found)


def make(folder: Path) -> None:
    subprocess.run([tools.programs((f"python {version()}.*", "pip")) / "python", "-m", "venv", folder], check=True)
    install: list[str | Path] = [folder / "bin/pip", "install", "--quiet"]
    subprocess.run([*install, "--require-hashes", "--only-binary=:all:", "-r", ROOT / "requirements.lock"], check=True)
    # pip keeps what is installed already, wherever that will do.
    subprocess.run([*install, "--editable", f"{ROOT}[dev]"], check=True)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
