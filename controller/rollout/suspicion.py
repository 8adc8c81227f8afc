"""Holds back the suspects that a rollout wants, and adds those that its failure shows. See `drivers/suspects.py`."""

from controller.drivers import suspects
from controller.drivers.desired_revision import DesiredRevision
from controller.node.handlers.failing import loss_since
from controller.rollout.managed_node import ManagedNode
from controller.rollout.verdict import Verdict
from controller.stored import digests
from controller.stored.revisions import Fate, Suspect


def with_wanted_suspects(verdict: Verdict, revision: DesiredRevision, nodes: list[ManagedNode]) -> Verdict:
    """The verdict, with each suspect that the revision has for one of its nodes as a build that has failed.

    An upgrade to one is halted as a whole, since its builds for other kernels are likely to be as bad.
    """
    if not revision.suspects:
        return verdict
    targets = filter(None, (revision.target(each.node) for each in nodes if each.selected))
    wanted = {each.key: each for each in targets if each.key in revision.suspects}
    failed = {key: revision.suspects[key] for key in sorted(wanted)}
    upgrades = (why for key, why in failed.items() if revision.on_trial and revision.can_fall_back(wanted[key]))
    return verdict._replace(failed_builds=verdict.failed_builds | failed, halt=verdict.halt or next(upgrades, None))


def on_failing(revision: DesiredRevision, fate: Fate) -> Fate:
    """The fate of a revision that has just failed, with the suspects of the ledger that its rollback will forget.

    An untried build of the way back is a suspect too, if it has the same modules as one of those.
    """
    found = suspects.in_its_ledger(fate)
    twins = {revision.untried_twin(each.kernel, digests.architecture_of(key)): each for key, each in found.items()}
    return suspects.with_suspects(fate, found | {key: each for key, each in twins.items() if key})


def in_a_rollback(fate: Fate, nodes: list[ManagedNode]) -> Fate:
    """The fate of a failed revision, with a suspect for each node that had a fault and is then lost with that driver.

    A hang shows late. The fault may have been blamed on the driver together with its operands by then, and an edit to
    the operands alone would earn the driver another canary.
    """
    found = {}
    for managed in (each for each in nodes if each.found.change and each.node.uid in fate.failed_on):
        node, driver, change = managed.node, managed.found.driver, managed.found.change
        culprit = digests.driver_culprit(driver.kernel, digests.driver_key(driver.loader, driver.digest))
        may_have_cost_it = culprit in fate.culprits and not node.is_marked_for_removal
        if change and may_have_cost_it and (loss := loss_since(change.boot, managed.facts)):
            found[managed.key_as_found] = Suspect(driver.kernel, loss.reason, f"On {node.name}: {loss.message}")
    return suspects.with_suspects(fate, found)
