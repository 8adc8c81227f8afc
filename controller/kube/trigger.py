"""The work queue. One pass serves every policy, so the queue is one flag."""

import threading
import time


class Trigger:
    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._pending = self._urgent = False

    def fire(self) -> None:
        with self._condition:
            if not self._pending:
                self._pending = True
                self._condition.notify()

    def fire_now(self) -> None:
        with self._condition:
            self._urgent = True
            self._condition.notify()

    def wait(self, at_least: float, at_most: float) -> None:
        """Gathers ordinary events for `at_least` seconds. An urgent one ends the wait at once."""
        deadline = time.monotonic() + at_most
        with self._condition:
            self._condition.wait_for(lambda: self._urgent, at_least)
            self._condition.wait_for(lambda: self._urgent or self._pending, deadline - time.monotonic())
            self._pending = self._urgent = False
