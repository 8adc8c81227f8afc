"""Checks, loads and unloads a driver. It never forces, and believes the kernel's state over any exit code."""

import hashlib
import re
import shutil
from dataclasses import replace

from controller.agent import firmware, image, kernel
from controller.agent.image import LoadPlan
from controller.agent.kernel import Failure, Json, canonical
from controller.agent.record import Record

# The first that matches what insmod and the kernel said is the cause.
_CAUSES = (
    ("KeyRejected", r"Key was rejected|Required key not available|unsigned module|unavailable key"),
    ("WrongKernel", r"version of symbol module_layout|version magic|Invalid module format"),
    ("UnknownSymbol", r": Unknown symbol \w+ \(err|disagrees about version of symbol"),
    ("BadParameter", r"(invalid|too large) for parameter"),
    ("MissingFirmware", r"[Ff]irmware load for \S+ failed|firmware: failed to load"),
)


def _kernel_said(lines: list[str]) -> str:
    relevant = [line for line in lines if not re.search(r"taint|^audit|wiki\.debian", line)]
    return f" Kernel log: {' | '.join(relevant[-5:])}" if relevant else ""


def _insert(record: Record, name: str) -> None:
    log = kernel.Log()
    result = kernel.run("insmod", record.files / f"{name}.ko", *(record.parameters if name == record.module else ()))
    lines = log.lines()
    if result.returncode == 0 and kernel.is_loaded(name):
        record.loaded[name] = kernel.identity(name).hex()
        record.save()
        return
    said = "\n".join([result.stderr, *lines])
    reason = next((reason for reason, pattern in _CAUSES if re.search(pattern, said)), "LoadFailed")
    message = f"{name} did not load: {result.stderr.strip().rpartition(': ')[2]}.{_kernel_said(lines)}"
    if name == record.module:
        raise Failure(reason, message)
    raise Failure("ChainMemberFailed", f"{record.module} needs {name} first. {reason}: {message}")


def _borrow(record: Record, name: str) -> None:
    needed = [kernel.module_name(path) for path in kernel.host_chain(name) or ()]
    record.borrowed += [module for module in needed if not kernel.is_loaded(module) and module not in record.borrowed]
    record.save()
    log, result = kernel.Log(), kernel.modprobe("--", name)
    lines = log.lines()
    if needed and not kernel.is_loaded(needed[-1]) and not kernel.is_loaded(name):
        raise Failure(
            "ChainMemberFailed", f"The host's {name} did not load: {result.stderr.strip()}{_kernel_said(lines)}"
        )


def _refuse_if_busy(modules: list[str]) -> None:
    for name in modules:
        if others := [holder for holder in kernel.holders(name) if holder not in modules]:
            raise Failure(
                "ModuleInUse", f"{name} is held by {', '.join(others)}; list those before it in inTreeModulesToRemove."
            )
        if (count := kernel.users(name)) > 0:
            raise Failure(
                "ModuleInUse", f"{name} is in use by {count} open device(s) or other reference(s), not by a module."
            )


def _remove(modules: list[str]) -> None:
    """In the order given, except that a module waits for its holders."""
    left = [name for name in modules if kernel.is_loaded(name)]
    while left:
        name = next((name for name in left if not kernel.holders(name)), left[0])
        result = kernel.run("rmmod", "--", name)
        if kernel.is_loaded(name):
            raise Failure("ModuleInUse", f"{name} did not unload: {result.stderr.strip()}")
        left.remove(name)


def _give_back(borrowed: list[str]) -> None:
    for name in reversed(borrowed):
        if kernel.is_loaded(name) and not kernel.holders(name) and not kernel.users(name):
            kernel.run("rmmod", "--", name)


def _restore(displaced: list[str], *options: str) -> list[str]:
    """Returns those that are not back."""
    for name in reversed(displaced):
        kernel.modprobe(*options, "--", name)
    return [name for name in displaced if not kernel.is_loaded(name)]


def _put_back(previous: Record, were_running: list[str], attempt: Record, displaced: list[str]) -> str:
    try:
        _remove(attempt.running[::-1])
        _give_back([name for name in attempt.borrowed if name not in previous.borrowed])
        previous.save()
        firmware.publish()
        for name in were_running:
            if not kernel.is_loaded(name):
                _insert(previous, name)
    except Failure as failure:
        return f" What was there could NOT be put back: {failure}"
    missing = _restore(displaced)
    previous.tidy()
    if missing:
        return f" {', '.join(missing)} could NOT be put back."
    return f" Put back: {', '.join(were_running + displaced)}." if were_running or displaced else ""


