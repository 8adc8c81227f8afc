"""A revision as a ControllerRevision: its settings in the data, which is immutable, and its fate in an annotation."""

from functools import lru_cache
from typing import NamedTuple

import orjson

from api import Json, labels
from api.v1alpha1.kernel_module import KernelModule
from api.v1alpha1.upgrade import UpgradePolicy
from controller.stored import ledger
from controller.stored.ledger import Ledger
from controller.stored.newer import NewerError, require_known

# A release that changes what a key means raises this. One that only adds keys need not.
_FORMAT = 1
_DATA_KEYS = {"format", "kernelModule", "loader", "manual", "operands", "driverOperands"}
_OPERAND_KEYS = {"spec", "outside", "delegated", "configMaps"}
_FATE_KEYS = {
    *("good", "attempt", "since", "failure", "upgradePolicy", "builds", "complete", "halt", "failedBuilds", "letGo"),
    *("culprits", "untried", "surveyed", "ledger", "failedOn", "asked", "displaces", "adoptedOperands"),
    *("stillWatched", "suspects"),
}
# Fields of a kernelModule that apply to every revision as the policy has them now.
OF_THE_POLICY = ("serviceAccountName", "upcomingKernels", "pushSecret", "buildNodeSelector", "buildLimits")
_NOT_PART_OF_A_REVISION = ("loader", "upgradePolicy", *OF_THE_POLICY)
# What decoding raises for an object that is damaged.
DAMAGED = (ValueError, LookupError, TypeError, AttributeError)


class Asked(NamedTuple):
    """What the spec said for `loader` and `operandsManagedBy`. A revision itself holds only what those came to."""

    loader: str
    operands_managed_by: str


class Suspect(NamedTuple):
    """A build that nodes were lost with: its kernel, and how the first of them was lost."""

    kernel: str
    reason: str
    message: str


class Fate(NamedTuple):
    """What has become of a revision: whether it is good or has failed, and how far its rollout has got."""

    good: bool = False
    # The keys of its builds that are good once it is. None if that was never stored, as by an earlier release.
    good_builds: frozenset[str] | None = frozenset()
    # Every node has soaked on it. It is good once their watches have ended, or an edit has superseded it.
    is_complete: bool = False
    # The UIDs of the nodes whose watches still run, if it is good only because an edit has superseded it.
    still_watched: frozenset[str] = frozenset()
    # The attempt that `since` and `failure` belong to.
    attempt: str = ""
    since: float = 0.0
    # A reason and a message.
    failure: tuple[str, str] | None = None
    # The last upgradePolicy. Removing kernelModule removes that too, and the unloads still have to follow it.
    upgrade: UpgradePolicy = UpgradePolicy()
    # What the failure is blamed on. It stands for as long as the spec still has all of these.
    culprits: tuple[str, ...] = ()
    # The verdict on its ledger: why the rollout has halted, and the keys of the builds that have failed by themselves.
    halt: tuple[str, str] | None = None
    failed_builds: frozenset[str] = frozenset()
    # Where `good_builds` is None: the keys of the builds that format 2, or a predecessor, knew to be unproven.
    untried: frozenset[str] = frozenset()
    # The keys of drivers that have been checked on the nodes that now wait for them as their first.
    surveyed: frozenset[str] = frozenset()
    ledger: Ledger = Ledger()
    # The UIDs of the nodes that it has failed on. They are kept after the ledger is dropped.
    failed_on: frozenset[str] = frozenset()
    # None if it is from release 0.1.0 or was pieced together from nodes, in which case its operands are not known.
    asked: Asked | None = None
    # The rest is the policy's, and passes from each revision to the next.
    # By UID, when each node that the policy no longer selects was allowed to leave.
    let_go: dict[str, float] = {}  # noqa: RUF012 (never changed)
    # By key, the builds that nodes were lost with in an earlier rollout.
    suspects: dict[str, Suspect] = {}  # noqa: RUF012 (never changed)
    # A first load takes a module of the node's own out of the kernel.
    displaces: bool = False
    # The operand settings that pods from before we marked them are taken to have.
    adopted_operands: str = ""


def settings(spec: KernelModule | None) -> Json:
    """The fields of a kernelModule that belong to a revision. The rest always apply as the policy has them now."""
    dumped = spec.dump() if spec else {}
    return {key: value for key, value in dumped.items() if key not in _NOT_PART_OF_A_REVISION}


