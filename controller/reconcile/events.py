"""Writes Events, and finds those of a policy. Like log lines, they tell of a change and not of every pass."""

import logging
import re
import time
from collections.abc import Iterable, Sequence

from api import Json, kinds, labels
from controller.kube import server_time
from controller.kube.client import ApiError, Client
from controller.reconcile.node_events import NodeEvent
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import format_time
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem

log = logging.getLogger(__name__)
_NAMED_NODES = 5
_LONGEST_MESSAGE = 1024
_LOG = re.compile(r"(The (?:build|push) fails|does not build for kernel \S+?|exited with code \d+)[:.] .*", re.DOTALL)


def record(client: Client, policy: Policy, problem: Problem, *, warning: bool = True) -> None:
    fields = {"policy": policy.name, "reason": problem.reason, "detail": problem.message}
    log.log(logging.WARNING if warning else logging.INFO, "event", extra=fields)
    _create(client, policy.owner, problem, warning=warning)


def record_on_node(client: Client, event: NodeEvent) -> None:
    # Its name stands for its UID, as in the kubelet's Events. Some releases of kubectl describe look for no other.
    node = {"apiVersion": kinds.NODE.api_version, "kind": kinds.NODE.name, "name": event.node, "uid": event.node}
    _create(client, node, Problem(event.reason, event.message), warning=event.is_warning)


def without_a_log(message: str) -> str:
    """Anyone who can read the namespace default sees an Event, and a build's or a hook's log may hold a secret."""
    return _LOG.sub(r"\1; the policy's status has its last words.", message)


def _create(client: Client, subject: Json, problem: Problem, *, warning: bool) -> None:
    now = format_time(server_time.now())
    event = {
        "apiVersion": "v1",
        "kind": "Event",
        # Where Kubernetes keeps the Events of cluster-scoped objects.
        "metadata": {"name": f"{subject['name'][:200].rstrip('.-')}.{time.time_ns():x}", "namespace": "default"},
        "involvedObject": subject,
        "type": "Warning" if warning else "Normal",
        "reason": problem.reason,
        "message": without_a_log(problem.message)[:_LONGEST_MESSAGE],
        "source": {"component": labels.OPERATOR},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        client.create(event)
    except ApiError as error:
        log.warning("cannot record an event", extra={"error": str(error)})


def _with_names(message: str, lead: str, nodes: list[str]) -> str:
    """A long message gives way to the names."""
    message = without_a_log(message)
    names = f" {lead} {', '.join(nodes[:_NAMED_NODES])}{' and others' * (len(nodes) > _NAMED_NODES)}."
    return message[: max(_LONGEST_MESSAGE - len(names), 0)] + names


def _naming_its_nodes(cause: Problem, nodes: Iterable[ManagedNode]) -> Problem:
    names = sorted(each.node.name for each in nodes if each.problem and each.problem.reason == cause.reason)
    if not names or any(name in without_a_log(cause.message)[:_LONGEST_MESSAGE] for name in names):
        return cause
    return Problem(cause.reason, _with_names(cause.message, "On", names))


def _by_reason(status: Json) -> dict[str, tuple[Problem, bool]]:
    found = {}
    for part in ("kernelModule", "virtualization"):
        for problem in status.get(part, {}).get("problems", ()):
            message = _with_names(problem["message"], "Nodes:", problem["nodes"])
            found[problem["reason"]] = Problem(problem["reason"], message), True
    for warning in status.get("warnings", ()):
        found[f"{warning['reason']} {warning['subject']}"] = Problem(warning["reason"], warning["message"]), True
    conditions = status.get("conditions", ())
    # Ready is false for the same reason while work is under way.
    calm_reasons = {
        "Ready",
        "BuildPending",
        "Checking",
        *(each["reason"] for each in conditions if each["type"] == "Reconciling"),
    }
    for condition in conditions:
        calm = condition["reason"] in calm_reasons
        key = condition["reason"] + "!" * (condition["type"] == "Stalled")
        # A node's problem names the nodes, where a condition only counts them.
        found.setdefault(key, (Problem(condition["reason"], condition["message"]), not calm))
    return found


def changes(before: Json, after: Json, nodes: Sequence[ManagedNode]) -> list[tuple[Problem, bool]]:
    """Each cause that is new in a status, and whether it is a warning."""
    known = _by_reason(before)
    new = (event for key, event in _by_reason(after).items() if key not in known)
    return list(dict.fromkeys((_naming_its_nodes(cause, nodes), warning) for cause, warning in new))
