"""The DaemonSet loader: one DaemonSet for each driver, whose pod loads it and then only sleeps."""

from api import Json, kinds, labels
from controller.drivers.member import LOADED, Check, Evidence
from controller.drivers.resolve import Driver
from controller.objects.agent_pod import INIT_RESOURCES, WORK_MOUNT, agent_pod
from controller.objects.manifests import LOCKED_DOWN, Builder, content_hash
from controller.objects.one_shot_pods import Errands, copy_failure
from controller.snapshot import pod as pods
from controller.snapshot.clock import Clock
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.snapshot.state import KMM, State

_PROBE_SECONDS = 5
# A kubelet that restarts calls every container unready until its first probe, which must not drop a label.
_UNREADY_SECONDS = 2 * _PROBE_SECONDS + 2
_UNREADABLE_SECONDS = 10

# The kernel and the firmware path arrive as arguments, and are never part of the script.
_COPY = """set -e
for folder in /opt/lib/modules/*; do echo "${folder##*/}"; done > /work/kernels
for kernel in "$1" "${1%+}"; do
  if [ -d "/opt/lib/modules/$kernel" ]; then cp -Rf "/opt/lib/modules/$kernel/." /work/modules; break; fi
done
if [ -n "$2" ] && [ -d "$2" ]; then cp -RfL "$2/." /work/firmware; fi
"""


def _driver_pod(builder: Builder, action: str, driver: Driver) -> Json:
    copy = {
        "name": "driver",
        "image": driver.image,
        "imagePullPolicy": driver.pull_policy,
        "command": ["/bin/sh", "-c", _COPY, "copy", driver.kernel, driver.firmware],
        "resources": INIT_RESOURCES,
        "securityContext": {**LOCKED_DOWN, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [WORK_MOUNT],
    }
    request = {
        "digest": driver.digest,
        "kernel": driver.kernel,
        "module": driver.module,
        "order": driver.order,
        "remove": driver.remove,
        "parameters": driver.parameters,
        "firmware": driver.firmware,
    }
    return agent_pod(builder, action, request, before=copy, stays=action == "load")


def daemon_set(builder: Builder, driver: Driver) -> Json:
    pod = _driver_pod(builder, "load", driver)
    pod["nodeSelector"] = {builder.names.load: driver.digest}
    pod["containers"][0]["readinessProbe"] = {
        "exec": {"command": ["sha256sum", "--check", "--status", "/work/loaded.sha256"]},
        "periodSeconds": _PROBE_SECONDS,
        # A probe that is only slow must not count as one that failed.
        "timeoutSeconds": 30,
        "failureThreshold": 2,
    }
    return builder.daemon_set(
        _name(builder, driver.digest),
        builder.pod_labels(pods.LOADER, driver.digest),
        pod,
        {"type": "OnDelete"},
        config=content_hash([pod, builder.policy.annotations.get(labels.RETRY)]),
    )


def _name(builder: Builder, digest: str) -> str:
    return builder.names.child(f"driver-{digest}")


def _explained(problem: Problem | None, driver: Driver | None) -> Problem | None:
    if problem and problem.reason == "ImagePullFailed" and driver and driver.built and driver.image in problem.message:
        return Problem("NeedsKMM", f"{problem.message} Building or signing it needs KMM.")
    return problem


class DaemonSetLoader:
    def __init__(self, builder: Builder, clock: Clock) -> None:
        self._builder, self._clock = builder, clock
        self._pods = builder.snapshot.pods_by_node(pods.LOADER, builder.names.id)
        self._unloading = builder.snapshot.pods_by_node(pods.UNLOAD, builder.names.id)
        self._checks, self._unloads = Errands(builder, pods.CHECK, clock), Errands(builder, pods.UNLOAD, clock)

    def evidence(self, node: Node, state: State, driver: Driver | None) -> Evidence:
        present = self._pods.get(node.name, ())
        # While an earlier pod remains, its agent could still replace what this one loaded.
        if len(present) != 1 or (pod := present[0]).driver != state.driver or pod.terminating:
            return Evidence()
        if node.name in self._unloading:
            return Evidence()
        report = pod.report
        if report and report.boot == node.boot and report.reason == pods.SUCCEEDED:
            since = pod.unready_since
            if since is None or not node.up or not self._clock.overdue(since, _UNREADY_SECONDS):
                return LOADED
            if not state.ready:
                self._builder.delete_pods.append(pod)
            gone = Problem("WrongModule", f"{state.module} was unloaded or replaced on the host; loading it again.")
            return Evidence(lost=True, waiting=gone)
        if pod.skipped_agent(node.boot):
            self._builder.delete_pods.append(pod)
        if (report and report.boot == node.boot) or pod.waiting or pod.crash:
            self._renew_if_outdated(pod)
        if report and report.boot == node.boot:
            # A pod that only had to adopt, and failed, found another build in the kernel.
            return Evidence(lost=True, failure=Problem(report.reason, report.message))
        if report and report.reason == pods.UNREADABLE:
            if pod.agent_done and self._clock.passed(pod.created + _UNREADABLE_SECONDS):
                self._builder.delete_pods.append(pod)
            return Evidence(waiting=Problem(report.reason, report.message))
        if pod.crash and not report:
            return Evidence(failure=copy_failure(pod.crash))
        return Evidence(waiting=_explained(pod.waiting, driver))

    def _renew_if_outdated(self, pod: pods.Pod) -> None:
        """OnDelete keeps a stuck pod from ever getting a mended pull secret or agent image."""
        live = self._builder.snapshot.get(kinds.DAEMON_SET, _name(self._builder, pod.driver))
        if live and live["spec"]["template"]["metadata"].get("annotations", {}).get(labels.CONFIG_HASH) != pod.template:
            self._builder.delete_pods.append(pod)

    def unload(self, node: Node, state: State, driver: Driver | None) -> Evidence:
        """Also restores the in-tree driver after KMM, which never does."""
        request: Json = {"module": state.module}
        if state.loader == KMM:
            request["restore"] = driver.remove if driver else [state.module]
            if self._builder.snapshot.kmm is False:
                request["order"] = (driver and driver.order) or [state.module]
        result = self._unloads.run(
            [node.name, state.since], node, lambda: agent_pod(self._builder, "unload", request, stays=False)
        )
        return Evidence(released=result.done, failure=result.failure, waiting=result.waiting)

    def check(self, driver: Driver, node: Node, attempt: str, timeout: int) -> Check:
        result = self._checks.run(
            [driver.digest, attempt], node, lambda: _driver_pod(self._builder, "check", driver), anywhere=True
        )
        failure, waiting = result.failure, result.waiting
        if waiting and waiting.reason == "ImagePullFailed":
            failure = _explained(waiting, driver)
        elif result.since and self._clock.overdue(result.since, timeout):
            failure = waiting or Problem("CheckTimeout", f"The check of {driver.image} did not finish in time.")
        return Check(result.done, failure, waiting)

    def build(self, drivers: dict[str, Driver | None]) -> None:
        for digest, driver in sorted(drivers.items()):
            if driver:
                self._builder.add(daemon_set(self._builder, driver))
            elif live := self._builder.snapshot.get(kinds.DAEMON_SET, _name(self._builder, digest)):
                self._builder.add(live, frozen=True)
        self._checks.sweep()
        self._unloads.sweep()
