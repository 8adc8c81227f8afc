"""Proves a load that KMM or an earlier agent made. It looks, and never loads or unloads.

What it keeps is apart from the Record, which would tell `unload` that the agent had loaded the module.
"""

from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from controller.agent import (
    binding,
    devices,
    firmware,
    host_modules,
    image,
    kernel,
    kmm_firmware,
    log,
    readiness,
    wanted,
)
from controller.agent.kernel import STATE, WORK, Failure, Json, canonical
from controller.agent.module_file import ModuleFile
from controller.agent.record import Record
from controller.agent.storage import delete, load_json, save_json


def _file(module: str) -> Path:
    return STATE / "proofs" / f"{module}.json"


@dataclass
class Proof:
    module: str
    digest: str = ""
    identities: dict[str, str] = field(default_factory=dict)
    # The kernel does not log a load. But one that is new since the last look came after all that the log then held.
    instance: int = 0
    log_start: int = 0
    log_seen: int = 0

    @classmethod
    def of(cls, module: str) -> "Proof":
        stored: Json = {"module": module} | load_json(_file(module))
        return cls(**{key: value for key, value in stored.items() if key in cls.__dataclass_fields__})

    @classmethod
    def after_a_look(cls, module: str) -> "Proof":
        proof = cls.of(module)
        if proof.instance != (instance := kernel.instance(module)):
            proof.instance, proof.log_start = instance, proof.log_seen
        proof.log_seen = log.position()
        proof.save()
        return proof

    def holds_for(self, digest: str) -> bool:
        return self.digest == digest and all(kernel.identity(n).hex() == known for n, known in self.identities.items())

    def save(self) -> None:
        save_json(_file(self.module), asdict(self))


def holds(module: str) -> bool:
    """Whether a load of the module has been proved in this boot, and is still in the kernel."""
    proof = Proof.of(module)
    return bool(proof.digest) and proof.holds_for(proof.digest)


def was_ever_sought(module: str) -> bool:
    """Whether an agent has looked for a load of the module, in any boot since it was last unloaded."""
    return _file(module).exists()


def forget(module: str) -> None:
    delete(_file(module))


def note(module: str, remove: list[str]) -> str:
    """Before KMM takes the outgoing driver away: its devices are held against the next, and its crashes are not."""
    Proof.after_a_look(module)
    known = binding.note(module, dict.fromkeys([module, *remove]))
    return f"Noted {', '.join(device.address for device in known) or 'no devices'}."


def _refuse_if_absent(name: str) -> None:
    if not kernel.is_loaded(name):
        raise Failure("WrongModule", f"{name} is not loaded.")


def _refuse_other_build(file: ModuleFile) -> None:
    _refuse_if_absent(file.name)
    if file.is_running:
        return
    if image.host_build_is_running(file.name):
        raise Failure("WrongModule", f"The host's own {file.name} is running, and not the image's.")
    raise Failure("UnknownBuild", f"The {file.name} that is running is neither the image's build nor the host's.")


def _running_from_image(main: str, request: Json) -> list[ModuleFile]:
    """The modules that the policy names must run. Another that KMM may have loaded counts if it is the image's."""
    files = image.index(request, [main, *wanted.further(request)])
    named = dict.fromkeys([main, *map(canonical, request["order"]), *wanted.further(request)])
    found = [files[name] for name in named if name in files]
    for file in found:
        _refuse_other_build(file)
    for file in found:
        needed = (files[name] for name in file.dependencies if name in files)
        found += [other for other in needed if other not in found and other.is_running]
    return found


def prove(request: Json) -> tuple[str, Json]:
    image.refuse_other_kernel(request)
    proof = Proof.after_a_look(main := canonical(request["module"]))
    kmm_firmware.note_image(main)
    known, warnings = binding.remembered(main), {}
    if wanted.from_host(request):
        modules = host_modules.running(request, Record.of(main))
        owed = [device for device in known if device.module in modules]
    # The same digest is not compared with the image again, since its tag may have moved.
    elif proof.holds_for(request["digest"]):
        modules = list(proof.identities)
        owed = [device for device in known if device.module in modules]
    else:
        _refuse_if_absent(main)
        files = _running_from_image(main, request)
        modules, warnings = [file.name for file in files], firmware.warning(files, WORK / "firmware")
        owed = devices.owed(known, modules, image.aliases(files), wanted.out_of_the_way(request))
    no_crash = partial(log.refuse_crash_in, modules=modules)
    held = binding.confirm(main, modules, owed, request.get("requireDevices"), proof.log_start, no_crash)
    proof.digest, proof.identities = request["digest"], {name: kernel.identity(name).hex() for name in modules}
    proof.save()
    readiness.write(proof.identities, held)
    return f"Proved {', '.join(modules)}.{binding.summary(held)}", {"warnings": warnings} if warnings else {}
