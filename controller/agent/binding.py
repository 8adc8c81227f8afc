"""Holds a driver to its devices: which ones it owes, and whether it has them."""

import re
import time
from collections.abc import Callable, Collection
from pathlib import Path

from controller.agent import devices, kernel, log, system
from controller.agent.devices import Device
from controller.agent.kernel import STATE, Failure
from controller.agent.storage import delete, read_json, save_json

# How long a deferred probe may take to start, and how long is left once the kernel has said that it failed.
PROBE_SECONDS = 45.0
_AFTER_FAILURE_SECONDS = 5.0
_POLL_SECONDS = 0.5
_MOST_NAMED = 8


def _file(module: str) -> Path:
    return STATE / "devices" / f"{module}.json"


def remembered(module: str) -> list[Device]:
    """It outlasts a reboot, after which there may be no outgoing driver to ask."""
    if not (stored := read_json(_file(module))):
        return []
    present = [device for device in (Device(*entry) for entry in stored["devices"]) if device.is_present]
    if stored["boot"] == kernel.boot_id():
        return present
    # Virtual functions are made anew in each boot, perhaps for another use.
    return [device for device in present if device.modalias and not device.is_virtual_function]


def _save(module: str, known: list[Device]) -> list[Device]:
    known = list({device.path: device for device in known}.values())
    if known:
        save_json(_file(module), {"devices": known})
    else:
        forget(module)
    return known


def forget(module: str) -> None:
    delete(_file(module))


def note(module: str, outgoing: Collection[str]) -> list[Device]:
    """Only adds, so that an attempt which fails or is killed forgets nothing. Returns all that are known."""
    return _save(module, remembered(module) + devices.bound_to(outgoing))


def _probe_failed(device: Device, lines: list[str]) -> bool:
    return any(device.address in line and re.search(r"probe .*failed with error", line) for line in lines)


def _not_bound(module: str, missing: list[Device], lines: list[str]) -> Failure:
    named = [f"{d.address} (which {d.driver} has)" if d.driver else d.address for d in missing[:_MOST_NAMED]]
    more = f" and {len(missing) - _MOST_NAMED} more" if len(missing) > _MOST_NAMED else ""
    what = f"{', '.join(named)}{more}" if missing else "any device, and requireDevices is true"
    words = [module, *(device.address for device in missing)]
    said = log.quote([line for line in lines if any(word in line for word in words)])
    return Failure("DevicesNotBound", f"{module} has not bound {what}.{said or ' The kernel logged nothing of it.'}")


def _is_probing(modules: list[str]) -> bool:
    """Whether any of the host's tasks is in a probe of theirs, by the stacks that the kernel shows."""
    frames = [f"[{module}]" for module in modules]
    stacks = map(kernel.read, system.PROCESSES.glob("[0-9]*/stack"))
    return any("probe" in stack and any(frame in stack for frame in frames) for stack in stacks)


def _once_probed(modules: list[str], refuse_crash: Callable[[], None]) -> list[Device]:
    """The devices that these modules have, of those whose probe had begun.

    Only a device's lock says for sure that its probe is over, and that is safe to wait for once none is seen to run,
    and none has crashed.
    """
    begun = devices.all_bound_to(modules)
    while begun and _is_probing(modules):
        refuse_crash()
        time.sleep(_POLL_SECONDS)
    refuse_crash()
    for device in begun:
        device.await_probe()
    return [device for device in begun if device.is_bound_to(modules)]


def confirm(
    module: str,
    modules: list[str],
    owed: list[Device],
    require: bool | None,
    log_start: int,
    refuse_crash: Callable[[list[str]], None] = lambda lines: None,
) -> list[Device]:
    """Waits until `modules` have what `owed` and requireDevices ask. Returns the devices to keep checking."""
    deadline = time.monotonic() + PROBE_SECONDS
    owed = [] if require is False else owed
    while True:
        places = {device.path for device in _once_probed(modules, lambda: refuse_crash(log.since(log_start)))}
        bound = [device for device in devices.bound_to(modules) if device.path in places]
        elsewhere = [device for device in owed if device.is_present and device.path not in places]
        aside = [device for device in elsewhere if device.is_set_aside]
        missing = [device for device in elsewhere if device not in aside]
        refuse_crash(lines := log.since(log_start))
        if not missing and (bound or aside or not require):
            known = _save(module, [device._replace(module=module) for device in aside] + bound)
            return [] if require is False else known
        if missing and all(_probe_failed(device, lines) for device in missing):
            deadline = min(deadline, time.monotonic() + _AFTER_FAILURE_SECONDS)
        if time.monotonic() > deadline:
            raise _not_bound(module, missing, lines)
        time.sleep(_POLL_SECONDS)


def summary(held: list[Device]) -> str:
    return f" It answers for {len(held)} device(s)." if held else ""


def await_return(known: list[Device], modules: list[str]) -> list[Device]:
    """Gives a driver that was put back a moment to take its devices. Returns those that still have no driver."""
    deadline = time.monotonic() + (_AFTER_FAILURE_SECONDS if modules else 0)
    while True:
        unbound = [device for device in known if device.is_present and not device.driver]
        if not unbound or time.monotonic() > deadline:
            return unbound
        time.sleep(_POLL_SECONDS)
