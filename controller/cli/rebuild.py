"""The rebuild command."""

import click

from api import kinds, labels
from controller.cli import liveness, options
from controller.cli.files import BadInput
from controller.snapshot import clock
from controller.snapshot.policy import trim_policy


@click.command()
@click.argument("name", metavar="POLICY", callback=options.valid_name)
@options.namespace
@options.kubeconfig
@options.context
def rebuild(name: str, namespace: str | None, kubeconfig: str | None, context: str | None) -> None:
    """Build and sign a policy's images again, under the same tags. No node reloads.

    It leaves an image that the operator's own Jobs did not push, and those that a rollback would go back to.
    """
    client, path = options.connect(kubeconfig, context), kinds.POLICY.path(name=name)
    if not (policy := client.get(path)):
        raise BadInput(f"there is no ClusterPolicy {name}")
    options.refuse_if_deleting(trimmed := trim_policy(policy))
    module = trimmed.spec.kernel_module
    if not module or not module.makes_images:
        raise BadInput(f"{name} has no mapping with build or sign")
    stamp = f"{policy['metadata']['generation']}@{clock.now() * 1000:.0f}"
    # The old image may have failed the revision.
    client.patch(path, {"metadata": {"annotations": {labels.REBUILD: stamp, labels.RETRY: stamp}}})
    click.echo(f"{name}: rebuilding")
    liveness.warn_of_a_request(client, namespace)
