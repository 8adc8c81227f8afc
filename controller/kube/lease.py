"""Leader election on a Lease. Expiry is judged by this process's monotonic clock, never by the times in the record."""

import logging
import socket
import threading
import time
import uuid
from datetime import UTC, datetime

from api import Json, kinds
from controller.kube.cache import Cache
from controller.kube.client import ApiError, Client

log = logging.getLogger(__name__)
_POLL_SECONDS = 1


class Elector:
    def __init__(self, client: Client, namespace: str, name: str, duration: int) -> None:
        self.identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        self._client, self._namespace, self._name, self._duration = client, namespace, name, duration
        self._seen: Json = {}
        self._expires = self._leads_until = 0.0

    def leads(self) -> bool:
        """False a third of the lease before anyone else may take it, also in a process that was frozen."""
        return time.monotonic() < self._leads_until

    def _request(self, method: str, lease: Json | None = None) -> Json:
        path = kinds.LEASE.path(self._namespace, "" if method == "POST" else self._name)
        return self._client.request(method, path, lease, timeout=self._duration / 5, attempts=1)

    def _claim(self, *, renewing: bool) -> bool:
        """False if it is someone else's or, when renewing, may have been. An error says nothing about that."""
        started = time.monotonic()
        try:
            try:
                lease, method = self._request("GET"), "PUT"
            except ApiError as error:
                if error.status != 404:
                    raise
                if renewing and not self.leads():
                    return False
                # Deleting the Lease does not stop its holder.
                lease, method = {"metadata": {"name": self._name}, "spec": self._seen}, "POST"
            record = lease.get("spec", {})
            if record != self._seen:
                self._seen = record
                self._expires = time.monotonic() + record.get("leaseDurationSeconds", self._duration)
            holder, now = record.get("holderIdentity"), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            if holder != self.identity:
                self._leads_until = 0
                if renewing or (holder and time.monotonic() < self._expires):
                    return False
                record = {"acquireTime": now, "leaseTransitions": record.get("leaseTransitions", -1) + 1}
            claim = {"holderIdentity": self.identity, "leaseDurationSeconds": self._duration, "renewTime": now}
            self._request(method, lease | {"spec": record | claim})
            self._leads_until = started + self._duration * 2 / 3
        except ApiError as error:
            log.warning("cannot claim the lease", extra={"error": str(error)})
        return True

    def acquire(self, stop: threading.Event) -> bool:
        """The watch shows each renewal as it happens, so a lease is taken the moment that it runs out."""
        renewed, decided = threading.Event(), threading.Event()
        watch = Cache(
            self._client, kinds.LEASE, dict, namespace=self._namespace, fieldSelector=f"metadata.name={self._name}"
        )
        watch.notify = renewed.set
        threading.Thread(target=watch.run, args=(60, decided), daemon=True).start()
        while not stop.is_set():
            renewed.clear()
            self._claim(renewing=False)
            if self.leads():
                break
            left = self._expires - time.monotonic()
            renewed.wait(left if 0 < left < _POLL_SECONDS else _POLL_SECONDS)
        decided.set()
        return self.leads()

    def hold(self, stop: threading.Event) -> None:
        """Returns when told to stop, or once another may have led. An outage only makes `leads` false for a while."""
        while not stop.wait(self._duration / 7) and self._claim(renewing=True):
            pass

    def release(self) -> None:
        self._leads_until = 0
        try:
            lease = self._request("GET")
            if lease["spec"].get("holderIdentity") == self.identity:
                self._request("PUT", lease | {"spec": lease["spec"] | {"holderIdentity": ""}})
        except ApiError as error:
            log.warning("cannot release the lease", extra={"error": str(error)})
