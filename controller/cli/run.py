"""The run and manifests commands."""

import os
import re

import click
from kubernetes.config import ConfigException

from api import SERIES, VERSION
from controller.cli import options
from controller.cli.files import BadInput, to_yaml
from controller.install import downgrades
from controller.install import manifests as install
from controller.install.settings import AGENT_IMAGE_VARIABLE, MIRROR_VARIABLE, settings_from
from controller.kube.client import Client
from controller.process import logs
from controller.process.manager import Address, Manager, Options


def _address(context: click.Context, parameter: click.Parameter, value: str) -> Address | None:
    if value == "0":
        return None
    host, colon, port = value.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise click.BadParameter(f"{value!r} is not host:port, :port or 0")
    return host.strip("[]") or "0.0.0.0", int(port)


def _not_newer(context: click.Context, parameter: click.Parameter, value: str | None) -> None:
    """An older image under newer manifests never becomes ready, so the pods that it was to replace go on."""
    if value and not re.fullmatch(r"[0-9]+\.[0-9]+", value):
        raise click.BadParameter(f"{value!r} is not MAJOR.MINOR")
    if value and [*map(int, value.split("."))] > [*map(int, SERIES.split("."))]:
        raise click.BadParameter(f"this image is {VERSION}; give the Deployment an image of release {value}")


def _flag(name: str, text: str, **settings: object) -> click.Option:
    twins = [
        "KMOD_" + name.upper().replace("-", "_"),
        *([AGENT_IMAGE_VARIABLE] if name == "agent-image" else []),
    ]
    return click.Option([f"--{name}"], help=text, envvar=twins, show_envvar=True, show_default=True, **settings)  # type: ignore[arg-type]


@click.command(
    params=[
        _flag("namespace", "The operator's namespace.", required=True, callback=options.valid_namespace),
        _flag("agent-image", "The image that runs on nodes.", required=True, callback=options.valid_image),
        _flag("image-mirror", "The registry to pull every image from.", callback=options.valid_mirror),
        _flag("kubeconfig", "Defaults to $KUBECONFIG, then to the pod's ServiceAccount."),
        _flag("leader-elect", "Act only while holding the Lease.", is_flag=True),
        _flag(downgrades.OPTION, "Exit if older than this MAJOR.MINOR.", callback=_not_newer, expose_value=False),
        _flag("lease-seconds", "Duration of the Lease.", default=15, type=click.IntRange(2, 3600)),
        _flag("watch-seconds", "How long a watch may be silent.", default=60, type=click.IntRange(1, 3600)),
        _flag("metrics-bind-address", "0 turns metrics off.", default=":8080", callback=_address),
        _flag("health-probe-bind-address", "0 turns probes off.", default=":8081", callback=_address),
        _flag(
            "log-level", "Least level logged.", default="info", type=click.Choice(["debug", "info", "warning", "error"])
        ),
    ]
)
def run(
    namespace: str,
    agent_image: str,
    image_mirror: str | None,
    kubeconfig: str | None,
    leader_elect: bool,
    lease_seconds: int,
    watch_seconds: int,
    metrics_bind_address: Address | None,
    health_probe_bind_address: Address | None,
    log_level: str,
) -> None:
    """Run the controller."""
    try:
        # Never ~/.kube/config: a controller must not start changing whichever cluster was used last.
        path = kubeconfig or os.environ.get("KUBECONFIG")
        client = options.connect(path, None) if path else Client.in_cluster()
    except ConfigException:
        raise BadInput("not in a pod, so --kubeconfig is needed") from None
    settings = settings_from(namespace, agent_image, os.environ | {MIRROR_VARIABLE: image_mirror or ""})
    chosen = Options(leader_elect, lease_seconds, watch_seconds, metrics_bind_address, health_probe_bind_address)
    logs.set_up(log_level)
    Manager(client, settings, chosen).run()


@click.command()
@click.option(
    "-n", "--namespace", default=install.DEFAULT_NAMESPACE, show_default=True, callback=options.valid_namespace
)
@click.option(
    "--image", required=True, callback=options.valid_image, help="The operator's image, which is also the agent's."
)
@click.option("--mirror", callback=options.valid_mirror, help="The registry to pull every image from.")
def manifests(namespace: str, image: str, mirror: str | None) -> None:
    """Print the YAML that installs the operator.

    Pipe it to: kubectl apply --server-side -f -
    """
    click.echo(to_yaml(install.everything(namespace, image, mirror or "")), nl=False)
