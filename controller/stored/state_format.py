"""A NodeState as the JSON of its annotation. Keys with empty values are left out, and unknown keys are ignored.

A released operator drops the taint of a node whose "phase" it does not know. So a new phase is stored as the nearest
old one, with a "step" that tells them apart.
"""

import sys
from enum import StrEnum
from typing import Any

import orjson

from api import Json
from controller.stored import phases
from controller.stored.lineup import mode_of
from controller.stored.phases import Phase
from controller.stored.state import (
    BY_OPERAND,
    EMPTY,
    FOREIGN,
    NO_DRIVER,
    AssignedDriver,
    Change,
    Exemption,
    Failure,
    NodeState,
    Offered,
    RefusedEviction,
    Returning,
    RolloutId,
    SetAside,
    Watch,
)

# The stored key of each field.
_DRIVER_KEYS = {
    "loader": "loader",
    "digest": "driver",
    "module": "module",
    "kernel": "kernel",
    "version": "version",
    "manual": "manual",
    "boot": "boot",
    "loaded": "ready",
    "ever_loaded": "proven",
    "reboots": "reboots",
    "losses": "losses",
    "noted": "noted",
    "inserted": "inserted",
    "standby": "standby",
    "lies_on": "liesOn",
    "kept": "kept",
    "awaits_boot": "awaitsBoot",
    "has_firmware": "firmware",
    "set_up": "setUp",
    "runs_operands": "driverOperands",
    "runs": "runs",
    "ended_runs": "endedRuns",
}
_STATE_KEYS = {
    "no_consumers": "vacant",
    "quarantined": "barred",
    "failed_in": "failedIn",
    "offered_by_another": "offeredByAnother",
    "since": "since",
    "staged": "staged",
    "unselected_since": "left",
    "operands": "plugin",
    "stopped_operands": "stoppedPlugin",
    "delegated": "delegated",
    "last_move": "move",
}
_CHANGE_KEYS = {
    "takes_node_out": "out",
    "evicts": "evicts",
    "reboots": "reboots",
    "began": "began",
    "waited_out": "waitedOut",
    "disrupted": "disrupted",
    "boot": "boot",
    "inherited": "inherited",
    "stepped_aside": "aside",
    "offered_by": "offeredBy",
    "offered_under": "offeredUnder",
    "operand_config": "operands",
    "test": "test",
    "had_fault": "hadFault",
    "has_own_fault": "ownFault",
    "was_excused": "excused",
}
# Format 2 counted the devices of a mode's plugin apart, with no name. These are the names that they have now.
_OFFER_OF_MODE = {"dp": "gpu.intel.com/xe", "dra": "gpu.intel.com"}
_LOADERS, _MODES = ("", "KMM", "DaemonSet", FOREIGN, BY_OPERAND), ("", "dp", "dra")
# The stored "phase" and "step" of each phase that holds no data, and follows from nothing else.
_PLAIN_PHASES: dict[Phase, tuple[str, str]] = {
    phases.Inheriting(): ("Draining", "Inheriting"),
    phases.Probing(): ("Stopping", "Probing"),
    phases.Sealing(): ("Stopping", "Sealing"),
    phases.Rebooting(): ("Unloading", "Rebooting"),
    phases.Unloading(): ("Unloading", ""),
    phases.Restoring(): ("Restoring", ""),
    phases.Verifying(): ("Loading", "Verifying"),
    phases.Testing(): ("Loading", "Testing"),
    phases.Failed(): ("Loading", "Failed"),
}
_ONLY_IN_A_CHANGE = (phases.Proving, phases.Inheriting, phases.Rebooting, phases.Suspended, phases.Unknown)
_BY_STORED_NAME = {name: phase for phase, name in _PLAIN_PHASES.items()}


def _read(stored: Json, key: str, example: Any) -> Any:
    """The value, which must be of the example's type. If it is absent, the empty one."""
    if isinstance(example, StrEnum):
        return type(example)(stored[key]) if key in stored else example
    value = stored.get(key, type(example)())
    if type(value) is not type(example):
        raise TypeError(key)
    return sys.intern(value) if isinstance(value, str) else value


