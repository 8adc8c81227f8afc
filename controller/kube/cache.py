"""A watched copy of one kind, which also shows the operator's own writes at once."""

import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from api import Json
from api.kinds import Kind
from controller.kube import server_time
from controller.kube.backoff import Backoff
from controller.kube.client import METADATA_LIST, ApiError, Client, path_of

T = TypeVar("T")
log = logging.getLogger(__name__)
_SHORT_BREAK_SECONDS = 60


def _version(obj: Json) -> int:
    return int(obj["metadata"]["resourceVersion"])


class Cache(Generic[T]):
    """Holds trim(object) by key. A change that trimming hides, such as a heartbeat, notifies nobody."""

    def __init__(
        self,
        client: Client,
        kind: Kind,
        trim: Callable[[Json], T],
        *,
        namespace: str = "",
        metadata_only: bool = False,
        **query: str,
    ) -> None:
        self.kind = kind
        self.notify: Callable[[], None] = lambda: None
        # True or False once the server has said; None before that, and while it cannot be read.
        self.served: bool | None = None
        self.served_since = 0.0
        # The same, but for breaks that were short.
        self.steady_since = 0.0
        self.error = ""
        self.answered = threading.Event()
        # Each changed object is read again, since a watch that is open when its CRD changes drops the new fields.
        self.rereads = False
        self._client, self._trim, self._query = client, trim, query
        self._path = kind.path(namespace)
        self._accept = METADATA_LIST if metadata_only else "application/json"
        self._qualified = kind.namespaced and not namespace
        self._lock = threading.Lock()
        self._items: dict[str, T] = {}
        self._versions: dict[str, int] = {}
        self._written: set[str] = set()
        self._cursor = 0
        self._nudged = threading.Event()

    def key(self, obj: Json) -> str:
        metadata = obj["metadata"]
        return f"{metadata['namespace']}/{metadata['name']}" if self._qualified else str(metadata["name"])

    def snapshot(self) -> dict[str, T]:
        with self._lock:
            return self._items.copy()

    @property
    def size(self) -> int:
        return len(self._items)

    def get(self, key: str) -> T | None:
        return self._items.get(key)

    def version_if_unchanged(self, key: str, seen: T) -> str | None:
        """The resourceVersion with which to write a decision that was made from `seen`."""
        with self._lock:
            return str(self._versions[key]) if self._items.get(key) is seen else None

    def absorb(self, obj: Json) -> None:
        """Takes in the reply to a write, unless the watch is already past it."""
        key, version, item = self.key(obj), _version(obj), self._trimmed(obj)
        with self._lock:
            changed = version > self._cursor and self._put(key, version, item)
            self._written.add(key)
        if changed:
            self.notify()

    def nudge(self) -> None:
        """Cuts a wait short, because the API may have arrived."""
        self._nudged.set()

    def _trimmed(self, obj: Json) -> T:
        # The items of a list of built-in objects come without these.
        obj["apiVersion"], obj["kind"] = self.kind.api_version, self.kind.name
        return self._trim(obj)

    def _put(self, key: str, version: int, item: T) -> bool:
        if version <= self._versions.get(key, 0):
            return False
        self._versions[key] = version
        if key in self._items and self._items[key] == item:
            return False
        self._items[key] = item
        return True

    def _set_served(self, served: bool | None, error: str = "") -> None:
        changed = served != self.served or not self.answered.is_set()
        if changed:
            now = server_time.now()
            if served is not None and (self.served is not None or now - self.served_since > _SHORT_BREAK_SECONDS):
                self.steady_since = now
            self.served_since, self.served = now, served
        if changed or error != self.error:
            self.error = error
            self.answered.set()
            self.notify()

    def list(self) -> None:
        with self._lock:
            self._written.clear()
        items, versions, cursor = {}, {}, 0
        for page in self._client.pages(self._path, self._accept, **self._query):
            cursor = _version(page)
            for obj in page.pop("items") or ():
                key, item = self.key(obj), self._trimmed(obj)
                # Sharing what has not changed keeps a relist from doubling the memory.
                known = self._items.get(key)
                items[key] = known if known is not None and known == item else item
                versions[key] = _version(obj)
        with self._lock:
            for key in self._written:
                if self._versions.get(key, 0) > cursor:
                    items[key], versions[key] = self._items[key], self._versions[key]
            self._items, self._versions, self._cursor = items, versions, cursor
        self._set_served(True)
        self.notify()

    def fail(self, error: ApiError) -> None:
        # First, so that whoever finds the copy emptied can tell why.
        self._set_served(False if error.status == 404 else None, str(error))
        if error.status == 404 and self._items:
            with self._lock:
                self._items, self._versions = {}, {}
            self.notify()

    def _whole(self, watched: Json) -> Json:
        """The object of a watch event, with all its fields."""
        if not self.rereads:
            return watched
        if whole := self._client.get(path_of(watched)):
            return whole
        # A server that is starting says the same of an object that exists, so only a fresh list can tell.
        raise ApiError(410, "the object has gone since")

    def _watch(self, seconds: int) -> None:
        for event in self._client.watch(self._path, str(self._cursor), seconds, self._accept, **self._query):
            obj = event["object"]
            if event["type"] == "ERROR":
                raise ApiError(obj.get("code", 500), obj.get("message", "watch failed"))
            version, changed = _version(obj), False
            # Most events in a rollout are of our own writes, whose replies have been taken in already.
            is_news = event["type"] in ("ADDED", "MODIFIED") and version > self._versions.get(self.key(obj), 0)
            whole = self._whole(obj) if is_news else None
            found = (_version(whole), self._trimmed(whole)) if whole else None
            with self._lock:
                self._cursor = version
                if found:
                    changed = self._put(self.key(obj), *found)
                elif event["type"] == "DELETED" and version >= self._versions.get(key := self.key(obj), 0):
                    self._versions.pop(key, None)
                    self._written.discard(key)
                    changed = self._items.pop(key, None) is not None
            if changed:
                self.notify()

    def run(self, watch_seconds: int, stop: threading.Event | None = None) -> None:
        """Any fault ends in a fresh list: it costs little, and nothing is decided from a doubtful copy."""
        backoff, stop = Backoff(0.2, 8), stop or threading.Event()
        while not stop.is_set():
            try:
                self.list()
                while not stop.is_set():
                    started, seconds = time.monotonic(), max(1, round(watch_seconds * random.uniform(0.75, 1.25)))
                    self._watch(seconds)
                    if time.monotonic() - started < 0.9:
                        time.sleep(backoff.next())
                    else:
                        backoff.reset()
            except ApiError as error:
                # An expired version is routine on a quiet kind, and says nothing against the copy so far.
                if error.status == 410:
                    log.debug("watch expired", extra={"kind": self.kind.name})
                else:
                    if error.status != 404 and not stop.is_set():
                        log.warning("cannot watch", extra={"kind": self.kind.name, "error": str(error)})
                    self.fail(error)
            except Exception as error:
                log.exception("cannot read", extra={"kind": self.kind.name})
                self.fail(ApiError(0, repr(error)))
            if self._nudged.wait(backoff.next()) and self.served is False:
                backoff.reset()
            self._nudged.clear()
