"""hostServices: systemd units that hold a module stop for its unload, and start again whatever happens.

Each is listed on the host before it is stopped. The agent that ends the swap starts all that are listed. Should none
come, a unit of the host's own does so after a while. A reboot empties the list, and starts what is enabled.

Where KMM makes the swap, agents of other modules can run in the middle of it. So the list then names its modules.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from controller.agent import kernel, system
from controller.agent.kernel import Failure

FAILED = "HostServiceFailed"
# systemd calls most units started once their program is, though that may end as soon as it looks for its device.
_SETTLING_SECONDS = 3
_STOPPED, _UNIT_NAME = "/run/kmod-operator-stopped-units", "kmod-operator-start-again.service"
_HELD_FOR = "/run/kmod-operator-stopped-for"
_UNIT = f"""[Unit]
Description=Start the units that kmod-operator has stopped, if it does not

[Service]
ExecStart=/bin/sh -c 'sleep 900; xargs -d "\\\\n" systemctl start --no-block -- < {_STOPPED} && rm {_STOPPED}'
"""


def _listed() -> list[str]:
    return kernel.read(system.path(_STOPPED)).split()


def _show(unit: str, *properties: str) -> list[str]:
    return system.systemctl("show", "--value", f"--property={','.join(properties)}", "--", unit).stdout.split()


def _is_active(unit: str) -> bool:
    return _show(unit, "ActiveState") not in (["inactive"], ["failed"], [])


def _dependents(unit: str) -> list[str]:
    """systemd stops these along with the unit, and does not start them with it."""
    return _show(unit, "RequiredBy", "BoundBy", "ConsistsOf")


def _active_with_their_dependents(units: Iterable[str]) -> list[str]:
    found, active = list(units), []
    for unit in found:
        if _is_active(unit):
            active.append(unit)
            found += [each for each in _dependents(unit) if each not in found]
    return active


def stop(units: Iterable[str], held_for: Iterable[str] = ()) -> list[str]:
    """Returns those that were active. `held_for` is the modules of a swap that outlasts this agent."""
    units = list(dict.fromkeys(units))
    if not units or not system.has_systemd() or not (active := _active_with_their_dependents(units)):
        return []
    system.path(_STOPPED).write_text("".join(f"{unit}\n" for unit in dict.fromkeys(_listed() + active)))
    system.path(_HELD_FOR).write_text(" ".join(map(kernel.canonical, held_for)))
    system.path(f"/run/systemd/system/{_UNIT_NAME}").write_text(_UNIT)
    system.systemctl("restart", "--no-block", _UNIT_NAME)
    result = system.systemctl("stop", "--", *(unit for unit in units if unit in active))
    if result.returncode:
        raise Failure(FAILED, f"{', '.join(units)} did not stop: {result.stderr.strip()}")
    return active


def start_again() -> dict[str, str]:
    """Returns systemd's words on each unit that does not run. Those stay listed, as for the load after an unload."""
    if not (units := _listed()):
        return {}
    refusals = {unit: " ".join(system.systemctl("start", "--", unit).stderr.split()) for unit in units}
    time.sleep(_SETTLING_SECONDS)
    if failed := {unit: refusals[unit] or "It ended at once." for unit in units if not _is_active(unit)}:
        system.path(_STOPPED).write_text("".join(f"{unit}\n" for unit in failed))
    else:
        system.systemctl("stop", _UNIT_NAME)
        for name in (_STOPPED, _HELD_FOR, f"/run/systemd/system/{_UNIT_NAME}"):
            system.path(name).unlink(missing_ok=True)
    return failed


def _is_held_for_another(module: str) -> bool:
    held_for = kernel.read(system.path(_HELD_FOR)).split()
    return bool(held_for) and kernel.canonical(module) not in held_for


def _first_to_have_failed(needed: Iterable[str], stopped: dict[str, str]) -> str:
    """One of the `needed`, or a dependent of one. A dependent may be meant to end, so systemd must call it failed."""
    for unit in needed if stopped else ():
        if unit in stopped:
            return unit
        for each in _dependents(unit):
            if each in stopped and _show(each, "ActiveState") == ["failed"]:
                return each
    return ""


@contextmanager
def started_afterwards(module: str, needed: Iterable[str] = ()) -> Iterator[None]:
    """A driver with which one of the `needed` does not start has failed."""
    try:
        yield
    finally:
        stopped = {} if _is_held_for_another(module) else start_again()
    if unit := _first_to_have_failed(needed, stopped):
        raise Failure(FAILED, f"{unit} did not start again: {stopped[unit]}")
