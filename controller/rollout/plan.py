"""One pass over a fleet. Every node takes the step that it may take alone; then the rollout hands out permits."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from controller.drivers.desired_revision import DesiredRevision
from controller.node.transitions import Permit
from controller.objects.effects import Effect
from controller.rollout import admission, budget, canary, ledger, verdict
from controller.rollout.budget import Account, Room
from controller.rollout.image_checks import ImageChecker, ImageChecks, check_images
from controller.rollout.managed_node import ManagedNode
from controller.rollout.trial import Trial
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.phases import Draining, Failed
from controller.stored.revisions import Fate

_STOPPED = Problem("RolloutStopped", "The rollout has failed, so it waits.")


class Surroundings(NamedTuple):
    """What a rollout needs from outside its own policy's nodes."""

    check_image: ImageChecker
    image_access: str
    # Every Node of the cluster, by UID.
    present: Mapping[str, Node]
    other_accounts: Sequence[Account] = ()
    changing_elsewhere: Set[str] = frozenset()


class Rollout(NamedTuple):
    # Each with its next state.
    nodes: list[ManagedNode]
    # What to store of the policy's latest revision.
    fate: Fate
    # With the nodes that start in this pass.
    account: Account = Account(1, frozenset(), frozenset())
    effects: tuple[Effect, ...] = ()
    # Has failed the revision in this pass.
    failure: Problem | None = None
    # Stalls the policy for as long as it lasts.
    blocked: Problem | None = None
    # Nodes that are on their way, and nodes that will start without anyone's help.
    changing: int = 0
    queued: int = 0


def plan_rollout(revision: DesiredRevision, nodes: list[ManagedNode], around: Surroundings) -> Rollout:
    nodes = _step_each(revision, nodes, around)
    served = {managed.node.name for managed in nodes if budget.is_served(managed)}
    trial = Trial(revision, ledger.catch_up(revision, nodes, around.present), len(served))
    changing = [managed for managed in nodes if managed.state.change]
    queue = [managed for managed in nodes if managed.needs(Permit.START)]
    to_load = [managed for managed in nodes if managed.needs(Permit.LOAD)]

    checks = check_images(revision, queue + to_load + changing, _known_to_load(nodes, trial), around.check_image)
    failure = verdict.failure_of(trial, checks, around.image_access)
    admitted, account = admission.Admission([]), _account(trial, nodes, served, around)
    # That a first load displaces something is stored first, so that the nodes queue for it in the next pass.
    if not failure and checks.displaces <= revision.fate.displaces:
        trying = canary.next_to_try(trial, changing, _ready_to_try(trial, to_load, checks, around))
        nodes = _grant(nodes, Permit.TRY, trying)
        nodes = _grant(nodes, Permit.STOP, _drains_to_end(revision, changing, queue))
        lanes = canary.lanes_in_use(trial, changing) | set(map(canary.lane, trying))
        room = Room(account, around.other_accounts)
        admitted = admission.admit(trial, queue, lanes, checks, room, around.changing_elsewhere)
        nodes = _grant(nodes, Permit.START, admitted.started)

    held_back = [managed for managed in queue + to_load if admission.is_held_back(trial, managed)]
    nodes = _with_problems(nodes, checks.problems() | {managed.node.name: _STOPPED for managed in held_back})
    moving = [managed for managed in nodes if managed.state.change and _is_moving(managed)]
    spent = _budget_spent(account, around) if admitted.lacked_room and not moving else None
    can_start = (
        [] if spent else [m for m in queue if not admission.is_held_back(trial, m) and not _lacks_image(m, checks)]
    )

    is_over = not (queue or to_load or changing)
    fate = revision.fate._replace(
        ledger=ledger.closed(revision, trial.ledger, nodes, is_over=is_over),
        displaces=revision.fate.displaces or checks.displaces,
    )
    if failure:
        fate = fate._replace(failure=failure[0], culprits=failure[1])
    return Rollout(
        nodes,
        verdict.with_verdict(trial, nodes, fate),
        replace(account, out=account.out | {managed.node.name for managed in admitted.started}),
        effects=tuple(checks.effects),
        failure=failure[0] if failure else None,
        blocked=_what_blocks(trial, checks, nodes, bool(held_back), is_moving=bool(moving)) or spent,
        changing=len(moving),
        queued=max(len(can_start) - len(admitted.started), 0),
    )


def _step_each(revision: DesiredRevision, nodes: list[ManagedNode], around: Surroundings) -> list[ManagedNode]:
    before = Trial(revision, revision.fate.ledger, len(nodes))

    def may_load(managed: ManagedNode) -> bool:
        """Without being a canary."""
        target = managed.desired.target
        if target is None or revision.is_unproven(target) or target.key in before.given_up:
            return False
        if managed.state.change:
            return True
        is_stopped = revision.halted and ledger.goes_to_the_revision(managed)
        return not is_stopped and not revision.orphaning and managed.node.name not in around.changing_elsewhere

    load, none = Permit.LOAD, Permit.NONE
    return [m.stepped(load if not m.state.driver.loaded and may_load(m) else none) for m in nodes]


