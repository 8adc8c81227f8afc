"""What the operator is compared with: the least that any loader must do, real KMM, and kubectl."""

import queue
import statistics
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from api import Json, kinds
from api.v1alpha1.upgrade import UpgradePolicy
from controller.drivers.revision import revision_of
from controller.kube.cache import Cache
from controller.kube.client import path_of
from controller.objects.context import PlanContext
from controller.objects.manifests import manifest
from controller.planning import offline
from controller.snapshot.clock import Clock
from controller.snapshot.pod import trim_pod
from controller.snapshot.policy import trim_policy
from controller.snapshot.snapshot import Settings, Snapshot
from hack.bench.fleet import KERNELS, NAMES, fleet, policy
from hack.bench.safe_order import SafeOrder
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


def _loader_objects(tag: str) -> tuple[list[Json], dict[str, str]]:
    """The operator's own account and DaemonSets for that build, and by kernel the digest that each selects."""
    objects = offline.render(trim_policy(policy(tag)), _SETTINGS, "DaemonSet", list(KERNELS))
    digests = (obj["spec"]["template"]["spec"]["nodeSelector"][NAMES.load] for obj in objects[1:])
    return objects, dict(zip(KERNELS, digests, strict=True))


def _in_a_safe_order(lab: Lab) -> Install:
    (_, *daemon_sets), _ = _loader_objects("v2")
    context = PlanContext(trim_policy(policy("v2")), Snapshot(_SETTINGS), Clock(0))
    revision = revision_of(NAMES, context.policy.spec.kernel_module, "DaemonSet", manual=False)
    drivers = {kernel: driver for kernel in KERNELS if (driver := revision.driver(kernel))}
    budget = UpgradePolicy.model_validate({"maxUnavailable": BUDGET}).budget(len(lab.kubelet.machines))
    started, cpu = time.monotonic(), control_plane_cpu(lab)
    lab.install(daemon_sets)
    SafeOrder(lab, context, drivers, budget).roll_out()
    return Install(time.monotonic() - started, control_plane_cpu=control_plane_cpu(lab) - cpu)


def floors(size: int) -> Floors:
    """Writes one label, lets the operator's own three DaemonSets run, and writes a ready label. Then rolls them."""
    objects, digests = _loader_objects("v1")
    running, stop = queue.SimpleQueue[str](), threading.Event()

    def note(obj: Json) -> bool:
        if (pod := trim_pod(obj)).ready:
            running.put(pod.node)
        return True

    with fleet(size) as lab, ThreadPoolExecutor(8) as pool:

        def label(node: str, node_labels: Json) -> None:
            lab.client.patch(kinds.NODE.path(name=node), {"metadata": {"labels": node_labels}})

        threading.Thread(
            target=Cache(lab.client, kinds.POD, note, namespace=NAMESPACE).run, args=(60, stop), daemon=True
        ).start()
        started, cpu, waiting = time.monotonic(), control_plane_cpu(lab), set(lab.kubelet.machines)
        lab.install(objects)
        machines = lab.kubelet.machines.items()
        writes = [pool.submit(label, name, {NAMES.load: digests[machine.kernel]}) for name, machine in machines]
        while waiting:
            if (node := running.get(timeout=600)) in waiting:
                waiting.remove(node)
                writes.append(pool.submit(label, node, {NAMES.ready: "true"}))
        for write in writes:
            write.result()
        stop.set()
        installed = Install(time.monotonic() - started, control_plane_cpu=control_plane_cpu(lab) - cpu)
        return Floors(installed, _rolling_update(lab, objects[1:]), _in_a_safe_order(lab))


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
