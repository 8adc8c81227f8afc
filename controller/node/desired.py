"""What one node should run, given the revision that the policy's nodes should run."""

from dataclasses import dataclass

from controller.drivers.desired_revision import Target
from controller.drivers.resolve import unmapped
from controller.node.facts import Facts
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.state import NodeState


@dataclass(slots=True)
class Desired:
    """One of Hold, Run and Remove."""

    operands: str
    # Why the node is not to get what the spec says.
    problem: Problem | None = None
    # The driver to give it. Only Run has one.
    target: Target | None = None
    # Its driver must be loaded, replaced or removed.
    driver_differs: bool = False

    @property
    def new_driver(self) -> Target | None:
        """The driver that the node is still to be given."""
        return self.target if self.driver_differs else None

    @property
    def drain_target(self) -> str:
        return digests.drain_target(self.target.key if self.target else "", self.driver_differs, self.operands)


@dataclass(slots=True)
class Hold(Desired):
    """The node keeps whatever driver it has."""


@dataclass(slots=True)
class Run(Desired):
    """The node should run `target`."""


@dataclass(slots=True)
class Remove(Desired):
    """The node should have no driver of the policy's."""


def desired_for_node(state: NodeState, facts: Facts, obstacle: Problem | None) -> Desired:
    """`obstacle` is whatever keeps the policy from taking on a node that it selects."""
    revision, kernel = facts.revision, facts.node.kernel
    operands = revision.operands
    if revision.deleting:
        return Hold(operands) if revision.keep_drivers else _remove(state, operands)
    if not facts.selected:
        return Hold(state.operands) if _is_in_grace_period(state, facts) else _remove(state, "")
    if obstacle:
        return Hold(state.operands, obstacle)
    if not revision.has_driver:
        return _remove(state, operands)

    target = revision.target(kernel)
    if target is None:
        still_works = state.driver.ever_loaded and state.driver.kernel == kernel
        return Hold(operands, unmapped(kernel)) if still_works else _remove(state, operands, unmapped(kernel))
    if state.quarantined and state.quarantined == digests.quarantine_key(target.driver.digest, revision.attempt):
        message = f"{target.driver.image} failed here and is held back until the policy changes or is retried."
        return _remove(state, operands, Problem("Quarantined", message))
    if revision.version_label and facts.node.labels.get(revision.version_label) != target.version:
        return _until_labelled(state, facts, target)
    return Run(operands, None, target, _differs(state, facts, target))


def _remove(state: NodeState, operands: str, problem: Problem | None = None) -> Remove:
    return Remove(operands, problem, driver_differs=bool(state.driver))


def _is_in_grace_period(state: NodeState, facts: Facts) -> bool:
    """A label that flaps must not cost a drain, so a node with something to lose waits before it leaves."""
    if not state.driver and not facts.pods.outlive_consumers(state.operands):
        return False
    return not facts.clock.passed(state.unselected_since + facts.revision.leave_grace_period)


def _until_labelled(state: NodeState, facts: Facts, target: Target) -> Desired:
    """For a node whose version label the admin has not yet moved. Removing the label unloads the driver."""
    label, operands = facts.revision.version_label, facts.revision.operands
    problem = Problem("AwaitingVersionLabel", f"Set the node label {label}={target.version} to load that version.")
    had_label = bool(state.driver.version) or facts.loader.loads_by_version
    if (had_label and label not in facts.node.labels) or state.driver.kernel != facts.node.kernel:
        return _remove(state, operands, problem)
    return Hold(operands, problem)


def _differs(state: NodeState, facts: Facts, target: Target) -> bool:
    driver, seen = state.driver, facts.observation
    if driver.digest != target.driver.digest or driver.loader != target.loader:
        return True
    if driver.version == target.version or not facts.loader.loads_by_version:
        return False
    if facts.revision.version_pinned:
        return True
    # The same driver under an older version may stay, unless it has to be loaded afresh.
    return not driver.loaded and (not driver.ever_loaded or seen.empty or seen.failure is not None)
