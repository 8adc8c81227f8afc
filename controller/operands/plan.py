"""What a policy's operands need once its nodes have their next states, and how many of them are ready."""

from collections import Counter
from typing import NamedTuple

from api import Json
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.proposal import RevisionDecision
from controller.drivers.revision import OperandSettings
from controller.objects.context import PlanContext
from controller.objects.effects import Effect, Warn
from controller.operands.interface import Wanted
from controller.operands.observation import OperandObserver
from controller.operands.own.driver import DriverOperands
from controller.operands.own.settings import MATCHES_NOTHING, matches_nothing
from controller.operands.own.template import role_of
from controller.operands.plugin import Delegation
from controller.operands.registry import Operands
from controller.rollout.managed_node import ManagedNode
from controller.stored.lineup import mode_of, own_of
from controller.stored.phases import Draining, Failed


class OperandPlan(NamedTuple):
    effects: list[Effect]
    # Pods ready, and nodes open to them, by the field in status.
    counts: dict[str, tuple[int, int]]
    # The roles whose pods are not ready on some node that is open to them, and has no problem.
    pending: list[str]
    wanted: Wanted
    # The entries of status.operands.
    own: list[Json]


def _for_new_pods(revision: DesiredRevision, nodes: list[ManagedNode]) -> OperandSettings:
    """A node that loses its pod gets another from the template, so that has unproven settings only while it must."""
    settings, good = revision.revision.operands, revision.last_good
    if not revision.operands_are_new or not good or not good.revision.operands:
        return settings
    is_proven = not revision.halted and bool(revision.fate.ledger.proven)
    is_tried = any(each.state.change and not isinstance(each.state.phase, Draining | Failed) for each in nodes)
    # A node that has failed keeps its pod, and so the evidence, for as long as the template is the same.
    is_kept = any(each.state.has_started_operands(settings.config) for each in nodes)
    # Nodes that have joined have the loader's new plugin already, so none of them will queue as a canary.
    has_no_canary = bool(nodes) and all(each.state.delegated and not each.desired.differs for each in nodes)
    is_needed = is_proven or is_tried or ((is_kept or has_no_canary) and revision.on_trial)
    return settings if is_needed else good.revision.operands


def _wanted(
    context: PlanContext, decision: RevisionDecision, nodes: list[ManagedNode], delegation: Delegation
) -> Wanted:
    names, settings = context.names, _for_new_pods(decision.desired, nodes)
    # Until a node's write is made, it needs the operands of its old state as well as its new.
    open_to = {(each.state.operands or each.state.stopped_operands, each.state.delegated) for each in nodes}
    open_to |= {(each.found.operands, each.found.delegated) for each in nodes}
    own = {own_of(operands) for operands, _ in open_to}
    own |= {decision.wanted.operands.own, decision.desired.revision.operands.own}
    open_to = {(mode_of(operands), delegated) for operands, delegated in open_to}
    own_modes = frozenset(mode for mode, delegated in open_to if mode and not delegated)
    return Wanted(
        settings=settings,
        earlier=tuple(record.revision.operands for record in reversed(decision.history.records)),
        own_modes=own_modes,
        delegated_modes=frozenset(mode for mode, delegated in open_to if mode and delegated),
        in_transition=any(each.desired.operands_differ or each.facts.operands.outdated for each in nodes),
        loader_has_classes=(settings.delegated and not own_modes) or delegation.has_device_classes,
        awaits_delegated_labels=any(each.state.delegated and names.delegated not in each.node.labels for each in nodes),
        own=frozenset(own),
    )


def _row(name: str, ready: int, desired: int, excluded: int) -> Json:
    return {"name": name, "ready": ready, "desired": desired, **({"excluded": excluded} if excluded else {})}


def _driver_rows(context: PlanContext, decision: RevisionDecision, nodes: list[ManagedNode]) -> list[Json]:
    """Each node counts for the Driver operands of the driver that it has."""
    if not (names := [entry.name for entry in decision.desired.revision.driver_operands.entries]):
        return []
    operands, ready, desired, excluded = DriverOperands(context), Counter[str](), Counter[str](), Counter[str]()
    for managed in (each for each in nodes if each.state.driver.runs_operands):
        digest = managed.state.driver.digest
        entries = operands.entries(digest, None)
        placed = operands.on(managed.node, digest, entries)
        desired.update(each.name for each in placed)
        ready.update(each.name for each in placed if managed.node.up and each.pod and each.pod.ready)
        excluded.update({each.name for each in entries} - {each.name for each in placed})
    return [_row(name, ready[name], desired[name], excluded[name]) for name in names]


def plan_operands(
    context: PlanContext,
    operands: Operands,
    observer: OperandObserver,
    decision: RevisionDecision,
    nodes: list[ManagedNode],
    delegation: Delegation,
) -> OperandPlan:
    open_nodes = [
        each
        for each in nodes
        if each.state.operands or each.state.stopped_operands or each.found.operands or each.state.change
    ]
    wanted = _wanted(context, decision, open_nodes, delegation)
    effects = operands.objects(wanted, nodes)
    lineup = decision.desired.operands
    counts = {operand.column: (0, 0) for operand, _, _ in observer.expected(lineup, False)} if lineup else {}
    excluded = Counter[str]()
    pending: dict[str, None] = {}
    for managed in open_nodes:
        node, state, seen = managed.node, managed.state, managed.facts.operands
        if not seen.ready or seen.outdated:
            effects += observer.pods_to_replace(node, state)
        for operand, pods, _ in observer.expected(state.operands, state.delegated) if state.operands else ():
            if operand.column not in counts:
                continue
            if not operand.may_run_on(node):
                excluded[operand.column] += managed.count
                continue
            is_ready = node.up and any(pod.ready and not pod.terminating for pod in pods.get(node.name, ()))
            ready, desired = counts[operand.column]
            counts[operand.column] = ready + is_ready * managed.count, desired + managed.count
            if node.up and not is_ready and not managed.problem:
                pending[operand.role] = None
    own = _driver_rows(context, decision, nodes)
    for name in (entry.name for entry in decision.desired.revision.operands.entries):
        own.append(_row(name, *counts.pop(role_of(name)), excluded[role_of(name)]))
    if unplaced := [row["name"] for row in own if "excluded" in row and not row["desired"]]:
        is_settled = not any(each.state.change or each.desired.differs for each in nodes)
        effects += [Warn(MATCHES_NOTHING, matches_nothing(name), name) for name in unplaced if is_settled]
    return OperandPlan(effects, counts, list(pending), wanted, own)
