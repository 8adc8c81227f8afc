"""Bare pods that run the agent once: image checks, unloads and undoing passthrough."""

from collections.abc import Callable
from typing import NamedTuple

from api import Json
from controller.objects import Builder, content_hash
from controller.view.clock import Clock
from controller.view.node import Node
from controller.view.pod import SUCCEEDED, UNREADABLE
from controller.view.problem import Problem

_RETRY_SECONDS = 30


class Result(NamedTuple):
    done: bool = False
    failure: Problem | None = None
    waiting: Problem | None = None
    since: float | None = None


class Errands:
    """Judges each pod by the agent's report and not by its phase. A pod that no pass asks about is deleted."""

    def __init__(self, builder: Builder, role: str, clock: Clock) -> None:
        self._builder, self._role, self._clock = builder, role, clock
        self._asked: set[str] = set()

    def run(self, identity: object, node: Node, pod_spec: Callable[[], Json], *, anywhere: bool = False) -> Result:
        """With `anywhere`, a run on another node that is up serves as well."""
        builder = self._builder
        name = builder.names.child(f"{self._role}-{content_hash(identity)}")
        first_asked, pod = name not in self._asked, builder.snapshot.pods.get(name)
        self._asked.add(name)
        if pod is None:
            if first_asked and node.up:
                builder.run_once(name, self._role, node.name, pod_spec())
            return Result()
        host, report = builder.snapshot.nodes.get(pod.node) if anywhere else node, pod.report
        if pod.terminating:
            return Result()
        readable = report is not None and report.reason != UNREADABLE
        if host is None or (anywhere and not host.up) or (report and readable and report.boot != host.boot):
            builder.delete_pods.append(pod)
            return Result()
        if report and report.reason == SUCCEEDED:
            return Result(done=True)
        stuck = report or pod.crash or (pod.waiting and pod.waiting.reason != "ImagePullFailed")
        if stuck and self._clock.passed(pod.created + _RETRY_SECONDS):
            builder.delete_pods.append(pod)
        if pod.crash and not report:
            return Result(failure=copy_failure(pod.crash))
        problem = report and Problem(report.reason, report.message)
        return Result(failure=problem) if readable else Result(waiting=problem or pod.waiting, since=pod.created)

    def sweep(self) -> None:
        pods = self._builder.snapshot.pods_of(self._role, self._builder.names.id)
        self._builder.delete_pods += [pod for pod in pods if pod.name not in self._asked and not pod.terminating]


def copy_failure(crash: str) -> Problem:
    return Problem("ImageUnusable", f"The driver image needs /bin/sh and cp. {crash}")
