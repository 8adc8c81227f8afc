"""A policy's revisions beside its spec, and the edit that would put one of them back."""

from dataclasses import dataclass

from api import Json, kinds, labels
from controller.cli import options
from controller.cli.files import BadInput
from controller.drivers.history import History, Record
from controller.kube.client import Client
from controller.objects.context import PlanContext
from controller.operands.intel.restoring import with_operands
from controller.operands.own import config_maps
from controller.operands.own import settings as own_settings
from controller.planning.revisions import load_history
from controller.snapshot.clock import Clock
from controller.snapshot.policy import Policy, trim_policy, with_mirror
from controller.snapshot.snapshot import Snapshot
from controller.stored.revisions import OF_THE_POLICY
from controller.stored.state import FOREIGN

_AUTO, _OPERATOR, _KMM = "Auto", "Operator", "KMM"
_ONE_APPLY_SECONDS = 10


def knows_its_operands(record: Record) -> bool:
    return record.fate.asked is not None or bool(record.revision.operands)


def is_restorable(record: Record) -> bool:
    """Not the one that stands for a Module which was taken over, since it only names that Module's images."""
    return record.revision.loader != FOREIGN


def merge_patch(before: Json, after: Json) -> Json:
    patch: Json = dict.fromkeys(key for key in before if key not in after)
    for key, value in after.items():
        if before.get(key) != value:
            is_nested = isinstance(before.get(key), dict) and isinstance(value, dict)
            patch[key] = merge_patch(before[key], value) if is_nested else value
    return patch


def _with_field(fields: Json, name: str, value: object, default: object = None) -> Json:
    others = {key: each for key, each in fields.items() if key != name}
    return others if value == default else others | {name: value}


@dataclass(frozen=True)
class Revisions:
    # With no field that has its default.
    spec: Json
    history: History
    # With the ConfigMaps that its revisions name, and their copies.
    snapshot: Snapshot
    policy: Policy

    def spec_with(self, record: Record) -> Json:
        """The spec with that revision in it, and all else as it is."""
        spec, revision = self.spec, record.revision
        if knows_its_operands(record):
            spec = with_operands(spec, revision.operands.fields, self.snapshot.settings.operand_images)
            spec = own_settings.restored(spec, revision)
        if revision.operands.mode:
            spec = _with_field(spec, "operandsManagedBy", self._operands_managed_by(record), _OPERATOR)
        present = spec.get("kernelModule", {})
        # It belongs in kernelModule when there is one, and beside it when there is none.
        upgrade = (present or spec).get("upgradePolicy")
        if not revision.spec:
            return _with_field(_with_field(spec, "kernelModule", None), "upgradePolicy", upgrade)
        module = _with_field(revision.settings, "loader", self._loader(record), _AUTO)
        for name in OF_THE_POLICY:
            module = _with_field(module, name, present.get(name))
        module = _with_field(module, "upgradePolicy", upgrade)
        return _with_field(spec, "upgradePolicy", None) | {"kernelModule": module}

    def _loader(self, record: Record) -> str:
        """The loader is named only where the spec named it, or where Auto would now undo the undo."""
        latest, present = self.history.records[-1].revision, self.spec.get("kernelModule", {}).get("loader", _AUTO)
        revision, asked = record.revision, record.fate.asked
        if asked is None or not asked.loader:
            return _AUTO if present == _AUTO and latest.loader in ("", revision.loader) else revision.loader
        auto_has_moved_on = present == _AUTO and latest.hash == revision.hash and latest.loader != revision.loader
        return revision.loader if auto_has_moved_on else asked.loader

    @staticmethod
    def _operands_managed_by(record: Record) -> str:
        if asked := record.fate.asked:
            return asked.operands_managed_by
        return _KMM if record.revision.operands.delegated else _OPERATOR

    def edited_config_maps(self, record: Record) -> dict[str, Json | None]:
        """By name, those that have changed since the revision, each with the copy that it ran with, if it had one."""
        snapshot, names = self.snapshot, record.revision.names
        return {
            name: snapshot.get(kinds.CONFIG_MAP, config_maps.name_of_copy(names, content))
            for name, content in record.revision.config_maps.items()
            if config_maps.present_hash(snapshot, name) != content
        }

    def is_in_spec(self, record: Record) -> bool:
        return self.spec_with(record) == self.spec and not self.edited_config_maps(record)

    @property
    def current(self) -> Record | None:
        """None while the operator has not made a revision of the present spec."""
        latest = self.history.latest
        return latest if latest and self.is_in_spec(latest) else None

    @property
    def previous(self) -> Record | None:
        """Where an undo goes by itself, which is never to a revision that has failed or whose losses halted it."""
        latest, good = self.history.latest, self.history.last_good
        if latest and latest.failure and good and is_restorable(good) and not self.is_in_spec(good):
            return good
        unfailed = (each for each in reversed(self.history.records) if not each.failure)
        earlier = (each for each in unfailed if is_restorable(each) and not self.history.why_held_back(each))
        return next((each for each in earlier if not self.is_in_spec(each) and not self._is_half_an_edit(each)), None)

    def _is_half_an_edit(self, record: Record) -> bool:
        """Whether it stood only between the writes of a policy and its ConfigMaps, as one `kubectl apply` makes."""
        records = self.history.records
        around = records[max((at := records.index(record)) - 1, 0) : at + 2]
        if len(around) < 3 or record.fate.good or record.fate.is_complete:
            return False
        before, _, after = around
        was_brief = after.fate.since - record.fate.since < _ONE_APPLY_SECONDS
        return was_brief and before.revision.config_maps != after.revision.config_maps


def read_revisions(client: Client, name: str, namespace: str | None) -> tuple[Revisions, list[str]]:
    """With a note on each that cannot be read."""
    if not (obj := client.get(kinds.POLICY.path(name=name))):
        raise BadInput(f"there is no ClusterPolicy {name}")
    settings = options.find_settings(client, namespace)
    policy = with_mirror(trim_policy(obj), settings.mirror)
    # The DaemonSet controller's own revisions have the policy's label too.
    selector = f"{labels.POLICY}={labels.Names(name, settings.namespace).id},{labels.MANAGED_BY}={labels.OPERATOR}"
    stored = client.items(kinds.REVISION.path(settings.namespace), labelSelector=selector)
    snapshot = Snapshot(settings, objects={kinds.REVISION: {each["metadata"]["name"]: each for each in stored}})
    history, _ = load_history(PlanContext(policy, snapshot, Clock(0)))
    unreadable = snapshot.objects[kinds.REVISION].keys() - {record.revision.name for record in history.records}
    if any(record.revision.config_maps for record in history.records):
        found = client.items(kinds.CONFIG_MAP.path(settings.namespace))
        snapshot.objects[kinds.CONFIG_MAP] = {each["metadata"]["name"]: each for each in found}
    spec = obj.get("spec", {}) if policy.faults else policy.spec.dump()
    return Revisions(spec, history, snapshot, policy), [
        f"ControllerRevision {each} is unreadable" for each in sorted(unreadable)
    ]
