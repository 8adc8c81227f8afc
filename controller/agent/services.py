"""hostServices: systemd units that hold a module stop for its unload, and start again whatever happens.

Each is listed on the host before it is stopped. The agent that ends the swap starts all that are listed. Should none
come, a unit of the host's own does so after a while. A reboot empties the list, and starts what is enabled.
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


def _active_with_their_dependents(units: Iterable[str]) -> list[str]:
    """systemd stops those that require a unit along with it, and does not start them with it."""
    found, active = list(units), []
    for unit in found:
        if _is_active(unit):
            active.append(unit)
            found += [each for each in _show(unit, "RequiredBy", "BoundBy", "ConsistsOf") if each not in found]
    return active


def stop(units: Iterable[str]) -> list[str]:
    """Returns those that were active. A host with no systemd has none."""
    units = list(dict.fromkeys(units))
    if not units or not system.has_systemd() or not (active := _active_with_their_dependents(units)):
        return []
    system.path(_STOPPED).write_text("".join(f"{unit}\n" for unit in dict.fromkeys(_listed() + active)))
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
        system.path(_STOPPED).unlink(missing_ok=True)
        system.path(f"/run/systemd/system/{_UNIT_NAME}").unlink(missing_ok=True)
    return failed


@contextmanager
def started_afterwards(needed: Iterable[str] = ()) -> Iterator[None]:
    """A driver with which one of the `needed` does not start has failed."""
    try:
        yield
    finally:
        failed = start_again()
    if unit := next((unit for unit in needed if unit in failed), ""):
        raise Failure(FAILED, f"{unit} did not start again: {failed[unit]}")
