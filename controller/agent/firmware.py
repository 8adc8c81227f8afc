"""Makes the drivers' firmware findable without writing to /lib/firmware, which may be read-only."""

import glob
import shutil
from pathlib import Path

from controller.agent import kernel, system
from controller.agent.kernel import HOST, STATE, Json
from controller.agent.module_file import ModuleFile
from controller.agent.record import Record
from controller.agent.storage import load_json, save_json

_SEARCH_PATH = kernel.MODULES / "firmware_class/parameters/path"
_LINKS = STATE / "firmware"
_BEFORE = STATE / "firmware.json"
_NAMED_FILES = 3


def _link(source: Path, as_the_host_sees_it: Path) -> None:
    for file in source.rglob("*"):
        link = _LINKS / file.relative_to(source)
        if not file.is_dir() and not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(as_the_host_sees_it / file.relative_to(source))


def note_replaced_path(path: str) -> None:
    save_json(_BEFORE, {"path": path})


def publish() -> None:
    """The kernel has one extra search path, so ours links every driver's files and those of the path it replaced."""
    folders = [record.files / "firmware" for record in Record.all() if (record.files / "firmware").is_dir()]
    current = kernel.read(_SEARCH_PATH)
    before = load_json(_BEFORE).get("path", "") if current == str(_LINKS) else current
    shutil.rmtree(_LINKS, ignore_errors=True)
    if not folders:
        if current == str(_LINKS):
            # An empty write would never reach the kernel.
            _SEARCH_PATH.write_text(before or "\0")
        _BEFORE.unlink(missing_ok=True)
        return
    note_replaced_path(before)
    for folder in folders:
        _link(folder, folder)
    if before:
        _link(HOST / before.lstrip("/"), Path(before))
    _SEARCH_PATH.write_text(str(_LINKS))


def _nowhere(files: list[ModuleFile], in_the_image: Path | None) -> list[str]:
    """The firmware that these modules declare, and that the kernel would not find."""
    trees = [f"/lib/firmware/{part}" for part in (f"updates/{kernel.release()}", "updates", kernel.release(), "")]
    places = (*trees, *filter(None, [kernel.read(_SEARCH_PATH)]))
    on_the_host = (system.path(system.resolved(Path("/", place))) for place in places)
    folders = [folder for folder in (in_the_image, *on_the_host) if folder and folder.is_dir()]

    def is_found(name: str) -> bool:
        """A name may be a pattern, and its file compressed."""
        paths = (folder / f"{name}{suffix}" for folder in folders for suffix in ("", ".xz", ".zst"))
        return any(glob.glob(str(path)) for path in paths)

    return sorted({name for file in files for name in file.info["firmware"] if not is_found(name)})


def warning(files: list[ModuleFile], in_the_image: Path | None) -> Json:
    """By its reason. It is no failure, since many drivers declare files that only some devices need."""
    if not (missing := _nowhere(files, in_the_image)):
        return {}
    more = f" and {len(missing) - _NAMED_FILES} more" if len(missing) > _NAMED_FILES else ""
    names = f"{', '.join(missing[:_NAMED_FILES])}{more}"
    return {"FirmwareNotFound": f"The driver declares firmware that neither the image nor the node has: {names}."}
