"""Pods on the real node that do nothing, to show what starting and ending them takes there.

Those that stand for the agent's pods have their shape. The agent starts, is asked nothing, and answers.
"""

import itertools
import time
from collections.abc import Callable

from api import Json, kinds
from controller.objects.agent_pod import agent_pod
from controller.objects.manifests import manifest
from controller.snapshot.pod import trim_pod
from controller.snapshot.snapshot import Settings
from hack.bench.fleet import lone_context, policy
from hack.lab.lab import NAMESPACE, Lab
from hack.lab.process import wait_for
from hack.vm import images
from hack.vm.node import NAME

PATIENCE, POLL_SECONDS = 600, 0.05
_NO_COPY = {"name": "driver", "image": images.OPERATOR, "imagePullPolicy": "IfNotPresent", "command": ["/bin/true"]}


def delete_and_wait(lab: Lab, path: str) -> None:
    lab.client.delete(path)
    wait_for(lambda: not lab.client.get(path), f"{path} to go", PATIENCE, POLL_SECONDS)


def _idle_agent(*, stays: bool) -> Json:
    """The spec of its pod. One that stays first has a container in the place of the driver's image."""
    context = lone_context(policy(), Settings(NAMESPACE, images.OPERATOR))
    spec = agent_pod(context, "check", {"pull": True}, before=_NO_COPY if stays else None, stays=stays)
    return spec | {"serviceAccountName": "default"}


def _is_ready(pod: Json) -> bool:
    return trim_pod(pod).ready


def _has_answered(pod: Json) -> bool:
    return "terminated" in pod["status"].get("initContainerStatuses", [{}])[-1].get("state", {})


class BarePods:
    """Each method returns the seconds that it measures."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._numbers, self._resident = lab, itertools.count(), ""

    def _wait(self, path: str, condition: Callable[[Json], bool]) -> None:
        wait_for(lambda: condition(self._lab.client.request("GET", path)), "a pod", PATIENCE, POLL_SECONDS)

    def _run(self, until: Callable[[Json], bool], **spec: object) -> tuple[str, float]:
        name, started = f"bare-{next(self._numbers)}", time.monotonic()
        spec |= {"nodeName": NAME, "automountServiceAccountToken": False}
        self._lab.client.create(manifest(kinds.POD, name, NAMESPACE, spec=spec))
        self._wait(path := kinds.POD.path(NAMESPACE, name), until)
        return path, time.monotonic() - started

    def start(self) -> float:
        """From the creation of a pod that only sleeps until it is ready."""
        containers = [{"name": "bare", "image": images.PAUSE}]
        path, seconds = self._run(_is_ready, containers=containers, terminationGracePeriodSeconds=1)
        delete_and_wait(self._lab, path)
        return seconds

    def look(self) -> float:
        """Until a one-shot pod has answered. Nothing waits for its end."""
        path, seconds = self._run(_has_answered, restartPolicy="Never", **_idle_agent(stays=False))
        self._lab.client.delete(path)
        return seconds

    def replace_the_resident(self, *, once_gone: bool) -> float:
        """Until a new resident pod has answered. `once_gone` counts the old one's end, which comes first."""
        started = time.monotonic()
        self.remove_the_resident()
        ending = time.monotonic() - started if once_gone else 0.0
        self._resident, seconds = self._run(_has_answered, **_idle_agent(stays=True))
        self._wait(self._resident, _is_ready)
        return ending + seconds

    def remove_the_resident(self) -> None:
        if self._resident:
            delete_and_wait(self._lab, self._resident)
        self._resident = ""
