"""A policy's revisions, and which of them is good, on trial or failed."""

from dataclasses import dataclass
from typing import NamedTuple

from api.v1alpha1.upgrade import UpgradePolicy
from controller.drivers import forgetting, suspects
from controller.drivers.resolve import Driver
from controller.drivers.revision import Revision
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.ledger import Entry, Ledger
from controller.stored.revisions import Asked, Fate, Suspect
from controller.stored.state import AssignedDriver

KEPT_REVISIONS = 10


class Request(NamedTuple):
    """What the policy says in this pass, besides the revision itself."""

    upgrade: UpgradePolicy
    generation: int
    retry: str
    image_access: str
    now: float
    asked: Asked | None = None
    # The kernels that the policy's nodes run.
    kernels: frozenset[str] = frozenset()


class Record(NamedTuple):
    """A revision in a policy's history, with its number and its fate."""

    revision: Revision
    number: int
    fate: Fate

    @property
    def failure(self) -> Problem | None:
        return Problem(*self.fate.failure) if self.fate.failure else None

    @property
    def is_judged(self) -> bool:
        return self.fate.good or self.fate.failure is not None

    @property
    def was_rolled_out(self) -> bool:
        """Whether this policy rolled the revision out.

        Not if it was rebuilt from nodes, or taken from another policy.
        """
        return self.fate.attempt != ""

    def driver_of(self, assigned: AssignedDriver) -> Driver | None:
        """The driver that a node was given, if this revision gives the same."""
        driver = self.revision.driver(assigned.kernel)
        return driver if driver and driver.digest == assigned.digest else None

    @property
    def failed_once_superseded(self) -> bool:
        """Whether it failed in a watch that ran on after an edit. Such a failure names no culprit."""
        return self.failure is not None and not self.fate.culprits

    def failure_concerns(self, other: Revision, shared: AssignedDriver) -> bool:
        """Whether this revision has failed, and that may speak against a node with a driver that the other has too.

        It does not if the blame is on another kernel's driver or on an image, and both have the same operands.
        """
        culprit = digests.driver_culprit(shared.kernel, digests.driver_key(shared.loader, shared.digest))
        has_other_operands = self.revision.operands.config != other.operands.config
        is_concerned = self.failed_once_superseded or culprit in self.fate.culprits or has_other_operands
        return self.failure is not None and is_concerned

    def failure_stands_for(self, revision: Revision, request: Request) -> bool:
        """Whether this revision has failed, and the other still has all that the failure was blamed on."""
        # Release 0.1.0 named no culprit.
        culprits = self.fate.culprits or (digests.settings_culprit(self.revision.hash, self.revision.loader),)
        return self.failure is not None and _gives_all(revision, culprits, request)


class Watches(NamedTuple):
    """What has become of the watches that a revision had left when an edit superseded it."""

    # The UIDs of the nodes whose watches go on, and of those that have just been lost or had a fault in theirs.
    running: frozenset[str] = frozenset()
    failed: frozenset[str] = frozenset()
    # With those, more nodes have failed on it than are tolerated.
    is_past_tolerance: bool = False
    # The fault that has taken it past that, if it was no loss.
    fault: Problem | None = None
    # By key, the builds of the nodes in `failed`.
    builds: dict[str, Suspect] = {}  # noqa: RUF012 (never changed)


def _gives_all(revision: Revision, culprits: tuple[str, ...], request: Request) -> bool:
    verify = request.upgrade.verify and digests.verify_culprit(request.upgrade.verify.dump())
    return all(culprit == verify or revision.gives(culprit, request.image_access) for culprit in culprits)


def _superseded(record: Record, successor: Record, request: Request) -> Record:
    """The record of a revision that is no longer the latest, and so has no rollout or ledger any more.

    One that every node has soaked on is the way back from the new one, so it becomes good though its watches have not
    ended. So do the drivers that the new one replaces. Those that it keeps are still watched, and are not good yet.
    `History.with_watches` takes that back if the watches end badly.
    """
    # Its successor takes them over, but the write of that may be lost.
    fate = suspects.before_forgetting(record.fate)
    if fate.is_complete and not fate.good and not successor.fate.good:
        kept = tuple(filter(None, map(successor.revision.driver_key, request.kernels)))
        replaced = {key for key in fate.ledger.proven - fate.failed_builds if key and not key.startswith(kept)}
        fate = fate._replace(good=True, good_builds=frozenset(replaced).union(fate.good_builds or ()))
        fate = fate._replace(still_watched=fate.ledger.watched)
    return record._replace(fate=fate._replace(ledger=Ledger(), is_complete=False, halt=None, let_go={}))


