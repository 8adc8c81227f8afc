"""Options and output that the commands share."""

import re
from typing import Any

import click
import orjson
import yaml
from kubernetes.config import ConfigException
from rich.console import Console

from api import kinds, labels
from controller.cli.files import BadInput, to_yaml
from controller.install.manifests import DEFAULT_NAMESPACE, NAME, PLACEHOLDER_IMAGE
from controller.install.settings import AGENT_IMAGE_VARIABLE, settings_from
from controller.kube.client import Client
from controller.planning.sources import SOURCES
from controller.snapshot.mirror import MIRROR
from controller.snapshot.policy import Policy
from controller.snapshot.snapshot import Settings
from controller.snapshot.watches import Cluster


def matching(pattern: str, wanted: str) -> Any:
    def check(context: click.Context, parameter: click.Parameter, value: str | tuple[str, ...] | None) -> object:
        for each in [value] if isinstance(value, str) else value or ():
            if not re.fullmatch(pattern, each):
                raise click.BadParameter(f"{each!r} is not {wanted}")
        return value

    return check


valid_namespace = matching(
    f"[a-z0-9]([-a-z0-9]{{0,{labels.NAMESPACE_LIMIT - 2}}}[a-z0-9])?",
    f"a namespace name of at most {labels.NAMESPACE_LIMIT} characters, which leaves room for KMM's labels",
)
valid_name = matching(r"[a-z0-9][-a-z0-9.]{0,252}", "the name of an object")
valid_image = matching(r"[a-zA-Z0-9][-a-zA-Z0-9._:/@]*", "an image reference")


def valid_mirror(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    matching(MIRROR, "a registry such as mirror.example.com:5000, with or without a folder")(context, parameter, value)
    return value and value.rstrip("/")


namespace = click.option(
    "-n",
    "--namespace",
    callback=valid_namespace,
    help=f"The operator's namespace. Found in the cluster, or {DEFAULT_NAMESPACE}.",
)
files = click.option(
    "-f",
    "--filename",
    "files",
    type=click.File("rb"),
    multiple=True,
    required=True,
    help="YAML or JSON; - for standard input. Repeatable.",
)
kernels = click.option(
    "--kernel",
    "kernels",
    multiple=True,
    callback=matching(r"[!-.0-~]{1,128}", "a kernel version as uname -r prints it"),
    help="A kernel version, as uname -r prints it. Repeatable.",
)
output = click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="Print data instead of text.")
kubeconfig = click.option("--kubeconfig", help="Defaults to $KUBECONFIG, then ~/.kube/config.")
context = click.option("--context", help="The kubeconfig context to use.")


def connect(path: str | None, context_name: str | None, kind: type[Client] = Client) -> Client:
    try:
        return kind.from_kubeconfig(path, context_name)
    except (ConfigException, OSError, yaml.YAMLError, TypeError, AttributeError, LookupError, ValueError) as error:
        raise BadInput(f"cannot use kubeconfig{f' {path}' if path else ''}: {' '.join(str(error).split())}") from None


def find_namespace(client: Client, named: str | None) -> str:
    """The operator's namespace: the one that the user named, or else the one that has its ServiceAccount."""
    if named:
        return named
    accounts = client.items(kinds.SERVICE_ACCOUNT.path(), fieldSelector=f"metadata.name={NAME}")
    return next((account["metadata"]["namespace"] for account in accounts), DEFAULT_NAMESPACE)


def find_settings(client: Client, namespace_name: str | None) -> Settings:
    """The running operator's own, so that a plan here is the plan that it would make."""
    namespace_name = find_namespace(client, namespace_name)
    deployment = client.get(kinds.DEPLOYMENT.path(namespace_name, NAME))
    variables = deployment["spec"]["template"]["spec"]["containers"][0].get("env", ()) if deployment else ()
    found = {variable["name"]: variable.get("value", "") for variable in variables}
    return settings_from(namespace_name, found.get(AGENT_IMAGE_VARIABLE, PLACEHOLDER_IMAGE), found)


def read_cluster(client: Client, namespace_name: str | None) -> Cluster:
    cluster = Cluster(client, find_settings(client, namespace_name), SOURCES)
    cluster.read_once()
    return cluster


def refuse_if_deleting(policy: Policy) -> None:
    """For a command that would seem to work, though no node gets a driver from that policy any more."""
    if policy.deleting:
        raise BadInput(f"ClusterPolicy {policy.name} is being deleted; apply it again once it has gone")


def print_data(data: object, form: str) -> None:
    click.echo(orjson.dumps(data, option=orjson.OPT_INDENT_2).decode() if form == "json" else to_yaml([data]).rstrip())


def console() -> Console:
    """Nodes and policies supply much of the text, so none of it is read as markup."""
    plain = not Console().is_terminal
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=plain, width=200 if plain else None)
