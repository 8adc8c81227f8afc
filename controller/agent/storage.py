"""Files on the node's disk. The power may fail at any line, so each is whole and on the disk before it is relied on."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from controller.agent import kernel
from controller.agent.kernel import Json


def sync(path: Path) -> None:
    """A file or a folder. Syncing everything could wait for ever on someone's network mount."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir()
        sync(folder.parent)


def _draft_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def replace(path: Path, make: Callable[[Path], object]) -> None:
    """`make` writes the new file, at the path that it is given."""
    make_folder(path.parent)
    make(draft := _draft_of(path))
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def write(path: Path, text: str) -> None:
    replace(path, lambda draft: draft.write_text(text))


def copy(source: Path, path: Path) -> None:
    """Content alone, since a copy of the file's attributes would carry one pod's SELinux label to the host."""
    replace(path, lambda draft: shutil.copyfile(source, draft))


def delete(path: Path, *, with_folder: bool = True) -> None:
    """With its folder, once that is empty."""
    _draft_of(path).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        path.unlink()
        sync(path.parent)
    if with_folder:
        with suppress(OSError):
            path.parent.rmdir()


def read_json(path: Path) -> Json:
    """Empty if it is missing or damaged."""
    try:
        stored: Json = json.loads(path.read_text())
    except (OSError, ValueError):
        return {}
    return stored


def load_json(path: Path) -> Json:
    """Empty unless it was saved in this boot, since a reboot undoes everything."""
    stored = read_json(path)
    return stored if stored.pop("boot", "") == kernel.boot_id() else {}


def save_json(path: Path, content: Json) -> None:
    write(path, json.dumps({"boot": kernel.boot_id(), **content}))
