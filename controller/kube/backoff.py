import random


class Backoff:
    """Jittered delays that double up to a limit."""

    def __init__(self, first: float, limit: float) -> None:
        self._first, self._limit, self._delay = first, limit, first

    def reset(self) -> None:
        self._delay = self._first

    def next(self) -> float:
        delay, self._delay = self._delay, min(self._delay * 2, self._limit)
        return delay * random.uniform(0.75, 1.25)
