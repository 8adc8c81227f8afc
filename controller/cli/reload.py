"""The reload command."""

from collections.abc import Iterator

import click

from api import kinds
from api.labels import Names
from controller.cli import live, liveness, options
from controller.cli.files import BadInput
from controller.node.facts import HELD
from controller.planning.cluster import plan_cluster
from controller.planning.policy import PolicyPlan
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import Clock, format_time, now
from controller.status.nodes import running_image, wanted_image
from controller.status.result import PolicyResult


def _refusal(result: PolicyResult, planned: ManagedNode) -> str:
    """`planned` is the node as it would be with the label."""
    managed, problem = live.as_stored(planned), planned.desired.problem
    if not managed.node.up:
        return "the node is down"
    if not managed.has_driver_loaded:
        advice = "; kmod-operator retry tries a failed load again" if managed.state.failure else ""
        return f"it has no driver loaded there{advice}"
    if result.revision.deleting or not managed.selected or not result.revision.has_driver:
        return "its driver is on its way off the node"
    return f"{problem.reason}: {problem.message}" if problem and problem.reason != HELD else ""


def _outlook(result: PolicyResult, planned: ManagedNode, names: Names) -> Iterator[str]:
    revision, managed = result.revision, live.as_stored(planned)
    running, wanted = running_image(result, managed), wanted_image(result, managed)
    if wanted != running:
        yield f"It runs {running}, and will come back with {wanted}."
    if revision.upgrade.strategy == "Reboot":
        yield "The strategy is Reboot, so the whole node is drained and rebooted."
    if managed.node.is_held(names):
        yield f"It is held, and waits until the label {names.hold} is removed."
    if revision.is_paused:
        yield "The rollout is paused, and it waits until that ends."
    if revision.halted or result.rollout.progress.blocked:
        yield "The rollout is stalled, and it may wait until that is fixed; see kmod-operator status."
    window = revision.window
    if not window.is_open:
        yield window.fault.message if window.fault else f"It waits for the next window, at {format_time(window.until)}."
    elif planned.waits_for:
        yield f"It waits for its turn. {planned.waits_for.message}"


def _on_node(plans: list[PolicyPlan], node: str) -> Iterator[tuple[PolicyPlan, PolicyResult, ManagedNode]]:
    for plan in plans:
        managed = next((managed for managed in plan.nodes if managed.node.name == node), None)
        if plan.result and managed:
            yield plan, plan.result, managed


@click.command()
@click.argument("node_name", metavar="NODE")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    help="Only this policy's driver. Repeatable. Defaults to all.",
)
@options.namespace
@options.kubeconfig
@options.context
def reload(
    node_name: str, policies: tuple[str, ...], namespace: str | None, kubeconfig: str | None, context: str | None
) -> None:
    """Have one node's driver unloaded and loaded again, through the usual drain and within the budget."""
    client = options.connect(kubeconfig, context)
    snapshot = options.read_cluster(client, namespace).snapshot()
    if not (node := snapshot.nodes.get(node_name)):
        raise BadInput(f"there is no node {node_name}")
    if unknown := set(policies) - snapshot.policies.keys():
        raise BadInput(f"there is no ClusterPolicy {min(unknown)}")
    names = {name: Names(name, snapshot.settings.namespace) for name in policies or snapshot.policies}
    snapshot.nodes[node_name] = node._replace(labels=node.labels | {each.reload: "true" for each in names.values()})
    plans = [plan for plan in plan_cluster(snapshot, Clock(now())).policies if plan.policy.name in names]

    refusals = [
        f"policy {plan.policy.name}: it cannot be acted on: {plan.effects.errors[0].message}"
        for plan in plans
        if not plan.result and node.state(plan.context.names).driver
    ]
    outlooks: dict[str, list[str]] = {}
    for plan, result, managed in _on_node(plans, node_name):
        if refusal := _refusal(result, managed):
            refusals.append(f"policy {plan.policy.name}: {refusal}")
        else:
            outlooks[plan.policy.name] = list(_outlook(result, managed, plan.context.names))
    elsewhere = (plan.policy.name for plan in plans if plan.result and not any(_on_node([plan], node_name)))
    refusals += (f"policy {name} does not select it" for name in elsewhere if name in policies)
    if not outlooks:
        none = "no policy selects it"
        raise BadInput(f"there is nothing to reload on {node_name}: {'; '.join(refusals) or none}")
    asked = {names[name].reload: "true" for name in outlooks}
    client.patch(kinds.NODE.path(name=node_name), {"metadata": {"labels": asked}})
    for name, outlook in outlooks.items():
        click.echo("\n  ".join([f"{node_name}: the driver of policy {name} will be reloaded, after a drain", *outlook]))
    for refusal in refusals:
        click.echo(f"note: not reloaded: {refusal}", err=True)
    liveness.warn_of_a_request(client, snapshot.settings.namespace)
