"""How quick the simulation is, beside the last commit whose planner kept nothing from one pass to the next."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hack.bench.fleet import Row
from hack.lab.released import unpack
from hack.lab.tools import ROOT

_BASELINE = "a653e29"


def _simulate(checkout: Path, count: int) -> tuple[float, str]:
    """Histories a second on one core, and all that it printed."""
    command = [sys.executable, "-m", "tests.simulation", f"--histories={count}"]
    printed = subprocess.check_output(command, cwd=checkout, text=True)
    return float(re.findall(r"([\d.]+) a second", printed)[0]), printed


def histories(size: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        unpack(_BASELINE, Path(folder))
        (ours, printed), (before, _) = _simulate(ROOT, size // 5), _simulate(Path(folder), size // 5)
    at_most = ours / (1 - int(re.findall(r"wrote nothing took (\d+)%", printed)[0]) / 100)
    baseline = f"commit `{_BASELINE}` {before:.1f}; floor {at_most:.1f}, {at_most / before:.2f} x"
    yield "Simulated histories a second", f"{ours:.1f}, {ours / before:.2f} x", baseline, "2 x"
