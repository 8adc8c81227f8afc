"""What a pass found out about one policy, from which its status, metrics and explanations are made."""

from dataclasses import dataclass, replace

from api import labels
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.proposal import RevisionDecision
from controller.node.desired import AWAITS_LEAVE, Spared
from controller.node.facts import CONSUMER_PROTECTED, CONSUMER_RETURNS, PRE_UNLOAD_FAILED
from controller.operands.plan import OperandPlan
from controller.rollout.managed_node import ManagedNode, count
from controller.rollout.plan import Rollout
from controller.snapshot.problem import Problem
from controller.virtualization.plan import VirtualizationPlan

_AWAIT_AN_ADMIN = (
    "Quarantined",
    CONSUMER_RETURNS,
    CONSUMER_PROTECTED,
    AWAITS_LEAVE.reason,
    "DependentsRemain",
    PRE_UNLOAD_FAILED,
)
_STOP_A_ROLLBACK = (
    "BudgetSpent",
    "ImagePullFailed",
    "NodeSilent",
    "LeaseUnreadable",
    "DrainBlocked",
    CONSUMER_PROTECTED,
)


@dataclass(frozen=True)
class PolicyResult:
    decision: RevisionDecision
    rollout: Rollout
    operands: OperandPlan
    virtualization: VirtualizationPlan
    unreadable_loaders: set[str]
    # For each of upcomingKernels, why it has no checked driver.
    upcoming: dict[str, Problem | None]

    @property
    def nodes(self) -> list[ManagedNode]:
        return self.rollout.nodes

    @property
    def revision(self) -> DesiredRevision:
        return self.decision.desired

    def is_updated(self, managed: ManagedNode) -> bool:
        """Whether the node has the driver that the spec asks for, even while the fleet is rolled back."""
        wanted, given = self.decision.wanted, managed.state.driver
        driver = wanted.driver(managed.node.kernel)
        if driver is None or given.digest != driver.digest or given.loader != wanted.loader:
            return False
        return managed.has_driver_ready and (not wanted.manual or given.version == wanted.version)

    @property
    def held_back(self) -> list[Problem]:
        """Why no further node gets each suspect that the revision has for one."""
        return [why for key, why in self.revision.suspects.items() if key in self.rollout.fate.failed_builds]

    @property
    def _the_rollback(self) -> str:
        """What a rollback does, in words. It can go back further than one revision, and can leave some nodes alone."""
        words = ["Changed nodes return to the last good revision."]
        for record in self.revision.after_the_good[:-1]:
            if record.failure and record.failed_once_superseded:
                words.append(f"Revision {record.number} has failed too. {record.failure.message}")
        if spared := count(managed for managed in self.nodes if isinstance(managed.desired, Spared)):
            words.append(f"Nodes that keep an earlier edit's driver, which has not failed: {spared}.")
        words += [f"The good revision has a build that lost nodes. {why.message}" for why in self.held_back[:1]]
        return " ".join(words)

    @property
    def stalled_by(self) -> Problem | None:
        revision = self.revision
        if failure := revision.failure or self.rollout.failure:
            going_back = revision.upgrade.auto_rollback and revision.last_good
            action = self._the_rollback if going_back else "The rollout is stopped."
            if going_back and (blocked := self.rollout.progress.blocked) and blocked.reason in _STOP_A_ROLLBACK:
                action = f"The rollback cannot go on. {blocked.message}"
            # It may end with a line of the kernel's log.
            cause = failure.message if failure.message.endswith(".") else f"{failure.message}."
            return Problem(failure.reason, f"{cause} {action} Fix that in the policy, or run kmod-operator retry.")
        left_out = (
            Problem(each.problem.reason, f"On {each.node.name}: {each.problem.message}")
            for each in self.nodes
            if each.problem and each.problem.reason in _AWAIT_AN_ADMIN
        )
        return self.decision.stalled or revision.window.fault or self.rollout.progress.blocked or next(left_out, None)

    def without_writes_to(self, unwritten: set[str], names: labels.Names) -> "PolicyResult":
        """Status tells what the nodes show, and not what was only planned for them."""

        def as_it_is(managed: ManagedNode) -> ManagedNode:
            stored = managed.node.state(names)
            if managed.state == stored:
                return managed
            state = stored.no_better_than(managed.state)
            return replace(managed, state=state, desired=replace(managed.desired, driver_differs=True))

        if not unwritten:
            return self
        nodes = [as_it_is(managed) if managed.node.name in unwritten else managed for managed in self.nodes]
        return replace(self, rollout=self.rollout._replace(nodes=nodes))
