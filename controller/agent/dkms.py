"""What the DKMS container has left in /work, and the node's store of its builds, which outlasts a reboot."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from controller.agent import compiler, signatures
from controller.agent.kernel import STATE, WORK, Failure, Json, canonical, read
from controller.agent.module_file import ModuleFile, decompress

_BUILDS = STATE / "dkms"
# A driver and its way back; and beside those, builds for kernels to come and for drivers that wait.
_LOADED_KEPT, _OTHERS_KEPT = 2, 6


def collect(request: Json) -> None:
    """Puts the build's modules into /work: those that the node has kept, or else what has just been compiled."""
    if not (key := request.get("build")):
        return
    kept, modules = _BUILDS / canonical(request["module"]) / key, WORK / "modules"
    if not kept.exists():
        _refuse_a_failed_compile(request)
        _keep(modules, kept, request["kernel"])
    elif signatures.are_enforced() and not all(ModuleFile("", path).is_signed for path in kept.iterdir()):
        # It cannot be running, so no driver reloads for the change to its files.
        _keep(kept, kept, request["kernel"])
    shutil.rmtree(modules, ignore_errors=True)
    shutil.copytree(kept, modules, copy_function=shutil.copyfile)
    kept.touch()
    _prune(kept.parent)


def _refuse_a_failed_compile(request: Json) -> None:
    if not (reason := read(WORK / "failed")):
        return
    log = (WORK / "log").read_text(errors="replace")
    if reason not in ("HeadersMissing", "ImageUnusable"):
        reason = compiler.STARVED if compiler.was_starved(log) else "CompileFailed"
    raise Failure(
        reason, f"{request['module']} does not build for kernel {request['kernel']}: {compiler.errors_in(log)}"
    )


def _keep(source: Path, kept: Path, release: str) -> None:
    """Uncompressed, since a signature goes inside the compression."""
    draft = kept.with_suffix(".new")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    # A link would be followed with this container's privileges.
    for path in (path for path in source.glob("*.ko*") if not path.is_symlink()):
        with (draft / f"{path.name.rpartition('.ko')[0]}.ko").open("wb") as plain:
            decompress(path, plain)
    if not any(draft.iterdir()):
        raise Failure("CompileFailed", "The compile has left no module.")
    signatures.sign(sorted(draft.iterdir()), release)
    # A crash must not leave empty files under the final name.
    os.sync()
    shutil.rmtree(kept, ignore_errors=True)
    draft.rename(kept)


def note_loaded(request: Json) -> None:
    if key := request.get("build"):
        # A full disk must not fail a load that has succeeded.
        with suppress(OSError):
            (_BUILDS / canonical(request["module"]) / f"{key}.loaded").touch()


def _prune(folder: Path) -> None:
    marks = _newest_first(folder.glob("*.loaded"))
    for mark in marks[_LOADED_KEPT:]:
        mark.unlink()
    loaded = {mark.stem for mark in marks[:_LOADED_KEPT]}
    others = _newest_first(path for path in folder.iterdir() if path.is_dir() and path.name not in loaded)
    for old in others[_OTHERS_KEPT:]:
        shutil.rmtree(old)


def _newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)


def forget(module: str) -> None:
    shutil.rmtree(_BUILDS / module, ignore_errors=True)
    with suppress(OSError):
        _BUILDS.rmdir()
