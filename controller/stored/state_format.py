"""A NodeState as the JSON of its annotation. Keys with empty values are left out, and unknown keys are ignored."""

import sys
from collections.abc import Mapping
from dataclasses import fields
from enum import StrEnum
from typing import Any, NamedTuple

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
    "waits_for": "waitsFor",
    "once_offered": "onceOffered",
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
    "operands_need_driver": "operandsNeedDriver",
    "operand_config": "operands",
    "test": "test",
    "had_fault": "hadFault",
    "has_own_fault": "ownFault",
    "was_excused": "excused",
    "is_away": "away",
    "lapses": "lapses",
    "boots_with": "bootsWith",
}
# Format 2 counted the devices of a mode's plugin apart, with no name. These are the names that they have now.
_OFFER_OF_MODE = {"dp": "gpu.intel.com/xe", "dra": "gpu.intel.com"}
_LOADERS, _MODES = ("", "KMM", "DaemonSet", FOREIGN, BY_OPERAND), ("", "dp", "dra")


class _StoredPhase(NamedTuple):
    """How a phase is stored: the values of the keys "phase" and "step", and the key of each of its fields."""

    phase: str
    step: str = ""
    keys: Mapping[str, str] = {}


# A phase that is not listed here is stored under its own name.
_STORED_PHASES = {phase: _StoredPhase(phase.__name__) for phase in phases.members(Phase)}
_STORED_PHASES |= {
    phases.Unmanaged: _StoredPhase(""),
    phases.Serving: _StoredPhase(""),
    phases.Inheriting: _StoredPhase("Draining", "Inheriting"),
    phases.Draining: _StoredPhase("Draining", "", {"drain_target": "heading"}),
    phases.WaitingForJobs: _StoredPhase("Draining", "WaitingForJobs", {"drain_target": "waitingTo", "job": "job"}),
    phases.Unstacking: _StoredPhase("Draining", "Unstacking", {"drain_target": "waitingTo"}),
    phases.Stopping: _StoredPhase("Stopping", "", {"changes_driver": "detached", "staying": "staying"}),
    phases.Probing: _StoredPhase("Stopping", "Probing"),
    phases.Sealing: _StoredPhase("Stopping", "Sealing"),
    phases.Rebooting: _StoredPhase("Unloading", "Rebooting"),
    phases.Suspended: _StoredPhase("Unloading", "Suspended", {"awaits_reboot": "awaitsReboot"}),
    phases.Reloading: _StoredPhase("Loading"),
    phases.Verifying: _StoredPhase("Loading", "Verifying"),
    phases.Testing: _StoredPhase("Loading", "Testing"),
    phases.Soaking: _StoredPhase("", "Soaking", {"faltering_since": "faltering", "is_closed": "closed"}),
    phases.Failed: _StoredPhase("Loading", "Failed"),
}
_BY_STORED_NAME = {(form.phase, form.step): each for each, form in _STORED_PHASES.items() if each is not phases.Unknown}


def _read(stored: Json, key: str, example: Any) -> Any:
    """The value of that key, or an empty one if it is absent. Raises TypeError unless it is of the example's type."""
    if isinstance(example, StrEnum):
        return type(example)(stored[key]) if key in stored else example
    if type(example) is tuple:
        return tuple(_read(stored, key, []))
    value = stored.get(key, type(example)())
    if type(value) is not type(example):
        raise TypeError(key)
    return sys.intern(value) if isinstance(value, str) else value


def _read_fields(stored: Json, keys: dict[str, str], example: object) -> Json:
    return {field: _read(stored, key, getattr(example, field)) for field, key in keys.items()}


def _read_record(stored: Json, key: str, example: Any) -> Any:
    """A named tuple of the example's type, from the list that it is stored as. None if the key is absent."""
    values = _read(stored, key, [])[: len(example)]
    if list(map(type, values)) != list(map(type, example))[: len(values)]:
        raise TypeError(key)
    return type(example)(*values) if values else None


def _fields(record: object, keys: Mapping[str, str]) -> Json:
    return {key: getattr(record, field) for field, key in keys.items()}


def _present(values: Json) -> Json:
    return {key: value for key, value in values.items() if value}


def _encode_phase(phase: Phase) -> Json:
    if isinstance(phase, phases.Unknown):
        return {"phase": phase.stored_phase, "step": phase.stored_step}
    form = _STORED_PHASES[type(phase)]
    return {"phase": form.phase, "step": form.step, **_fields(phase, form.keys)}


def _decode_phase(stored: Json, state: NodeState) -> Phase:
    """The stored phase.

    Unmanaged and Serving are stored alike, as are Loading and Reloading, so the rest of the state tells those apart.
    """
    name = _read(stored, "phase", ""), _read(stored, "step", "")
    if (phase := _BY_STORED_NAME.get(name)) is None:
        return phases.Unknown(*name)
    if issubclass(phase, phases.AtRest):
        return state.resting_phase
    if phase in (phases.Loading, phases.Reloading):
        return state.loading_phase
    keys = _STORED_PHASES[phase].keys
    # Calling a field's type gives its empty value.
    return phase(**{each.name: _read(stored, keys[each.name], each.type()) for each in fields(phase)})  # type: ignore[operator]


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
    """The devices that the node has offered. Format 2 said only that there had been some, which opens as one."""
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
        plain = _read_fields(change, _CHANGE_KEYS, Change())
        return Change(exemption, previous=previous, failure=failure, offered=_decode_offered(change), **plain)
    if not _read(stored, "slot", False):
        return None
    # Release 0.1.0 stored only the slot, and nothing of a driver that it had already replaced.
    previous = state.driver if state.driver.ever_loaded else NO_DRIVER
    return Change(disrupted=not isinstance(state.phase, phases.Draining), boot=state.driver.boot, previous=previous)


def encode(state: NodeState) -> str | None:
    """The text of the node's annotation. None if there is nothing to store."""
    values = {
        **_fields(state.driver, _DRIVER_KEYS),
        **_encode_phase(state.phase),
        **_fields(state, _STATE_KEYS),
        "change": state.change and _encode_change(state.change),
        "watch": list(state.watch or ()),
        "offered": dict(state.offered),
        "offeredUnnamed": dict(state.offered_unnamed),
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
        offered_unnamed=_read_offered(stored, "offeredUnnamed"),
        refused_eviction=_read_record(stored, "refusedEviction", RefusedEviction("", "", False)),
        returning=_read_record(stored, "returning", Returning("")),
    )
    state = state._replace(change=_decode_change(stored, state))
    if mode_of(state.operands) not in _MODES or mode_of(state.stopped_operands) not in _MODES:
        raise ValueError(state.operands)
    if state.phase.needs_a_change and not state.change:
        return state._replace(change=Change(disrupted=True))
    return state


def decode(text: str) -> NodeState | None:
    """The state in an annotation. None if that is damaged; the state is then rebuilt from the node's labels."""
    phase: Phase | None = None
    try:
        stored = orjson.loads(text)
        phase = _decode_phase(stored, EMPTY)
        return _decode_state(stored)
    except (ValueError, TypeError, AttributeError):
        # A release that knows other phases may know other loaders and modes too.
        return NodeState(phase, change=Change(disrupted=True)) if isinstance(phase, phases.Unknown) else None
