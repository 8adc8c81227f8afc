"""What the operator is compared with: the least that any loader must do, real KMM, and kubectl."""

import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from api import Json, kinds
from api.v1alpha1.upgrade import UpgradePolicy
from controller.drivers.resolve import Driver
from controller.drivers.revision import revision_of
from controller.kube.cache import Cache
from controller.kube.client import path_of
from controller.objects.context import PlanContext
from controller.objects.manifests import manifest
from controller.planning import offline
from controller.snapshot.clock import Clock
from controller.snapshot.policy import trim_policy
from controller.snapshot.snapshot import Settings, Snapshot
from hack.bench.fleet import KERNELS, NAMES, fleet, policy
from hack.bench.safe_order import SafeOrder
from hack.bench.scripted_install import ScriptedInstall
from hack.lab.lab import AGENT_IMAGE, COMMAND, NAMESPACE, Lab
from hack.lab.process import Process, clean_environment, wait_for

BUDGET = "10%"
_SETTINGS = Settings(NAMESPACE, AGENT_IMAGE)


class Install(NamedTuple):
    seconds: float
    cpu: float = 0
    writes: float = 0
    control_plane_cpu: float = 0


class Floors(NamedTuple):
    """What the operator's own DaemonSets take with no operator."""

    install: Install
    rolling_update: Install
    safe_order: Install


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
    return offline.render(trim_policy(policy(tag)), _SETTINGS, "DaemonSet", list(KERNELS))


def _drivers(tag: str) -> tuple[PlanContext, dict[str, Driver]]:
    context = PlanContext(trim_policy(policy(tag)), Snapshot(_SETTINGS), Clock(0))
    revision = revision_of(NAMES, context.policy.spec.kernel_module, "DaemonSet", manual=False)
    return context, {kernel: driver for kernel in KERNELS if (driver := revision.driver(kernel))}


@contextmanager
def _watching_nodes(lab: Lab) -> Iterator[None]:
    """As anything must that is to notice a node's failure. The API server then sends it every write."""
    stop, nodes = threading.Event(), Cache(lab.client, kinds.NODE, lambda obj: None)
    threading.Thread(target=nodes.run, args=(3600, stop), daemon=True).start()
    nodes.answered.wait()
    yield
    stop.set()


def _timed(lab: Lab, objects: list[Json], script: Callable[[], None]) -> Install:
    started, cpu = time.monotonic(), control_plane_cpu(lab)
    lab.install(objects)
    script()
    return Install(time.monotonic() - started, control_plane_cpu=control_plane_cpu(lab) - cpu)


def _in_a_safe_order(lab: Lab) -> Install:
    budget = UpgradePolicy.model_validate({"maxUnavailable": BUDGET}).budget(len(lab.kubelet.machines))
    with _watching_nodes(lab):
        return _timed(lab, _loader_objects("v2")[1:], SafeOrder(lab, *_drivers("v2"), budget).roll_out)


def floors(size: int) -> Floors:
    """Has the operator's own three DaemonSets run on every node, and then rolls them in both ways."""
    objects = _loader_objects("v1")
    with fleet(size) as lab:
        installed = _timed(lab, objects, ScriptedInstall(lab, *_drivers("v1")).at_once)
        return Floors(installed, _rolling_update(lab, objects[1:]), _in_a_safe_order(lab))


def safe_install(size: int) -> Install:
    with fleet(size) as lab, _watching_nodes(lab):
        return _timed(lab, _loader_objects("v1"), ScriptedInstall(lab, *_drivers("v1")).in_a_safe_order)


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
