"""Puts modules into the kernel, and believes the kernel's state over any exit code."""

import re
import shutil
from pathlib import Path

from controller.agent import kernel, log, system
from controller.agent.kernel import WORK, Failure
from controller.agent.parameters import as_word, name_of
from controller.agent.record import Record

_STAGED = WORK / "staged"
_ON_THE_HOST_NETWORK = ("nsenter", f"--net={system.NETWORK}", "--")
# The first that matches what insmod and the kernel said is the cause.
_CAUSES = (
    ("KeyRejected", r"Key was rejected|Required key not available|unsigned module|unavailable key"),
    ("WrongKernel", r"version of symbol module_layout|version magic|Invalid module format"),
    ("UnknownSymbol", r": Unknown symbol \w+ \(err|disagrees about version of symbol"),
    ("BadParameter", r"(invalid|too large) for parameter"),
    ("MissingFirmware", r"[Ff]irmware load for \S+ failed|firmware: failed to load"),
)


def stage(record: Record, name: str) -> Path:
    """A kept file's copy in the pod's emptyDir, since SELinux lets a container load from there and not from /var/lib.

    One from an earlier boot is not trusted: it was never synced, and may be empty.
    """
    staged = _STAGED / kernel.boot_id() / record.files.name / f"{name}.ko"
    if not staged.exists():
        staged.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(record.files / staged.name, draft := staged.with_suffix(".new"))
        draft.replace(staged)
    return staged


def unstage() -> None:
    shutil.rmtree(_STAGED, ignore_errors=True)


def without_overridden(options: list[str], parameters: list[str]) -> list[str]:
    """Coming last is not enough to win: a shorter list would keep the tail of a longer one."""
    names = set(map(name_of, parameters))
    return [option for option in options if name_of(option) not in names]


def insert(record: Record, name: str, file: Path, launcher: tuple[str, ...] = ()) -> None:
    parameters = record.named.get(name, [])
    options = without_overridden(record.host_options.get(name, []), parameters)
    start = log.position()
    result = kernel.run(*launcher, "insmod", "--", file, *options, *map(as_word, parameters))
    if result.returncode == 0 and kernel.is_loaded(name):
        record.loaded[name] = kernel.identity(name).hex()
        record.save()
        return
    log.refuse_any_crash(lines := log.since(start), name)
    said = "\n".join([result.stderr, *lines])
    reason = next((reason for reason, pattern in _CAUSES if re.search(pattern, said)), "LoadFailed")
    message = f"{name} did not load: {result.stderr.strip().rpartition(': ')[2]}.{log.quote(lines)}"
    if options:
        message += f" The host's modprobe.d or kernel command line added: {' '.join(options)}."
    if name in record.named:
        raise Failure(reason, message)
    raise Failure("ChainMemberFailed", f"{record.module} needs {name} first. {reason}: {message}")


def reinsert(record: Record, names: list[str]) -> None:
    """This pod may be another driver's, and so not on the network that these were loaded in."""
    for name in names:
        if not kernel.is_loaded(name):
            insert(record, name, stage(record, name), _ON_THE_HOST_NETWORK if record.host_network else ())


def borrow(record: Record, name: str) -> None:
    """Loads a module of the host's that the driver needs."""
    needed = [kernel.module_name(path) for path in kernel.host_chain(name) or ()]
    record.borrowed += [module for module in needed if not kernel.is_loaded(module) and module not in record.borrowed]
    record.save()
    start, result = log.position(), kernel.modprobe("--", name)
    if result.returncode and not kernel.is_loaded(name):
        said = f"{result.stderr.strip()}{log.quote(log.since(start))}"
        raise Failure("ChainMemberFailed", f"The host's {name} did not load: {said}")


def restore(displaced: list[str], *options: str) -> list[str]:
    """Loads the host's own modules again. Returns those that are not back."""
    for name in reversed(displaced):
        if (chain := kernel.host_chain(name)) is None:
            # Its file may have another name, which an install line of the host's knows.
            system.run("modprobe", *options, "--", name)
        # modprobe would wait for ever on a module that crashed as it started.
        elif not any(kernel.is_starting(kernel.module_name(path)) for path in chain):
            kernel.modprobe(*options, "--", name)
    return [name for name in displaced if not kernel.is_loaded(name)]
