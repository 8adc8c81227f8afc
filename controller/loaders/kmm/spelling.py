"""Names of in-tree modules, as KMM needs them.

KMM removes one only if a file has exactly that name. The kernel takes "-" and "_" alike and files use either, so the
Module lists each spelling.
"""

import re
from collections.abc import Sequence
from itertools import product

from api.v1alpha1.kernel_module import canonical

# KMM searches the host's whole tree for each name, so a longer one is tried only with all of one or all of the other.
_MOST_SEPARATORS = 3


def _spellings(name: str) -> list[str]:
    first, *words = re.split("[-_]", name)
    if len(words) > _MOST_SEPARATORS:
        return [canonical(name), name.replace("_", "-")]
    choices = product("_-", repeat=len(words))
    return [first + "".join(map(str.__add__, separators, words)) for separators in choices]


def in_every_spelling(names: Sequence[str]) -> list[str]:
    spelled = (each for name in names for each in (name, *(s for s in _spellings(name) if s not in names)))
    return list(dict.fromkeys(spelled))


def lacks_a_spelling(names: Sequence[str]) -> bool:
    return len(in_every_spelling(names)) > len(set(names))


def as_written(names: Sequence[str]) -> list[str]:
    """The list from which `in_every_spelling` made this one. Any other list is returned as it is."""
    first_of_each: dict[str, str] = {}
    for name in names:
        first_of_each.setdefault(canonical(name), name)
    short = list(first_of_each.values())
    return short if in_every_spelling(short) == list(names) else list(names)
