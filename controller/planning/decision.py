"""Decides which revision a policy's nodes should run, on which loader, and whether its spec may be acted on."""

from dataclasses import replace

from api import labels
from api.v1alpha1.upgrade import UpgradePolicy
from controller.drivers.desired_revision import DesiredRevision, Proposal, RevisionDecision
from controller.drivers.history import History
from controller.drivers.revision import Revision, revision_of
from controller.loaders.registry import PREFERRED, Loaders
from controller.objects.context import PlanContext
from controller.objects.effects import Effect
from controller.rollout.managed_node import FoundNode
from controller.stored import digests


def decide_revision(
    context: PlanContext, history: History, nodes: list[FoundNode], loaders: Loaders, operands: str
) -> tuple[RevisionDecision, tuple[Effect, ...]]:
    decision, effects = _decide(context, history, nodes, loaders)
    return decision._replace(desired=loaders.complete(replace(decision.desired, operands=operands))), effects


def _decide(
    context: PlanContext, history: History, nodes: list[FoundNode], loaders: Loaders
) -> tuple[RevisionDecision, tuple[Effect, ...]]:
    policy, spec = context.policy, context.policy.spec.kernel_module
    in_tree, upgrade = Revision(context.names), _upgrade_policy(context, history, nodes)
    if policy.deleting:
        keep = policy.annotations.get(labels.KEEP_DRIVERS, "false") != "false"
        desired = DesiredRevision(in_tree, upgrade, deleting=True, keep_drivers=keep)
        return RevisionDecision(desired, history, in_tree), ()
    attempt = digests.attempt(policy.generation, policy.annotations.get(labels.RETRY, ""))
    proposal = Proposal(in_tree, upgrade, history, attempt, context.clock.now)
    if spec is None:
        return proposal.roll_out(in_tree), ()
    choice = loaders.choose(spec.loader, history.latest.revision.loader if history.latest else "", nodes)
    wanted = revision_of(context.names, spec, choice.loader or PREFERRED, manual=spec.manual)
    proposal = proposal._replace(wanted=wanted)
    decision = loaders.decide(proposal, nodes) if choice.loader else proposal.wait()
    return decision._replace(stalled=decision.stalled or choice.stalled), choice.effects


def _upgrade_policy(context: PlanContext, history: History, nodes: list[FoundNode]) -> UpgradePolicy:
    """Removing kernelModule removes its upgradePolicy too, so nodes leave by the last one, though never paused."""
    spec = context.policy.spec
    if not spec.kernel_module and history.latest and any(found.state.driver for found in nodes):
        return history.latest.fate.upgrade.model_copy(update={"paused": False})
    return spec.upgrade
