"""The operator's settings, from the variables of its Deployment."""

from collections.abc import Mapping

from controller.images import build_pod
from controller.loaders.build_jobs import PROXY_VARIABLES
from controller.operands.intel import images
from controller.snapshot.mirror import mirrored
from controller.snapshot.snapshot import Settings

AGENT_IMAGE_VARIABLE, MIRROR_VARIABLE = "RELATED_IMAGE_AGENT", "KMOD_IMAGE_MIRROR"
MONITORING_VARIABLE = "KMOD_INSTALLED_MONITORING"
PINNED_IMAGES = {**images.DEFAULTS, build_pod.IMAGE_VARIABLE: build_pod.DEFAULT_IMAGE}


def settings_from(namespace: str, agent_image: str, variables: Mapping[str, str]) -> Settings:
    mirror = variables.get(MIRROR_VARIABLE, "").rstrip("/")
    found = {name: mirrored(variables.get(name) or default, mirror) for name, default in PINNED_IMAGES.items()}
    proxies = {name: variables.get(name, "") for name in PROXY_VARIABLES}
    return Settings(
        namespace,
        mirrored(agent_image, mirror),
        operand_images={name: found[name] for name in images.DEFAULTS},
        build_variables={build_pod.IMAGE_VARIABLE: found[build_pod.IMAGE_VARIABLE], **proxies},
        mirror=mirror,
        installed_monitoring=frozenset(variables.get(MONITORING_VARIABLE, "").split()),
    )
