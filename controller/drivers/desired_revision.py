"""What a policy's nodes should be running now, which after a failure is not what its spec says."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from api.v1alpha1.common import seconds
from api.v1alpha1.upgrade import UpgradePolicy, Verify
from controller.drivers.history import Record
from controller.drivers.resolve import Driver
from controller.drivers.revision import Revision
from controller.drivers.suspects import why_held_back
from controller.drivers.windows import Opening
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.lineup import lineup
from controller.stored.revisions import Fate
from controller.stored.state import AssignedDriver, RolloutId


class Target(NamedTuple):
    """A driver to give to a node, and the loader and version to give it by."""

    loader: str
    driver: Driver
    version: str
    architecture: str
    # The key of its build. One image check and one canary speak for all the nodes that share it.
    key: str

    @property
    def driver_key(self) -> str:
        """Identifies the driver and its loader. Unlike `key`, it is the same on every architecture."""
        return digests.driver_key(self.loader, self.driver.digest)


def _target(revision: Revision, kernel: str, architecture: str, version: str) -> Target | None:
    if (driver := revision.driver(kernel)) is None:
        return None
    return Target(revision.loader, driver, version, architecture, revision.build_key(kernel, architecture))


@dataclass(frozen=True)
class DesiredRevision:
    """The revision that a policy's nodes should run in this pass, with the rules and the progress of its rollout."""

    revision: Revision
    upgrade: UpgradePolicy

    # What has become of the policy's latest revision.
    fate: Fate = field(default_factory=Fate)
    # The good revisions that are kept, newest first.
    good: tuple[Record, ...] = ()
    # It is neither good nor failed yet, so nodes that fail would fail it.
    on_trial: bool = False
    # It failed, and there is no going back to another revision.
    has_no_way_back: bool = False
    # In a rollback, the revisions after the last good one. The latest has failed, and any before it may have.
    after_the_good: tuple[Record, ...] = ()
    # The UIDs of the nodes that any kept revision has failed on.
    poor_canaries: frozenset[str] = frozenset()

    # The revision's loader could load it now.
    loader_available: bool = True
    # What a loader that has versions calls it.
    version: str = ""
    # The node label by which the admin moves a node. Empty if the operator moves them.
    version_label: str = ""
    # The last good revision can still be loaded on a node that has no driver.
    has_stopgap: bool = False
    # The loader can load nothing until every node is unloaded, and the admin has agreed to that.
    all_at_once: bool = False
    # The loader still follows another operator's settings, and would unload a node as soon as we tainted it.
    awaits_takeover: bool = False

    # The maintenance window, as of this pass.
    window: Opening = field(default_factory=Opening)
    # The admin has asked for it with `undo --now`.
    is_urgent: bool = False
    # The images that our Jobs have failed to build. They try again, so that fails no revision.
    unbuilt_images: frozenset[str] = frozenset()
    # The admin has agreed that any number of nodes may leave.
    allows_leaving: bool = False
    # Nodes that are no longer selected must stay, since the selector may have a typo.
    leaving_is_blocked: bool = False
    # The policy is being deleted: at all, with keep-drivers, and with --cascade=orphan.
    deleting: bool = False
    keep_drivers: bool = False
    orphaning: bool = False

    @property
    def last_good(self) -> Record | None:
        return self.good[0] if self.good else None

    @property
    def watched_on_the_way_back(self) -> frozenset[str]:
        """The UIDs of the nodes whose watches still run on the last good revision, which an edit has superseded."""
        return self.good[0].fate.still_watched if self.good else frozenset()

    def spares(self, driver: AssignedDriver) -> bool:
        """Whether the rollback has nothing against a node's driver: it is newer than the good one, and never failed."""
        if self.revision.driver_key(driver.kernel) == digests.driver_key(driver.loader, driver.digest):
            return False
        by_its_loader = (each for each in self.after_the_good if each.revision.loader == driver.loader)
        giving = [each for each in by_its_loader if each.driver_of(driver)]
        unfailed = (each.revision for each in giving if not each.failure)
        return any(not any(each.failure_concerns(revision, driver) for each in giving) for revision in unfailed)

    @cached_property
    def has_driver(self) -> bool:
        return self.revision.has_driver

    @cached_property
    def operands(self) -> str:
        """The lineup that should run, if any."""
        return self.revision.operands.lineup

    @cached_property
    def proven_operands(self) -> str:
        """The lineup for a node that starts its operands outside the budget.

        Such a node can be no canary, so it gets the last good templates until the new ones are proven.
        """
        good = self.last_good.revision.operands.own if self.last_good else ""
        is_unproven = self.operands_are_new and not (self.is_open_to_joiners and self.fate.ledger.proven)
        wanted = self.revision.operands
        return lineup(wanted.mode, good) if good and wanted.own and is_unproven else self.operands

    @cached_property
    def failure(self) -> Problem | None:
        return Problem(*self.fate.failure) if self.fate.failure and not self.deleting else None

    @property
    def direction(self) -> str:
        """Where the nodes are going: "forward", "back" after a failure, or "out" when the policy is being deleted."""
        if self.deleting:
            return "out"
        return "back" if self.failure and not self.has_no_way_back else "forward"

    @property
    def waits_for_windows(self) -> bool:
        return self.direction != "back" and not self.is_urgent

    @cached_property
    def rollout_id(self) -> RolloutId:
        return RolloutId(self.fate.attempt, self.direction, self.revision.operands.config)

    @property
    def is_paused(self) -> bool:
        """Whether no change may start. The admin's pause holds up neither a rollback nor a deletion."""
        return self.orphaning or self.awaits_takeover or (self.upgrade.paused and self.direction == "forward")

    @property
    def halted(self) -> bool:
        """Whether nodes may go nowhere but to a good build."""
        return self.has_no_way_back or self.fate.halt is not None

    @property
    def awaits_its_canary_group(self) -> bool:
        """Whether the nodes of canary.nodeSelector must pass before others start.

        A revision that only takes everything off has nothing for them to try.
        """
        canary, is_tried = self.upgrade.canary, self.on_trial and (self.has_driver or bool(self.operands))
        return is_tried and bool(canary and canary.node_selector) and not self.fate.ledger.group_has_passed

    @property
    def is_open_to_joiners(self) -> bool:
        """Whether a node that joins may have a build of this revision as soon as that is proven."""
        return not (self.halted or self.awaits_its_canary_group or (self.on_trial and self.is_paused))

    @property
    def can_start_changes(self) -> bool:
        """Whether a node that unloads now will be able to load afterwards."""
        return self.loader_available or self.all_at_once

    @property
    def changes_at_boot(self) -> bool:
        """Whether a new driver goes in as its node boots, and so need never replace one that is in use."""
        spec = self.revision.spec
        return spec is not None and spec.load_at_boot and self.upgrade.strategy == "Reboot"

    @cached_property
    def operands_are_new(self) -> bool:
        """Whether the operands' settings differ from those of the last good revision, and are not good yet."""
        good = self.last_good.revision.operands.config if self.last_good else ""
        return (self.on_trial or self.has_no_way_back) and self.revision.operands.config != good

    @cached_property
    def load_timeout(self) -> int:
        return seconds(self.upgrade.load_timeout)

    @cached_property
    def drain_timeout(self) -> int:
        return seconds(self.upgrade.drain_timeout)

    @cached_property
    def soak(self) -> int:
        return seconds(self.upgrade.soak)

    def soak_of(self, node: Node, build: str) -> int:
        """How many seconds the node soaks on that build. A canary may have a soak of its own."""
        canary = self.upgrade.canary
        if canary and canary.soak and (self.needs_canary(build) or self.is_in_canary_group(node)):
            return seconds(canary.soak)
        return self.soak

    def is_in_canary_group(self, node: Node) -> bool:
        canary = self.upgrade.canary
        if not self.on_trial or not canary or not canary.node_selector:
            return False
        return canary.node_selector.items() <= node.labels.items()

    def zone_of(self, node: Node) -> str:
        return node.labels.get(self.upgrade.topology_key or "", "")

    @cached_property
    def job_timeout(self) -> int | None:
        wait_for = self.upgrade.wait_for
        return seconds(wait_for.timeout) if wait_for and wait_for.timeout else None

    @property
    def verify(self) -> Verify | None:
        """The admin's verify pod, if there is one.

        It was written for the new driver, so it does not judge the way back.
        """
        return self.upgrade.verify if self.direction == "forward" else None

    @cached_property
    def verify_timeout(self) -> int:
        return seconds((self.verify and self.verify.timeout) or self.upgrade.load_timeout)

    @cached_property
    def leave_grace_period(self) -> int:
        return seconds(self.upgrade.leave_grace_period)

    @cached_property
    def _good_drivers(self) -> frozenset[str]:
        return (self.last_good and self.last_good.fate.good_builds) or frozenset()

    @cached_property
    def suspects(self) -> dict[str, Problem]:
        """By key, why no further node gets each build that nodes were lost with. A version label overrules that."""
        stored = {} if self.revision.manual else self.fate.suspects
        return {key: why_held_back(suspect) for key, suspect in stored.items() if key not in self._good_drivers}

    def is_odd(self, node: Node) -> bool:
        """Whether the last good revision failed on the node, though it served on the others."""
        return self.last_good is not None and node.uid in self.last_good.fate.failed_on

    @cached_property
    def _targets(self) -> dict[tuple[str, str], Target | None]:
        return {}

    def target(self, node: Node) -> Target | None:
        """The revision's driver for the node's kernel and architecture. None if it has none."""
        platform = node.kernel, node.architecture
        if platform not in self._targets:
            self._targets[platform] = _target(self.revision, *platform, self.version)
        return self._targets[platform]

    def good_target(self, in_place_of: Target) -> Target | None:
        """The last good build for the same kernel and architecture, or None.

        A revision that was superseded in its watch may lack it, and then the one before has it.
        """
        for record in self.good:
            target = _target(record.revision, in_place_of.driver.kernel, in_place_of.architecture, "")
            if not target or record.revision.loader != self.good[0].revision.loader:
                break
            if target.key in (record.fate.good_builds or ()):
                return target
            if target.key != in_place_of.key:
                break
        return None

    def way_back_from(self, target: Target) -> Target | None:
        """The good build for a node that may not have the target, or None.

        The target can have become good on the other nodes since, and then it is the one before.
        """
        good = self.good_target(target)
        if good is None or good.key != target.key:
            return good
        for record in takewhile(lambda each: each.revision.loader == good.loader, self.good):
            earlier = _target(record.revision, target.driver.kernel, target.architecture, "")
            if earlier and earlier.key != target.key and earlier.key in (record.fate.good_builds or ()):
                return earlier
        return None

    def interim_target(self, in_place_of: Target, node: Node) -> Target | None:
        """The last good revision's driver for a kernel that has no good build, while the trial is held up.

        Else None.
        """
        awaits_the_group = self.awaits_its_canary_group and not self.is_in_canary_group(node)
        is_held = self.is_paused or awaits_the_group or in_place_of.driver.image in self.unbuilt_images
        if not self.last_good or not self.on_trial or not is_held or self.good_target(in_place_of):
            return None
        target = _target(self.last_good.revision, in_place_of.driver.kernel, in_place_of.architecture, "")
        return target if target and target.key != in_place_of.key else None

    def untried_twin(self, kernel: str, architecture: str) -> str:
        """The key of the last good revision's build, if it has the same modules and is not good. Else empty."""
        ours, good = self.revision.driver(kernel), self.last_good
        theirs = good and _target(good.revision, kernel, architecture, "")
        if not ours or not theirs or not self.is_new_driver(theirs):
            return ""
        return theirs.key if ours.with_the_set_up_of(theirs.driver).digest == theirs.driver.digest else ""

    def can_fall_back(self, target: Target) -> bool:
        """Whether a node that fails on the target has another, good build to go back to."""
        good = self.good_target(target)
        return good is not None and good.key != target.key

    def is_new_driver(self, target: Target) -> bool:
        """Whether the target's driver is part of no good build, whatever its operands."""
        return target.key not in self._good_drivers

    def is_good(self, build: str) -> bool:
        """Whether the build is good, and so needs no canary, waves or watch.

        `build` is the key of one of this revision's drivers, or is empty for its operands alone. An admin who moves
        nodes by their version labels vouches for what they get.
        """
        if self.revision.manual:
            return True
        if not build:
            return not (self.on_trial or self.has_no_way_back)
        return build in self._good_drivers and not self.operands_are_new

    def is_cleared(self, build: str) -> bool:
        """Whether no node's failure counts against the build any more: it is good, and has not failed by itself."""
        return self.is_good(build) and build not in self.fate.failed_builds

    def needs_canary(self, build: str) -> bool:
        """Whether the build has yet to serve through a soak on any node."""
        return not self.is_good(build) and build not in self.fate.ledger.proven

    def withholds(self, build: str) -> bool:
        """Whether no further node may get the build, since it has failed or is halted."""
        has_failed = build in self.fate.failed_builds or build in self.suspects
        return has_failed or (self.halted and not self.is_good(build))

    def gives_at_once(self, target: Target) -> bool:
        """Whether a node that has joined, or has booted a new kernel, gets this driver without waiting for a turn."""
        return not self.is_new_driver(target) or (self.is_open_to_joiners and self.has_earned_joiners(target.key))

    def has_earned_joiners(self, build: str) -> bool:
        return not self.needs_canary(build) and not self.withholds(build)
