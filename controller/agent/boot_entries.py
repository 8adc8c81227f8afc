"""What the host's boot script reads: for each driver, a file with a field on each line.

MODULE.good is for every boot. MODULE.next is for one boot alone, and comes first. The lines are data to the script, so
nothing that a user wrote becomes shell.
"""

import json
from dataclasses import asdict
from pathlib import Path

from controller.agent import attempts, kernel, links
from controller.agent.image import LoadPlan
from controller.agent.kernel import STATE
from controller.agent.parameters import as_word
from controller.agent.record import Record

FOLDER = STATE / "boot"


def good(module: str) -> Path:
    return FOLDER / f"{module}.good"


def for_next_boot(module: str) -> Path:
    return FOLDER / f"{module}.next"


def text(build: Record, plan: LoadPlan, remove: list[str], beneath: list[str]) -> str:
    """`remove` is the host's modules that must go first, and `beneath` the drivers that must load first."""
    going = list(dict.fromkeys([*remove, *reversed(build.loaded)]))
    lines = [
        f"kernel {kernel.release()}",
        f"boot {kernel.boot_id()}",
        f"files {build.files}",
        f"attempts {attempts.file_of(build).name}",
        f"beneath {' '.join(beneath)}",
        f"remove {' '.join(going)}",
        # A blacklist must not leave a NIC with no driver in a boot that cannot have ours.
        f"stand-ins {' '.join(links.host_modules_for(going))}",
        f"fence {' '.join(name for name in going if name not in plan.steps)}",
        *(
            f"step host {step}"
            if isinstance(step, str)
            else f"step insert {step.name} {' '.join(map(as_word, build.named.get(step.name, [])))}"
            for step in plan.steps
        ),
        *(f"step wish {name}" for name in plan.afterwards),
        f"record {json.dumps(asdict(build))}",
    ]
    return "".join(f"{line}\n" for line in lines)


def field(entry: Path, name: str) -> str:
    lines = (line.partition(" ") for line in kernel.read(entry).split("\n"))
    return next((value for key, _, value in lines if key == name), "")


def build_in(entry: Path) -> Record:
    return Record.parse(json.loads(field(entry, "record")))


def builds(module: str) -> list[Record]:
    return [build_in(entry) for entry in (good(module), for_next_boot(module)) if entry.exists()]
