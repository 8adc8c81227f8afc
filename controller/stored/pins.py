"""The node annotation that says which do-not-remove annotations are ours, and what each was before."""

import orjson

# By key. None is for one that was absent.
Pins = dict[str, str | None]


def encode(pins: Pins) -> str | None:
    return orjson.dumps(pins).decode() if pins else None


def decode(text: str) -> Pins:
    """What the annotation claims as ours. A damaged one claims nothing, so that none of the admin's is removed."""
    try:
        return {key: value and str(value) for key, value in orjson.loads(text).items()}
    except (ValueError, AttributeError):
        return {}
