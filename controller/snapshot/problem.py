"""The unit of everything that status says is wrong."""

from typing import NamedTuple


class Problem(NamedTuple):
    # One word, with advice in api/reasons.py.
    reason: str
    message: str
