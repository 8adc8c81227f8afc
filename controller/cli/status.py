"""The status command. It reads the policies and the operator's Lease, and the rest of the cluster only if it must."""

import threading
from functools import cached_property

import click
from rich.console import Group
from rich.live import Live

from api import Json, kinds
from controller.cli import live, liveness, options
from controller.cli.files import BadInput
from controller.cli.liveness import Liveness
from controller.cli.progress import progress_of
from controller.cli.status_text import Shown, text_of
from controller.cli.waves import Neighbours
from controller.kube.cache import Cache
from controller.kube.client import ApiError, Client
from controller.planning.policy import PolicyPlan
from controller.snapshot.policy import Policy, trim_policy
from controller.snapshot.watches import Cluster
from controller.status.conditions import condition
from controller.status.policy import refused_writes


def _needs_the_nodes(policy: Policy, operator: Liveness) -> bool:
    """Whether there is more to show than the status holds: a rollout, reasons for errors, or a doubt to settle."""
    shown = Shown(policy)
    if operator.running is None and shown.is_ready:
        return True
    is_rolling = bool(condition(policy, "Reconciling")) and not operator.is_down
    return is_rolling or not all(cause.reason for cause in shown.causes)


def _why_not_ready(plan: PolicyPlan) -> str:
    """What the nodes show against a status that says Ready. It stands in for a Lease that cannot tell."""
    nodes = map(live.as_stored, plan.nodes) if plan.policy.spec.has_driver else ()
    if lacking := [each.node.name for each in nodes if each.selected and not each.has_driver_ready]:
        return f"Node {min(lacking)} has no driver, which the status does not show. Check that the operator is running."
    return ""


def shown_of(policy: Policy, operator: Liveness, plans: list[PolicyPlan]) -> Shown:
    """`plans` are those of every policy, or none if the cluster has not been read."""
    plan = next((each for each in plans if each.policy.name == policy.name), None)
    shown = Shown(policy, stale=operator.message if operator.is_down else "")
    if plan is None:
        return shown
    if operator.running is None and shown.is_ready:
        shown = shown._replace(stale=_why_not_ready(plan))
    if plan.result and condition(policy, "Reconciling") and not shown.stale:
        shown = shown._replace(rollout=progress_of(plan.result, Neighbours.of(plan, plans)))
    known = (*plan.effects.errors, *plan.effects.notes, *refused_writes(plan.context))
    return shown._replace(error_reasons={problem.message: problem.reason for problem in known})


class _Plans:
    """Reads the cluster once it is first needed. For a user who may read only policies, there is no more to show."""

    def __init__(self, client: Client, namespace: str | None, changes: live.Changes | None) -> None:
        self._client, self._namespace, self._changes = client, namespace, changes

    @cached_property
    def _cluster(self) -> Cluster | None:
        try:
            cluster = live.read_cluster(self._client, self._namespace)
        except ApiError as error:
            click.echo(f"note: only the policies' status is shown, as the rest cannot be read: {error}", err=True)
            return None
        if self._changes:
            self._changes.watch(cluster)
        return cluster

    def beside(self, policies: list[Policy], operator: Liveness) -> list[Shown]:
        cluster = self._cluster if any(_needs_the_nodes(policy, operator) for policy in policies) else None
        plans = live.plan(cluster, operator)[1] if cluster and not cluster.blindness else []
        return [shown_of(policy, operator, plans) for policy in policies]


def _screen(operator: Liveness, policies: list[Shown]) -> Group:
    parts = [part for shown in policies for part in ("", *text_of(shown))]
    return Group(*(parts[1:] or ["There is no ClusterPolicy.", *[operator.message] * operator.is_down]))


def _data(operator: Liveness, policies: list[Shown]) -> Json:
    entries = [
        {
            "name": each.policy.name,
            "status": each.policy.status,
            "stale": each.stale or None,
            "rollout": each.rollout,
            "next": each.next_steps,
        }
        for each in policies
    ]
    return {"operator": operator.data(), "policies": entries}


@click.command()
@click.argument("name", required=False, metavar="[POLICY]")
@click.option("-w", "--watch", is_flag=True, help="Show each change until interrupted.")
@options.namespace
@options.kubeconfig
@options.context
@options.output
def status(
    name: str | None,
    watch: bool,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
    output: str | None,
) -> int:
    """Show each policy's nodes by kernel, its problems with their next steps, and a rollout's progress.

    Exits 1 unless every policy is Ready and the operator is running.
    """
    client, console, changes = options.connect(kubeconfig, context), options.console(), live.Changes()
    cache = Cache(client, kinds.POLICY, trim_policy)
    cache.list()
    if name and not cache.get(name):
        raise BadInput(f"there is no ClusterPolicy {name}")
    plans = _Plans(options.connect(kubeconfig, context, live.BulkClient), namespace, changes if watch else None)

    def read() -> tuple[Liveness, list[Shown]]:
        operator = liveness.check(client, namespace)
        policies = [policy for key, policy in sorted(cache.snapshot().items()) if name in (None, key)]
        return operator, plans.beside(policies, operator)

    def show(operator: Liveness, policies: list[Shown]) -> None:
        options.print_data(_data(operator, policies), output) if output else console.print(_screen(operator, policies))

    if not watch:
        operator, policies = read()
        show(operator, policies)
        if operator.running is None and not output:
            click.echo(f"note: {operator.message}", err=True)
        return int(operator.is_down or not all(each.is_ready for each in policies))
    cache.notify, last = changes.notify, None
    threading.Thread(target=cache.run, args=(60,), daemon=True).start()
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as screen:
        for _ in changes:
            found = read()
            if _data(*found) != last:
                screen.update(_screen(*found), refresh=True) if console.is_terminal and not output else show(*found)
                last = _data(*found)
    return 0
