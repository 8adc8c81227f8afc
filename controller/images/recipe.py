"""How one image is made: its mapping's build and sign, resolved for a kernel."""

import re
from typing import NamedTuple

from api import Json, kinds
from api.v1alpha1.kernel_module import Build, KernelModule, RegistryTLS, Sign
from controller.drivers.resolve import expand, find_mapping, trimmed
from controller.objects.context import PlanContext
from controller.snapshot.node import Node
from controller.snapshot.sources import Sources, Watch
from controller.stored.digests import content_hash

_DTK_AUTO = "DTK_AUTO"
NO_PUSH_SECRET = "No image is pushed with pullSecret, which every node holds. Name another in kernelModule.pushSecret."
_HOST = re.compile(r"(?<![-\w./])([-\w]{1,63}(?:\.[-\w]{1,63}){1,9}(?::\d+)?)/")


def _images_by_tag(stream: Json) -> dict[str, str]:
    return {tag["name"]: tag["from"]["name"] for tag in stream.get("spec", {}).get("tags") or () if tag.get("from")}


_TOOLKIT = "metadata.namespace=openshift,metadata.name=driver-toolkit"
SOURCES = Sources(watches=(Watch(kinds.IMAGE_STREAM, _images_by_tag, _TOOLKIT, all_namespaces=True),))


class Recipe(NamedTuple):
    image: str
    tls: RegistryTLS
    build: Build | None
    sign: Sign | None
    arguments: dict[str, str]
    # What is signed where nothing is built.
    unsigned_image: str
    # Each of filesToSign, in every spelling of the kernel.
    files: list[list[str]]
    # A hash of what the admin wrote, which the image carries as a label.
    inputs: str
    # Why it could not be made now, which matters only if the registry does not have it.
    lacks: str
    # The registries that it may pull from or push to.
    hosts: list[str]

    @property
    def uses_the_toolkit(self) -> bool:
        return _DTK_AUTO in self.arguments


def recipe_for(context: PlanContext, spec: KernelModule, kernel: str, image: str, example: Node | None) -> Recipe:
    """`example` is a node that runs the kernel, if there is one."""
    mapping, names = find_mapping(spec, kernel), context.names
    assert mapping
    build, sign = mapping.build, mapping.sign
    dockerfile, arguments, lacks = "", dict[str, str](), ""
    if build:
        name = build.dockerfile_config_map.name
        dockerfile = (context.snapshot.get(kinds.CONFIG_MAP, name) or {}).get("data", {}).get("dockerfile", "")
        arguments = {each.name: each.value for each in build.build_args}
        if not dockerfile:
            lacks = f'There is no ConfigMap {name} with the key "dockerfile" in namespace {names.namespace}.'
        if sign and sign.key_secret in build.secrets:
            lacks = f"The key needs a Secret of its own: build.secrets gives {sign.key_secret.name} to the Dockerfile."
        if any(each.name == context.push_secret for each in build.secrets):
            lacks = (
                f"pushSecret needs a Secret of its own: build.secrets gives {context.push_secret} to the Dockerfile."
            )
    elif sign and not sign.unsigned_image:
        lacks = "The mapping has sign, and neither build nor sign.unsignedImage."
    if context.pull_secrets and not context.push_secret:
        lacks = lacks or NO_PUSH_SECRET
    inputs = content_hash([dockerfile, arguments, sign and sign.dump()])
    if _DTK_AUTO in dockerfile and _DTK_AUTO not in arguments:
        arguments[_DTK_AUTO] = _driver_toolkit(context, example)
        if not arguments[_DTK_AUTO]:
            lacks = f"No Driver Toolkit image is known for kernel {kernel}. Give {_DTK_AUTO} in buildArgs."
    arguments |= dict.fromkeys(("KERNEL_VERSION", "KERNEL_FULL_VERSION"), trimmed(kernel))
    arguments |= {"MOD_NAME": names.module, "MOD_NAMESPACE": names.namespace}
    files = [
        list(dict.fromkeys(expand(pattern, kernel, names, as_tag=as_tag) for as_tag in (False, True)))
        for pattern in (sign.files_to_sign if sign else ())
    ]
    unsigned = expand(sign.unsigned_image, kernel, names) if sign else ""
    hosts = sorted(set(_HOST.findall(" ".join([image, unsigned, dockerfile, *arguments.values()]))))
    tls = mapping.registry_tls or spec.tls
    return Recipe(image, tls, build, sign, arguments, unsigned, files, inputs, lacks, hosts)


def _driver_toolkit(context: PlanContext, node: Node | None) -> str:
    """OpenShift tags it with the version of the nodes' operating system."""
    version = re.search(r"\d+\.\d+\.\d+-\d", node.os_image) if node else None
    streams = context.snapshot.kept.get(kinds.IMAGE_STREAM, {}).values()
    return next((str(tags.get(version[0], "")) for tags in streams), "") if version else ""
