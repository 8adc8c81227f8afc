"""From the revision that a spec asks for to the decision on it: roll it out, go back from it, or wait."""

from typing import NamedTuple

from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.history import History, Record, Request
from controller.drivers.revision import OperandSettings, Revision
from controller.snapshot.problem import Problem
from controller.stored import digests


class RevisionDecision(NamedTuple):
    """What has been decided about a policy's revisions in this pass."""

    desired: DesiredRevision
    history: History
    # What the spec says.
    wanted: Revision
    # Why the spec is not being acted on.
    stalled: Problem | None = None

    @property
    def adopted_operands(self) -> str:
        latest = self.history.latest
        return self.desired.fate.adopted_operands or (latest.fate.adopted_operands if latest else "")

    @property
    def revisions(self) -> list[Revision]:
        """Every revision that a node may have, or be given."""
        return [*(record.revision for record in self.history.records), self.wanted, self.desired.revision]

    @property
    def operand_settings(self) -> list[OperandSettings]:
        return [revision.operands for revision in self.revisions]

    @property
    def records_its_fate(self) -> bool:
        """Whether what befalls the nodes counts for or against the latest revision.

        It does not while they are only being kept as they are.
        """
        return self.history.latest is not None and self.desired.fate.attempt == self.history.latest.fate.attempt != ""


class Proposal(NamedTuple):
    """The revision that the spec asks for, before anything has been decided about it."""

    wanted: Revision
    history: History
    request: Request

    def _record(self, revision: Revision) -> tuple[History, Record]:
        history = self.history.with_latest(revision.with_operands(self.wanted.operands), self.request)
        return history, history.records[-1]

    def roll_out(self, revision: Revision) -> RevisionDecision:
        """Decides that nodes go to that driver with the wanted operands.

        If those have failed, they go back to the last good revision.
        """
        history, latest = self._record(revision)
        good, upgrade = history.last_good, self.request.upgrade
        way_back = self._way_back(good.revision, latest) if good and latest.failure and upgrade.auto_rollback else None
        newer = history.records[history.records.index(good) + 1 :] if good and way_back else ()
        desired = DesiredRevision(
            revision=way_back or latest.revision,
            upgrade=upgrade,
            fate=latest.fate,
            good=tuple(record for record in reversed(history.records) if record.fate.good),
            on_trial=not latest.is_judged and not latest.revision.manual,
            has_no_way_back=latest.failure is not None and way_back is None,
            after_the_good=newer,
            poor_canaries=frozenset().union(*(record.fate.failed_on for record in history.records)),
        )
        return RevisionDecision(desired, history, self.wanted)

    def _way_back(self, good: Revision, failed: Record) -> Revision:
        """The revision that a rollback goes to.

        It is never manual, so that it waits for no version label. Operands that were added since the good one stay,
        unless they are what failed.
        """
        driver = good.driver_on(good.loader, manual=False)
        have_failed = digests.operands_culprit(self.wanted.operands.config) in failed.fate.culprits
        return driver.with_operands(good.operands if good.operands or have_failed else self.wanted.operands)

    def wait(self) -> RevisionDecision:
        """Decides that no node is given a driver or other operands, and that nothing is recorded."""
        latest = self.history.latest
        revision = (
            self.wanted.with_operands(latest.revision.operands or self.wanted.operands) if latest else self.wanted
        )
        desired = DesiredRevision(revision, self.request.upgrade, loader_available=False)
        return RevisionDecision(desired, self.history, self.wanted)
