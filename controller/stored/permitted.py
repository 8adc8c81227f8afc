"""The annotation on KubeVirt's object that says which permitted devices we added, and whether we set its gate."""

from typing import NamedTuple

import orjson

from api import labels


class Permitted(NamedTuple):
    # By physical function: the virtual functions' ID, and the resource name.
    devices: dict[str, list[str]]
    gate: bool


def encode(permitted: Permitted) -> dict[str, str | None]:
    return {labels.PERMITTED: orjson.dumps(permitted._asdict()).decode() if any(permitted) else None}


def decode(annotations: dict[str, str]) -> Permitted:
    """What the annotation claims as ours. A damaged one claims nothing, so that no entry of the admin's is removed."""
    try:
        record = orjson.loads(annotations.get(labels.PERMITTED, "{}"))
        devices = {function: [device, name] for function, (device, name) in record.get("devices", {}).items()}
        return Permitted(devices, bool(record.get("gate")))
    except (ValueError, TypeError, AttributeError):
        return Permitted({}, False)
