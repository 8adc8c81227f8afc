"""Whether an operator is running, read from the Lease that its leader renews.

A policy's status and a node's labels stay as they were when the operator stops, and a request such as `retry` is
stored and not carried out. So each command that reads or asks for something checks here, and says so.
"""

from typing import NamedTuple

import click

from api import Json, kinds
from controller.cli import options
from controller.install.manifests import NAME
from controller.kube.client import ApiError, Client
from controller.snapshot.clock import Clock, format_time, now, parse_time

# The API server stamps a write in whole seconds, and its clock is known here to within two more.
_CLOCK_ERROR_SECONDS = 3


class Liveness(NamedTuple):
    # None if the Lease cannot tell: it may not be read, or the operator runs without --leader-elect.
    running: bool | None
    message: str = ""
    # When the running operator took over. 0 if that is not known.
    since: float = 0.0

    def clock(self) -> Clock:
        """The time as the operator counts it. Its timeouts start again when it takes over, so a command's do too."""
        return Clock(now(), self.since, self.since)

    @property
    def is_down(self) -> bool:
        return self.running is False

    def data(self) -> Json:
        return {"running": self.running, "message": self.message or None}

    def warn(self, consequence: str) -> None:
        """Prints a warning, with what it means for this command, if no operator is running."""
        if self.is_down:
            click.echo(f"warning: {consequence} {self.message}", err=True)


def _last_write(obj: Json, subresource: str | None = None) -> float:
    """When the object was last written, by the API server's clock. A Lease's own renewTime is by its holder's."""
    entries = obj["metadata"].get("managedFields", ())
    return max((parse_time(each.get("time")) for each in entries if each.get("subresource") == subresource), default=0)


def _last_status_write(client: Client) -> float:
    return max((_last_write(policy, "status") for policy in client.items(kinds.POLICY.path())), default=0)


def _read(client: Client, namespace: str) -> Liveness:
    look = f"Look at its pods: kubectl -n {namespace} describe pods -l app.kubernetes.io/name={NAME}"
    unknown = Liveness(None, f"No operator holds the Lease {namespace}/{NAME}, so it is not known whether one runs.")
    lease = client.get(kinds.LEASE.path(namespace, NAME))
    if lease is None:
        never_started = client.get(kinds.DEPLOYMENT.path(namespace, NAME)) and not _last_status_write(client)
        return Liveness(False, f"The operator is installed, but has not started. {look}") if never_started else unknown
    record = lease.get("spec", {})
    written = _last_write(lease) or parse_time(record.get("renewTime"))
    is_held = bool(record.get("holderIdentity"))
    expires = written + (record.get("leaseDurationSeconds", 0) if is_held else 0)
    if is_held and now() <= expires + _CLOCK_ERROR_SECONDS:
        # Both times are by the holder's clock, so only their difference is used.
        has_held_for = parse_time(record.get("renewTime")) - parse_time(record.get("acquireTime"))
        return Liveness(True, since=max(written - has_held_for, 0))
    if _last_status_write(client) > expires:
        # An operator that takes no Lease has worked since.
        return unknown
    return Liveness(False, f"No operator has run since {format_time(written)}. {look}")


def check(client: Client, namespace: str | None) -> Liveness:
    """`namespace` is the operator's, if the user has named it."""
    try:
        return _read(client, options.find_namespace(client, namespace))
    except ApiError as error:
        return Liveness(None, f"It is not known whether the operator runs, since its Lease cannot be read: {error}")


def warn_of_a_request(client: Client, namespace: str | None) -> None:
    """For a command that has stored a request for the operator."""
    check(client, namespace).warn("This is stored, but nothing happens until the operator runs.")