def _read_fields(stored: Json, keys: dict[str, str], example: object) -> Json:
    return {field: _read(stored, key, getattr(example, field)) for field, key in keys.items()}


def _read_record(stored: Json, key: str, example: Any) -> Any:
    """A named tuple like the example, stored as a list. None if it is absent."""
    values = _read(stored, key, [])[: len(example)]
    if list(map(type, values)) != list(map(type, example))[: len(values)]:
        raise TypeError(key)
    return type(example)(*values) if values else None


def _fields(record: object, keys: dict[str, str]) -> Json:
    return {key: getattr(record, field) for field, key in keys.items()}


def _present(values: Json) -> Json:
    return {key: value for key, value in values.items() if value}


def _encode_phase(phase: Phase) -> Json:
    match phase:
        case phases.AtRest():
            return {}
        case phases.AwaitingLoad():
            return {"phase": "Loading"}
        case phases.WaitingForJobs(drain_target, job):
            # A released operator drains only for a heading that it knows, and so gives this node back.
            return {"phase": "Draining", "step": "WaitingForJobs", "waitingTo": drain_target, "job": job}
        case phases.Unstacking(drain_target):
            return {"phase": "Draining", "step": "Unstacking", "waitingTo": drain_target}
        case phases.Suspended(awaits_reboot):
            return {"phase": "Unloading", "step": "Suspended", "awaitsReboot": awaits_reboot}
        case phases.Draining(drain_target):
            return {"phase": "Draining", "heading": drain_target}
        case phases.Stopping(changes_driver, staying):
            return {"phase": "Stopping", "detached": changes_driver, "staying": staying}
        case phases.Soaking(faltering_since, is_closed):
            return {"step": "Soaking", "faltering": faltering_since, "closed": is_closed}
    name, step = (phase.stored_phase, phase.stored_step) if isinstance(phase, phases.Unknown) else _PLAIN_PHASES[phase]
    return {"phase": name, "step": step}


def _decode_phase(stored: Json, state: NodeState) -> Phase:
    name = _read(stored, "phase", ""), _read(stored, "step", "")
    match name:
        case ("", ""):
            return state.resting_phase
        case ("Loading", ""):
            return state.loading_phase
        case ("Draining", ""):
            return phases.Draining(_read(stored, "heading", ""))
        case ("Draining", "WaitingForJobs"):
            return phases.WaitingForJobs(_read(stored, "waitingTo", ""), _read(stored, "job", ""))
        case ("Draining", "Unstacking"):
            return phases.Unstacking(_read(stored, "waitingTo", ""))
        case ("Unloading", "Suspended"):
            return phases.Suspended(_read(stored, "awaitsReboot", False))
        case ("Stopping", ""):
            return phases.Stopping(_read(stored, "detached", False), tuple(_read(stored, "staying", [])))
        case ("", "Soaking"):
            return phases.Soaking(_read(stored, "faltering", 0.0), _read(stored, "closed", False))
    return _BY_STORED_NAME.get(name) or phases.Unknown(*name)


def _encode_failure(failure: Failure) -> list[object]:
    values = [failure.reason, failure.message, " ".join(failure.rollout).rstrip(), failure.counts]
    return [*values] if failure.build is None else [*values, failure.is_repeat, failure.build]


def _decode_failure(stored: list[Any]) -> Failure:
    reason, message, rollout, *flags = stored
    return Failure(reason, message, RolloutId(*rollout.split(" ")), *flags[:3])


def _read_offered(stored: Json, key: str) -> Offered:
    return tuple((sys.intern(name), int(count)) for name, count in _read(stored, key, {}).items())


def _decode_offered(change: Json) -> Offered:
    offered = _read_offered(change, "offeredByName")
    name, count = _OFFER_OF_MODE.get(mode_of(_read(change, "offeredBy", ""))), _read(change, "offered", 0)
    return (*offered, (name, count)) if name and count else offered


