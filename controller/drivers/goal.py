"""What a policy's nodes should be running now, which after a failure is not what its spec says."""

from dataclasses import dataclass
from typing import NamedTuple

from api.v1alpha1.upgrade import UpgradePolicy
from controller.drivers.history import History, Revision
from controller.drivers.resolve import Driver
from controller.snapshot.problem import Problem
from controller.snapshot.state import KMM


class Target(NamedTuple):
    loader: str
    driver: Driver
    version: str

    @property
    def key(self) -> str:
        return f"{self.loader}/{self.driver.digest}"


@dataclass(frozen=True)
class Goal:
    revision: Revision
    upgrade: UpgradePolicy
    plugin: str = ""
    attempt: str = ""
    since: float = 0.0
    last_good: Revision | None = None
    trial: bool = False  # a failure would stop the rollout
    failure: Problem | None = None
    halted: bool = False  # it failed, and there is no going back to another revision
    available: bool = True  # the loader can take a node now
    pinned: bool = False  # a node on an older KMM version moves even if its driver is the same
    recreating: bool = False  # an unversioned Module must empty before any node can load
    deleting: bool = False
    keep_drivers: bool = False

    @property
    def version(self) -> str:
        return self.revision.version if self.revision.loader == KMM or self.revision.manual else ""

    def target(self, kernel: str) -> Target | None:
        driver = self.revision.driver(kernel)
        return Target(self.revision.loader, driver, self.version) if driver else None

    def can_fall_back(self, target: Target) -> bool:
        previous = self.last_good and self.last_good.driver(target.driver.kernel)
        return bool(previous and self.last_good and Target(self.last_good.loader, previous, "").key != target.key)


def choose(history: History, upgrade: UpgradePolicy, attempt: str) -> Goal:
    """The latest revision, or the last good one once that has failed."""
    latest, good = history.records[-1], history.last_good
    # The way back never waits for an admin's label.
    rolled_back = good and latest.failure and upgrade.auto_rollback and Revision(good.names, good.spec, good.loader)
    return Goal(
        revision=rolled_back or latest.revision,
        upgrade=upgrade,
        attempt=attempt,
        since=latest.since,
        last_good=good,
        trial=not (latest.good or latest.failure or latest.revision.manual),
        failure=latest.failure,
        halted=bool(latest.failure) and not rolled_back,
    )
