"""The import command."""

from typing import BinaryIO

import click

from api import Json, kinds
from api.v1alpha1.common import RESOURCE_PATTERN
from controller.cli import import_daemon_set, options
from controller.cli.files import BadInput, file_names, read_documents, to_yaml
from controller.install.manifests import DEFAULT_NAMESPACE
from controller.loaders.kmm.conversion.policies import convert
from controller.loaders.kmm.conversion.source import Refusal

_BESIDE_MODULES = "this DaemonSet is skipped, since it may be a Module's own; import it from a file with no Module"


def _print(policies: list[Json], output: str | None) -> None:
    if output == "json":
        options.print_data(
            policies[0] if len(policies) == 1 else {"apiVersion": "v1", "kind": "List", "items": policies}, output
        )
    else:
        click.echo(to_yaml(policies), nl=False)


@click.command("import")
@options.files
@click.option(
    "--resource",
    "resources",
    multiple=True,
    callback=options.matching(RESOURCE_PATTERN, "a resource name such as amd.com/gpu"),
    help="An extended resource that the device plugin offers. Repeatable.",
)
@click.option(
    "-n",
    "--namespace",
    default=DEFAULT_NAMESPACE,
    show_default=True,
    callback=options.valid_namespace,
    help="The operator's namespace.",
)
@options.output
def import_module(files: tuple[BinaryIO, ...], resources: tuple[str, ...], namespace: str, output: str | None) -> int:
    """Turn KMM Modules, or vendors' DaemonSets, into ClusterPolicies.

    What was changed, and what to do next, goes to standard error. If something cannot be carried, it is named there
    and the exit status is 1.
    """
    objects = [each.obj for each in read_documents(files, kinds.MODULE, kinds.DAEMON_SET)]
    modules = [obj for obj in objects if obj["kind"] == kinds.MODULE.name]
    daemon_sets = [obj for obj in objects if obj["kind"] == kinds.DAEMON_SET.name]
    try:
        converted = convert(modules, namespace, resources) if modules else {}
        operands = [] if modules else import_daemon_set.convert(daemon_sets, namespace, resources)
    except Refusal as refusal:
        raise BadInput(f"{file_names(files)}: {refusal}") from None
    _print([*converted.values(), *(each.policy for each in operands)], output)
    notes = [(source.name, note) for source in converted for note in source.notes]
    notes += [(each.policy["metadata"]["name"], note) for each in operands for note in each.notes]
    notes += [(each["metadata"]["name"], _BESIDE_MODULES) for each in daemon_sets if modules]
    for name, note in notes:
        click.echo(f"{name}: {note}", err=True)
    return int(any(source.has_loss for source in converted))
