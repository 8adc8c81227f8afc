"""How many devices each DRA driver offers on each node. Nothing else is kept of a ResourceSlice."""

from sys import intern
from typing import NamedTuple

from api import Json, kinds
from controller.snapshot.snapshot import Snapshot
from controller.snapshot.sources import Watch


class Slice(NamedTuple):
    node: str
    driver: str
    devices: int


def devices_in_slices(snapshot: Snapshot) -> dict[str, dict[str, int]]:
    """By node, and then by driver."""
    counts: dict[str, dict[str, int]] = {}
    for found in snapshot.kept.get(kinds.RESOURCE_SLICE, {}).values():
        if found.devices:
            of_node = counts.setdefault(found.node, {})
            of_node[found.driver] = of_node.get(found.driver, 0) + found.devices
    return counts


def _is_on_offer(device: Json) -> bool:
    """A driver taints a device that is unhealthy."""
    return not any(taint.get("effect") in ("NoSchedule", "NoExecute") for taint in device.get("taints", ()))


def _trim(obj: Json) -> Slice:
    spec = obj["spec"]
    devices = sum(map(_is_on_offer, spec.get("devices") or ()))
    return Slice(intern(spec.get("nodeName", "")), intern(spec["driver"]), devices)


WATCH = Watch(kinds.RESOURCE_SLICE, _trim)
