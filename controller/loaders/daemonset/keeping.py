"""loadAtBoot: the pods that tell each host what to load when it boots."""

from collections.abc import Iterator
from dataclasses import replace

from controller.drivers.desired_revision import DesiredRevision
from controller.loaders import agent
from controller.node import at_boot
from controller.objects.context import PlanContext
from controller.objects.effects import Effect, Note, Warn
from controller.objects.one_shot_pods import Result
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem

# A build becomes good for a whole fleet at once.
_MOST_AT_ONCE = 100
_NOT_YET = Problem("NotKeptYet", "Not every node loads this build at boot yet: it is kept for that once it is good.")


def _wanted(managed: ManagedNode) -> str:
    return at_boot.to_keep(managed.state, managed.facts, managed.desired)


def _runs(context: PlanContext, nodes: list[ManagedNode], revision: DesiredRevision) -> dict[str, Result]:
    """The pod's run on each node whose host has not been told yet, by name. Nodes that wait to reboot go first."""
    is_asked = revision.revision.spec is not None and revision.revision.spec.load_at_boot
    concerned = (each for each in nodes if (is_asked or each.state.driver.kept) and each.node.up)
    due = sorted((each for each in concerned if _wanted(each) != each.state.driver.kept), key=_rank)
    found, under_way = dict[str, Result](), 0
    for managed in due:
        found[managed.node.name] = run = _run(context, managed)
        under_way += run.failure is None
        if under_way == _MOST_AT_ONCE:
            break
    return found


def _rank(managed: ManagedNode) -> tuple[bool, str]:
    return not managed.state.is_tainted, managed.node.name


def _run(context: PlanContext, managed: ManagedNode) -> Result:
    wanted, target = _wanted(managed), managed.desired.target
    beneath = [each.state.driver.module for each in managed.facts.stack.beneath if each.state.driver]
    driver = target.driver if target and wanted else None
    return agent.keep(context, managed.node, managed.state, wanted, driver, beneath)


def with_outcomes(context: PlanContext, nodes: list[ManagedNode], revision: DesiredRevision) -> list[ManagedNode]:
    """The nodes, with what each host now loads at boot noted in its state, or else why it was not told."""

    def after(managed: ManagedNode, run: Result) -> ManagedNode:
        if run.done:
            return replace(managed, state=managed.state.with_driver(kept=_wanted(managed)))
        # The pod may have done its work by the time that something else is wanted.
        state = managed.state.with_driver(kept=managed.state.driver.kept or at_boot.EARLIER)
        return replace(managed, state=state, problem=run.failure or run.waiting or managed.problem)

    runs = _runs(context, nodes, revision)
    return [after(each, runs[each.node.name]) if each.node.name in runs else each for each in nodes] if runs else nodes


def effects(context: PlanContext, nodes: list[ManagedNode], revision: DesiredRevision) -> Iterator[Effect]:
    for run in _runs(context, nodes, revision).values():
        yield from run.effects
    spec, policies = revision.revision.spec, context.snapshot.policies
    if not spec or not spec.load_at_boot:
        return
    drivers = (each.state.driver for each in nodes if each.has_driver_loaded)
    if any(not driver.kept.startswith(driver.digest) for driver in drivers):
        yield Note(_NOT_YET)
    for name in context.policy.spec.depends_on:
        if name in policies and (lower := policies[name].spec.kernel_module) and not lower.load_at_boot:
            message = f"No node can load the driver at boot, since policy {name} in dependsOn has no loadAtBoot."
            yield Warn("NotLoadedAtBoot", message, name)
