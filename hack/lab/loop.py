"""The thread in which a simulator follows the cluster."""

import threading
import traceback
from collections.abc import Callable
from typing import Any

from api import Json
from api.kinds import Kind
from controller.kube.cache import Cache
from controller.kube.client import ApiError, Client


class Loop:
    def __init__(self, client: Client) -> None:
        self.client, self.lock = client, threading.RLock()
        self.errors: list[str] = []
        self.pause = 0.01
        self.caches: list[Cache[Any]] = []
        self.wake, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def follow(self, kind: Kind) -> Cache[Json]:
        def trim(obj: Json) -> Json:
            obj["metadata"].pop("managedFields", None)
            obj.get("status", {}).pop("images", None)
            return obj

        cache = Cache(self.client, kind, trim)
        cache.notify = self.wake.set
        self.caches.append(cache)
        threading.Thread(target=cache.run, args=(60, self._stop), daemon=True).start()
        return cache

    def step(self) -> None:
        raise NotImplementedError

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self.wake.set()
        self._thread.join()

    def _run(self) -> None:
        # The stop is looked at first too, since clearing may have swallowed the wake-up that came with it.
        while not self._stop.is_set() and self.wake.wait() and not self._stop.wait(self.pause):
            self.wake.clear()
            try:
                if all(cache.served for cache in self.caches):
                    with self.lock:
                        self.step()
            except ApiError:
                self._stop.wait(0.05)
                self.wake.set()
            except Exception:
                self.errors.append(traceback.format_exc())


class Ticker(Loop):
    """Acts every so many seconds, whatever the cluster does."""

    def __init__(self, client: Client, every: float, action: Callable[[], None]) -> None:
        super().__init__(client)
        self.pause, self._action = every, action
        self.wake.set()

    def step(self) -> None:
        self.wake.set()
        self._action()
