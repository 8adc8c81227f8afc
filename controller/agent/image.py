"""The driver image's files, and every check that can be made before anything is unloaded."""

import gzip
import hashlib
import lzma
import re
import subprocess
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from controller.agent import kernel
from controller.agent.kernel import Failure, Json, canonical

WORK = Path("/work")
_DECOMPRESS: dict[str, Callable[[bytes], bytes]] = {".xz": lzma.decompress, ".gz": gzip.decompress}
_GENERIC_PARAMETERS = ("dyndbg", "async_probe")


@dataclass
class ModuleFile:
    name: str
    path: Path

    @cached_property
    def content(self) -> bytes:
        if self.path.suffix == ".zst":
            return subprocess.run(["zstd", "-dc", self.path], capture_output=True, check=True).stdout
        return _DECOMPRESS.get(self.path.suffix, bytes)(self.path.read_bytes())

    @cached_property
    def plain(self) -> Path:
        """Uncompressed, since not every build of kmod reads every format."""
        (WORK / f"{self.name}.ko").write_bytes(self.content)
        return WORK / f"{self.name}.ko"

    @cached_property
    def info(self) -> dict[str, list[str]]:
        shown = kernel.run("modinfo", "--null", self.plain)
        fields = defaultdict(list)
        for entry in shown.stdout.split("\0"):
            if found := re.match(r"(\w+)[:=]\s*(.*)", entry):
                fields[found[1]].append(found[2].strip())
        if shown.returncode or not fields["vermagic"]:
            raise Failure("ImageUnusable", f"{self.path.name} is not a kernel module. {shown.stderr.strip()}")
        return fields

    @property
    def is_running(self) -> bool:
        running = kernel.identity(self.name)
        return len(running) > 16 and running.strip(b"\n") in self.content


@dataclass
class LoadPlan:
    # In loading order. A name alone is one of the host's modules.
    steps: list[ModuleFile | str] = field(default_factory=list)
    firmware: Path | None = None

    @property
    def files(self) -> list[ModuleFile]:
        return [step for step in self.steps if isinstance(step, ModuleFile)]

    def fingerprint(self, parameters: list[str]) -> str:
        digest = hashlib.sha256(repr(parameters).encode())
        for file in self.files:
            digest.update(file.content)
        for path in sorted(self.firmware.rglob("*")) if self.firmware else ():
            digest.update(bytes(path) + (path.read_bytes() if path.is_file() else b""))
        return digest.hexdigest()


def _index() -> dict[str, ModuleFile]:
    if not (WORK / "modules").is_dir():
        found = ", ".join(name for name in kernel.read(WORK / "kernels").split()[:8] if name != "*") or "none"
        raise Failure(
            "NoModulesForKernel", f"The image has no /opt/lib/modules/{kernel.release()}. Kernels in it: {found}."
        )
    paths = (
        p for p in (WORK / "modules").rglob("*.ko*") if re.search(r"\.ko(\.(xz|gz|zst))?$", p.name) and p.is_file()
    )
    # As for depmod, a module elsewhere wins over the distribution's own copy under kernel/.
    ordered = sorted(paths, key=lambda path: (path.relative_to(WORK / "modules").parts[0] != "kernel", path))
    return {kernel.module_name(path): ModuleFile(kernel.module_name(path), path) for path in ordered}


def _layout(path: str | Path) -> list[str]:
    return re.findall(r"(0x\w+)\s+module_layout", kernel.run("modprobe", "--dump-modversions", path).stdout)


def _check_built_for_this_kernel(file: ModuleFile) -> None:
    built_for = file.info["vermagic"][0].split()[0]
    if built_for == kernel.release():
        return
    # With MODVERSIONS the kernel ignores the release, and takes a build for any kernel with the same ABI.
    tree = Path("/lib/modules", kernel.release())
    sample = kernel.read(tree / "modules.dep").partition(":")[0]
    if not sample or not (layout := _layout(file.plain)) or layout != _layout(tree / sample):
        raise Failure("WrongKernel", f"{file.name} was built for {built_for}, but the node runs {kernel.release()}.")


def _check_signature(file: ModuleFile) -> None:
    enforced = kernel.read(kernel.MODULES / "module/parameters/sig_enforce") == "Y"
    locked_down = re.search(r"\[(integrity|confidentiality)\]", kernel.read(Path("/sys/kernel/security/lockdown")))
    if (enforced or locked_down) and not file.content.endswith(b"~Module signature appended~\n"):
        raise Failure("KeyRejected", f"{file.name} is not signed, and this kernel loads only signed modules.")


def _check_parameters(file: ModuleFile, parameters: list[str]) -> None:
    """The kernel would only log an unknown one, and load the module without it."""
    known = {canonical(entry.partition(":")[0]) for entry in file.info["parm"] + file.info["parmtype"]}
    for name in (parameter.partition("=")[0] for parameter in parameters):
        if canonical(name) not in (*known, *_GENERIC_PARAMETERS):
            raise Failure(
                "BadParameter", f"{file.name} has no parameter {name}. It has: {', '.join(sorted(known)) or 'none'}."
            )


def plan_load(request: Json, ours: list[str]) -> LoadPlan:
    """`ours` is what an earlier run loaded, which this one replaces."""
    if request["kernel"] != kernel.release():
        raise Failure(
            "KernelMismatch", f"This pod is for kernel {request['kernel']}, but the node runs {kernel.release()}."
        )
    files, plan, main = _index(), LoadPlan(), canonical(request["module"])
    if main not in files:
        raise Failure("ModuleNotInImage", f"The image has no {main}.ko for kernel {kernel.release()}.")
    if not kernel.is_loaded(main) and kernel.host_chain(main) == []:
        raise Failure("BuiltIn", f"{main} is built into this kernel, so it cannot be replaced.")
    chain = [canonical(name) for name in request["order"]] or [main]
    replaced, seen = {main, *ours, *map(canonical, request["remove"])}, set()

    def visit(name: str, needed_by: str, *, optional: bool = False) -> None:
        if name in seen:
            return
        seen.add(name)
        file = files.get(name)
        if kernel.is_loaded(name) and name not in replaced and not (file and name in chain and not file.is_running):
            return
        if file:
            _check_built_for_this_kernel(file)
            _check_signature(file)
            for dependency in filter(None, "".join(file.info["depends"]).split(",")):
                visit(canonical(dependency), name)
            for hint in re.findall(r"pre:(.*?)(?:post:|$)", "\n".join(file.info["softdep"]), re.MULTILINE):
                for dependency in hint.split():
                    visit(canonical(dependency), name, optional=True)
            plan.steps.append(file)
        elif kernel.host_chain(name) is not None:
            plan.steps.append(name)
        elif not optional:
            raise Failure("MissingDependency", f"{needed_by} needs {name}, which neither the image nor the host has.")

    for name in reversed(chain):
        visit(name, main)
    _check_parameters(files[main], request["parameters"])
    if request["firmware"]:
        plan.firmware = WORK / "firmware"
        if not plan.firmware.is_dir():
            raise Failure("MissingFirmware", f"The image has no folder {request['firmware']}.")
    return plan