def _in_the_way(plan: LoadPlan, remove: list[str], ours: list[str]) -> list[str]:
    """The host's modules that must go before the plan can load."""
    names = dict.fromkeys([*remove, *(file.name for file in reversed(plan.files))])
    return [name for name in names if kernel.is_loaded(name) and name not in ours]


def _replace(previous: Record, new: Record, plan: LoadPlan, remove: list[str]) -> None:
    ours = previous.running
    displaced = _in_the_way(plan, remove, ours)
    _refuse_if_busy(ours + displaced)
    new.files.mkdir(parents=True, exist_ok=True)
    for file in plan.files:
        shutil.copy(file.plain, new.files)
    if plan.firmware:
        shutil.copytree(plan.firmware, new.files / "firmware", dirs_exist_ok=True)
    # Written first, so that an agent which is killed below still knows what it displaced.
    new.displaced = list(dict.fromkeys(previous.displaced + displaced))
    replace(previous, displaced=new.displaced).save()
    try:
        _remove(ours[::-1] + displaced)
        new.save()
        firmware.publish()
        for step in plan.steps:
            _borrow(new, step) if isinstance(step, str) else _insert(new, step.name)
    except (Failure, OSError) as failure:
        reason = failure.reason if isinstance(failure, Failure) else "LoadFailed"
        raise Failure(reason, f"{failure}{_put_back(previous, ours, new, displaced)}") from None
    new.tidy()


def check(request: Json) -> tuple[str, Json]:
    """Changes nothing. It checks an image or, given "unload", that nothing holds that module."""
    if "unload" in request:
        _refuse_if_busy([canonical(request["unload"])])
        return f"Nothing holds {request['unload']}.", {}
    record = Record.of(canonical(request["module"]))
    plan = image.plan_load(request, record.running)
    displaced = _in_the_way(plan, [canonical(name) for name in request["remove"]], record.running)
    message = f"The image can serve this kernel with {', '.join(file.name for file in plan.files)}."
    return message, {"displaces": displaced} if displaced else {}


def load(request: Json) -> str:
    record, verb = Record.of(canonical(request["module"])), "Adopted"
    # The same digest is adopted unseen, since a tag that has moved must not reload a driver when a pod restarts.
    if not (record.intact and record.digest == request["digest"]):
        plan = image.plan_load(request, record.running)
        fingerprint, remove = plan.fingerprint(request["parameters"]), [canonical(name) for name in request["remove"]]
        in_the_way = any(kernel.is_loaded(name) and name not in record.loaded for name in remove)
        if record.intact and record.fingerprint == fingerprint and not in_the_way:
            record.digest = request["digest"]
            record.save()
        else:
            new = Record(
                record.module, request["digest"], fingerprint, request["parameters"], borrowed=[*record.borrowed]
            )
            _replace(record, new, plan, remove)
            record, verb = new, "Loaded"
    # The readiness probe checks these with sha256sum.
    sums = (f"{hashlib.sha256(kernel.identity(n)).hexdigest()}  {kernel.identity_file(n)}\n" for n in record.loaded)
    (image.WORK / "loaded.sha256").write_text("".join(sums))
    return f"{verb} {', '.join(record.loaded)}."


def unload(request: Json) -> str:
    """`restore` is what KMM may have displaced, and `order` what a KMM that is gone may have left loaded."""
    record = Record.of(canonical(request["module"]))
    left_by_kmm = [
        n for n in map(canonical, request.get("order", ())) if "O" in kernel.read(kernel.MODULES / n / "taint")
    ]
    going = list(dict.fromkeys(record.running[::-1] + left_by_kmm))
    _refuse_if_busy(going)
    _remove(going)
    _give_back(record.borrowed)
    Record(record.module, displaced=record.displaced).save()
    firmware.publish()
    missing = _restore(record.displaced)
    _restore([canonical(name) for name in request.get("restore", ())], "--use-blacklist")
    Record(record.module).tidy()
    warning = f" The host's {', '.join(missing)} did not load again." if missing else ""
    return f"Unloaded {', '.join(going) or 'nothing'}.{warning}"
