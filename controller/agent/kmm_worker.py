"""What KMM's worker needs of an image beyond what the agent does: its modprobe sees only the image's own index."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from controller.agent import image, insertion, kernel
from controller.agent.image import LoadPlan
from controller.agent.kernel import WORK, Failure
from controller.agent.record import Record

_DEPMOD = "Run `depmod -b /opt` for this kernel in the image"


def _indexed(name: str) -> list[Path] | None:
    """The files that the worker's modprobe would insert for this module, or None if it would not find it."""
    with TemporaryDirectory() as root:
        tree = Path(root, "lib/modules", kernel.release())
        tree.parent.mkdir(parents=True)
        tree.symlink_to(WORK / "modules")
        options = (f"--dirname={root}", f"--set-version={tree.name}", f"--config={os.devnull}")
        chain = kernel.chain_in(kernel.run("modprobe", *options, "--show-depends", "--", name))
    return None if chain is None else [Path(path.replace(str(tree), str(WORK / "modules"))) for path in chain]


def _swept_away(remove: list[str]) -> set[str]:
    """The worker's `modprobe -r` also removes each dependency that nothing else then uses."""
    gone = set(filter(image.host_build_is_running, remove))
    beneath = [kernel.module_name(path) for name in gone for path in reversed(kernel.host_chain(name) or ())]
    for name in beneath:
        if gone.issuperset(kernel.holders(name)) and not kernel.users(name):
            gone.add(name)
    return gone


def _is_on_the_node(path: Path) -> bool:
    """The worker mounts the node's modules in other places than the agent, so a link may lead nowhere here."""
    return path.exists() or path.name in (Path(own).name for own in kernel.host_chain(kernel.module_name(path)) or ())


def check(plan: LoadPlan, main: str, order: list[str], remove: list[str]) -> None:
    if not (WORK / "modules/modules.dep.bin").exists():
        raise Failure("ImageUnusable", f"The image has no modules.dep.bin, which KMM's modprobe needs. {_DEPMOD}.")
    if plan.firmware and not any(plan.firmware.glob("[!.]*")):
        raise Failure("MissingFirmware", "firmwarePath is empty in the image, and KMM fails to copy an empty folder.")
    chains = {name: _indexed(name) for name in dict.fromkeys([main, *order])}
    for file in plan.files:
        if file.name in chains and file.name != kernel.module_name(file.path):
            message = f"KMM's modprobe goes by file names, so rename {file.path.name} to {file.name}.ko in the image."
            raise Failure("ImageUnusable", message)
        if file.name in chains and chains[file.name] is None:
            raise Failure("ImageUnusable", f"The image's index lacks {file.name}. {_DEPMOD}, after adding the modules.")
    paths = {kernel.module_name(path): path for chain in chains.values() for path in chain or ()}
    gone = _swept_away(remove)
    for file in (file for file in plan.files if file.name in paths):
        for name in file.dependencies:
            stays = kernel.is_loaded(name) and name not in gone
            if not (stays or (name in paths and _is_on_the_node(paths[name])) or kernel.host_chain(name) == []):
                raise Failure(
                    "MissingDependency",
                    f"{file.name} needs {name}, which KMM's modprobe cannot find through the image's index. {_DEPMOD}, "
                    "with the node's own modules in view, as the sample Containerfile does.",
                )


def refuse_to_drop_options(record: Record, parameters: list[str]) -> None:
    """For a driver that we have loaded. The worker's modprobe reads the kernel's command line, but not modprobe.d."""
    options, kept = kernel.host_options(), kernel.command_line_options()
    for name in record.running:
        applied = insertion.without_overridden(options.get(name, []), parameters if name == record.module else [])
        if dropped := [option for option in applied if option not in kept.get(name, ())]:
            raise Failure(
                "HostOptionsDropped",
                f"The node's modprobe.d gives {name} {' '.join(dropped)}, which KMM would load it without.",
            )
