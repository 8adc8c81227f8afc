"""The annotation on KubeVirt's object that says which of its permitted devices, and whether its gate, are ours."""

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
    """A damaged record claims nothing, so that no entry of the admin's is ever removed."""
    try:
        record = orjson.loads(annotations.get(labels.PERMITTED, "{}"))
        devices = {function: [device, name] for function, (device, name) in record.get("devices", {}).items()}
        return Permitted(devices, bool(record.get("gate")))
    except (ValueError, TypeError, AttributeError):
        return Permitted({}, False)
