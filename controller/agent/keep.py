"""Sets what the host loads at boot: the build that runs, a new one for the next boot alone, or nothing."""

from controller.agent import attempts, blacklist, boot, boot_entries, driver, kept, lifeline, links, swap, wanted
from controller.agent.kernel import Failure, Json, canonical
from controller.agent.record import Record


def _keep_running_build(record: Record, request: Json) -> str:
    if not record.runs(request["digest"]) or record.swap:
        raise Failure("WrongModule", f"The build of {record.module} that was to be kept is not loaded.")
    boot.enter(boot_entries.good(record.module), record, wanted.out_of_the_way(request), wanted.beneath(request))
    boot.withdraw(boot_entries.for_next_boot(record.module))
    return f"The host loads {', '.join(record.modules)} at boot."


def _keep_for_next_boot(record: Record, request: Json) -> str:
    boot.refuse_if_unavailable()
    attempts.allow_again(record.module, request.get("retry", ""))
    plan, remove = driver.plan_load(request, record), wanted.out_of_the_way(request)
    new = driver.record_for(request, plan, record)
    new.loaded, new.shared = {file.name: "" for file in plan.files}, dict.fromkeys(plan.shared, "")
    new.displaced = list(dict.fromkeys(record.displaced + swap.in_the_way(plan, remove, record.running)))
    kept.keep_files(new, plan)
    boot.enter(boot_entries.for_next_boot(record.module), new, remove, wanted.beneath(request))
    return f"The host loads {', '.join(new.modules)} at its next boot."


def _leave_the_nics_to_the_host(record: Record) -> None:
    """Before a reboot that takes our driver off it."""
    if links.host_modules_for(record.running):
        blacklist.keep_out(record.module, [])
    lifeline.refuse_to_boot_without(record.running)


def keep(request: Json) -> str:
    record = Record.of(canonical(request["module"]))
    if "digest" not in request:
        if request.get("beforeReboot"):
            _leave_the_nics_to_the_host(record)
        boot.forget(record.module)
        message = f"The host does not load our {record.module} at boot."
    else:
        message = (_keep_for_next_boot if request.get("once") else _keep_running_build)(record, request)
    kept.tidy(record.module)
    return message