@dataclass(frozen=True)
class History:
    """A policy's revisions, oldest first."""

    records: tuple[Record, ...] = ()

    @property
    def last_good(self) -> Record | None:
        return next((record for record in reversed(self.records) if record.fate.good), None)

    @property
    def latest(self) -> Record | None:
        return self.records[-1] if self.records else None

    def number_as_latest(self, revision: Revision) -> int:
        latest = self.latest
        return latest.number + (latest.revision.name != revision.name) if latest else 1

    def with_latest(self, revision: Revision, request: Request) -> "History":
        """The history with that revision as the latest, whether it is new or has come back."""
        latest = self.latest
        if latest is None:
            fate = Fate(attempt=digests.attempt(request.generation, request.retry), since=request.now)
        else:
            fate = self._fate_of(revision, latest, request)
        new = Record(
            revision, self.number_as_latest(revision), fate._replace(upgrade=request.upgrade, asked=request.asked)
        )
        others = (_superseded(each, new, request) for each in self.records if each.revision.name != revision.name)
        return History((*others, new))

    def _fate_of(self, revision: Revision, latest: Record, request: Request) -> Fate:
        """The fate with which a revision becomes, or stays, the latest.

        A failure stands until what failed is changed, or a retry is asked for. What was good stays good.
        """
        old = latest.fate
        earlier = next((each.fate for each in self.records if each.revision.name == revision.name), Fate())
        retried = digests.is_retry_of(old.attempt, request.retry)
        if not retried and latest.was_rolled_out:
            if latest.revision.name == revision.name and not latest.failure:
                return old
            if not earlier.good and latest.failure_stands_for(revision, request):
                return old

        def stands(entry: Entry) -> bool:
            return not retried and bool(entry.culprits) and _gives_all(revision, entry.culprits, request)

        same_driver = (revision.hash, revision.loader) == (latest.revision.hash, latest.revision.loader)
        same_attempt = same_driver and latest.was_rolled_out and not retried and not latest.failure
        forget = forgetting.for_other_operands if same_attempt and not earlier.good else forgetting.for_another_attempt
        ledger = forget(old.ledger, stands)
        if latest.revision.name == revision.name and not latest.failure:
            ledger = ledger._replace(proven=old.ledger.proven - old.failed_builds)
        return Fate(
            good=earlier.good,
            good_builds=earlier.good_builds,
            still_watched=earlier.still_watched,
            attempt=old.attempt if same_attempt else digests.attempt(request.generation, request.retry),
            since=request.now,
            ledger=ledger,
            failed_on=earlier.failed_on,
            let_go=old.let_go,
            suspects={} if retried else suspects.before_forgetting(old).suspects,
            displaces=old.displaces,
            adopted_operands=old.adopted_operands,
        )

    def with_good_builds(self, keys: frozenset[str]) -> "History":
        """The history with those builds added to the good ones of the last good revision."""
        if not (good := self.last_good) or (good.fate.good_builds is not None and keys <= good.fate.good_builds):
            return self
        fate = good.fate._replace(good_builds=keys.union(good.fate.good_builds or ()), untried=frozenset())
        return self._with_fate_of(good, fate)

    def with_watches(self, watches: Watches) -> "History":
        """The history with what has become of the watches that the last good revision had left when it was superseded.

        After too many losses it is no longer good, and after too many faults it has failed. The builds of the nodes
        that take it past that become suspects. If no other revision is good it stays the way back, less those builds.
        """
        if not (good := self.last_good) or not good.fate.still_watched:
            return self
        fate = good.fate._replace(still_watched=watches.running, failed_on=good.fate.failed_on | watches.failed)
        if not watches.is_past_tolerance:
            return self._with_fate_of(good, fate)
        others, builds = [each.fate for each in self.records if each.fate.good and each is not good], fate.good_builds
        promoted_early = (builds or frozenset()).difference(*(each.good_builds or () for each in others))
        blamed = {key: suspect for key, suspect in watches.builds.items() if key in promoted_early}
        if others:
            fate = fate._replace(good=False, good_builds=frozenset(), still_watched=frozenset(), failure=watches.fault)
        else:
            fate = fate._replace(good_builds=promoted_early.difference(blamed))
        history = self._with_fate_of(good, fate)
        return history.with_fate(suspects.with_suspects(history.records[-1].fate, blamed))

    def _with_fate_of(self, record: Record, fate: Fate) -> "History":
        return History(tuple(each._replace(fate=fate) if each is record else each for each in self.records))

    def with_fate(self, fate: Fate) -> "History":
        """The history with that as the fate of its latest revision."""
        return self._with_fate_of(self.records[-1], fate)

    def with_good(self, revision: Revision, untried: frozenset[str] = frozenset()) -> "History":
        """The history with a revision that nodes are known to run, added as good and as older than any other."""
        if any(record.revision.name == revision.name for record in self.records):
            return self
        return History((Record(revision, 0, Fate(good=True, good_builds=None, untried=untried)), *self.records))

    def with_way_back(self, record: Record) -> "History":
        """The history with that record as good. None of its builds is, so each further node waits for a canary."""
        return self._with_fate_of(record, record.fate._replace(good=True, good_builds=frozenset()))

    def why_held_back(self, record: Record) -> Problem | None:
        """Why no further node would get one of that revision's builds, if it were in the spec."""
        stored = self.latest.fate.suspects if self.latest and not record.revision.manual else {}
        ours = (each for key, each in stored.items() if key.startswith(f"{record.revision.driver_key(each.kernel)}/"))
        return next(map(suspects.why_held_back, ours), None)

    def driver_of(self, assigned: AssignedDriver) -> Driver | None:
        """The settings behind a node's digest. None if no revision has them."""
        return next(filter(None, (record.driver_of(assigned) for record in reversed(self.records))), None)

    def pruned(self, in_use: list[AssignedDriver]) -> "History":
        """Keeps the last good, one for each driver that a node holds, and then the newest, up to ten in all."""
        needed, unexplained, good = set(), in_use, self.last_good
        for record in reversed(self.records):
            rest = [assigned for assigned in unexplained if not record.driver_of(assigned)]
            if rest != unexplained or record is self.latest or record is good:
                needed.add(record.revision.name)
            unexplained = rest
        for record in reversed(self.records):
            if len(needed) < KEPT_REVISIONS:
                needed.add(record.revision.name)
        return History(tuple(record for record in self.records if record.revision.name in needed))
