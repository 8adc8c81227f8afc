"""The controller process: election, watches, the reconcile loop, probes and shutdown."""

import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import start_http_server

from api import VERSION, labels
from controller.kube.backoff import Backoff
from controller.kube.client import ApiError, Client
from controller.kube.lease import Elector
from controller.kube.trigger import Trigger
from controller.planning.sources import SOURCES
from controller.process import logs, pacing
from controller.reconcile.reconciler import Reconciler, Result
from controller.snapshot.snapshot import Settings
from controller.snapshot.watches import Cluster
from controller.status.metrics import Metrics

log = logging.getLogger(__name__)
Address = tuple[str, int]

_RESYNC_SECONDS = 300
_HUNG_SECONDS = 900


@dataclass(frozen=True)
class Options:
    leader_elect: bool
    lease_seconds: int
    watch_seconds: int
    metrics_address: Address | None
    probe_address: Address | None


def _serve_probes(address: Address, probes: dict[str, Callable[[], bool]]) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            probe = probes.get(self.path)
            self.send_response(404 if probe is None else 200 if probe() else 503)
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            pass

    threading.Thread(target=ThreadingHTTPServer(address, Handler).serve_forever, daemon=True).start()


class Manager:
    def __init__(self, client: Client, settings: Settings, options: Options) -> None:
        self._client, self._options = client, options
        self._metrics, self._trigger = Metrics(), Trigger()
        self._cluster = Cluster(client, settings, SOURCES)
        self._elector = Elector(client.sibling(), settings.namespace, labels.OPERATOR, options.lease_seconds)
        self._stop, self._stopped = threading.Event(), threading.Event()
        self._leading = not options.leader_elect
        self._last_pass = time.monotonic()
        client.on_response = self._metrics.count_request

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._stop.set())
        self._listen()
        log.info("started", extra={"version": VERSION})
        if self._options.leader_elect:
            if not self._elector.acquire(self._stop):
                return
            self._client.may_write = self._elector.leads
            threading.Thread(target=self._hold_lease, daemon=True).start()
        # Only a leader lists, so its caches hold every write of the leader before it.
        self._leading, self._last_pass = True, time.monotonic()
        self._metrics.leader.set_function(self._client.may_write)
        log.info("leading")
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        self._watch()
        worker = threading.Thread(target=self._work, name="reconcile", daemon=True)
        worker.start()
        while not self._stop.wait(1):
            pass
        self._client.may_write = lambda: False
        self._trigger.fire_now()
        worker.join(20)
        self._stopped.set()
        if self._options.leader_elect and not worker.is_alive():
            self._elector.release()
        log.info("stopped")

    def _listen(self) -> None:
        if address := self._options.metrics_address:
            start_http_server(address[1], address[0], self._metrics.registry)
        if address := self._options.probe_address:
            # A standby is healthy and ready, or a rollout of the Deployment would never finish.
            probes: dict[str, Callable[[], bool]] = {
                "/healthz": lambda: not self._leading or time.monotonic() - self._last_pass < _HUNG_SECONDS,
                "/readyz": lambda: not self._leading or (self._cluster.answered and not self._cluster.blindness),
            }
            _serve_probes(address, probes)

    def _hold_lease(self) -> None:
        try:
            self._elector.hold(self._stopped)
        except Exception:
            log.exception("cannot hold the lease")
        if not self._stopped.is_set():
            log.error("lost the lease")
            os._exit(1)

    def _watch(self) -> None:
        seen: set[object] = set()

        def on_policy_change() -> None:
            """An admin's edit does not wait, but our own status write does."""
            nonlocal seen
            policies = self._cluster.policies.snapshot().values()
            before, seen = seen, {(p.uid, p.generation, p.annotations.get(labels.RETRY)) for p in policies}
            (self._trigger.fire if before == seen else self._trigger.fire_now)()

        self._cluster.watch(self._trigger.fire, on_policy_change, self._options.watch_seconds)

    def _work(self) -> None:
        reconciler, backoff = Reconciler(self._client, self._cluster, self._metrics), Backoff(0.1, 10)
        while not self._stop.is_set():
            logs.JsonLog.passes += 1
            cpu, began = time.thread_time(), time.monotonic()
            with self._metrics.reconcile_seconds.time():
                try:
                    result = reconciler.reconcile()
                except ApiError as error:
                    log.warning("pass failed", extra={"error": str(error)})
                    result = Result(failed=True)
                except Exception:
                    log.exception("pass failed")
                    result = Result(failed=True)
            self._metrics.reconciles.labels("error" if result.failed else "success").inc()
            self._last_pass = time.monotonic()
            rest = pacing.rest_after(
                self._last_pass - began, time.thread_time() - cpu, self._cluster.nodes.size, result.loading_freely
            )
            if result.failed:
                retry = backoff.next()
                # One policy's refused write must not slow the others, so events still end the wait.
                self._trigger.wait(max(rest, min(retry, 0.5)), min(retry, result.again_in))
            else:
                backoff.reset()
                self._trigger.wait(0 if result.unfinished else rest, min(result.again_in, _RESYNC_SECONDS))