def _known_to_load(nodes: list[ManagedNode], trial: Trial) -> set[str]:
    """The keys of the drivers whose images need no check."""
    loaded = {(driver.loader, driver.digest) for managed in nodes if (driver := managed.state.driver).loaded}
    return {digests.driver_key(loader, digest) for loader, digest in loaded} | trial.ledger.proven


def _ready_to_try(
    trial: Trial, to_load: list[ManagedNode], checks: ImageChecks, around: Surroundings
) -> list[ManagedNode]:
    def is_ready(managed: ManagedNode) -> bool:
        if not trial.needs_canary(managed) or admission.is_held_back(trial, managed):
            return False
        is_free = managed.node.name not in around.changing_elsewhere and not trial.revision.orphaning
        return checks.allow(managed) and (is_free or managed.state.change is not None)

    return canary.in_order(filter(is_ready, to_load), checks.doubtful_nodes)


def _account(trial: Trial, nodes: list[ManagedNode], served: set[str], around: Surroundings) -> Account:
    entries = trial.ledger._replace(
        changing={}, failed={uid: entry for uid, entry in trial.ledger.failed.items() if uid not in trial.excused}
    )
    down, vanished = budget.losses(entries, around.present)
    out = {m.node.name for m in nodes if budget.is_out(m, entries) and m.node.uid not in trial.excused}
    return Account(trial.revision.upgrade.budget(len(served)), served, out | down, vanished)


def _grant(nodes: list[ManagedNode], permit: Permit, to: Iterable[ManagedNode]) -> list[ManagedNode]:
    names = {managed.node.name for managed in to}
    return [managed.stepped(permit) if managed.node.name in names else managed for managed in nodes] if names else nodes


def _with_problems(nodes: list[ManagedNode], problems: dict[str, Problem]) -> list[ManagedNode]:
    """A node's own problem comes first."""

    def with_problem(managed: ManagedNode) -> ManagedNode:
        return replace(managed, problem=managed.problem or problems[managed.node.name])

    return [with_problem(each) if each.node.name in problems else each for each in nodes] if problems else nodes


def _drains_to_end(
    revision: DesiredRevision, changing: list[ManagedNode], queue: list[ManagedNode]
) -> list[ManagedNode]:
    draining = [managed for managed in changing if isinstance(managed.state.phase, Draining)]
    drained = [managed for managed in draining if managed.needs(Permit.STOP)]
    # Where all must unload together, one blocked pod would otherwise leave every other node with no driver.
    if revision.all_at_once and (queue or len(drained) < len(draining)):
        return []
    return drained


def _is_moving(changing: ManagedNode) -> bool:
    """A node that has only just failed is about to be mended, if anything can mend it."""
    has_just_failed = changing.transitions[-1].move is not None
    return changing.node.up and (not isinstance(changing.state.phase, Failed) or has_just_failed)


def _lacks_image(managed: ManagedNode, checks: ImageChecks) -> bool:
    return ledger.key_of(managed) in checks.failed_keys


def _budget_spent(own: Account, around: Surroundings) -> Problem | None:
    """For a queue that has no room, while none of the policy's own nodes is on its way back."""
    down = {node.name for node in around.present.values() if not node.up}
    out = Room(own, around.other_accounts).out
    if not own.vanished and not out & (down | own.out):
        return None
    gone = f" {own.vanished} that it changed no longer exist." if own.vanished else ""
    names = f" Out: {', '.join(sorted(out)[:5])}." if out else ""
    return Problem("BudgetSpent", f"No node can start, since the budget of {own.limit} is spent.{names}{gone}")


def _what_blocks(
    trial: Trial, checks: ImageChecks, nodes: list[ManagedNode], holds_nodes_back: bool, *, is_moving: bool
) -> Problem | None:
    if trial.stopped and holds_nodes_back:
        return trial.stopped
    causes = [*trial.given_up.values(), *(checked.failure for checked in checks.checked)]
    for managed in nodes:
        # A node that has failed does not stall a rollout that goes on without it.
        if managed.state.change and not (is_moving and managed.state.failure and managed.state.failure.counts):
            causes.append(_stalling_problem(managed))
    return next(filter(None, causes), None)


def _stalling_problem(changing: ManagedNode) -> Problem | None:
    """A node that waits for something in its own time has a problem too, but stalls nothing."""
    problem, failure = changing.problem, changing.state.failure
    if problem and failure:
        return Problem(problem.reason, f"On {changing.node.name}: {problem.message}")
    is_waiting = problem in (changing.facts.observation.waiting, changing.desired.problem) or not changing.node.up
    return None if is_waiting else problem