def _decode_offered_at_rest(stored: Json) -> Offered:
    """Format 2 said only that there had been devices."""
    name = _OFFER_OF_MODE.get(mode_of(_read(stored, "plugin", "")))
    return ((name, 1),) if name and _read(stored, "devices", False) else _read_offered(stored, "offered")


def _encode_change(change: Change) -> Json:
    previous = _present(_fields(change.previous, _DRIVER_KEYS))
    failure = change.failure and _encode_failure(change.failure)
    nested = {"previous": previous, "failure": failure, "offeredByName": dict(change.offered)}
    return _present(_fields(change, _CHANGE_KEYS) | nested | {"exemption": change.exemption.value})


def _decode_driver(stored: Json) -> AssignedDriver:
    driver = AssignedDriver(**_read_fields(stored, _DRIVER_KEYS, NO_DRIVER))
    if driver.loader not in _LOADERS:
        raise ValueError(driver.loader)
    return driver


def _decode_change(stored: Json, state: NodeState) -> Change | None:
    if change := _read(stored, "change", {}):
        failure = _decode_failure(change["failure"]) if "failure" in change else None
        previous = _decode_driver(change.get("previous", {}))
        exemption = Exemption(_read(change, "exemption", ""))
        fields = _read_fields(change, _CHANGE_KEYS, Change())
        return Change(exemption, previous=previous, failure=failure, offered=_decode_offered(change), **fields)
    if not _read(stored, "slot", False):
        return None
    # Release 0.1.0 stored only the slot, and nothing of a driver that it had already replaced.
    previous = state.driver if state.driver.ever_loaded else NO_DRIVER
    return Change(disrupted=not isinstance(state.phase, phases.Draining), boot=state.driver.boot, previous=previous)


def encode(state: NodeState) -> str | None:
    """None if there is nothing to store."""
    values = {
        **_fields(state.driver, _DRIVER_KEYS),
        **_encode_phase(state.phase),
        **_fields(state, _STATE_KEYS),
        "slot": state.is_tainted,
        "change": state.change and _encode_change(state.change),
        "watch": list(state.watch or ()),
        "offered": dict(state.offered),
        "setAside": list(state.set_aside or ()),
        "refusedEviction": list(state.refused_eviction or ()),
        "returning": list(state.returning or ()),
    }
    return orjson.dumps(present).decode() if (present := _present(values)) else None


def _decode_state(stored: Json) -> NodeState:
    set_aside = SetAside(*stored["setAside"]) if "setAside" in stored else None
    state = NodeState(driver=_decode_driver(stored), set_aside=set_aside, **_read_fields(stored, _STATE_KEYS, EMPTY))
    state = state._replace(
        phase=_decode_phase(stored, state),
        watch=_read_record(stored, "watch", Watch(0.0, "", False, False)),
        offered=_decode_offered_at_rest(stored),
        refused_eviction=_read_record(stored, "refusedEviction", RefusedEviction("", "", False)),
        returning=_read_record(stored, "returning", Returning("")),
    )
    state = state._replace(change=_decode_change(stored, state))
    if mode_of(state.operands) not in _MODES or mode_of(state.stopped_operands) not in _MODES:
        raise ValueError(state.operands)
    if isinstance(state.phase, _ONLY_IN_A_CHANGE) and not state.change:
        return state._replace(change=Change(disrupted=True))
    return state


def decode(text: str) -> NodeState | None:
    """None for a damaged annotation; the state is then rebuilt from the node's labels."""
    phase: Phase | None = None
    try:
        stored = orjson.loads(text)
        phase = _decode_phase(stored, EMPTY)
        return _decode_state(stored)
    except (ValueError, TypeError, AttributeError):
        # A release that knows other phases may know other loaders and modes too.
        return NodeState(phase, change=Change(disrupted=True)) if isinstance(phase, phases.Unknown) else None
