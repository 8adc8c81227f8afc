"""Bare pods that run once: image checks, pulls, hooks, unloads, reboots and undoing passthrough.

One that runs the agent is judged by its report and not by its phase. One that fails is tried again, ever later.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from api import Json, kinds, labels
from controller.objects.context import PlanContext
from controller.objects.effects import CreatePod, DeletePod, Effect, KeepPod
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.pod import CANNOT_START, SUCCEEDED, UNREADABLE, Pod
from controller.snapshot.pod_events import steady
from controller.snapshot.problem import Problem
from controller.stored.digests import content_hash

_WITH_NO_AGENT = (pods.POST_LOAD, pods.PRE_UNLOAD, pods.PULL)
_ROLES = (pods.CHECK, pods.UNLOAD, pods.UNDO_PASSTHROUGH, pods.REBOOT, pods.VERIFY, *_WITH_NO_AGENT)
_RETRY_SECONDS = 30


class Result(NamedTuple):
    done: bool = False
    failure: Problem | None = None
    waiting: Problem | None = None
    # When the pod that has yet to answer was made; 0 if there is none.
    since: float = 0.0
    details: Json = {}  # noqa: RUF012 (never changed)
    effects: tuple[Effect, ...] = ()
    # Where the pod is that this is the result of.
    node: str = ""


def copy_failure(crash: str) -> Problem:
    return Problem("ImageUnusable", f"The driver image needs /bin/sh and cp. {crash}")


def _result_by_exit_code(pod: Pod) -> Result:
    """A container that the kubelet has stopped may well end with 0."""
    if pod.out_of_time:
        return Result(failure=Problem(pods.CANNOT_START, f"It ran out of time, and was stopped. {pod.crash}".strip()))
    if pod.crash and not pod.refused:
        return Result(failure=Problem(pods.CANNOT_START, pod.crash))
    return Result(done=True) if pod.succeeded and not pod.refused else Result(waiting=pod.waiting, since=pod.created)


def _result(pod: Pod) -> Result:
    if pod.role in _WITH_NO_AGENT:
        return _result_by_exit_code(pod)
    report = pod.report
    if (report is None or report.reason == UNREADABLE) and pod.starvation:
        return Result(waiting=pod.starvation, since=pod.created)
    if report is None:
        return Result(failure=copy_failure(pod.crash)) if pod.crash else Result(waiting=pod.waiting, since=pod.created)
    if report.reason == UNREADABLE:
        return Result(waiting=Problem(report.reason, report.message), since=pod.created)
    if report.reason != SUCCEEDED:
        return Result(failure=Problem(report.reason, report.message))
    return Result(done=True, details=report.details or {})


def _is_over(pod: Pod) -> bool:
    return bool(pod.report or pod.crash or pod.succeeded or (pod.waiting and pod.waiting.reason != "ImagePullFailed"))


def _speaks_for(pod: Pod, host: Node) -> bool:
    """A report from an earlier boot says nothing of this one."""
    return not pod.terminating and (not pod.report or pod.report.reason == UNREADABLE or pod.report.boot == host.boot)


def run(
    context: PlanContext, role: str, identity: object, node: Node, spec: Callable[[], Json], *, since: float = math.inf
) -> Result:
    """How far the run has got, and what it needs next. Tries back off from `since`, if that is known."""
    tries = _Tries(context, role, identity, spec, lambda pod: _speaks_for(pod, node))
    return tries.result(node if tries.is_due(since) else None)


def run_on_any(
    context: PlanContext,
    role: str,
    identity: object,
    nodes: list[Node],
    spec: Callable[[], Json],
    since: float,
    patience: float,
) -> Result:
    """The same where a run on any node that is up will do.

    A pod that cannot start, or has not within `patience` seconds, says nothing of the run. It moves to the next node.
    """

    def counts(pod: Pod) -> bool:
        host = context.snapshot.nodes.get(pod.node)
        return host is not None and host.up and _speaks_for(pod, host)

    tries, names = _Tries(context, role, identity, spec, counts), [node.name for node in nodes]
    last = tries.pods[-1] if tries.pods else None
    if last and len(nodes) > 1 and _has_not_started(context, last, patience):
        del tries.pods[:-1]
        following = names.index(last.node) + 1 if last.node in names else 0
        is_due = following < len(nodes) or context.clock.has_backed_off(last.created, since, _RETRY_SECONDS)
        result = tries.result(nodes[following % len(nodes)] if is_due else None)
        unstarted = Problem(CANNOT_START, f"The {role} pod has not started on {last.node}.")
        return result._replace(waiting=result.waiting or unstarted, since=0.0)
    result = tries.result(nodes[0] if tries.is_due(since) else None)
    # Time spent on a node that it has moved from does not count.
    return result._replace(since=last.created) if last and result.since else result


def _has_not_started(context: PlanContext, pod: Pod, patience: float) -> bool:
    if pod.waiting:
        return pod.waiting.reason == CANNOT_START and (pod.refused or pod.being_set_up)
    return pod.being_set_up and not (pod.report or pod.crash) and context.clock.overdue(pod.created, patience)


class _Tries:
    """The pods of one run. They take turns with two names, so that a failure stays until the next has an answer."""

    def __init__(
        self, context: PlanContext, role: str, identity: object, spec: Callable[[], Json], counts: Callable[[Pod], bool]
    ) -> None:
        self._context, self._role, self._spec, found = context, role, spec, context.snapshot.pods
        names = [context.names.child(f"{role}-{content_hash([identity, turn])}") for turn in range(2)]
        self._free_names = [name for name in names if name not in found]
        existing = [found[name] for name in names if name in found]
        self._count = len(existing)
        # One that waits with another spec would never get a mended pull secret or agent image.
        current = (pod for pod in existing if not pod.waiting or pod.template == content_hash(spec()))
        self.pods = sorted(filter(counts, current), key=lambda pod: (pod.created, not _is_over(pod), bool(pod.report)))
        if self.pods and _is_over(self.pods[-1]):
            del self.pods[:-1]

    def is_due(self, since: float) -> bool:
        if not self.pods:
            return True
        has_failed = _is_over(self.pods[-1]) and not _result(self.pods[0]).done
        return has_failed and self._context.clock.has_backed_off(self.pods[-1].created, since, _RETRY_SECONDS)

    def result(self, next_on: Node | None) -> Result:
        """With another try on that node, once every pod that no longer counts has gone."""
        context, role = self._context, self._role
        result = _result(self.pods[0])._replace(node=self.pods[0].node) if self.pods else Result()
        effects: list[Effect] = [KeepPod(pod.name) for pod in self.pods]
        if next_on and next_on.up and self._count == len(self.pods):
            pod = bare_pod(context, self._free_names[0], role, self._spec(), nodeName=next_on.name)
            effects.append(CreatePod(pod))
            refusal = context.snapshot.refusals.get(context.policy.name, {}).get(kinds.POD.name)
            if refusal and not self.pods:
                result = Result(waiting=Problem(CANNOT_START, f"The {role} pod is refused: {steady(refusal.message)}"))
        return result._replace(effects=tuple(effects))


def bare_pod(context: PlanContext, name: str, role: str, spec: Json, **placement: str) -> Json:
    """Its hash leaves out `placement`, since a run on another node may serve."""
    obj = context.make(
        kinds.POD, name, owned=role in (pods.CHECK, pods.PULL), spec=spec | placement | {"restartPolicy": "Never"}
    )
    obj["metadata"]["labels"] |= context.pod_labels(role)
    obj["metadata"]["annotations"] = {labels.CONFIG_HASH: content_hash(spec)}
    return obj


def present(context: PlanContext) -> list[Pod]:
    return [pod for role in _ROLES for pod in context.snapshot.pods_of(role, context.names.id) if not pod.terminating]


def nodes_with_any(context: PlanContext) -> set[str]:
    return {name for role in _ROLES for name in context.snapshot.pods_by_node(role, context.names.id)}


def sweep(context: PlanContext, effects: Iterable[Effect]) -> list[Effect]:
    """Deletes the policy's one-shot pods that none of these effects keeps."""
    kept = {effect.name for effect in effects if isinstance(effect, KeepPod)}
    return [DeletePod(pod) for pod in present(context) if pod.name not in kept]
