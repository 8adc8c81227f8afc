"""Replaces one driver with another, as a transaction:

fence udev -> note the attempt, synced -> unload -> load -> prove -> confirm -> commit, or put back
"""

import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial

from controller.agent import (
    attempts,
    binding,
    devices,
    firmware,
    image,
    insertion,
    kept,
    kernel,
    links,
    log,
    removal,
    services,
    udev,
)
from controller.agent.devices import Device
from controller.agent.image import LoadPlan
from controller.agent.kernel import WORK, Failure
from controller.agent.lifeline import API_SERVER_AWAY, CUT_OFF, Lifeline
from controller.agent.record import Record
from controller.agent.storage import load_json, save_json
from controller.agent.undo import Swap, put_back

# The kubelet reruns a failed agent, and each attempt takes the devices from a working driver. So a pod repeats its
# verdict for a while. A new pod, or a change to what was tried, starts afresh.
_VERDICT = WORK / "verdict.json"
_VERDICT_SECONDS = {"DevicesNotBound": 900.0, "KernelOops": float("inf"), CUT_OFF: float("inf"), API_SERVER_AWAY: 0.0}


def in_the_way(plan: LoadPlan, remove: list[str], ours: list[str]) -> list[str]:
    """The host's modules that must go before the plan can load."""
    names = dict.fromkeys([*remove, *(file.name for file in reversed(plan.files))])
    return [name for name in names if kernel.is_loaded(name) and name not in ours]


def _attempt(new: Record, owed: list[Device], require: bool | None) -> str:
    """What a verdict is about."""
    return repr([new.fingerprint, new.host_options, require, sorted(d.address for d in owed if not d.is_set_aside)])


def _repeat_verdict(attempt: str) -> None:
    verdict = load_json(_VERDICT)
    if verdict.get("attempt") == attempt and time.monotonic() < verdict["at"] + _VERDICT_SECONDS[verdict["reason"]]:
        raise Failure(verdict["reason"], verdict["message"])


def _is_to_blame_for_the_silence(swap: Swap) -> bool:
    """The API server may have been away by itself. A driver that has no NIC must lose it twice."""
    return bool(swap.lifeline.links) or load_json(_VERDICT).get("attempt") == swap.attempt


def _undone(new: Record, error: Exception) -> Failure:
    swap, reason = Swap.of(new), error.reason if isinstance(error, Failure) else "LoadFailed"
    message = f"{error}{put_back(new)}"
    if reason != "KernelOops":
        attempts.strike_off(new)
    is_back = swap.lifeline.comes_back()
    if reason == CUT_OFF and not (is_back and _is_to_blame_for_the_silence(swap)):
        reason, message = API_SERVER_AWAY, f"{message} The build may not be the cause, and is tried again."
    if reason in _VERDICT_SECONDS:
        save_json(_VERDICT, {"attempt": swap.attempt, "at": time.monotonic(), "reason": reason, "message": message})
    return Failure(reason, message)


def finish(new: Record, require: bool | None) -> list[Device]:
    """With every module inserted, keeps the driver if it works. Returns the devices to keep checking."""
    swap = Swap.of(new)
    no_crash = partial(log.refuse_any_crash, module=new.module)
    try:
        held = binding.confirm(new.module, new.modules, swap.owed, require, swap.log_start, no_crash)
        swap.lifeline.confirm(f"this build of {new.module}")
    except (Failure, OSError) as error:
        raise _undone(new, error) from None
    new.swap = {}
    new.save()
    attempts.strike_off_in_time(new)
    kept.tidy(new.module)
    insertion.unstage()
    return held


def _insert_all(new: Record, plan: LoadPlan) -> None:
    for step in plan.steps:
        if isinstance(step, str):
            insertion.borrow(new, step)
            continue
        # A load that udev had begun before the fence went up.
        removal.remove(removal.with_holders([step.name]))
        insertion.insert(new, step.name, step.plain)
    for name in plan.afterwards:
        with suppress(Failure):
            insertion.borrow(new, name)
    new.shared = {name: kernel.identity(name).hex() for name in plan.shared}
    new.save()


def start(previous: Record, new: Record, plan: LoadPlan, remove: list[str], require: bool | None) -> None:
    """Takes the old driver out and inserts the new one."""
    ours, names = previous.running, [file.name for file in plan.files]
    displaced = in_the_way(plan, remove, ours)
    going, spare = ours[::-1] + displaced, displaced + previous.borrowed_on_top
    if stuck := list(filter(kernel.is_starting, displaced)):
        log.refuse_crash_in(log.since(0), stuck)
        raise Failure("ModuleInUse", f"{', '.join(stuck)} has not finished starting.")
    known = binding.note(new.module, going)
    owed = devices.owed(known, names + plan.shared, image.aliases(plan.files), [*ours, *remove])
    _repeat_verdict(attempt := _attempt(new, owed, require))
    links.refuse_to_delete_any(going)
    services.stop(previous.host_services + new.host_services if going else ())
    removal.refuse_if_busy(going, spare)
    # A full disk must fail now, and not when the old driver has gone.
    kept.note_previous(new)
    kept.keep_files(new, plan)
    for name in ours:
        insertion.stage(previous, name)
    # One that was only borrowed is not owed back to the host.
    new.displaced = list(dict.fromkeys(previous.displaced + [n for n in displaced if n not in previous.borrowed]))
    new.swap = asdict(Swap.beginning(previous, displaced, owed, attempt, Lifeline.before_unloading(going)))
    try:
        with udev.fenced([*names, *going, *remove]):
            attempts.note(new)
            new.save()
            removal.remove(going, spare)
            firmware.publish()
            _insert_all(new, plan)
    except (Failure, OSError) as error:
        raise _undone(new, error) from None
    if previous.fingerprint != new.fingerprint:
        attempts.strike_off(previous)
