"""Tells what a newer release has stored from what is damaged.

What is newer is left alone, since acting on the part that we understand could undo the rest.
"""

from collections.abc import Set

from pydantic import ValidationError

from api import Json


class NewerError(ValueError):
    """A newer release has stored something. The arguments name what this release does not know."""


def unknown_in(error: ValidationError) -> tuple[str, ...]:
    """The fields that a model lacks, or that have a value which is not among its choices."""
    faults = (each for each in error.errors() if each["type"] in ("extra_forbidden", "literal_error"))
    return tuple(".".join(map(str, fault["loc"])) for fault in faults)


def require_known(stored: Json, known: Set[str]) -> None:
    if unknown := stored.keys() - known:
        raise NewerError(*sorted(unknown))
