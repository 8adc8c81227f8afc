"""Where a policy names images, and how an image is moved to a mirror."""

import re
from collections.abc import Iterator
from typing import Any

from api import Json

# As container runtimes tell a registry from the first folder of a name on Docker Hub.
REGISTRY = "^([^/]*[.:][^/]*|localhost)/"
MIRROR = "^([a-zA-Z0-9][-a-zA-Z0-9.]*(:[0-9]+)?(/[a-z0-9][-a-z0-9._]*)*/?)?$"


def mirrored(image: str, mirror: str) -> str:
    """The mirror takes the place of the registry. An image that is there already stays."""
    if not mirror or image.startswith(f"{mirror}/"):
        return image
    return f"{mirror}/{re.sub(REGISTRY, '', image) if '/' in image else f'library/{image}'}"


def at(value: Any, *path: str) -> Iterator[Json]:
    """The mappings at that path, through any lists. A pod template may hold anything."""
    if isinstance(value, list):
        for each in value:
            yield from at(each, *path)
    elif isinstance(value, dict):
        yield from at(value.get(path[0]), *path[1:]) if path else [value]


def _with_text(spec: Json, *paths: str) -> Iterator[tuple[Json, str]]:
    for *path, key in (each.split(".") for each in paths):
        yield from ((holder, key) for holder in at(spec, *path) if isinstance(holder.get(key), str) and holder[key])


def template_images(spec: Json) -> Iterator[tuple[Json, str]]:
    """Each as the mapping that holds it, and its key there."""
    fields = ("initContainers.image", "containers.image", "volumes.image.reference")
    return _with_text(spec, *(f"operands.template.spec.{field}" for field in fields))


def _driver_images(module: Json) -> Iterator[tuple[Json, str]]:
    """Not those that we push, which stay where the admin has put them."""
    mappings = list(at(module, "kernelMappings"))
    made = [each for each in mappings if each.get("build") or each.get("sign")]
    if all(each.get("containerImage") for each in made):
        yield from _with_text(module, "image")
    elif module.get("image"):
        # Some mapping pushes to that name, so those that only pull it get a name of their own.
        for each in mappings:
            if each not in made and not each.get("dkms") and not each.get("containerImage"):
                each["containerImage"] = module["image"]
    for mapping in mappings:
        yield from _with_text(mapping, "dkms.image", "sign.unsignedImage" if mapping in made else "containerImage")


def move_images(spec: Json, mirror: str) -> None:
    verify = ("upgradePolicy.verify.image", "kernelModule.upgradePolicy.verify.image")
    hooks = ("kernelModule.postLoad.image", "kernelModule.preUnload.image")
    for holder, key in (
        *_with_text(spec, "dp.plugin", "dra.image", "xpu.image", *verify, *hooks),
        *template_images(spec),
        *_driver_images(spec.get("kernelModule") or {}),
    ):
        holder[key] = mirrored(holder[key], mirror)
