"""What the operator is compared with: the least that any loader must do, real KMM, and kubectl."""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from api import Json, kinds, labels
from controller.kube.client import path_of
from controller.objects.manifests import manifest
from controller.planning import offline
from controller.snapshot.policy import trim_policy
from hack.bench.fleet import (
    BUDGET,
    KERNELS,
    NAMES,
    OPERATOR_USER,
    SETTINGS,
    apply_and_wait,
    fleet,
    policy,
    start_operator,
)
from hack.bench.scripts import FourWrites, LabelsAlone, SafeInstall, SafeRollout, Script
from hack.lab.lab import COMMAND, NAMESPACE, Lab
from hack.lab.process import Process, clean_environment, wait_for


class Install(NamedTuple):
    seconds: float
    cpu: float = 0
    writes: float = 0
    control_plane_cpu: float = 0

    def beside(self, baseline: "Install") -> str:
        return f"{self.seconds:.1f} s, {self.seconds / baseline.seconds:.2f} x"


class Floors(NamedTuple):
    """What a rollout of the operator's own DaemonSets takes with no operator."""

    rolling_update: Install
    four_writes: Install
    safe_rollout: Install

    def of_a_rollout(self, baseline: Install) -> str:
        return f"four writes alone {self.four_writes.beside(baseline)}; floor {self.safe_rollout.beside(baseline)}"


