"""What a policy's nodes should be running now, which after a failure is not what its spec says."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from api.v1alpha1.common import seconds
from api.v1alpha1.upgrade import UpgradePolicy
from controller.drivers.history import History
from controller.drivers.resolve import Driver
from controller.drivers.revision import Revision
from controller.snapshot.problem import Problem
from controller.stored import digests


class Target(NamedTuple):
    """A driver to give to a node, and the loader and version to give it by."""

    loader: str
    driver: Driver
    version: str
    # Equal for all nodes that one canary speaks for.
    key: str


@dataclass(frozen=True)
class DesiredRevision:
    revision: Revision
    upgrade: UpgradePolicy
    # The resourceRegistration whose operands should run, if any.
    operands: str = ""

    # The trial of the policy's latest revision.
    attempt: str = ""
    since: float = 0.0
    last_good: Revision | None = None
    # It is neither good nor failed yet, so a node's failure would fail it.
    on_trial: bool = False
    failure: Problem | None = None
    # It failed, and there is no going back to another revision.
    halted: bool = False

    # What the revision's loader makes of it.
    loader_available: bool = True
    version: str = ""
    # The node label by which the admin moves a node. Empty if the operator moves them.
    version_label: str = ""
    # A node on an older version must reload, even if its driver is the same.
    version_pinned: bool = False
    # The loader can load nothing until every node is unloaded, and the admin has agreed to that.
    all_at_once: bool = False

    # The policy's deletion.
    deleting: bool = False
    keep_drivers: bool = False

    @property
    def has_driver(self) -> bool:
        return self.revision.spec is not None

    @property
    def can_start_changes(self) -> bool:
        """Whether a node that unloads now will be able to load afterwards."""
        return self.loader_available or self.all_at_once

    @cached_property
    def load_timeout(self) -> int:
        return seconds(self.upgrade.load_timeout)

    @cached_property
    def drain_timeout(self) -> int:
        return seconds(self.upgrade.drain_timeout)

    @cached_property
    def leave_grace_period(self) -> int:
        return seconds(self.upgrade.leave_grace_period)

    @cached_property
    def _targets(self) -> dict[str, Target | None]:
        return {}

    def target(self, kernel: str) -> Target | None:
        """None if the revision has no driver for that kernel."""
        if kernel not in self._targets:
            loader, driver = self.revision.loader, self.revision.driver(kernel)
            target = Target(loader, driver, self.version, digests.driver_key(loader, driver.digest)) if driver else None
            self._targets[kernel] = target
        return self._targets[kernel]

    def can_fall_back(self, target: Target) -> bool:
        """Whether the last good revision has another driver for that kernel."""
        if not self.last_good or not (previous := self.last_good.driver(target.driver.kernel)):
            return False
        return digests.driver_key(self.last_good.loader, previous.digest) != target.key


class Proposal(NamedTuple):
    """The revision that the spec asks for, before anything has been decided about it."""

    wanted: Revision
    upgrade: UpgradePolicy
    history: History
    attempt: str
    now: float

    def history_with(self, revision: Revision) -> History:
        return self.history.with_latest(revision, self.upgrade, self.attempt, self.now)

    def roll_out(self, revision: Revision) -> "RevisionDecision":
        """Nodes go to `revision`, or back to the last good one once that has failed."""
        history = self.history_with(revision)
        latest, good = history.records[-1], history.last_good
        way_back = None
        if good and latest.failure and self.upgrade.auto_rollback:
            # Never manual, since the way back must not wait for an admin's label.
            way_back = Revision(good.names, good.spec, good.loader)
        desired = DesiredRevision(
            revision=way_back or latest.revision,
            upgrade=self.upgrade,
            attempt=self.attempt,
            since=latest.fate.since,
            last_good=good,
            on_trial=not latest.is_judged and not latest.revision.manual,
            failure=latest.failure,
            halted=latest.failure is not None and way_back is None,
        )
        return RevisionDecision(desired, history, self.wanted)

    def wait(self) -> "RevisionDecision":
        """No node is given a driver, and nothing is recorded."""
        desired = DesiredRevision(self.wanted, self.upgrade, loader_available=False)
        return RevisionDecision(desired, self.history, self.wanted)


class RevisionDecision(NamedTuple):
    desired: DesiredRevision
    history: History
    # What the spec says.
    wanted: Revision
    # Why the spec is not being acted on.
    stalled: Problem | None = None
