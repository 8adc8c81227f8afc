"""The render command."""

from typing import BinaryIO

import click

from api import labels
from controller.cli import options
from controller.cli.files import BadInput, read_policies, to_yaml
from controller.drivers.resolve import resolve, unmapped
from controller.install.manifests import DEFAULT_NAMESPACE, PLACEHOLDER_IMAGE
from controller.loaders.daemonset.loader import DAEMON_SET
from controller.loaders.kmm.choice import why_not_kmm
from controller.loaders.kmm.reading import KMM
from controller.objects.manifests import identity
from controller.planning import offline
from controller.snapshot.snapshot import Settings


@click.command()
@options.files
@click.option("-n", "--namespace", default=DEFAULT_NAMESPACE, show_default=True, callback=options.valid_namespace)
@click.option(
    "--loader", type=click.Choice([KMM, DAEMON_SET]), help="Defaults to the policy's, and for Auto to KMM if it can."
)
@options.kernels
@click.option("--agent-image", default=PLACEHOLDER_IMAGE, callback=options.valid_image, help="The operator's image.")
@options.output
def render(
    files: tuple[BinaryIO, ...],
    namespace: str,
    loader: str | None,
    kernels: tuple[str, ...],
    agent_image: str,
    output: str | None,
) -> int:
    """Print the objects that a policy gives. Needs no cluster.

    Each kernel has a DaemonSet that loads or checks its driver, so name them. Exits 1 if one has no mapping.
    """
    objects, uncovered = {}, []
    for policy in read_policies(files):
        driver, names = policy.spec.kernel_module, labels.Names(policy.name, namespace)
        beyond_kmm = why_not_kmm(policy.spec)
        if beyond_kmm and loader == KMM:
            raise BadInput(f"{policy.name}: --loader cannot be KMM. {beyond_kmm.message}")
        chosen = loader or (DAEMON_SET if beyond_kmm or (driver and driver.loader == DAEMON_SET) else KMM)
        wanted = [*kernels] or [mapping.literal for mapping in (driver.mappings if driver else ()) if mapping.literal]
        if (policy.spec.driver_operands or (driver and chosen == DAEMON_SET)) and not wanted:
            click.echo(f"note: {policy.name}: pass --kernel to see the driver's DaemonSets", err=True)
        uncovered += [
            f"{policy.name}: {unmapped(k).message}" for k in kernels if driver and not resolve(driver, k, names)
        ]
        for obj in offline.render(policy, Settings(namespace, agent_image), chosen, wanted):
            objects[identity(obj)] = obj
    if output == "json":
        options.print_data({"apiVersion": "v1", "kind": "List", "items": list(objects.values())}, output)
    else:
        click.echo(to_yaml(objects.values()), nl=False)
    for line in uncovered:
        click.echo(line, err=True)
    return int(bool(uncovered))