def name(names: labels.Names, revision_hash: str, loader: str, manual: bool, operand_config: str) -> str:
    parts = revision_hash, loader.lower() or "in-tree", "manual" if manual else "", operand_config
    return names.child("-".join(filter(None, parts)))


def encode_data(driver_settings: Json, loader: str, manual: bool, operands: Json, driver_operands: Json) -> Json:
    data = {"format": _FORMAT, "kernelModule": driver_settings, "loader": loader, "manual": manual}
    optional = {"operands": operands, "driverOperands": driver_operands}
    return data | {key: value for key, value in optional.items() if value}


def decode_data(data: Json) -> tuple[KernelModule | None, str, bool, Json, Json]:
    if data.get("format", _FORMAT) > _FORMAT:
        raise NewerError(f"format {data['format']}")
    require_known(data, _DATA_KEYS)
    spec = KernelModule.model_validate(data["kernelModule"]) if data["kernelModule"] else None
    return spec, data["loader"], data["manual"], data.get("operands", {}), data.get("driverOperands", {})


def encode_operands(spec_fields: Json, outside_config: str, delegated: bool, config_maps: Json) -> Json:
    data = {"spec": spec_fields, "outside": outside_config, "delegated": delegated} if spec_fields else {}
    return data | ({"configMaps": config_maps} if config_maps else {})


def decode_operands(data: Json) -> tuple[Json, str, bool, Json]:
    require_known(data, _OPERAND_KEYS)
    return data.get("spec", {}), data.get("outside", ""), data.get("delegated", False), data.get("configMaps", {})


def encode_fate(fate: Fate) -> dict[str, str]:
    record = {
        "good": fate.good,
        "attempt": fate.attempt,
        "since": fate.since,
        "failure": list(fate.failure or ()),
        "upgradePolicy": fate.upgrade.dump(),
    }
    if (fate.good or fate.is_complete) and fate.good_builds is not None:
        record["builds"] = sorted(fate.good_builds)
    optional = {
        "complete": fate.is_complete,
        "stillWatched": " ".join(sorted(fate.still_watched)),
        "halt": list(fate.halt or ()),
        "failedBuilds": sorted(fate.failed_builds),
        "letGo": fate.let_go,
        "suspects": {key: list(suspect) for key, suspect in fate.suspects.items()},
        "culprits": fate.culprits,
        "untried": sorted(fate.untried),
        "surveyed": sorted(fate.surveyed),
        "ledger": ledger.encode(fate.ledger),
        "failedOn": " ".join(sorted(fate.failed_on)),
        "asked": list(fate.asked or ()),
        "displaces": fate.displaces,
        "adoptedOperands": fate.adopted_operands,
    }
    return {labels.RECORD: orjson.dumps(record | {key: value for key, value in optional.items() if value}).decode()}


@lru_cache(maxsize=64)
def _upgrade_policy(text: bytes) -> UpgradePolicy:
    return UpgradePolicy.model_validate(orjson.loads(text))


def decode_fate(annotations: dict[str, str]) -> Fate:
    return _decode_fate(annotations[labels.RECORD])


@lru_cache(maxsize=32)
def _decode_fate(text: str) -> Fate:
    record = orjson.loads(text)
    require_known(record, _FATE_KEYS)
    reason, message = record["failure"] or ("", "")
    builds = record.get("builds", None if record["good"] else ())
    return Fate(
        good=record["good"],
        good_builds=None if builds is None else frozenset(builds),
        is_complete=record.get("complete", False),
        still_watched=frozenset(record.get("stillWatched", "").split()),
        halt=(record["halt"][0], record["halt"][1]) if "halt" in record else None,
        failed_builds=frozenset(record.get("failedBuilds", ())),
        let_go=record.get("letGo", {}),
        suspects={key: Suspect(*fields[:3]) for key, fields in record.get("suspects", {}).items()},
        attempt=record["attempt"],
        since=float(record["since"]),
        failure=(reason, message) if reason else None,
        upgrade=_upgrade_policy(orjson.dumps(record["upgradePolicy"])),
        culprits=tuple(record.get("culprits", ())),
        untried=frozenset(record.get("untried", ())),
        surveyed=frozenset(record.get("surveyed", ())),
        ledger=ledger.decode(record.get("ledger", {})),
        failed_on=frozenset(record.get("failedOn", "").split()),
        asked=Asked(*record["asked"][:2]) if "asked" in record else None,
        displaces=record.get("displaces", False),
        adopted_operands=record.get("adoptedOperands", ""),
    )
