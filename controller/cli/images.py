"""The images command: what must be copied for a cluster that reaches no public registry."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import click

from api import kinds, labels
from controller.cli import options
from controller.cli.files import BadInput, read_policies
from controller.drivers.resolve import expand, find_mapping, is_whole, resolve
from controller.images.build_pod import IMAGE_VARIABLE
from controller.install.manifests import DEFAULT_NAMESPACE, PLACEHOLDER_IMAGE
from controller.install.settings import settings_from
from controller.kube.client import Client
from controller.snapshot.mirror import mirrored, template_images
from controller.snapshot.node import Node, trim_node
from controller.snapshot.policy import Policy, trim_policy, with_mirror
from controller.snapshot.snapshot import Settings


def _note(text: str) -> None:
    click.echo(f"note: {text}", err=True)


def _for_each_kernel(names: labels.Names, source: str, kernels: list[str]) -> Iterator[str]:
    if "$KERNEL_" not in source.replace("{", ""):
        kernels = ["0.0.0"]
    elif not kernels:
        _note(f"{names.policy}: {source} is left out, since no kernel is known for it; pass --kernel")
    return (expand(source, kernel, names) for kernel in kernels if is_whole(kernel))


def _of_driver(policy: Policy, namespace: str, kernels: Iterable[str]) -> Iterator[str]:
    if not (module := policy.spec.kernel_module) or module.from_host:
        return
    names = labels.Names(policy.name, namespace)
    known = [*kernels, *module.upcoming_kernels, *(mapping.literal for mapping in module.mappings if mapping.literal)]
    for mapping in module.mappings:
        if mapping.build:
            _note(f"{policy.name}: see ConfigMap {mapping.build.dockerfile_config_map.name} for a build's base images")
            continue
        source = mapping.dkms.image if mapping.dkms else mapping.container_image or module.image
        source = mapping.sign.unsigned_image or source if mapping.sign else source
        served = [each for each in known if resolve(module, each, names) and find_mapping(module, each) == mapping]
        yield from _for_each_kernel(names, source, served)


def _of_set_up(policy: Policy, namespace: str, kernels: list[str]) -> Iterator[str]:
    """Those of the hooks and the Driver operands."""
    module, names = policy.spec.kernel_module, labels.Names(policy.name, namespace)
    hooks = (module.post_load, module.pre_unload) if module else ()
    templates = template_images({"operands": [each.dump() for each in policy.spec.driver_operands]})
    kernels = [*kernels, *(module.upcoming_kernels if module else ())]
    for source in (*(hook.image for hook in hooks if hook and hook.image), *(holder[key] for holder, key in templates)):
        yield from _for_each_kernel(names, source, kernels)


def _of_policy(policy: Policy, namespace: str, kernels: Iterable[str]) -> Iterator[str]:
    spec = policy.spec
    yield from _of_driver(policy, namespace, kernels)
    yield from filter(None, (spec.dp.plugin, spec.dra.image, spec.xpu.image))
    yield from (holder[key] for holder, key in template_images({"operands": [e.dump() for e in spec.plain_operands]}))
    yield from _of_set_up(policy, namespace, list(kernels))
    if verify := spec.upgrade.verify:
        yield verify.image


def _of_install(settings: Settings) -> list[str]:
    return [settings.agent_image, *settings.operand_images.values(), settings.build_variables[IMAGE_VARIABLE]]


def _kernels_for(policy: Policy, nodes: list[Node]) -> set[str]:
    return {node.kernel for node in nodes if policy.spec.selector.items() <= node.labels.items()}


def _read_cluster(client: Client, namespace: str | None) -> tuple[Settings, list[Policy], list[Node]]:
    policies = list(map(trim_policy, client.items(kinds.POLICY.path())))
    return options.find_settings(client, namespace), policies, list(map(trim_node, client.items(kinds.NODE.path())))


@click.command()
@click.option(
    "-f",
    "--filename",
    "files",
    type=click.File("rb"),
    multiple=True,
    help="Policies, in place of the cluster's. Repeatable.",
)
@options.kernels
@click.option("--image", callback=options.valid_image, help="The operator's image, in place of the cluster's.")
@click.option("--mirror", callback=options.valid_mirror, help="Print beside each image its name in this mirror.")
@options.namespace
@options.kubeconfig
@options.context
@options.output
def images(
    files: tuple[BinaryIO, ...],
    kernels: tuple[str, ...],
    image: str | None,
    mirror: str | None,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
    output: str | None,
) -> None:
    """Print every image that an install and its policies pull.

    With -f or --image it needs no cluster, unless --kubeconfig or --context is given.
    """
    settings = settings_from(namespace or DEFAULT_NAMESPACE, PLACEHOLDER_IMAGE, {})
    policies, nodes = list[Policy](), list[Node]()
    if kubeconfig or context or not (files or image):
        try:
            settings, policies, nodes = _read_cluster(options.connect(kubeconfig, context), namespace)
        except BadInput:
            if kubeconfig or context:
                raise
            _note("no cluster is configured, so no policy's images are listed")
    if not image and settings.agent_image == PLACEHOLDER_IMAGE:
        _note(f"{PLACEHOLDER_IMAGE} stands for the operator's image; pass --image")
    found = set(_of_install(settings._replace(agent_image=image or settings.agent_image)))
    for policy in read_policies(files) if files else policies:
        if policy.faults:
            _note(f"{policy.name} is left out, since it is not valid")
        running = _kernels_for(policy, nodes)
        found.update(_of_policy(with_mirror(policy, settings.mirror), settings.namespace, [*kernels, *running]))
    rows = [{"image": each, **({"mirrored": mirrored(each, mirror)} if mirror else {})} for each in sorted(found)]
    if output:
        options.print_data({"images": rows}, output)
    else:
        click.echo("\n".join(" ".join(row.values()) for row in rows))
