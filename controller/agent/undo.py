"""Undoes a swap that failed or was interrupted. What it says is what it has then read from the kernel."""

from dataclasses import asdict, dataclass, field

from controller.agent import binding, firmware, insertion, kept, kernel, log, removal, udev
from controller.agent.devices import Device
from controller.agent.kernel import Failure, Json
from controller.agent.lifeline import Lifeline
from controller.agent.module_file import ModuleFile
from controller.agent.record import Record


@dataclass
class Swap:
    """It is kept in the new record until it ends, so that the next agent can finish or undo a killed one's work."""

    previous: Json
    ours: list[str]
    displaced: list[str]
    # Those of the displaced that our old build needs.
    beneath: list[str]
    # Tells a module that never left from the same build inserted anew.
    instances: dict[str, int]
    owed: list[Device]
    attempt: str
    log_start: int
    # The build of each module that goes.
    identities: dict[str, str] = field(default_factory=dict)
    lifeline: Lifeline = field(default_factory=Lifeline)

    @classmethod
    def beginning(
        cls, previous: Record, displaced: list[str], owed: list[Device], attempt: str, lifeline: Lifeline
    ) -> "Swap":
        ours = previous.running
        return cls(
            asdict(previous),
            ours,
            displaced,
            [name for name in displaced if not set(ours).isdisjoint(kernel.holders(name))],
            {name: kernel.instance(name) for name in ours + displaced},
            owed,
            attempt,
            log.position(),
            {name: kernel.identity(name).hex() for name in ours + displaced},
            lifeline,
        )

    @classmethod
    def of(cls, record: Record) -> "Swap":
        swap = cls(**{name: value for name, value in record.swap.items() if name in cls.__dataclass_fields__})
        swap.owed, swap.lifeline = [Device(*entry) for entry in swap.owed], Lifeline(**record.swap.get("lifeline", {}))
        return swap

    def has_arrived(self, name: str) -> bool:
        """Whether the module has gone into the kernel since the swap began."""
        is_new = kernel.instance(name) != self.instances.get(name, 0)
        return is_new and kernel.is_loaded(name) and not kernel.is_starting(name)


def _to_take_out(attempt: Record, swap: Swap) -> list[str]:
    """All that the attempt inserted, recorded or not, and the host's copies that have come in the place of ours."""
    files = [ModuleFile(path.stem, path) for path in attempt.files.glob("*.ko") if path.stem not in attempt.loaded]
    unrecorded = [file.name for file in files if swap.has_arrived(file.name) and file.is_running]
    return list(dict.fromkeys([*attempt.running[::-1], *unrecorded, *filter(swap.has_arrived, swap.ours)]))


def _stuck(names: list[str]) -> str:
    return f" {', '.join(names)} is stuck in the kernel, so what was there could NOT be put back."


def crashed(attempt: Record) -> list[str]:
    """Those that went in and then crashed. A late probe dies holding its device's lock, so rmmod would never return."""
    reports = log.crashes(log.since(Swap.of(attempt).log_start))
    return [name for name in attempt.running if any(log.is_crash_in(report, name) for report in reports)]


def _outcome(swap: Swap) -> str:
    old = swap.ours + swap.displaced
    if stuck := list(filter(kernel.is_starting, old)):
        return _stuck(stuck)
    if missing := [name for name in old if not kernel.is_loaded(name)]:
        return f" {', '.join(missing)} could NOT be put back."
    if others := [name for name, build in swap.identities.items() if kernel.identity(name).hex() != build]:
        return f" {', '.join(others)} is loaded, but is NOT the build that was there."
    if not old:
        return ""
    unbound = [device.address for device in binding.await_return(swap.owed, old)]
    return f" Put back: {', '.join(old)}." + (f" Still without a driver: {', '.join(unbound)}." if unbound else "")


def put_back(attempt: Record) -> str:
    """Returns what to tell the user."""
    if stuck := crashed(attempt):
        return _stuck(stuck)
    swap = Swap.of(attempt)
    previous = Record.parse(swap.previous)
    # Until they are back, in case this agent is killed too.
    displaced_before, previous.displaced = previous.displaced, attempt.displaced
    try:
        with udev.fenced([*swap.ours, *attempt.loaded]):
            new = _to_take_out(attempt, swap)
            on_top = removal.with_holders(new)[len(new) :]
            removal.remove(new + on_top)
            removal.give_back([name for name in attempt.borrowed if name not in previous.borrowed])
            previous.save()
            firmware.publish()
            insertion.restore(swap.beneath)
            insertion.reinsert(previous, swap.ours)
    except (Failure, OSError) as failure:
        return f" What was there could NOT be put back: {failure}"
    missing = insertion.restore(swap.displaced)
    # What came by itself, or had to make way, may fit the old driver too.
    returning = [name for name in on_top if name not in attempt.borrowed]
    insertion.restore(returning + [name for name in previous.borrowed if not kernel.is_loaded(name)])
    previous.displaced = list(dict.fromkeys(displaced_before + missing))
    previous.save()
    kept.tidy(previous.module)
    return _outcome(swap)


def abandon(attempt: Record) -> Record:
    """Undoes a swap that did not end, and returns the record as it then is."""
    outcome = put_back(attempt)
    if (record := Record.of(attempt.module)).swap:
        log.refuse_crash_in(log.since(Swap.of(record).log_start), record.running)
        raise Failure("ModuleInUse", f"An earlier load of {record.module} did not finish.{outcome}")
    Swap.of(attempt).lifeline.comes_back()
    return record
