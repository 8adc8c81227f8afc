"""The hashes and keys that nodes and Modules hold. A change to a formula here would reload drivers."""

from collections.abc import Sequence

import orjson

from api import Json, labels


def driver_digest(
    kernel: str,
    image: str,
    module: str,
    remove: Sequence[str],
    order: Sequence[str],
    parameters: Sequence[str],
    firmware: str,
) -> str:
    """Identifies what is loaded on a node."""
    identity = (kernel, image, module, sorted(remove), order, parameters, firmware)
    return labels.short_hash(orjson.dumps(identity).decode(), 12)


def revision_hash(settings: Json) -> str:
    """Identifies a policy's driver settings for all kernels. It is also the version of a loader that has versions."""
    return labels.short_hash(orjson.dumps(settings, option=orjson.OPT_SORT_KEYS).decode())


def content_hash(content: object) -> str:
    return labels.short_hash(orjson.dumps(content).decode(), 12)


def attempt(generation: int, retry: str) -> str:
    """Identifies one try at a revision."""
    return f"{generation}.{labels.short_hash(retry, 6)}"


def driver_key(loader: str, digest: str) -> str:
    return f"{loader}/{digest}"


def quarantine_key(digest: str, attempt: str) -> str:
    return f"{digest}/{attempt}"


def drain_target(new_driver_key: str, changes_driver: bool, operands: str) -> str:
    return f"{(new_driver_key or 'none') if changes_driver else 'same'}/{operands}"
