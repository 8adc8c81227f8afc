"""Loads and unloads a driver."""

from controller.agent import (
    binding,
    blacklist,
    dkms,
    firmware,
    host_modules,
    image,
    insertion,
    kernel,
    proof,
    readiness,
    removal,
    swap,
    wanted,
)
from controller.agent.devices import Device
from controller.agent.image import LoadPlan
from controller.agent.kernel import WORK, Failure, Json, canonical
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


def _give_back(record: Record, names: list[str]) -> None:
    """Another policy may have come to count on a module that this one borrowed."""
    counted_on = {name for other in Record.all() if other.module != record.module for name in other.shared}
    removal.give_back([name for name in names if name not in counted_on])


def _give_back_all_but(record: Record, needed: set[str]) -> None:
    _give_back(record, [name for name in record.borrowed if name not in needed])
    record.borrowed = list(filter(kernel.is_loaded, record.borrowed))
    record.save()


def _load(request: Json) -> str:
    record, require = Record.of(canonical(request["module"])), request.get("requireDevices")
    if record.swap:
        if record.runs(request["digest"]):
            return _ready("Loaded", record, swap.finish(record, require))
        record = swap.abandon(record)
    # The same digest is adopted unseen, since a tag that has moved must not reload a driver when a pod restarts.
    if record.runs(request["digest"]):
        return _adopt(record, require)
    if not record.intact:
        kernel.refuse_if_modules_disabled()
    plan = plan_load(request, record)
    fingerprint, remove = plan.fingerprint(request), wanted.out_of_the_way(request)
    in_the_way = any(kernel.is_loaded(name) and name not in record.loaded for name in remove)
    if record.intact and record.fingerprint == fingerprint and not in_the_way:
        record.digest = request["digest"]
        record.save()
        return _adopt(record, require)
    kernel.refuse_if_modules_disabled()
    options = kernel.host_options()
    new = Record(
        record.module,
        request["digest"],
        fingerprint,
        request["parameters"],
        wanted.further(request),
        request.get("hostNetwork", False),
        borrowed=[*record.borrowed],
        host_options={file.name: options[file.name] for file in plan.files if file.name in options},
    )
    swap.start(record, new, plan, remove, require)
    held = swap.finish(new, require)
    if wanted.from_host(request):
        _give_back_all_but(new, host_modules.needed(request))
    return _ready("Loaded", new, held)


def _refuse_after_a_reboot() -> None:
    """A dependent's pod is made once the drivers beneath are in. When a boot runs it again, they may not be."""
    first_boot = WORK / "boot"
    if kernel.read(first_boot) not in ("", kernel.boot_id()):
        raise Failure("OutOfTurn", "The node has rebooted, so the drivers beneath this one must load first.")
    first_boot.write_text(kernel.boot_id())


def load(request: Json) -> str:
    """The blacklist follows the load, so that a driver which fails does not also cost the node its own at next boot."""
    module, names, policy = canonical(request["module"]), wanted.blacklist(request), request.get("policy", "")
    if request.get("inThisBootOnly"):
        _refuse_after_a_reboot()
    try:
        message = _load(request)
    except Failure as failure:
        ours = Record.of(module).running
        busy = [name for name in names if kernel.is_loaded(name) and name not in ours and not removal.is_free(name)]
        if failure.reason != "ModuleInUse" or not busy:
            raise
        # Except that a module which will not unload is what a blacklist is for.
        blacklist.keep_out(module, names, policy)
        raise Failure(failure.reason, f"{failure} The blacklist keeps {', '.join(busy)} out after a reboot.") from None
    dkms.note_loaded(request)
    dropped = blacklist.keep_out(module, names, policy)
    blacklist.let_in([name for name in dropped if name not in wanted.out_of_the_way(request)])
    return message


def _take_out(record: Record, going: list[str], displaced: list[str]) -> None:
    """All or nothing, as far as the files are at hand. A displaced module that has returned may pin ours."""
    ours, spare = record.running, [name for name in displaced if kernel.is_loaded(name) and name not in going]
    kernel.refuse_if_modules_disabled()
    removal.refuse_if_busy(going, spare)
    try:
        removal.remove(going, spare)
    except Failure:
        insertion.reinsert(record, ours)
        insertion.restore(spare)
        raise


def unload(request: Json) -> str:
    """`restore` is what KMM may have displaced, and `order` what a KMM that is gone may have left loaded."""
    record = Record.of(canonical(request["module"]))
    if record.swap and (not record.intact or swap.crashed(record)):
        record = swap.abandon(record)
    restore = [canonical(name) for name in request.get("restore", ())]
    left_by_kmm = list(filter(kernel.is_out_of_tree, map(canonical, request.get("order", ()))))
    if going := list(dict.fromkeys(record.running[::-1] + left_by_kmm)):
        _take_out(record, going, record.displaced + restore)
    _give_back(record, record.borrowed)
    borrowed_by_name = [name for name in record.shared if name in record.borrowed]
    in_use = list(filter(kernel.is_loaded, borrowed_by_name))
    going += [name for name in borrowed_by_name if name not in in_use]
    Record(record.module, displaced=record.displaced).save()
    firmware.publish()
    missing = insertion.restore(record.displaced)
    insertion.restore(restore, "--use-blacklist")
    blacklist.let_in(blacklist.keep_out(record.module, []))
    # Another loader may come next, and will ask the host's driver which devices there are.
    binding.await_return(binding.remembered(record.module), list(filter(kernel.is_loaded, record.displaced + restore)))
    binding.forget(record.module)
    proof.forget(record.module)
    if request.get("forgetBuilds"):
        dkms.forget(record.module)
    Record(record.module).tidy()
    warning = f" The host's {', '.join(missing)} did not load again." if missing else ""
    warning += f" The host's {', '.join(in_use)} is in use, and stays." if in_use else ""
    return f"Unloaded {', '.join(going) or 'nothing'}.{warning}"
