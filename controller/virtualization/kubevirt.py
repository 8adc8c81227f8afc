"""Our entries in KubeVirt's permittedHostDevices. The list is atomic, so an annotation records which are ours."""

from typing import Any, NamedTuple

from api import Json, kinds, labels
from api.kinds import Kind
from controller.snapshot.snapshot import Snapshot
from controller.stored import permitted
from controller.stored.permitted import Permitted

_GATE = "HostDevices"


class Installation(NamedTuple):
    kind: Kind
    obj: Json
    parent: tuple[str, ...]  # of permittedHostDevices
    selector: str

    @property
    def devices(self) -> Json:
        return _dig(self.obj, *self.parent, "permittedHostDevices")

    def permits(self, device: str) -> str | None:
        entries = reversed(self.devices.get("pciHostDevices") or ())
        return next(
            (e["resourceName"] for e in entries if e[self.selector].lower() == device and not e.get("disabled")), None
        )

    def entry(self, device: str, resource: str) -> Json:
        return {self.selector: device, "resourceName": resource}


def _dig(obj: Json, *path: str) -> Json:
    for key in path:
        obj = obj.get(key) or {}
    return obj


def _nest(path: tuple[str, ...], value: Any) -> Json:
    return {path[0]: _nest(path[1:], value) if path[1:] else value}


def find(snapshot: Snapshot) -> Installation | None:
    """A HyperConverged object overwrites its KubeVirt's spec, so it is the one to edit."""
    for kind, parent in ((kinds.HYPERCONVERGED, ("spec", "virtualization")), (kinds.HYPERCONVERGED_BETA, ("spec",))):
        for obj in snapshot.objects.get(kind, {}).values():
            return Installation(kind, obj, parent, "pciDeviceSelector")
    for obj in snapshot.objects.get(kinds.KUBEVIRT, {}).values():
        if obj["metadata"].get("labels", {}).get(labels.MANAGED_BY) != "hco-operator":
            return Installation(kinds.KUBEVIRT, obj, ("spec", "configuration"), "pciVendorSelector")
    return None


def _record(obj: Json) -> Permitted:
    return permitted.decode(obj["metadata"].get("annotations", {}))


def recorded_resources(installation: Installation) -> dict[str, str]:
    return {function: resource for function, (_, resource) in _record(installation.obj).devices.items()}


def patch(installation: Installation, wanted: dict[str, str], device_ids: dict[str, str]) -> Json | None:
    """`wanted` is resource names, and `device_ids` the bound functions' IDs, both by physical function."""
    obj, devices = installation.obj, installation.devices
    recorded, our_gate = _record(obj)
    live: list[Json] = devices.get("pciHostDevices") or []

    def is_entry(entry: Json, device: str, resource: str) -> bool:
        return (entry[installation.selector].lower(), entry["resourceName"]) == (device, resource)

    ours = {pf: entry for pf, entry in recorded.items() if wanted.get(pf) == entry[1]}
    entries = [e for e in live if not any(is_entry(e, *recorded[pf]) for pf in recorded.keys() - ours.keys())]
    for pf, resource in sorted(wanted.items()):
        device = recorded[pf][0] if pf in recorded else device_ids.get(pf)
        if device and not any(entry[installation.selector].lower() == device for entry in entries):
            entries.append(installation.entry(device, resource))
            ours[pf] = [device, resource]

    body: Json = {}
    if entries != live:
        # Even an empty permittedHostDevices forbids every device, so it goes with its last entry.
        others = any(value for key, value in devices.items() if key != "pciHostDevices")
        body["permittedHostDevices"] = {"pciHostDevices": entries or None} if entries or others else None
    if installation.kind == kinds.KUBEVIRT:
        gates = _dig(obj, *installation.parent, "developerConfiguration").get("featureGates") or []
        needed = ours or any(installation.permits(device_ids[pf]) for pf in wanted.keys() & device_ids.keys())
        if needed and _GATE not in gates:
            body["developerConfiguration"], our_gate = {"featureGates": [*gates, _GATE]}, True
        elif our_gate and not wanted:
            our_gate = False
            if body.get("permittedHostDevices", devices) in (None, {}):
                body["developerConfiguration"] = {"featureGates": [gate for gate in gates if gate != _GATE] or None}
    if not body and (ours, our_gate) == _record(obj):
        return None
    record = permitted.encode(Permitted(ours, our_gate))
    metadata = {"resourceVersion": obj["metadata"]["resourceVersion"], "annotations": record}
    return {"metadata": metadata, **(_nest(installation.parent, body) if body else {})}
