"""Unloads a driver, and leaves the host as it was before that."""

from controller.agent import (
    attempts,
    binding,
    blacklist,
    boot,
    dkms,
    firmware,
    insertion,
    kept,
    kernel,
    kmm_firmware,
    links,
    proof,
    removal,
    services,
    udev,
    undo,
)
from controller.agent.kernel import Failure, Json, canonical
from controller.agent.lifeline import Lifeline
from controller.agent.record import Record


def _give_back(record: Record, names: list[str]) -> None:
    """Another policy may have come to count on a module that this one borrowed."""
    counted_on = {name for other in Record.all() if other.module != record.module for name in other.shared}
    removal.give_back([name for name in names if name not in counted_on])


def give_back_all_but(record: Record, needed: set[str]) -> None:
    _give_back(record, [name for name in record.borrowed if name not in needed])
    record.borrowed = list(filter(kernel.is_loaded, record.borrowed))
    record.save()


def _take_out(record: Record, going: list[str], displaced: list[str]) -> Lifeline:
    """All or nothing, as far as the files are at hand. A displaced module that has returned may pin ours."""
    ours = record.running
    spare = [name for name in displaced + record.borrowed_on_top if kernel.is_loaded(name) and name not in going]
    kernel.refuse_if_modules_disabled()
    removal.refuse_if_busy(going, spare)
    links.refuse_to_delete_any(going)
    lifeline = Lifeline.before_unloading(going)
    try:
        removal.remove(going, spare)
    except Failure:
        insertion.reinsert(record, ours)
        insertion.restore(spare)
        lifeline.comes_back()
        raise
    return lifeline


def _undo_if_cut_off(record: Record, ours: list[str], lifeline: Lifeline, restored: list[str]) -> None:
    """The host may have no driver of its own for the NIC by which it is reached."""
    try:
        lifeline.confirm(f"our {record.module} gone")
    except Failure as failure:
        record.save()
        with udev.fenced([*ours, *restored]):
            removal.remove(removal.with_holders(restored))
            firmware.publish()
            insertion.restore(record.borrowed)
            insertion.reinsert(record, ours)
        lifeline.comes_back()
        raise Failure(failure.reason, f"{failure} Put back: {', '.join(record.running)}.") from None


def _forget(module: str, request: Json) -> None:
    boot.forget(module)
    binding.forget(module)
    proof.forget(module)
    attempts.forget(module)
    if request.get("forgetBuilds"):
        dkms.forget(module)
    kept.forget(module)


def unload(request: Json) -> str:
    """`restore` is what KMM may have displaced, and `order` what a KMM that is gone may have left loaded."""
    record = Record.of(canonical(request["module"]))
    if record.swap and (not record.intact or undo.crashed(record)):
        record = undo.abandon(record)
    restore = [canonical(name) for name in request.get("restore", ())]
    left_by_kmm = list(filter(kernel.is_out_of_tree, map(canonical, request.get("order", ()))))
    ours, lifeline, displaced = record.running, Lifeline(), record.displaced + restore
    if going := list(dict.fromkeys(ours[::-1] + left_by_kmm)):
        services.stop(record.host_services + request.get("hostServices", []))
        lifeline = _take_out(record, going, displaced)
    _give_back(record, record.borrowed)
    borrowed_by_name = [name for name in record.shared if name in record.borrowed]
    in_use = list(filter(kernel.is_loaded, borrowed_by_name))
    going += [name for name in borrowed_by_name if name not in in_use]
    Record(record.module, displaced=record.displaced).save()
    firmware.publish()
    kmm_firmware.put_back(record.module)
    missing = insertion.restore(record.displaced)
    insertion.restore(restore, "--use-blacklist")
    blacklist.let_in(kept_out := blacklist.keep_out(record.module, []))
    # Another loader may come next, and will ask the host's driver which devices there are.
    restored = list(filter(kernel.is_loaded, displaced + kept_out))
    binding.await_return(binding.remembered(record.module), restored)
    if lifeline.links:
        _undo_if_cut_off(record, ours, lifeline, restored)
    _forget(record.module, request)
    warning = f" The host's {', '.join(missing)} did not load again." if missing else ""
    warning += f" The host's {', '.join(in_use)} is in use, and stays." if in_use else ""
    return f"Unloaded {', '.join(going) or 'nothing'}.{warning}"
