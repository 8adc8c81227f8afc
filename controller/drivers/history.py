"""A policy's revisions, and the record of which one is good, on trial or failed."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import orjson

from api import Json, labels
from api.v1alpha1.kernel_module import KernelModule
from api.v1alpha1.upgrade import UpgradePolicy
from controller.drivers.resolve import Driver, resolve
from controller.snapshot.problem import Problem

_NOT_PART_OF_A_REVISION = ("loader", "upgradePolicy", "serviceAccountName")


@dataclass(frozen=True, eq=False)
class Revision:
    """Driver settings and a loader. With no settings it stands for the in-tree driver."""

    names: labels.Names
    spec: KernelModule | None = None
    loader: str = ""
    manual: bool = False
    _drivers: dict[str, Driver | None] = field(default_factory=dict)

    @cached_property
    def settings(self) -> Json:
        dumped = self.spec.dump() if self.spec else {}
        return {key: value for key, value in dumped.items() if key not in _NOT_PART_OF_A_REVISION}

    @cached_property
    def hash(self) -> str:
        """KMM's version for it, so a change to this formula would rewrite every Module."""
        return labels.short_hash(orjson.dumps(self.settings, option=orjson.OPT_SORT_KEYS).decode())

    @cached_property
    def name(self) -> str:
        return self.names.child(f"{self.hash}-{self.loader.lower() or 'in-tree'}{'-manual' * self.manual}")

    @property
    def version(self) -> str:
        return self.spec.version if self.spec and self.manual else self.hash

    def driver(self, kernel: str) -> Driver | None:
        if kernel not in self._drivers:
            self._drivers[kernel] = resolve(self.spec, kernel, self.names) if self.spec else None
        return self._drivers[kernel]


class Record(NamedTuple):
    revision: Revision
    number: int
    good: bool = False
    attempt: str = ""  # the generation and retry that the fields below belong to
    since: float = 0.0
    failure: Problem | None = None
    # Kept for the way out, since removing kernelModule removes its upgradePolicy too.
    upgrade: UpgradePolicy | None = None


@dataclass(frozen=True)
class History:
    """Oldest first."""

    records: tuple[Record, ...] = ()

    @property
    def last_good(self) -> Revision | None:
        return next((record.revision for record in reversed(self.records) if record.good), None)

    @property
    def latest(self) -> Record | None:
        return self.records[-1] if self.records else None

    @property
    def upgrade(self) -> UpgradePolicy | None:
        return next((record.upgrade for record in reversed(self.records) if record.upgrade), None)

    def want(self, revision: Revision, upgrade: UpgradePolicy, attempt: str, now: float) -> "History":
        """Makes `revision` the latest. A failure is forgotten once the policy changes or a retry is asked for."""
        latest, good = self.latest, self.last_good
        is_good = good is not None and good.name == revision.name
        number = latest.number + (latest.revision.name != revision.name) if latest else 1
        if latest and number == latest.number and (is_good or latest.attempt == attempt):
            return History((*self.records[:-1], latest._replace(upgrade=upgrade)))
        others = (record for record in self.records if record.revision.name != revision.name)
        return History((*others, Record(revision, number, is_good, attempt, now, upgrade=upgrade)))

    def judge(self, *, good: bool, failure: Problem | None) -> "History":
        latest = self.latest
        if not latest or latest.good or latest.failure:
            return self
        return replace(self, records=(*self.records[:-1], latest._replace(good=good and not failure, failure=failure)))

    def find(self, digest: str, kernel: str) -> Driver | None:
        drivers = (record.revision.driver(kernel) for record in reversed(self.records))
        return next((driver for driver in drivers if driver and driver.digest == digest), None)

    def pruned(self, held: set[tuple[str, str]]) -> "History":
        """Keeps the latest, the last good, and for each (digest, kernel) that a node holds, one that explains it."""
        kept, missing, good = [], set(held), self.last_good
        for record in reversed(self.records):
            explained = {(d, k) for d, k in missing if (driver := record.revision.driver(k)) and driver.digest == d}
            if explained or record is self.latest or record.revision is good:
                kept.append(record)
                missing -= explained
        return History(tuple(reversed(kept)))
