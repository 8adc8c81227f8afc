"""A NodeState as the JSON of its annotation. Keys with empty values are left out, and unknown keys are ignored.

A released operator drops the taint of a node whose "phase" it does not know. So a new phase is stored as the nearest
old one, with a further key that tells them apart.
"""

import sys
from typing import Any

import orjson

from controller.stored import phases
from controller.stored.phases import Phase
from controller.stored.state import EMPTY, NO_DRIVER, AssignedDriver, NodeState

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
}
_STATE_KEYS = {
    "no_consumers": "vacant",
    "quarantined": "barred",
    "since": "since",
    "holds_budget": "slot",
    "staged": "staged",
    "unselected_since": "left",
    "operands": "plugin",
    "last_move": "move",
}
_PHASE_DEFAULTS = {"phase": "", "heading": "", "detached": False}
_DEFAULTS: dict[str, Any] = {
    **{key: getattr(NO_DRIVER, field) for field, key in _DRIVER_KEYS.items()},
    **{key: getattr(EMPTY, field) for field, key in _STATE_KEYS.items()},
    **_PHASE_DEFAULTS,
}
_ALLOWED = {"loader": ("", "KMM", "DaemonSet"), "plugin": ("", "dp", "dra")}
# One object for a whole fleet, of each phase that holds no data.
_SHARED: dict[Phase, Phase] = {
    phase: phase for phase in (phases.Unmanaged(), phases.Serving(), phases.Loading(), phases.Reloading())
}


def _encode_phase(phase: Phase) -> dict[str, object]:
    match phase:
        case phases.AtRest():
            return {}
        case phases.AwaitingLoad():
            return {"phase": "Loading"}
        case phases.Draining(drain_target):
            return {"phase": "Draining", "heading": drain_target}
        case phases.Stopping(changes_driver):
            return {"phase": "Stopping", "detached": changes_driver}
        case phases.Unknown(stored_as):
            return {"phase": stored_as}
    return {"phase": phase.name}


def _decode_phase(values: dict[str, Any], state: NodeState) -> Phase:
    match values["phase"]:
        case "":
            return _SHARED[state.resting_phase]
        case "Loading":
            return _SHARED[state.loading_phase]
        case "Draining":
            return phases.Draining(values["heading"])
        case "Stopping":
            return phases.Stopping(values["detached"])
        case "Unloading":
            return phases.Unloading()
        case "Restoring":
            return phases.Restoring()
    return phases.Unknown(values["phase"])


def encode(state: NodeState) -> str | None:
    """None if there is nothing to store."""
    values = {
        **{key: getattr(state.driver, field) for field, key in _DRIVER_KEYS.items()},
        **_encode_phase(state.phase),
        **{key: getattr(state, field) for field, key in _STATE_KEYS.items()},
    }
    present = {key: value for key, value in values.items() if value}
    return orjson.dumps(present).decode() if present else None


def decode(text: str) -> NodeState | None:
    """None for a damaged annotation; the state is then rebuilt from the node's labels."""
    try:
        stored = orjson.loads(text)
        values = {key: stored.get(key, default) for key, default in _DEFAULTS.items()}
    except (orjson.JSONDecodeError, AttributeError):
        return None
    if any(type(values[key]) is not type(default) for key, default in _DEFAULTS.items()):
        return None
    if any(values[key] not in allowed for key, allowed in _ALLOWED.items()):
        return None
    values = {key: sys.intern(value) if isinstance(value, str) else value for key, value in values.items()}
    driver = AssignedDriver(**{field: values[key] for field, key in _DRIVER_KEYS.items()})
    state = NodeState(driver=driver, **{field: values[key] for field, key in _STATE_KEYS.items()})
    return state._replace(phase=_decode_phase(values, state))
