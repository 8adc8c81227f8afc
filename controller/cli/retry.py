"""The retry command."""

from datetime import UTC, datetime

import click

from api import kinds, labels
from controller.cli import liveness, options
from controller.cli.files import BadInput
from controller.snapshot.policy import trim_policy
from controller.status.conditions import condition


@click.command()
@click.argument("name", required=False, metavar="[POLICY]")
@options.namespace
@options.kubeconfig
@options.context
def retry(name: str | None, namespace: str | None, kubeconfig: str | None, context: str | None) -> None:
    """Try a failed rollout again, with the spec as it is. POLICY may be left out if only one is stalled."""
    client = options.connect(kubeconfig, context)
    policies = [trim_policy(obj) for obj in client.items(kinds.POLICY.path())]
    chosen = [policy.name for policy in policies if (policy.name == name if name else condition(policy, "Stalled"))]
    if not chosen:
        raise BadInput(f"there is no ClusterPolicy {name}" if name else "no policy is stalled; name the one to retry")
    if len(chosen) > 1:
        raise BadInput(f"several policies are stalled; name one of {', '.join(chosen)}")
    stamp = {labels.RETRY: datetime.now(UTC).isoformat()}
    client.patch(kinds.POLICY.path(name=chosen[0]), {"metadata": {"annotations": stamp}})
    click.echo(f"{chosen[0]}: retrying")
    if any(policy.name == name and condition(policy, "Ready").get("status") == "True" for policy in policies):
        click.echo(f"note: {name} is Ready, so there may be nothing to retry", err=True)
    liveness.warn_of_a_request(client, namespace)
