"""One policy's progress on one node, stored as an annotation so that the operator may be killed at any line."""

import sys
from typing import NamedTuple

import orjson

KMM = "KMM"
DAEMON_SET = "DaemonSet"

STEADY = ""
DRAINING = "Draining"
STOPPING = "Stopping"
UNLOADING = "Unloading"
RESTORING = "Restoring"
LOADING = "Loading"
_PHASES = (STEADY, DRAINING, STOPPING, UNLOADING, RESTORING, LOADING)


class State(NamedTuple):
    # The driver given to the node.
    loader: str = ""
    driver: str = ""
    module: str = ""
    kernel: str = ""
    version: str = ""
    manual: bool = False  # KMM's version label is not ours to write
    # What is known of it.
    boot: str = ""
    ready: bool = False
    proven: bool = False  # it has loaded here, in this boot or an earlier one
    vacant: bool = False  # no workload can be using a driver: the node is fresh, or has rebooted
    reboots: int = 0
    barred: str = ""  # the driver and attempt that this node must not be given again
    # The change under way.
    phase: str = STEADY
    since: float = 0.0
    slot: bool = False
    heading: str = ""  # what the drain is for
    detached: bool = False  # the change is to the driver, and not only to the operands
    staged: bool = False  # selected by the Module with no version label, so that KMM checks its image
    left: float = 0.0  # when the node stopped matching
    # The operands that may run: dp or dra.
    plugin: str = ""

    def encode(self) -> str:
        return orjson.dumps({field: value for field, value in zip(self._fields, self, strict=True) if value}).decode()


EMPTY = State()


def decode(text: str) -> State | None:
    """None for an annotation that was damaged; the state is then rebuilt from the node's labels."""
    try:
        stored = orjson.loads(text)
        values = [stored.get(field, default) for field, default in State._field_defaults.items()]
    except (orjson.JSONDecodeError, AttributeError):
        return None
    if any(type(value) is not type(default) for value, default in zip(values, EMPTY, strict=True)):
        return None
    state = State._make(sys.intern(value) if isinstance(value, str) else value for value in values)
    known = state.phase in _PHASES and state.loader in ("", KMM, DAEMON_SET) and state.plugin in ("", "dp", "dra")
    return state if known else None
