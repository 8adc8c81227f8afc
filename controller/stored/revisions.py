"""A revision as a ControllerRevision: its settings in the data, which is immutable, and its fate in an annotation."""

from typing import NamedTuple

import orjson

from api import Json, labels
from api.v1alpha1.kernel_module import KernelModule
from api.v1alpha1.upgrade import UpgradePolicy

_FORMAT = 1
_NOT_PART_OF_A_REVISION = ("loader", "upgradePolicy", "serviceAccountName")
# What decoding raises for an object that is damaged.
DAMAGED = (ValueError, LookupError, TypeError)


class Fate(NamedTuple):
    """What has become of a revision."""

    good: bool = False
    # The attempt that `since` and `failure` belong to.
    attempt: str = ""
    since: float = 0.0
    # A reason and a message.
    failure: tuple[str, str] | None = None
    # Kept for the way out, since removing kernelModule removes its upgradePolicy too.
    upgrade: UpgradePolicy = UpgradePolicy()


def settings(spec: KernelModule | None) -> Json:
    dumped = spec.dump() if spec else {}
    return {key: value for key, value in dumped.items() if key not in _NOT_PART_OF_A_REVISION}


def name(names: labels.Names, revision_hash: str, loader: str, manual: bool) -> str:
    return names.child(f"{revision_hash}-{loader.lower() or 'in-tree'}{'-manual' if manual else ''}")


def encode_data(driver_settings: Json, loader: str, manual: bool) -> Json:
    return {"format": _FORMAT, "kernelModule": driver_settings, "loader": loader, "manual": manual}


def decode_data(data: Json) -> tuple[KernelModule | None, str, bool]:
    spec = KernelModule.model_validate(data["kernelModule"]) if data["kernelModule"] else None
    return spec, data["loader"], data["manual"]


def encode_fate(fate: Fate) -> dict[str, str]:
    record = {
        "good": fate.good,
        "attempt": fate.attempt,
        "since": fate.since,
        "failure": list(fate.failure or ()),
        "upgradePolicy": fate.upgrade.dump(),
    }
    return {labels.RECORD: orjson.dumps(record).decode()}


def decode_fate(annotations: dict[str, str]) -> Fate:
    record = orjson.loads(annotations[labels.RECORD])
    reason, message = record["failure"] or ("", "")
    return Fate(
        good=record["good"],
        attempt=record["attempt"],
        since=float(record["since"]),
        failure=(reason, message) if reason else None,
        upgrade=UpgradePolicy.model_validate(record["upgradePolicy"]),
    )
