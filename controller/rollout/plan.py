"""One pass over a fleet. Every node takes the step that it may take alone; then the rollout hands out permits."""

from dataclasses import replace
from typing import NamedTuple

from controller.drivers import forgetting
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.history import Watches
from controller.node.transitions import Permit
from controller.objects.effects import Effect
from controller.rollout import leaving, ledger, progress, survey, suspicion
from controller.rollout.gate import Account, Gate, account
from controller.rollout.image_checks import ImageChecks, check_images
from controller.rollout.managed_node import ManagedNode
from controller.rollout.permits import Permits, Surroundings, step_alone
from controller.rollout.progress import Progress
from controller.rollout.promotion import promoted, watches_of_the_way_back
from controller.rollout.verdict import Verdict, judge
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.revisions import Fate


class Rollout(NamedTuple):
    """What one pass has planned for a policy's nodes."""

    # Each with its next state.
    nodes: list[ManagedNode]
    # What to store of the policy's latest revision, and the builds to add to those of its last good one.
    fate: Fate
    good_builds: frozenset[str] = frozenset()
    # With the nodes that start in this pass.
    account: Account = Account()
    effects: tuple[Effect, ...] = ()
    # Why the revision has failed, if it did so in this pass.
    failure: Problem | None = None
    progress: Progress = Progress()
    # The queued nodes in the order in which they would go, and the nodes whose pods, and whose Leases, are to be read.
    queue: tuple[str, ...] = ()
    to_read: frozenset[str] = frozenset()
    to_hear: frozenset[str] = frozenset()
    # The queued nodes that are pulling their new image.
    pulling: frozenset[str] = frozenset()
    # Those that the last good revision had left when it was superseded.
    watches: Watches = Watches()
    # The nodes that it has picked out from any that are like them.
    chosen: frozenset[str] = frozenset()


def plan_rollout(revision: DesiredRevision, nodes: list[ManagedNode], around: Surroundings) -> Rollout:
    """Plans one pass: steps each node, judges the ledger, checks the images, and hands out the permits."""
    nodes = [managed if managed.is_kept else step_alone(managed, around) for managed in nodes]
    entries = ledger.catch_up(revision, nodes, around.present)
    verdict = judge(entries, revision.upgrade, on_trial=revision.on_trial)
    verdict = suspicion.with_wanted_suspects(verdict, revision, nodes)
    fate = revision.fate._replace(ledger=entries, halt=verdict.halt, failed_builds=frozenset(verdict.failed_builds))
    fate = fate._replace(failed_on=fate.failed_on.union(entries.failed_nodes))
    revision = replace(revision, fate=fate)
    own = account(revision.revision.names, revision.upgrade, nodes, entries, around.present)

    working = [managed for managed in nodes if managed.state.change or managed.wants is not Permit.NONE]
    awaited = survey.keys_awaited(nodes)
    needs_no_check = _known_to_load(nodes, revision) - {key for key in awaited if survey.is_due(revision, key)}
    checks = check_images(revision, working, needs_no_check, around.check_image, around.unready, around.refused)
    failure = _failure(revision, verdict, checks, around.image_access)
    # That a first load displaces something is stored first, so that the nodes queue for it in the next pass.
    may_go_on = not failure and not (checks.displaces and not fate.displaces)
    permits = Permits(revision, nodes, working, checks, verdict, Gate(own, around.other_accounts), around)
    if may_go_on:
        permits.hand_out_permits(own.limit)

    let_go = leaving.let_go(revision, nodes, own.limit, around.clock)
    problems = permits.pulls.failures | dict.fromkeys(permits.held_back, progress.STOPPED) | checks.problems()
    nodes = [permits.stepped(managed, problems, let_go) for managed in nodes]
    fate = survey.recorded(revision.fate, awaited, checks)._replace(ledger=ledger.closed(entries, nodes), let_go=let_go)
    fate = suspicion.in_a_rollback(fate, nodes) if revision.failure else fate
    if failure:
        fate = suspicion.on_failing(revision, fate)._replace(failure=failure[0], culprits=failure[1])
    elif not (working or entries.watched or verdict.halt or revision.on_trial):
        ailing = (
            {each.node.uid for each in nodes if each.desired.differs or not each.node.up} if entries.changed else set()
        )
        fate = fate._replace(ledger=forgetting.after_the_rollout(entries, revision.is_cleared, ailing))
    fate, good_builds = (
        promoted(revision, nodes, fate) if not failure else (fate._replace(is_complete=False), frozenset())
    )
    due = (each for each in nodes if each.state.watch and each.node.uid in entries.watched) if entries.watched else ()
    return Rollout(
        nodes,
        fate,
        good_builds,
        own._replace(places=own.places | permits.admission.places.keys()),
        effects=(*checks.effects, *permits.pulls.effects),
        failure=failure[0] if failure else None,
        progress=progress.report(
            revision, nodes, verdict, checks, permits.admission, permits.gate, permits.queue, permits.pulls
        ),
        queue=tuple(managed.node.name for managed in permits.queue),
        to_read=frozenset(permits.admission.to_read | checks.to_read),
        to_hear=frozenset(permits.admission.to_hear).union(each.node.name for each in due if _is_watch_over(each)),
        pulling=permits.pulls.under_way,
        watches=watches_of_the_way_back(revision, nodes),
        chosen=permits.chosen,
    )


def _is_watch_over(managed: ManagedNode) -> bool:
    return managed.state.watch is not None and managed.facts.now >= managed.state.watch.until


def _known_to_load(nodes: list[ManagedNode], revision: DesiredRevision) -> set[str]:
    """The keys of the drivers whose images need no check."""
    loaded = {
        (driver.loader, driver.digest, managed.node.architecture)
        for managed in nodes
        if (driver := managed.state.driver).loaded
    }
    keys = {digests.canary_key(digests.driver_key(loader, digest), arch) for loader, digest, arch in loaded}
    return keys | revision.fate.ledger.proven


def _failure(
    revision: DesiredRevision, verdict: Verdict, checks: ImageChecks, image_access: str
) -> tuple[Problem, tuple[str, ...]] | None:
    """What fails the revision that is on trial, if anything does, and the culprits."""
    if entry := verdict.fatal:
        return Problem(entry.reason, entry.told), entry.culprits
    for checked in checks.checked if revision.on_trial else ():
        # With nothing to go back to, a bad image only blocks its own nodes, so that fixing it needs no retry.
        if checked.failure and revision.can_fall_back(checked.target):
            culprit = digests.settings_culprit(revision.revision.hash, revision.revision.loader, image_access)
            return checked.failure, (culprit,)
    return None
