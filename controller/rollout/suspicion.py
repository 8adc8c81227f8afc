"""Where a rollout meets the policy's suspects: the ones that it wants, and the ones that its failure adds."""

from controller.drivers import suspects
from controller.drivers.desired_revision import DesiredRevision
from controller.node.handlers.failing import loss_since
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.revisions import Fate


def among_the_wanted(revision: DesiredRevision, nodes: list[ManagedNode]) -> dict[str, Problem]:
    """The suspects that the revision has for its nodes, by key. They count as builds that have failed."""
    targets = (revision.target(each.node) for each in nodes if each.selected) if revision.suspects else ()
    return {each.key: revision.suspects[each.key] for each in targets if each and each.key in revision.suspects}


def on_failing(revision: DesiredRevision, fate: Fate) -> Fate:
    """The fate of a revision that has just failed, with the suspects of the ledger that its rollback will forget.

    An untried build of the way back is one too, if it has the same modules as a build that has cost a node.
    """
    twins = {
        twin: (loss.reason, loss.told)
        for loss in suspects.decisive_losses(fate)
        for kernel in filter(None, map(digests.kernel_of_culprit, loss.culprits))
        if (twin := revision.untried_twin(kernel, digests.architecture_of(loss.key)))
    }
    return suspects.with_suspects(suspects.before_forgetting(fate), twins)


def in_a_rollback(fate: Fate, nodes: list[ManagedNode]) -> Fate:
    """The fate of a failed revision, with its driver as a suspect if a node that it failed on is then lost with it.

    A hang shows late. A fault may have been blamed on the driver together with its operands by then, and an edit to
    the operands alone would earn the driver another canary.
    """
    found = {}
    for managed in (each for each in nodes if each.found.change and each.node.uid in fate.failed_on):
        node, driver, change = managed.node, managed.found.driver, managed.found.change
        culprit = digests.driver_culprit(driver.kernel, digests.driver_key(driver.loader, driver.digest))
        may_have_cost_it = culprit in fate.culprits and not node.is_marked_for_removal
        if change and may_have_cost_it and (loss := loss_since(change.boot, managed.facts)):
            found[managed.key_as_found] = loss.reason, f"On {node.name}: {loss.message}"
    return suspects.with_suspects(fate, found)
