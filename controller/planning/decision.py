"""Decides which revision a policy's nodes should run, on which loader, and whether its spec may be acted on."""

from dataclasses import replace

from api import labels
from api.v1alpha1.upgrade import UpgradePolicy
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.history import History, Request
from controller.drivers.proposal import Proposal, RevisionDecision
from controller.drivers.revision import NO_OPERANDS, OperandSettings, Revision, revision_of
from controller.drivers.windows import opening
from controller.loaders.build_jobs import unbuilt_images
from controller.loaders.kmm.choice import Choice
from controller.loaders.registry import PREFERRED, Loaders
from controller.objects.context import PlanContext, memoized
from controller.objects.effects import Effect, Note
from controller.operands.registry import Operands
from controller.planning.revisions import load_history
from controller.planning.way_back import with_a_way_back
from controller.rollout.managed_node import FoundNode
from controller.rollout.selection import selector_matches_nothing
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.stored.revisions import Asked
from controller.stored.state import BY_OPERAND

_MATCHES_NOTHING = Problem(
    "SelectorMatchesNothing",
    f"The selector matches no node, so none leaves. Correct it, or annotate the policy {labels.ALLOW_LEAVE}=true.",
)
_NO_NAMESPACE = Problem(
    "NamespaceTerminating",
    "The operator's namespace is being deleted, so no pod can start to unload a driver. "
    f"Annotate the policy {labels.KEEP_DRIVERS}=true.",
)


def decide_revision(
    context: PlanContext, nodes: list[FoundNode], loaders: Loaders, operands: Operands
) -> tuple[RevisionDecision, list[Effect]]:
    """Decides the policy's revision for this pass. Also returns the errors and notes that status is to show."""
    policy = context.policy
    history, history_notes = load_history(context)
    upgrade = _upgrade_policy(policy, history, nodes)
    kernels = frozenset(found.node.kernel for found in nodes)
    request = Request(
        upgrade, policy.generation, policy.retry, context.image_access, context.clock.now, _asked(policy), kernels
    )
    notes = [*history_notes, *_unclear_switches(policy)]
    window = opening(upgrade.windows, context.clock.now)
    # Asks for a pass at that time.
    context.clock.passed(window.until)
    if policy.deleting:
        decision = _for_deletion(context, history, request)
        return decision._replace(desired=loaders.complete(replace(decision.desired, window=window), nodes)), notes

    latest = history.latest.revision if history.latest else Revision(context.names)
    asked = operands.asked(nodes, latest)
    spec = policy.spec.kernel_module
    choice = loaders.choose(spec.loader, latest, nodes) if spec else Choice("")
    loader = (choice.loader or PREFERRED) if spec else BY_OPERAND if asked.of_the_driver else ""
    wanted = loaders.with_a_detour(_driver_of_the_spec(context, loader, asked.of_the_driver), history, nodes)
    wanted = wanted.with_operands(asked.settings)
    if loaders.is_to_run_plugin(wanted, history, nodes):
        wanted = wanted.with_operands(asked.settings.as_delegated())

    proposed = latest if asked.objection and history.latest else wanted
    proposal = Proposal(proposed, with_a_way_back(context, history, proposed, nodes, loaders), request)
    lacks_a_part = asked.objection and asked.of_the_driver and not history.latest
    decision = proposal.wait() if (spec and not choice.loader) or lacks_a_part else loaders.decide(proposal, nodes)
    if asked.objection:
        decision = decision._replace(wanted=wanted, stalled=asked.objection)
    if not any(record.revision.operands for record in history.records):
        decision = _with_running_operands_adopted(decision, asked.settings, nodes, operands)
    is_blocked = selector_matches_nothing(policy, context.names, context.snapshot)
    desired = replace(
        decision.desired,
        window=window,
        is_urgent=_is_urgent(policy, decision.history),
        unbuilt_images=unbuilt_images(context),
        allows_leaving=policy.is_on(labels.ALLOW_LEAVE),
        leaving_is_blocked=is_blocked,
        orphaning=policy.orphaning,
    )
    stalled = decision.stalled or choice.stalled or (_MATCHES_NOTHING if is_blocked else None)
    effects = [*asked.errors, *notes, *choice.effects, *loaders.delegation_notes(asked.settings.mode)]
    return decision._replace(desired=loaders.complete(desired, nodes), stalled=stalled), effects


@memoized
def _driver_of_the_spec(context: PlanContext, loader: str, driver_operands: OperandSettings) -> Revision:
    spec = context.policy.spec.kernel_module
    return revision_of(context.names, spec, loader, driver_operands, manual=bool(spec and spec.manual))


def _is_urgent(policy: Policy, history: History) -> bool:
    return history.latest is not None and policy.is_urgent(history.latest.number, history.latest.revision.name)


def _asked(policy: Policy) -> Asked:
    module = policy.spec.kernel_module
    return Asked(module.loader if module else "", policy.spec.operands_managed_by)


def _for_deletion(context: PlanContext, history: History, request: Request) -> RevisionDecision:
    """The decision for a deleted policy, whose nodes go back to the in-tree driver.

    The deletion's ledger is kept with the latest revision, where a retry clears it.
    """
    in_tree = Revision(context.names)
    keep = context.policy.is_on(labels.KEEP_DRIVERS)
    desired = DesiredRevision(in_tree, request.upgrade, deleting=True, keep_drivers=keep)
    if history.latest:
        history = history.with_latest(history.latest.revision, request)
        desired = replace(desired, fate=history.records[-1].fate)
    cannot_unload = context.snapshot.namespace_is_terminating and not keep
    return RevisionDecision(desired, history, in_tree, _NO_NAMESPACE if cannot_unload else None)


def _with_running_operands_adopted(
    decision: RevisionDecision, asked: OperandSettings, nodes: list[FoundNode], operands: Operands
) -> RevisionDecision:
    """Takes operand pods that do not say what their settings are to have the spec's, so that they keep running.

    They are those of an earlier release, or of another operator.
    """
    is_delegated = any(found.state.delegated for found in nodes)
    running = asked.as_delegated() if is_delegated else asked
    adopted = (running if operands.run_as(asked) else NO_OPERANDS).config
    desired = replace(decision.desired, fate=decision.desired.fate._replace(adopted_operands=adopted))
    history = decision.history.with_fate(desired.fate) if decision.records_its_fate else decision.history
    return decision._replace(desired=desired, history=history)


def _upgrade_policy(policy: Policy, history: History, nodes: list[FoundNode]) -> UpgradePolicy:
    """The upgradePolicy that applies.

    Removing kernelModule removes that too, so nodes then leave by the last one, though never paused.
    """
    spec = policy.spec
    if spec.has_driver or spec.upgrade_policy or not history.latest:
        return spec.upgrade
    if any(found.state.driver or (found.state.change and found.state.change.previous) for found in nodes):
        return history.latest.fate.upgrade.model_copy(update={"paused": False})
    return spec.upgrade


def _unclear_switches(policy: Policy) -> list[Effect]:
    def note(name: str) -> Effect:
        value, taken = policy.annotations[name][:40], str(policy.is_on(name)).lower()
        return Note(Problem("UnclearAnnotation", f"The annotation {name} is {value!r}, which is taken as {taken}."))

    return [note(name) for name in policy.unclear_switches]
