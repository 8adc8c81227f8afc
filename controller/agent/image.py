"""The driver image's files, and every check that can be made before anything is unloaded."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from controller.agent import dkms, elf, kernel, signatures, wanted
from controller.agent.kernel import WORK, Failure, Json, canonical
from controller.agent.module_file import ModuleFile

_GENERIC_PARAMETERS = ("dyndbg", "async_probe")


def host_build_is_running(name: str) -> bool:
    files = [ModuleFile(name, Path(path)) for path in kernel.host_chain(name) or () if kernel.module_name(path) == name]
    return any(file.path.is_file() and file.is_running for file in files)


def aliases(files: list[ModuleFile]) -> list[str]:
    """Patterns for the devices that these modules say they drive."""
    return [alias for file in files for alias in file.info["alias"]]


@dataclass
class LoadPlan:
    # In loading order. A name alone is one of the host's modules.
    steps: list[ModuleFile | str] = field(default_factory=list)
    firmware: Path | None = None
    # The host's modules that the policy names, and that only have to be there.
    shared: list[str] = field(default_factory=list)
    # The host's modules that come after the driver's by a softdep, and that it can do without.
    afterwards: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[ModuleFile]:
        return [step for step in self.steps if isinstance(step, ModuleFile)]

    def fingerprint(self, request: Json) -> str:
        """Settings that are unset add nothing, so that what an earlier release recorded still matches."""
        digest = hashlib.sha256(repr(request["parameters"]).encode())
        for setting in filter(None, (wanted.further(request), request.get("hostNetwork"), self.shared)):
            digest.update(repr(setting).encode())
        for file in self.files:
            digest.update(file.content)
        for path in sorted(self.firmware.rglob("*")) if self.firmware else ():
            digest.update(bytes(path))
            digest.update(path.read_bytes() if path.is_file() else b"")
        return digest.hexdigest()


def refuse_other_kernel(request: Json) -> None:
    if request["kernel"] != kernel.release():
        raise Failure(
            "KernelMismatch", f"This pod is for kernel {request['kernel']}, but the node runs {kernel.release()}."
        )


def _is_the_distributions(path: Path) -> bool:
    return path.relative_to(WORK / "modules").parts[0] == "kernel"


def _named_as_by_the_kernel(path: Path) -> ModuleFile:
    """A package may rename a file, as Debian's nvidia-current.ko holds nvidia. A kernel's own tree never does."""
    file = ModuleFile(kernel.module_name(path), path)
    if not _is_the_distributions(path):
        # One that is no module is refused only if it is wanted.
        with suppress(Failure):
            file.name = canonical(next(iter(file.info["name"]), file.name))
    return file


def _not_in_image(name: str, files: list[ModuleFile], release: str) -> Failure:
    if renamed := next((file for file in files if kernel.module_name(file.path) == name), None):
        return Failure("ModuleNotInImage", f"{renamed.path.name} holds the module {renamed.name}. Give it that name.")
    return Failure("ModuleNotInImage", f"The image has no module {name} for kernel {release}.")


def index(request: Json, required: list[str]) -> dict[str, ModuleFile]:
    """The image's modules for the request's kernel."""
    dkms.collect(request)
    release = request["kernel"]
    if not (WORK / "modules").is_dir():
        found = ", ".join(name for name in kernel.read(WORK / "kernels").split()[:8] if name != "*") or "none"
        raise Failure("NoModulesForKernel", f"The image has no /opt/lib/modules/{release}. Kernels in it: {found}.")
    paths = (
        p for p in (WORK / "modules").rglob("*.ko*") if re.search(r"\.ko(\.(xz|gz|zst))?$", p.name) and p.is_file()
    )
    # As for depmod, a module elsewhere wins over the distribution's own copy under kernel/.
    ordered = sorted(paths, key=lambda path: (not _is_the_distributions(path), path))
    files = {file.name: file for file in map(_named_as_by_the_kernel, ordered)}
    if missing := [name for name in required if name not in files]:
        raise _not_in_image(missing[0], list(files.values()), release)
    return files


def _layout(path: str | Path) -> list[str]:
    return re.findall(r"(0x\w+)\s+module_layout", kernel.run("modprobe", "--dump-modversions", path).stdout)


def _check_architecture(file: ModuleFile) -> None:
    """Some distributions give their kernels the same release on every architecture."""
    built_for, node = file.elf.architecture, os.uname().machine
    if built_for != node and node in elf.ARCHITECTURES:
        raise Failure("WrongKernel", f"{file.name} was built for {built_for}, but the node is {node}.")


def _check_built_for(file: ModuleFile, release: str) -> None:
    built_for = file.info["vermagic"][0].split()[0]
    if built_for == release:
        return
    # With MODVERSIONS the kernel ignores the release, and takes a build for any kernel with the same ABI.
    tree = Path("/lib/modules", release)
    sample = kernel.read(tree / "modules.dep").partition(":")[0]
    if not sample or not (layout := _layout(file.plain)) or layout != _layout(tree / sample):
        raise Failure("WrongKernel", f"{file.name} was built for {built_for}, and does not fit kernel {release}.")


def _check_signature(file: ModuleFile) -> None:
    if signatures.are_enforced() and not file.is_signed:
        raise Failure("KeyRejected", f"{file.name} is not signed, and this kernel loads only signed modules.")


def check_fits(file: ModuleFile, release: str) -> None:
    _check_architecture(file)
    _check_built_for(file, release)
    _check_signature(file)


def firmware_of(request: Json) -> Path | None:
    if request["firmware"] and not (WORK / "firmware").is_dir():
        raise Failure("MissingFirmware", f"The image has no folder {request['firmware']}.")
    return WORK / "firmware" if request["firmware"] else None


def check_parameters(file: ModuleFile, parameters: list[str]) -> None:
    """The kernel would only log an unknown one, and load the module without it."""
    known = set(map(canonical, file.elf.parameters()))
    for name in (parameter.partition("=")[0] for parameter in parameters):
        if canonical(name) not in (*known, *_GENERIC_PARAMETERS):
            raise Failure(
                "BadParameter", f"{file.name} has no parameter {name}. It has: {', '.join(sorted(known)) or 'none'}."
            )


def plan_load(request: Json, ours: list[str]) -> LoadPlan:
    """`ours` is what an earlier run loaded, which this one replaces."""
    refuse_other_kernel(request)
    main = canonical(request["module"])
    required, chain = [main, *wanted.further(request)], wanted.modules(request)
    files, plan = index(request, required), LoadPlan()
    if built_in := [name for name in required if not kernel.is_loaded(name) and kernel.host_chain(name) == []]:
        raise Failure("BuiltIn", f"{built_in[0]} is built into this kernel, so it cannot be replaced.")
    replaced, seen = {*required, *ours, *wanted.out_of_the_way(request)}, set()

    def visit(name: str, needed_by: str, *, optional: bool = False) -> None:
        if name in seen:
            return
        seen.add(name)
        file = files.get(name)
        if kernel.is_loaded(name) and name not in replaced and not (file and name in chain and not file.is_running):
            return
        if file:
            check_fits(file, kernel.release())
            for dependency in file.dependencies:
                visit(dependency, name)
            for dependency in file.soft_dependencies("pre"):
                visit(dependency, name, optional=True)
            plan.steps.append(file)
        elif kernel.host_chain(name) is not None:
            plan.steps.append(name)
        elif not optional and not request.get("stacked"):
            raise Failure("MissingDependency", f"{needed_by} needs {name}, which neither the image nor the host has.")

    for name in chain:
        visit(name, main)
    # These may need any of the above, and the loop goes on to the files that it adds.
    for step in plan.steps:
        for name in step.soft_dependencies("post") if isinstance(step, ModuleFile) else ():
            if name in files:
                visit(name, main)
            elif name not in seen and kernel.host_chain(name):
                plan.afterwards.append(name)
    for name in required:
        check_parameters(files[name], chain[name])
    plan.firmware = firmware_of(request)
    return plan
