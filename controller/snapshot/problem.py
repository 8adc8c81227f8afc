from typing import NamedTuple


class Problem(NamedTuple):
    reason: str
    message: str
