"""The node annotation that says which do-not-remove annotations are ours, and what each was before."""

import orjson

# By key. None is for one that was absent.
Pins = dict[str, str | None]


def encode(pins: Pins) -> str | None:
    return orjson.dumps(pins).decode() if pins else None


def decode(text: str) -> Pins:
    """A damaged record claims nothing, so that no annotation of the admin's is ever removed."""
    try:
        return {key: value and str(value) for key, value in orjson.loads(text).items()}
    except (ValueError, AttributeError):
        return {}
