"""Bare pods that run the agent once: image checks, unloads and undoing passthrough."""

from collections.abc import Callable
from typing import NamedTuple

from api import Json
from controller.objects.manifests import Builder, content_hash
from controller.snapshot.clock import Clock
from controller.snapshot.node import Node
from controller.snapshot.pod import SUCCEEDED, UNREADABLE, Pod
from controller.snapshot.problem import Problem

_RETRY_SECONDS = 30


class Result(NamedTuple):
    done: bool = False
    failure: Problem | None = None
    waiting: Problem | None = None
    since: float | None = None


def copy_failure(crash: str) -> Problem:
    return Problem("ImageUnusable", f"The driver image needs /bin/sh and cp. {crash}")


def _result(pod: Pod) -> Result:
    report = pod.report
    if report is None:
        return Result(failure=copy_failure(pod.crash)) if pod.crash else Result(waiting=pod.waiting, since=pod.created)
    if report.reason == UNREADABLE:
        return Result(waiting=Problem(report.reason, report.message), since=pod.created)
    return Result(done=True) if report.reason == SUCCEEDED else Result(failure=Problem(report.reason, report.message))


def _is_over(pod: Pod) -> bool:
    return bool(pod.report or pod.crash or (pod.waiting and pod.waiting.reason != "ImagePullFailed"))


class Errands:
    """Judges each pod by the agent's report and not by its phase. A pod that no pass asks about is deleted."""

    def __init__(self, builder: Builder, role: str, clock: Clock) -> None:
        self._builder, self._role, self._clock = builder, role, clock
        self._kept: set[str] = set()

    def _speaks_for(self, pod: Pod, node: Node, anywhere: bool) -> bool:
        host = self._builder.snapshot.nodes.get(pod.node) if anywhere else node
        if pod.terminating or host is None or (anywhere and not host.up):
            return False
        return pod.report is None or pod.report.reason == UNREADABLE or pod.report.boot == host.boot

    def run(self, identity: object, node: Node, pod_spec: Callable[[], Json], *, anywhere: bool = False) -> Result:
        """With `anywhere`, a run on another node that is up serves as well."""
        builder, pods = self._builder, self._builder.snapshot.pods
        # Tries take turns with two names, so that a failure stays in status until the next try has an answer.
        names = [builder.names.child(f"{self._role}-{content_hash([identity, turn])}") for turn in range(2)]
        tries = sorted(
            (pods[name] for name in names if name in pods and self._speaks_for(pods[name], node, anywhere)),
            key=lambda pod: pod.created,
        )
        if tries and _is_over(tries[-1]):
            del tries[:-1]
        result = _result(tries[0]) if tries else Result()
        again = not tries or (
            _is_over(tries[-1]) and not result.done and self._clock.passed(tries[-1].created + _RETRY_SECONDS)
        )
        free = [name for name in names if name not in pods]
        if again and node.up and len(free) + len(tries) == len(names) and self._kept.isdisjoint(names):
            builder.run_once(free[0], self._role, node.name, pod_spec())
            self._kept.add(free[0])
        self._kept.update(pod.name for pod in tries)
        return result

    def sweep(self) -> None:
        pods = self._builder.snapshot.pods_of(self._role, self._builder.names.id)
        self._builder.delete_pods += [pod for pod in pods if pod.name not in self._kept and not pod.terminating]
