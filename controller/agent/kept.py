"""The builds whose files the node keeps: the one that runs, the one before it, and those that it loads at boot."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from controller.agent import attempts, boot_entries, image, insertion, kernel, storage
from controller.agent.image import LoadPlan
from controller.agent.kernel import Failure
from controller.agent.module_file import ModuleFile
from controller.agent.record import KEPT, Record


def keep_files(build: Record, plan: LoadPlan) -> None:
    storage.make_folder(build.files)
    for file in plan.files:
        storage.copy(file.plain, build.files / f"{file.name}.ko")
    if plan.firmware:
        storage.make_folder(build.files / "firmware")
        for path in filter(Path.is_file, plan.firmware.rglob("*")):
            storage.copy(path, build.files / "firmware" / path.relative_to(plan.firmware))


def files_of(build: Record) -> list[ModuleFile]:
    return [ModuleFile(name, build.files / f"{name}.ko") for name in build.loaded]


def plan_of(build: Record) -> LoadPlan:
    """How to load a kept build into a kernel that has none of what it needs."""
    files = {file.name: file for file in files_of(build)}
    plan = LoadPlan(shared=list(build.shared))

    def of_the_host(names: list[str]) -> list[str]:
        return [name for name in names if name not in (*files, *plan.steps) and kernel.host_chain(name)]

    for file in files.values():
        plan.steps += [*of_the_host(file.dependencies + file.soft_dependencies("pre")), file]
    plan.steps += of_the_host(plan.shared)
    plan.afterwards = of_the_host([name for file in files.values() for name in file.soft_dependencies("post")])
    return plan


def _previous_file(module: str) -> Path:
    return KEPT / module / "previous.json"


def _previous(module: str) -> Record:
    return Record.parse({"module": module} | storage.read_json(_previous_file(module)))


def note_previous(successor: Record) -> None:
    """The build that the node had last, in this boot or an earlier one, in case its successor comes to be barred."""
    last = Record.last_of(successor.module)
    if last.loaded and last.fingerprint != successor.fingerprint and not attempts.are_spent(last):
        storage.write(_previous_file(last.module), json.dumps(asdict(last)))


def previous(module: str) -> tuple[Record, LoadPlan] | None:
    """None unless there is one that fits this kernel, and is not barred itself."""
    build = _previous(module)
    if not build.loaded or attempts.are_spent(build):
        return None
    try:
        plan = plan_of(build)
        for file in plan.files:
            image.check_fits(file, kernel.release())
        plan.steps = [
            step if isinstance(step, str) else ModuleFile(step.name, insertion.stage(build, step.name))
            for step in plan.steps
        ]
    except (Failure, OSError):
        return None
    return build, plan


def tidy(module: str) -> None:
    """Deletes the files of every other build, and the driver's folder once nothing is left to remember."""
    record = Record.of(module)
    builds = [record, _previous(module), *boot_entries.builds(module)]
    needed = {build.files for build in builds if build.modules}
    is_empty = not (needed or record.displaced or record.borrowed)
    for path in [KEPT / module] if is_empty else set((KEPT / module).glob("*/")) - needed:
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        KEPT.rmdir()


def forget(module: str) -> None:
    shutil.rmtree(KEPT / module, ignore_errors=True)
    tidy(module)