class Ratios:
    """Of turns in which a figure and its baseline were measured one after the other, so that drift cancels out."""

    def __init__(self, turns: Iterable[tuple[float, float]]) -> None:
        self._ratios = sorted((figure / baseline, figure, baseline) for figure, baseline in turns)
        # Those of the turn with the middle ratio, or with the higher of two.
        self.ratio, self.figure, self.baseline = self._ratios[len(self._ratios) // 2]

    def __str__(self) -> str:
        spread = f"{self._ratios[0][0]:.2f} to {self._ratios[-1][0]:.2f}" if len(self._ratios) > 1 else "one turn"
        return f"{self.ratio:.2f} x ({spread})"


def control_plane_cpu(lab: Lab) -> float:
    return sum(process.cpu_seconds() for process in lab.processes.values())


def _rolling_update(lab: Lab, daemon_sets: list[Json]) -> Install:
    def is_done(obj: Json) -> bool:
        live = lab.client.request("GET", path_of(obj))
        status, generation = live["status"], live["metadata"]["generation"]
        counts = {status[key] for key in ("desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable")}
        return status["observedGeneration"] == generation and len(counts) == 1

    started, cpu = time.monotonic(), control_plane_cpu(lab)
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": BUDGET}}
    for obj in daemon_sets:
        change = {"updateStrategy": strategy, "template": {"metadata": {"annotations": {"bench": "2"}}}}
        lab.client.patch(path_of(obj), {"spec": change})
    wait_for(lambda: all(map(is_done, daemon_sets)), "the rolling update", 3600, every=0.2)
    return Install(time.monotonic() - started, control_plane_cpu=control_plane_cpu(lab) - cpu)


def _loader_objects(tag: str) -> list[Json]:
    """The operator's own account, and then its DaemonSets for that build."""
    return offline.render(trim_policy(policy(tag)), SETTINGS, "DaemonSet", list(KERNELS))


def _scripted(lab: Lab, script: type[Script], tag: str) -> Install:
    kernels = {name: machine.kernel for name, machine in lab.kubelet.machines.items()}
    lab.install(_loader_objects(tag))
    # The admin's requests would be spared the cost of authorization, fair queuing and the audit log.
    kubeconfig = lab.write_kubeconfig("script", lab.token(NAMESPACE, labels.OPERATOR))
    cpu = control_plane_cpu(lab)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        seconds, writes = process.submit(script.measure, str(kubeconfig), kernels, tag).result()
    return Install(seconds, writes=writes, control_plane_cpu=control_plane_cpu(lab) - cpu)


def scripted_install(size: int, script: type[Script]) -> Install:
    with fleet(size) as lab:
        return _scripted(lab, script, "v1")


def by_the_operator(size: int, *policies: Json, timed_by: Callable[[Lab, Json], float] = apply_and_wait) -> Install:
    """What the last of these policies takes on a fresh fleet, after each one before it has become Ready."""
    with fleet(size) as lab:
        operator = start_operator(lab)
        for earlier in policies[:-1]:
            apply_and_wait(lab, earlier)
        cpu, plane, since = operator.cpu_seconds(), control_plane_cpu(lab), time.time()
        seconds = timed_by(lab, policies[-1])
        cpu, plane = operator.cpu_seconds() - cpu, control_plane_cpu(lab) - plane
        return Install(seconds, cpu, len(lab.writes(OPERATOR_USER, since)) / size, plane)


def medians(runs: int, one_of_each: Callable[[], Sequence[Install]]) -> list[Install]:
    """Of an odd number of runs of each. They take turns, since the machine's speed drifts by more than they differ."""
    rounds = [one_of_each() for _ in range(runs)]
    return [sorted(results)[runs // 2] for results in zip(*rounds, strict=True)]


def floors(size: int) -> Floors:
    """Each rollout follows an install, on a control plane that has done nothing else but the rolling update."""
    with fleet(size) as lab:
        _scripted(lab, LabelsAlone, "v1")
        rolling, four_writes = _rolling_update(lab, _loader_objects("v1")[1:]), _scripted(lab, FourWrites, "v2")
    with fleet(size) as lab:
        _scripted(lab, SafeInstall, "v1")
        return Floors(rolling, four_writes, _scripted(lab, SafeRollout, "v2"))


def trivial_rolling_update(size: int) -> Install:
    """Of one DaemonSet whose pods have a single container, and nothing else."""
    selector = {"app": "trivial"}
    template = {"metadata": {"labels": selector}, "spec": {"containers": [{"name": "c", "image": "r.example.com/c"}]}}
    spec = {"selector": {"matchLabels": selector}, "template": template}
    daemon_set = manifest(kinds.DAEMON_SET, "trivial", NAMESPACE, spec=spec)
    with fleet(size) as lab:
        lab.install([daemon_set])
        path = path_of(daemon_set)
        wait_for(lambda: lab.client.request("GET", path)["status"]["numberAvailable"] == size, "its pods", 3600)
        return _rolling_update(lab, [daemon_set])


def time_listings(kubectl: Path, kubeconfig: Path, size: int, rounds: int = 5) -> tuple[float, float]:
    """The medians of our nodes command and of kubectl get nodes. They take turns, so that both meet the same load."""

    def seconds(*command: str | Path) -> float:
        started = time.monotonic()
        printed = subprocess.check_output([*command, f"--kubeconfig={kubeconfig}"], env=clean_environment())
        assert printed.count(b"\n") == size + 1
        return time.monotonic() - started

    cache = f"--cache-dir={kubeconfig.parent}/kubectl"
    times = [(seconds(COMMAND, "nodes"), seconds(kubectl, "get", "nodes", cache)) for _ in range(rounds)]
    return statistics.median(ours for ours, _ in times), statistics.median(theirs for _, theirs in times)


def _start_kmm(lab: Lab) -> Process:
    lab.start_kmm()
    kmm = lab.kmm
    assert isinstance(kmm, Process)
    wait_for(lambda: kmm.log.read_text().count("Starting workers") > 8, "KMM", 300)
    return kmm


def kmm_idle_memory(lab: Lab) -> int:
    """Its peak in KiB, once it has read the nodes."""
    peak = _start_kmm(lab).status("VmHWM")
    lab.stop_kmm()
    return peak


def kmm_install(size: int) -> Install:
    mappings = [{"regexp": ".", "containerImage": "r.example.com/xe:v1-${KERNEL_FULL_VERSION}"}]
    loader = {"container": {"modprobe": {"moduleName": "xe"}, "kernelMappings": mappings}}
    module = manifest(
        kinds.MODULE, NAMES.module, NAMESPACE, spec={"selector": {"kubernetes.io/os": "linux"}, "moduleLoader": loader}
    )
    with fleet(size, kmm_api=True) as lab:
        kmm = _start_kmm(lab)
        started, cpu, since = time.monotonic(), kmm.cpu_seconds(), time.time()
        lab.client.create(module)
        path = kinds.MODULE.path(NAMESPACE, NAMES.module)
        wait_for(
            lambda: lab.client.request("GET", path)["status"]["moduleLoader"]["availableNumber"] == size,
            "KMM",
            3600,
            0.5,
        )
        return Install(time.monotonic() - started, kmm.cpu_seconds() - cpu, len(lab.writes("kmm", since)) / size)
