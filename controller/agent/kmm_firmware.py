"""The host's firmware files that KMM would destroy. Its worker copies the image's over them, and later deletes those.

They are saved before KMM is told to load, and put back once it has unloaded.
"""

import filecmp
import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

from controller.agent import storage, system
from controller.agent.kernel import STATE, WORK

_SAVED = STATE / "kmm-firmware"
# KMM's default worker.firmwareHostPath, and the one that OpenShift's has.
_FOLDERS = ("/lib/firmware", "/var/lib/firmware")


def _index_of(module: str) -> Path:
    """By the path on the host, the hashes of what KMM has put there."""
    return _SAVED / module / "index.json"


def _copy_of(module: str, on_the_host: str) -> Path:
    return _SAVED / module / "files" / on_the_host.lstrip("/")


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_a_plain_file(path: Path) -> bool:
    return not path.is_symlink() and path.is_file()


def _duplicate(source: Path, path: Path) -> None:
    if source.is_symlink():
        storage.make_folder(path.parent)
        path.unlink(missing_ok=True)
        path.symlink_to(source.readlink())
        storage.sync(path.parent)
    else:
        storage.replace(path, lambda draft: shutil.copy2(source, draft))


def _overwritten() -> dict[str, list[str]]:
    """An index for the image in /work. KMM writes through a link, and later deletes the link."""
    index: dict[str, list[str]] = {}
    for file in filter(Path.is_file, (WORK / "firmware").rglob("*")):
        names = [Path(folder, file.relative_to(WORK / "firmware")) for folder in _FOLDERS]
        paths = [system.resolved(name.parent) / name.name for name in names] + list(map(system.resolved, names))
        digest = _hash(file)
        index |= {str(path): [digest] for path in paths}
    return index


def save(module: str) -> int:
    """Those that the image in /work would overwrite. Returns how many."""
    put_back(module)
    index = _overwritten()
    present = [name for name in index if system.path(name).is_symlink() or system.path(name).is_file()]
    for name in present:
        _duplicate(system.path(name), _copy_of(module, name))
    if index:
        storage.write(_index_of(module), json.dumps(index))
    return len(present)


def note_image(module: str) -> None:
    """KMM may have loaded the image in /work by itself, as for a new kernel. Its files are not the host's either."""
    if index := storage.read_json(_index_of(module)):
        further = _overwritten()
        merged = {name: sorted({*kmms, *further.get(name, ())}) for name, kmms in index.items()}
        storage.write(_index_of(module), json.dumps(merged))


def save_updates(module: str) -> None:
    """Before an unload: a package of the host's may have written its own over KMM's since."""
    for name, kmms in storage.read_json(_index_of(module)).items():
        if _is_a_plain_file(path := system.path(name)) and _hash(path) not in kmms:
            _duplicate(path, _copy_of(module, name))


def put_back(module: str) -> None:
    """KMM's files go too, which it leaves where a reboot has taken the place of its unload."""
    for name, kmms in storage.read_json(_index_of(module)).items():
        path, copy = system.path(name), _copy_of(module, name)
        is_kmms = _is_a_plain_file(path) and _hash(path) in kmms
        if not copy.is_symlink() and not copy.exists():
            if is_kmms:
                path.unlink()
        elif not (path.is_symlink() or path.exists()) or (is_kmms and not _is_the_same(copy, path)):
            _duplicate(copy, path)
    storage.delete(_index_of(module))
    shutil.rmtree(_SAVED / module, ignore_errors=True)
    with suppress(OSError):
        _SAVED.rmdir()


def _is_the_same(copy: Path, path: Path) -> bool:
    return not copy.is_symlink() and filecmp.cmp(copy, path, shallow=False)
