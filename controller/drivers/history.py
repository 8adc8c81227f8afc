"""A policy's revisions, and which of them is good, on trial or failed."""

from dataclasses import dataclass
from typing import NamedTuple

from api.v1alpha1.upgrade import UpgradePolicy
from controller.drivers.resolve import Driver
from controller.drivers.revision import Revision
from controller.snapshot.problem import Problem
from controller.stored.revisions import Fate
from controller.stored.state import AssignedDriver


class Record(NamedTuple):
    revision: Revision
    number: int
    fate: Fate

    @property
    def failure(self) -> Problem | None:
        return Problem(*self.fate.failure) if self.fate.failure else None

    @property
    def is_judged(self) -> bool:
        return self.fate.good or self.fate.failure is not None

    def driver_of(self, assigned: AssignedDriver) -> Driver | None:
        """The driver that a node was given, if this revision gives the same."""
        driver = self.revision.driver(assigned.kernel)
        return driver if driver and driver.digest == assigned.digest else None


@dataclass(frozen=True)
class History:
    """Oldest first."""

    records: tuple[Record, ...] = ()

    @property
    def last_good(self) -> Revision | None:
        return next((record.revision for record in reversed(self.records) if record.fate.good), None)

    @property
    def latest(self) -> Record | None:
        return self.records[-1] if self.records else None

    def with_latest(self, revision: Revision, upgrade: UpgradePolicy, attempt: str, now: float) -> "History":
        """Makes `revision` the latest. A failure is forgotten once the policy changes or a retry is asked for."""
        latest, good = self.latest, self.last_good
        is_good = good is not None and good.name == revision.name
        if latest and latest.revision.name == revision.name:
            if is_good or latest.fate.attempt == attempt:
                return self._with_fate(latest.fate._replace(upgrade=upgrade))
            number = latest.number
        else:
            number = latest.number + 1 if latest else 1
        others = (record for record in self.records if record.revision.name != revision.name)
        return History((*others, Record(revision, number, Fate(is_good, attempt, now, upgrade=upgrade))))

    def with_verdict(self, *, good: bool, failure: Problem | None) -> "History":
        """Records the verdict on the latest revision, unless it has one."""
        if not self.latest or self.latest.is_judged:
            return self
        return self._with_fate(self.latest.fate._replace(good=good and not failure, failure=failure))

    def _with_fate(self, fate: Fate) -> "History":
        return History((*self.records[:-1], self.records[-1]._replace(fate=fate)))

    def driver_of(self, assigned: AssignedDriver) -> Driver | None:
        """The settings behind a node's digest. None if no revision has them."""
        return next(filter(None, (record.driver_of(assigned) for record in reversed(self.records))), None)

    def pruned(self, in_use: list[AssignedDriver]) -> "History":
        """Keeps the latest, the last good, and for each driver that a node holds, one that explains it."""
        kept, unexplained, good = [], in_use, self.last_good
        for record in reversed(self.records):
            rest = [assigned for assigned in unexplained if not record.driver_of(assigned)]
            if rest != unexplained or record is self.latest or record.revision is good:
                kept.append(record)
            unexplained = rest
        return History(tuple(reversed(kept)))
