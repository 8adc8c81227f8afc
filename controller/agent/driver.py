"""Loads a driver, or the one before it where that is barred."""

from dataclasses import replace

from controller.agent import (
    attempts,
    binding,
    blacklist,
    boot,
    boot_entries,
    dkms,
    firmware,
    host_modules,
    image,
    kept,
    kernel,
    links,
    order,
    readiness,
    removal,
    swap,
    undo,
    unloading,
    wanted,
)
from controller.agent.devices import Device
from controller.agent.image import LoadPlan
from controller.agent.kernel import Failure, Json, canonical
from controller.agent.record import Record


def _ready(verb: str, record: Record, held: list[Device]) -> str:
    readiness.write(record.loaded | record.shared, held)
    return f"{verb} {', '.join(record.modules)}.{binding.summary(held)}"


def _adopt(record: Record, require: bool | None) -> str:
    """It unloads nothing, whatever it finds: there may be consumers."""
    modules = record.modules
    owed = [device for device in binding.remembered(record.module) if device.module in modules]
    return _ready("Adopted", record, binding.confirm(record.module, modules, owed, require, log_start=0))


def plan_load(request: Json, record: Record) -> LoadPlan:
    """Refuses all that can be known to fail, and changes nothing."""
    if wanted.blacklist(request):
        blacklist.refuse_if_unwritable(record.module)
    if wanted.from_host(request):
        return host_modules.plan_load(request, record)
    return image.plan_load(request, record.running)


def record_for(request: Json, plan: LoadPlan, previous: Record) -> Record:
    """That of the request's build, with nothing loaded yet."""
    options = kernel.host_options()
    return Record(
        previous.module,
        request["digest"],
        plan.fingerprint(request),
        request["parameters"],
        wanted.further(request),
        request.get("hostNetwork", False),
        borrowed=[*previous.borrowed],
        host_options={file.name: options[file.name] for file in plan.files if file.name in options},
        host_services=request.get("hostServices", []),
    )


def _fall_back(record: Record, require: bool | None) -> str:
    """In the place of a build that is barred. Returns what the node then has, in words."""
    if not record.intact and (previous := kept.previous(record.module)):
        build, plan = previous
        again = replace(build, loaded={}, shared={}, displaced=[], borrowed=[*record.borrowed])
        try:
            swap.start(record, again, plan, build.displaced, require)
            swap.finish(again, require)
        except Failure as failure:
            return f"The build before it did not load either: {failure}"
    if Record.of(record.module).intact:
        return "The build before it runs."
    blacklist.let_in(blacklist.keep_out(record.module, []))
    return "The host's own runs." if kernel.is_loaded(record.module) else "The node has no other build."


def _load(request: Json) -> str:
    record, require = Record.of(canonical(request["module"])), request.get("requireDevices")
    if record.swap:
        if record.runs(request["digest"]):
            return _ready("Loaded", record, swap.finish(record, require))
        record = undo.abandon(record)
    # The same digest is adopted unseen, since a tag that has moved must not reload a driver when a pod restarts.
    if record.runs(request["digest"]):
        return _adopt(record, require)
    if not record.intact:
        kernel.refuse_if_modules_disabled()
    plan = plan_load(request, record)
    new, remove = record_for(request, plan, record), wanted.out_of_the_way(request)
    in_the_way = any(kernel.is_loaded(name) and name not in record.loaded for name in remove)
    if record.intact and record.fingerprint == new.fingerprint and not in_the_way:
        record.digest, record.host_services = request["digest"], new.host_services
        record.save()
        return _adopt(record, require)
    kernel.refuse_if_modules_disabled()
    if attempts.are_spent(new):
        barred = f"The node's last boots with this build of {new.module} ended badly, so it is barred here."
        raise Failure("Barred", f"{barred} {_fall_back(record, require)}")
    if request.get("noLiveSwap") and record.running:
        raise Failure("ModuleInUse", f"The host has another build of {new.module}, which goes only with a reboot.")
    swap.start(record, new, plan, remove, require)
    held = swap.finish(new, require)
    if wanted.from_host(request):
        unloading.give_back_all_but(new, host_modules.needed(request))
    return _ready("Loaded", new, held)


def _warnings(module: str) -> Json:
    record, complaint = Record.of(module), boot.complaint(module)
    warnings = firmware.warning(kept.files_of(record), record.files / "firmware")
    warnings |= {"NotLoadedAtBoot": complaint[:300]} if complaint else {}
    return {"warnings": warnings} if warnings else {}


def _to_blacklist(request: Json) -> list[str]:
    """With loadAtBoot, not a NIC's own driver until the host has an entry by which it can fall back on that."""
    names, module = wanted.blacklist(request), canonical(request["module"])
    if not names or not request.get("atBoot") or boot_entries.good(module).exists():
        return names
    needed = links.host_modules_for([*names, *Record.of(module).running])
    return [name for name in names if name not in needed]


def _explained(failure: Failure, request: Json) -> Failure:
    """A module that will not unload is what a blacklist is for, so that is then written all the same."""
    module, names = canonical(request["module"]), _to_blacklist(request)
    ours, message = Record.of(module).running, f"{failure} {boot.complaint(module)}".strip()
    busy = [name for name in names if kernel.is_loaded(name) and name not in ours and not removal.is_free(name)]
    if failure.reason == "ModuleInUse" and busy:
        blacklist.keep_out(module, names, request.get("policy", ""))
        message += f" The blacklist keeps {', '.join(busy)} out after a reboot."
    return Failure(failure.reason, message)


def load(request: Json) -> tuple[str, Json]:
    """The blacklist follows the load, so that a driver which fails does not also cost the node its own at next boot."""
    module = canonical(request["module"])
    order.refuse_out_of_turn(request)
    attempts.allow_again(module, request.get("retry", ""))
    # A reboot that was called off has left it.
    boot.withdraw(boot_entries.for_next_boot(module))
    try:
        message = _load(request)
    except Failure as failure:
        raise _explained(failure, request) from None
    dkms.note_loaded(request)
    dropped = blacklist.keep_out(module, _to_blacklist(request), request.get("policy", ""))
    blacklist.let_in([name for name in dropped if name not in wanted.out_of_the_way(request)])
    return message, _warnings(module)
