"""Reads the kubelet Leases of the nodes that a decision waits on.

A hung node stays Ready for about 50 seconds, but its Lease stops at once. A watch on every Lease would be 500 events a
second in a large cluster, so only the few that matter are polled. The times in a Lease are the node's own and are never
compared with ours: only a change between two readings counts.
"""

import threading
import time
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import NamedTuple

from api import kinds
from controller.kube.client import ApiError, Client
from controller.snapshot.clock import now, parse_time

_NAMESPACE = "kube-node-lease"
_SHORTEST_ROUND_SECONDS, _READS_A_SECOND, _READERS = 0.5, 50, 4
# A kubelet renews its Lease every ten seconds.
_LONGEST_GAP_SECONDS = 15


class Heartbeat(NamedTuple):
    """What the readings of one node's Lease have shown."""

    # When the first reading since any break and the latest were made, and what that said: None if there is no Lease.
    first_read: float
    last_read: float
    renewal: float | None
    # The kubelet renewed its Lease at some time between these two. Both are 0 until it has been seen to.
    alive_after: float = 0.0
    seen_at: float = 0.0
    # Why the Lease cannot be read.
    error: str = ""
    # The latest renewal came after the kubelet had missed one.
    was_late: bool = False
    # Waiting may cure the error, as it does not cure missing RBAC.
    may_pass: bool = False


def after_reading(before: Heartbeat | None, renewal: float | None, asked_at: float) -> Heartbeat:
    """Adds a reading to what the earlier ones have shown.

    The first renewal after a silence is no news of health. It may be that of a node which has crashed and booted, and
    whose Node does not say so yet. The next one counts, even if that is late too, as a slower kubelet's always is.
    """
    if before is None or before.error:
        return Heartbeat(asked_at, asked_at, renewal)
    if renewal == before.renewal:
        return before._replace(last_read=asked_at)
    is_late = bool(renewal and before.renewal and abs(renewal - before.renewal) > _LONGEST_GAP_SECONDS)
    if is_late and not before.was_late:
        return before._replace(first_read=asked_at, last_read=asked_at, renewal=renewal, was_late=True)
    return Heartbeat(before.first_read, asked_at, renewal, before.last_read, asked_at, was_late=is_late)


def after_failing(before: Heartbeat | None, error: ApiError, asked_at: float) -> Heartbeat:
    """Notes that the Lease could not be read, and since when. What earlier readings have shown is forgotten."""
    since = before.first_read if before and before.error else asked_at
    return Heartbeat(since, asked_at, 0.0, error=str(error), may_pass=error.status != HTTPStatus.FORBIDDEN)


class LeaseReader:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.notify: Callable[[], None] = lambda: None
        self._followed: Set[str] = frozenset()
        self._heartbeats: dict[str, Heartbeat] = {}
        self._has_news = threading.Event()

    def follow(self, nodes: Set[str]) -> None:
        """From now on only these are read. What was seen of any other is forgotten."""
        is_news, self._followed = not nodes <= self._followed, nodes
        if is_news:
            self._has_news.set()

    def snapshot(self) -> dict[str, Heartbeat]:
        return {name: each for name, each in self._heartbeats.items() if name in self._followed}

    def run(self) -> None:
        with ThreadPoolExecutor(_READERS, "lease") as pool:
            while True:
                self._has_news.clear()
                nodes, before = list(self._followed), self._heartbeats
                self._heartbeats = after = dict(zip(nodes, pool.map(self._read, nodes), strict=True))
                if any(_is_news(before.get(name), each) for name, each in after.items()):
                    self.notify()
                time.sleep(len(nodes) / _READS_A_SECOND)
                self._has_news.wait(_SHORTEST_ROUND_SECONDS if nodes else None)

    def _read(self, node: str) -> Heartbeat:
        before, asked_at = self._heartbeats.get(node), now()
        try:
            lease = self._client.get(kinds.LEASE.path(_NAMESPACE, node))
        except ApiError as error:
            return after_failing(before, error, asked_at)
        return after_reading(before, parse_time(lease.get("spec", {}).get("renewTime")) if lease else None, asked_at)


def _is_news(before: Heartbeat | None, after: Heartbeat) -> bool:
    return before is None or (before.renewal, before.error) != (after.renewal, after.error)
