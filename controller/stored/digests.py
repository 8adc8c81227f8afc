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
    further: Json | None = None,
) -> str:
    """Identifies what is loaded on a node. `further` has the settings of later releases, each only if it is set."""
    identity = (kernel, image, module, sorted(remove), order, parameters, firmware, *([further] if further else []))
    return labels.short_hash(orjson.dumps(identity).decode(), 12)


def content_hash(content: object) -> str:
    return labels.short_hash(orjson.dumps(content).decode(), 12)


def attempt(generation: int, retry: str) -> str:
    """Identifies one try at a driver."""
    return f"{generation}.{labels.short_hash(retry, 6)}"


def is_retry_of(earlier_attempt: str, retry: str) -> bool:
    """Whether the retry annotation has a new value since that attempt. Removing it asks for nothing."""
    return bool(retry) and not earlier_attempt.endswith(f".{labels.short_hash(retry, 6)}")


def settings_hash(settings: Json) -> str:
    """Identifies driver or operand settings.

    The hash of a driver's is also its version, on a loader that has versions.
    """
    return labels.short_hash(orjson.dumps(settings, option=orjson.OPT_SORT_KEYS).decode())


def config_map_hash(content: Json) -> str:
    """Names the copy of a ConfigMap with that data."""
    return labels.short_hash(orjson.dumps(content, option=orjson.OPT_SORT_KEYS).decode(), 12)


def version_beside(revision_hash: str, what: str) -> str:
    """Another version for the same driver settings, for when only the loader's plugin changes."""
    return labels.short_hash(f"{revision_hash}/{what}")


def driver_key(loader: str, digest: str) -> str:
    return f"{loader}/{digest}"


def canary_key(key_of_driver: str, architecture: str) -> str:
    """The key of a build: a driver on one architecture.

    One image and one kernel version can serve several architectures, and each needs a canary of its own.
    """
    return f"{key_of_driver}/{architecture}"


def architecture_of(build: str) -> str:
    return build.rpartition("/")[2]


def quarantine_key(digest: str, attempt: str) -> str:
    return f"{digest}/{attempt}"


def set_aside_key(digest: str, attempt: str, boot: str) -> str:
    return f"{digest}/{attempt}/{boot}"


def driver_culprit(kernel: str, key: str) -> str:
    return f"driver {kernel} {key}"


def kernel_of_culprit(culprit: str) -> str:
    return culprit.split(" ")[1] if culprit.startswith("driver ") else ""


def operands_culprit(config: str) -> str:
    return f"operands {config}"


def settings_culprit(revision_hash: str, loader: str, access: str = "") -> str:
    return f"settings {revision_hash} {loader} {access}".rstrip()


def drain_target(new_driver_key: str, changes_driver: bool, operands: str) -> str:
    """Identifies the change that a node is drained for."""
    return f"{(new_driver_key or 'none') if changes_driver else 'same'}/{operands}"


def verify_culprit(verify: Json) -> str:
    return f"verify {settings_hash(verify)}"
